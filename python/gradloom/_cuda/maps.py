"""Generates the code of maps: elementwise chains, their reductions, and the epilogues of products."""

from __future__ import annotations

import math
from collections.abc import Sequence

from .._core import Instruction, MapStep, Operand
from .jobs import FAULT, STORED_TYPES, THREADS, Job, Lowering, blocks_for, ceil_div, literal, power_of_two_from

# A smaller map is better spread over many threads than packed into few.
PACKED_FROM = 1 << 16
# A reduction that takes a thread no more rounds than this is not worth a second kernel.
UNSPLIT_ROUNDS = 16

_WIDENED = {"bool": "int64({} != 0)", "float16": "from_float16({})", "bfloat16": "from_bfloat16({})"}
_NARROWED = {"bool": "({}) != 0", "float16": "to_float16({})", "bfloat16": "to_bfloat16({})"}


def _held(dtype: str) -> str:
    """The type that values of a dtype are computed in."""
    return "float" if "float" in dtype else "int64"


def _widened(expression: str, dtype: str) -> str:
    return _WIDENED.get(dtype, _held(dtype) + "({})").format(expression)


def _narrowed(expression: str, dtype: str) -> str:
    return _NARROWED.get(dtype, f"({STORED_TYPES[dtype]})({{}})").format(expression)


def _statement(index: int, code: Sequence[Instruction], inputs: Sequence[Operand]) -> str:
    instruction = code[index]
    dtype, args = instruction.dtype, instruction.args
    declared = f"{_held(dtype)} v{index}"
    if instruction.op == "constant":
        return f"{declared} = {literal(instruction.constant, dtype)};"
    if instruction.op == "load":
        pack = "product" if inputs[args[0]].is_tile else f"loaded.in{args[0]}"
        return f"{declared} = {_widened(f'{pack}.at[lane]', dtype)};"
    operands = _held(code[args[-1]].dtype)
    expression = instruction.source(code[args[-1]].dtype) or "a"
    if operands == "float" and _held(dtype) == "int64" and dtype != "bool":
        expression = f"to_integer({expression})"
    names = ", ".join(f"{name} = v{arg}" for name, arg in zip("abc", args, strict=False))
    return f"{declared}; {{ const {operands} {names}; v{index} = {_widened(_narrowed(expression, dtype), dtype)}; }}"


def _address(name: str, operand: Operand) -> str:
    axes = enumerate(zip(operand.shape, operand.strides, strict=True))
    terms = [f"place.i{axis} * {stride}" for axis, (size, stride) in axes if size > 1 and stride]
    return f"{name} + ({' + '.join(terms) or 0})"


def _access(verb: str, width: int, name: str, operand: Operand, *values: str) -> str:
    arguments = ", ".join((_address(name, operand), *values))
    if width == 1 or operand.has_packs(width):
        return f"{verb}_pack<{width}>({arguments})"
    return f"{verb}_strided<{width}>({arguments}, {operand.strides[-1]})"


def add_map_code(job: Job, step: MapStep, width: int, extra_parameter: str = "") -> None:
    """Gives the job Place, Loaded, fetch() and apply(), which work on `width` elements along the last axis."""
    rank, inputs, code = len(step.outputs[0].shape), step.inputs, step.code
    fields, loads, packs, assignments, stores = [], [], [], [], []
    for i, operand in enumerate(inputs):
        if operand.is_tile:
            continue
        job.read(f"in{i}", operand)
        fields.append(f"Pack<{STORED_TYPES[operand.dtype]}, {width}> in{i};")
        loads.append(_access("load", width, f"in{i}", operand))
    if any(operand.is_leaf for operand in step.outputs):
        job.read("fault", FAULT)
        fields.append("bool may_write;")
        loads.append("*fault == 0")
    for i, (operand, result) in enumerate(zip(step.outputs, step.results, strict=True)):
        job.write(f"out{i}", operand)
        if result.reduces:
            total = f"totals.of{i}[lane % kLanes]"
            assignments.append(f"{total} = combine{i}({total}, v{result.value});")
            continue
        packs.append(f"Pack<{STORED_TYPES[operand.dtype]}, {width}> result{i};")
        assignments.append(f"result{i}.at[lane] = {_narrowed(f'v{result.value}', operand.dtype)};")
        store = _access("store", width, f"out{i}", operand, f"result{i}") + ";"
        stores.append(f"if (loaded.may_write) {store}" if operand.is_leaf else store)
    job.members += [
        f"struct Place {{ Index {', '.join(f'i{axis}' for axis in range(rank))}; }};",
        f"struct Loaded {{ {' '.join(fields)} }};",
        f"DEVICE Loaded fetch(Place place) const {{ return {{{', '.join(loads)}}}; }}",
        f"DEVICE void apply(Place place, const Loaded& loaded{extra_parameter}) const {{",
        *packs,
        "#pragma unroll",
        f"for (int lane = 0; lane < {width}; ++lane) {{",
        *(_statement(index, code, inputs) for index in range(len(code))),
        *assignments,
        "}",
        *stores,
        "}",
    ]


def _locate(shape: Sequence[int], is_folded: Sequence[bool], width: int) -> list[str]:
    lines = ["DEVICE Place locate(Index kept_index, Index folded_index) const {", "Place place;"]
    for axis in reversed(range(len(shape))):
        index, unit = "folded_index" if is_folded[axis] else "kept_index", width if axis == len(shape) - 1 else 1
        is_outermost = is_folded[axis] not in is_folded[:axis]
        lines.append(f"place.i{axis} = {index if is_outermost else f'peel<{shape[axis] // unit}>({index})'} * {unit};")
    return [*lines, "return place;", "}"]


def _width(step: MapStep) -> int:
    is_large = step.outputs[0].count >= PACKED_FROM
    return 4 if is_large and any(operand.has_packs(4) for operand in (*step.inputs, *step.outputs)) else 1


def map_jobs(step: MapStep, lowering: Lowering) -> list[Job]:
    if any(result.reduces for result in step.results):
        return _reduction_jobs(step, lowering)
    shape, width = step.outputs[0].shape, _width(step)
    packs = math.prod(shape) // width
    job = Job("map", "maps", blocks_for(packs), constants={"kept": packs})
    add_map_code(job, step, width)
    job.members += _locate(shape, [False] * len(shape), width)
    return [job]


def _reduction_jobs(step: MapStep, lowering: Lowering, may_split: bool = True) -> list[Job]:
    shape, width = step.outputs[0].shape, _width(step)
    reduced = [i for i, result in enumerate(step.results) if result.reduces]
    is_folded = [size > 1 and not stride for size, stride in zip(shape, step.outputs[reduced[0]].strides, strict=True)]
    kept_shape = [1 if folds else size for size, folds in zip(shape, is_folded, strict=True)]
    lanes = 1 if is_folded[-1] else width
    total_bytes = lanes * 8 * len(reduced)
    if total_bytes * THREADS > lowering.hardware.shared_bytes:
        width, lanes, total_bytes = 1, 1, total_bytes // lanes
    kept = math.prod(kept_shape) // lanes
    folded = math.prod(shape) // width // kept

    # Neighbouring threads cover at least 32 bytes of a row, and more once there are blocks enough.
    if is_folded[-1]:
        folded_threads = min(THREADS, power_of_two_from(ceil_div(folded, 4) if folded > 32 else folded))
    else:
        across = max(8 // lanes, min(32, power_of_two_from(kept * folded // (UNSPLIT_ROUNDS << 15))))
        folded_threads = min(THREADS // min(across, power_of_two_from(kept)), power_of_two_from(ceil_div(folded, 2)))
    kept_blocks, rounds = ceil_div(kept, THREADS // folded_threads), ceil_div(folded, folded_threads)
    splits = 1
    # Other work need not wait for the second kernel, if the first one stores values too.
    if may_split and rounds > (UNSPLIT_ROUNDS if len(reduced) == len(step.outputs) else UNSPLIT_ROUNDS // 4):
        # Splits fill the device, and keep each thread's float32 sum short enough to stay accurate.
        filling = 4 * lowering.hardware.multiprocessors // kept_blocks
        rounds = ceil_div(rounds, max(1, min(filling, rounds // 2), rounds // 256))
        splits = ceil_div(folded, rounds * folded_threads)

    outputs, finals = list(step.outputs), [step.outputs[i] for i in reduced]
    if splits > 1:
        parts = [lowering.scratch(final.dtype, (splits, *kept_shape)) for final in finals]
        strides = [0 if folds else stride for stride, folds in zip(parts[0].strides[1:], is_folded, strict=True)]
        for i, part in zip(reduced, parts, strict=True):
            outputs[i] = part.viewed(shape, strides)
    job = Job("reduce", "maps", kept_blocks * splits, total_bytes * THREADS)
    job.constants = {
        "kept": kept,
        "folded": folded,
        "kept_threads": THREADS // folded_threads,
        "folded_threads": folded_threads,
        "folds_innermost": is_folded[-1],
        "splits": splits,
        "rounds": rounds,
    }
    step = step.over(step.inputs, outputs)
    job.members += _totals(step, reduced, lanes)
    add_map_code(job, step, width, ", Totals& totals")
    job.members += _locate(shape, is_folded, width) + _store_totals(step, reduced, kept * lanes)
    if splits == 1:
        return [job]
    for i, part in zip(reduced, parts, strict=True):
        job.write(f"out{i}", part)  # It writes the parts of all splits.
    axes = [axis for axis, folds in enumerate(is_folded) if not folds]
    rest = (splits, *(shape[axis] for axis in axes))
    finals = [final.viewed(rest, (0, *(final.strides[axis] for axis in axes))) for final in finals]
    second_pass = MapStep.copying([part.viewed(rest) for part in parts], finals, [step.results[i] for i in reduced])
    return [job, *_reduction_jobs(second_pass, lowering, may_split=False)]


def _totals(step: MapStep, reduced: Sequence[int], lanes: int) -> list[str]:
    """The running totals of one thread: their type, first values and rule for combining."""
    lines, fields, starts, merges = [f"static constexpr int kLanes = {lanes};"], [], [], []
    for i in reduced:
        result, dtype = step.results[i], step.outputs[i].dtype
        held = _held(dtype)
        lines.append(f"static DEVICE {held} combine{i}({held} a, {held} b) {{ return {result.combine(dtype)}; }}")
        fields.append(f"{held} of{i}[kLanes];")
        starts.append("{" + ", ".join([literal(result.neutral(dtype), dtype)] * lanes) + "}")
        merges += [f"a.of{i}[{lane}] = combine{i}(a.of{i}[{lane}], b.of{i}[{lane}]);" for lane in range(lanes)]
    return [
        *lines,
        f"struct Totals {{ {' '.join(fields)} }};",
        f"DEVICE Totals neutral() const {{ return {{{', '.join(starts)}}}; }}",
        f"static DEVICE Totals merge(Totals a, Totals b) {{ {' '.join(merges)} return a; }}",
    ]


def _store_totals(step: MapStep, reduced: Sequence[int], split_stride: int) -> list[str]:
    lines = [
        "DEVICE void store_totals(Place place, Index split, const Totals& totals) const {",
        "#pragma unroll",
        "for (int lane = 0; lane < kLanes; ++lane) {",
    ]
    for i in reduced:
        output = step.outputs[i]
        target = f"({_address(f'out{i}', output)})[split * {split_stride} + lane * Index({output.strides[-1]})]"
        guard = "if (*fault == 0) " if output.is_leaf else ""
        lines.append(f"{guard}{target} = {_narrowed(f'totals.of{i}[lane]', output.dtype)};")
    return [*lines, "}", "}"]

"""Branches, loops and sequences. A graph has no control flow, so all of it is resolved while the graph is built."""

from typing import Any

import numpy as np

from ... import _ops as gl
from ..._arrays import Array
from ..._frontend import Tensor
from .._program import Program
from .._values import UnsupportedError, Value, dtype_of, known, tensor_dtype, varying_source
from .registry import Call, Ints, along, axis_of, converts
from .shapes import pieces_of

_MAX_ITERATIONS = 10_000


@converts("If")
def branch(call: Call, condition: Value, *, then_branch: Program, else_branch: Program) -> tuple[Any, ...]:
    if varying_source(condition) is None:
        return tuple(call.run(then_branch if known(condition).item() else else_branch, []))
    pairs = list(zip(call.run(then_branch, []), call.run(else_branch, []), strict=True))
    if any(isinstance(a, list) or isinstance(b, list) or a.shape != b.shape for a, b in pairs):
        raise UnsupportedError("branches of different shapes are not supported when the condition depends on an input")
    return tuple(gl.where(condition.reshape(()), call.tensor(a), call.tensor(b)) for a, b in pairs)


def _stacked(call: Call, values: list[Value], axis: int = 0) -> Tensor:
    if not values:
        raise UnsupportedError("collecting the outputs of no iteration is not supported")
    return gl.stack([call.tensor(value) for value in values], axis)


def _check_length(iterations: int) -> None:
    if iterations > _MAX_ITERATIONS:
        raise UnsupportedError(f"unrolling more than {_MAX_ITERATIONS} iterations is not supported")


@converts("Loop")
def loop(
    call: Call, limit: int | None = None, condition: int | None = None, *initial: Any, body: Program
) -> tuple[Any, ...]:
    state, rows, goes_on = list(initial), list[list[Any]](), condition != 0
    while goes_on and (limit is None or len(rows) < limit):
        _check_length(len(rows) + 1)
        verdict, *results = call.run(body, [np.array(len(rows), np.int64), np.array(True), *state])
        goes_on = condition is None or bool(known(verdict).item())
        state = results[: len(state)]
        rows.append(results[len(state) :])
    collected = range(len(body.outputs) - 1 - len(state))
    return (*state, *(_stacked(call, [row[place] for row in rows]) for place in collected))


@converts("Scan")
def scan(
    call: Call,
    *inputs: Tensor,
    body: Program,
    num_scan_inputs: int,
    scan_input_axes: Ints | None = None,
    scan_input_directions: Ints | None = None,
    scan_output_axes: Ints | None = None,
    scan_output_directions: Ints | None = None,
) -> tuple[Any, ...]:
    state, scanned = list(inputs[:-num_scan_inputs]), inputs[-num_scan_inputs:]
    forward, collected = [0] * len(scanned), [0] * (len(body.outputs) - len(state))
    sources = [
        gl.moveaxis(x, axis, 0)[:: -1 if is_backward else 1]
        for x, axis, is_backward in zip(
            scanned, scan_input_axes or forward, scan_input_directions or forward, strict=True
        )
    ]
    _check_length(len(sources[0]))
    rows = []
    for items in zip(*sources, strict=True):
        results = call.run(body, [*state, *items])
        state = results[: len(state)]
        rows.append(results[len(state) :])
    layouts = zip(scan_output_axes or collected, scan_output_directions or collected, strict=True)
    stacks = [
        _stacked(call, [row[place] for row in rows][:: -1 if is_backward else 1], axis)
        for place, (axis, is_backward) in enumerate(layouts)
    ]
    return (*state, *stacks)


@converts("SequenceConstruct")
def sequence_construct(*items: Value) -> list[Value]:
    return list(items)


@converts("SequenceEmpty")
def sequence_empty(*inputs: Value, dtype: int = 1) -> list[Value]:
    tensor_dtype(dtype_of(dtype))
    return []


@converts("SequenceAt")
def sequence_at(items: list[Value], position: int) -> Value:
    return items[position]


@converts("SequenceLength")
def sequence_length(items: list[Value]) -> Value:
    return np.array(len(items), np.int64)


@converts("SequenceInsert")
def sequence_insert(items: list[Value], item: Value, position: int | None = None) -> list[Value]:
    place = len(items) if position is None else position
    if abs(place) > len(items):
        raise IndexError(f"position {place} is out of range for a sequence of {len(items)}")
    return [*items[:place], item, *items[place:]]


@converts("SequenceErase")
def sequence_erase(items: list[Value], position: int = -1) -> list[Value]:
    rest = list(items)
    del rest[position]
    return rest


@converts("SplitToSequence")
def split_to_sequence(x: Value, split: Array | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Value]:
    size = x.shape[axis_of(x, axis)]
    if split is None:
        return [along(x, axis, slice(place, place + 1) if keepdims else place) for place in range(size)]
    sizes = split.tolist() if split.ndim else [min(int(split), size - start) for start in range(0, size, int(split))]
    return pieces_of(x, sizes, axis)


@converts("ConcatFromSequence")
def concat_from_sequence(call: Call, items: list[Value], *, axis: int, new_axis: int = 0) -> Any:
    xp, pieces = call.alike(*items)
    return (xp.stack if new_axis else xp.concat)(pieces, axis=axis)


@converts("SequenceMap")
def sequence_map(call: Call, items: list[Value], *more: Any, body: Program) -> tuple[list[Value], ...]:
    columns = [other if isinstance(other, list) else [other] * len(items) for other in more]
    rows = [call.run(body, row) for row in zip(items, *columns, strict=True)]
    return tuple([row[place] for row in rows] for place in range(len(body.outputs)))

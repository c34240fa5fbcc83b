"""The table of kernels, which says how each op becomes jobs."""

from __future__ import annotations

import math
from collections.abc import Callable

from .._core import KernelStep, MapStep
from .attention import attention_grad_jobs, attention_jobs, rotary_jobs
from .jobs import FAULT, FOLD_BYTES, STORED_TYPES, THREADS, Job, Lowering, blocks_for, ceil_div, power_of_two_from
from .maps import map_jobs
from .products import product_jobs
from .quantized import dequantize_jobs, quantized_product_jobs

Kernel = Callable[[KernelStep, Lowering], list[Job]]

# What a kernel's report of a bad index means. Its kind is the position here, from 1.
INDEX_FAULTS = {
    "gather": "gather: index {} is out of range for an axis of size {}",
    "scatter_add": "scatter_add: index {} is out of range for an axis of size {}",
    "label_loss": "cross_entropy: label {} is out of range for {} classes",
    "update_slice": "update_slice: start {} is out of range: the update fits from 0 to {}",
}
# Past either limit a scatter uses atomics, whose order of addition varies from run to run.
SEARCHED_PICKS, SEARCHED_PAIRS = 1 << 13, 1 << 28
SORTED_RUN = 1024


def _job(function: str, header: str, step: KernelStep, threads: int, **constants: int) -> Job:
    """A job with the op's attributes, and its operands as in0, in1, ... and out0, out1, ..."""
    job = Job(function, header, blocks_for(threads), constants=constants)
    for i, operand in enumerate(step.inputs):
        job.read(f"in{i}", operand)
    for i, operand in enumerate(step.outputs):
        job.write(f"out{i}", operand)
    job.add_attributes(step.attrs)
    if step.inputs:
        job.members.append(f"using Value = {STORED_TYPES[step.inputs[0].dtype]};")
    if step.op in INDEX_FAULTS:
        job.write("fault", FAULT)
        job.constants["fault_kind"] = list(INDEX_FAULTS).index(step.op) + 1
    return job


def per_element(body: str, sizes: Callable[[KernelStep], dict[str, int]] = lambda step: {}) -> Kernel:
    """A thread for each element `at` of out0 runs `body`, which sees what `_job` names, and the constants `sizes`."""

    def kernel(step: KernelStep, lowering: Lowering) -> list[Job]:
        count = step.outputs[0].count
        job = _job("each_element", "elements", step, count, elements=count, **sizes(step))
        job.members.append(f"DEVICE void compute(Index at) const {{ {body} }}")
        return [job]

    return kernel


def _pooling(step: KernelStep, lowering: Lowering) -> list[Job]:
    source, (out,) = step.inputs[0], step.outputs
    width = 4 if out.shape[1] % 4 == 0 and all(operand.is_aligned(4) for operand in (*step.inputs, out)) else 1
    job = _job(step.op, "pooling", step, out.count // width, width=width)
    job.add_window(step, *((out, source) if step.op.endswith("_grad") else (source, out)))
    return [job]


def _rows(step: KernelStep, lowering: Lowering) -> list[Job]:
    *leading, columns = step.inputs[0].shape
    rows = math.prod(leading)
    row_threads = min(THREADS, power_of_two_from(max(min(columns, 32), ceil_div(columns, 8))))
    job = _job(step.op, "rows", step, rows * row_threads, rows=rows, columns=columns, row_threads=row_threads)
    job.constants["inputs"] = len(step.inputs)
    job.shared_bytes = FOLD_BYTES
    return [job]


def _argsort(step: KernelStep, lowering: Lowering) -> list[Job]:
    (values,), (out,) = step.inputs, step.outputs
    columns = values.shape[-1]
    merges = (ceil_div(columns, SORTED_RUN) - 1).bit_length()
    spares = [lowering.scratch("int64", values.shape) for _ in range(min(merges, 2))]
    orders, jobs = [*(spares[done % 2] for done in range(merges)), out], []
    for done, order in enumerate(orders):
        sizes = {"rows": values.count // columns, "columns": columns, "length": SORTED_RUN << max(done - 1, 0)}
        jobs.append(_job("merge_runs" if done else "sort_runs", "rows", step, values.count, **sizes))
        jobs[-1].constants["kept"] = order.shape[-1]
        jobs[-1].write("out0", order)
        if done:
            jobs[-1].read("in1", orders[done - 1])
    return jobs


def _indexing(step: KernelStep, lowering: Lowering) -> list[Job]:
    (source, indices), (out,) = step.inputs, step.outputs
    zeroing = per_element("out0[at] = 0;")
    if not indices.count:
        return zeroing(step, lowering)
    sizes = dict(zip(("outer", "picks", "inner"), indices.shape, strict=True))
    sizes |= zip(("outer_stride", "pick_stride", "inner_stride"), indices.strides, strict=True)
    if step.op == "gather":
        width = 4 if indices.strides[2] == 0 and source.has_packs(4) and out.has_packs(4) else 1
        return [_job("gather", "indexing", step, out.count // width, size=source.shape[1], width=width, **sizes)]
    if sizes["picks"] <= SEARCHED_PICKS and out.count * sizes["picks"] <= SEARCHED_PAIRS:
        return [_job("scatter_by_search", "indexing", step, out.count, **sizes)]
    return [*zeroing(step, lowering), _job("scatter_by_atomics", "indexing", step, source.count, **sizes)]


def _update_slice(step: KernelStep, lowering: Lowering) -> list[Job]:
    (table, update, _), (out,), axis = step.inputs, step.outputs, step.attrs["axis"]
    in_place = table.buffer == out.buffer
    sizes = {"outer": math.prod(out.shape[:axis]), "size": out.shape[axis], "inner": math.prod(out.shape[axis + 1 :])}
    threads = max((update if in_place else out).count, 1)  # One checks the start.
    return [_job("update_slice", "indexing", step, threads, picks=update.shape[axis], in_place=in_place, **sizes)]


_BINARY_SEARCH = """
  const auto is_less = [](Value a, Value b) { return a < b || (b != b && a == a); };
  Index low = 0, high = size;
  while (low < high) {
    const Index middle = low + (high - low) / 2;
    if (right ? !is_less(in1[at], in0[middle]) : is_less(in0[middle], in1[at])) low = middle + 1;
    else high = middle;
  }
  out0[at] = low;
"""

# An op that is missing here runs as its decomposition.
KERNELS: dict[str, Kernel] = {
    **dict.fromkeys(("matmul", "conv", "conv_input_grad", "conv_filter_grad"), product_jobs),
    **dict.fromkeys(("max_pool", "max_pool_pick", "max_pool_grad", "sum_pool", "sum_pool_grad"), _pooling),
    **dict.fromkeys(("softmax", "log_softmax", "standardize", "label_loss", "cumulative_sum", "arg_extreme"), _rows),
    **dict.fromkeys(("gather", "scatter_add"), _indexing),
    "update_slice": _update_slice,
    "dequantize": dequantize_jobs,
    "quantized_matmul": quantized_product_jobs,
    "attention": attention_jobs,
    "attention_grad": attention_grad_jobs,
    "rotary": rotary_jobs,
    "rms_norm": _rows,
    "argsort": _argsort,
    "searchsorted": per_element(_BINARY_SEARCH, lambda step: {"size": step.inputs[0].count}),
    "iota": per_element("out0[at] = at;"),
    "random": per_element("out0[at] = random_unit(in0[0], in0[1], stream, at);"),
}


def jobs_of(step: MapStep | KernelStep, lowering: Lowering) -> list[Job]:
    lowering.begin_step()
    if isinstance(step, MapStep):
        return map_jobs(step, lowering)
    if step.op not in KERNELS:
        what = "an op made with numpy_op" if step.op == "host_call" else f"the op {step.op}"
        raise NotImplementedError(
            f"{what} has neither a kernel nor a decomposition on the cuda backend: "
            "write it from gradloom's ops with custom_op, or use the cpu backend"
        )
    return KERNELS[step.op](step, lowering)

"""Turns each kind of step into jobs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from .jobs import FOLD_BYTES, STORED_TYPES, THREADS, Gemm, Job, Lowering, blocks_for, literal
from .maps import map_jobs, zeroing_jobs
from .products import product_jobs
from .steps import Step, ceil_div, power_of_two_from
from .windows import window_constants, window_reach

# What a kernel's report of a bad index means. Its kind is the position here, from 1.
INDEX_FAULTS = {
    "gather": "gather: index {} is out of range for an axis of size {}",
    "scatter_add": "scatter_add: index {} is out of range for an axis of size {}",
    "label_loss": "cross_entropy: label {} is out of range for {} classes",
}
# Past either limit a scatter uses atomics, whose order of addition varies from run to run.
SEARCHED_PICKS, SEARCHED_PAIRS = 1 << 13, 1 << 28
SORTED_RUN = 1024


def _job(function: str, header: str, step: Step, threads: int, lowering: Lowering, **constants: int) -> Job:
    """A job with the pointers in0, in1 and out0."""
    job = Job(function, header, blocks_for(threads), constants=constants)
    for i, operand in enumerate(step.inputs):
        job.read(f"in{i}", operand)
    job.write("out0", step.outputs[0])
    if step.inputs:
        job.members.append(f"using Value = {STORED_TYPES[step.inputs[0].dtype]};")
    scalar = step.attrs.get("epsilon", step.attrs.get("scale", 0.0))
    job.members.append(f"static DEVICE float scalar() {{ return {literal(scalar, 'float32')}; }}")
    if step.kernel in INDEX_FAULTS:
        job.write("fault", lowering.fault)
        job.constants["fault_kind"] = list(INDEX_FAULTS).index(step.kernel) + 1
    return job


def _pooling(step: Step, lowering: Lowering) -> list[Job]:
    source, (out,) = step.inputs[0], step.outputs
    window = window_constants(step, *((out, source) if step.kernel.endswith("_grad") else (source, out)))
    width = 4 if out.shape[1] % 4 == 0 and all(operand.is_aligned(4) for operand in (*step.inputs, out)) else 1
    job = _job(step.kernel, "pooling", step, out.count // width, lowering, width=width, **window)
    job.reach = window_reach(window)
    return [job]


def _rows(step: Step, lowering: Lowering) -> list[Job]:
    *leading, columns = step.inputs[0].shape
    rows = math.prod(leading)
    row_threads = min(THREADS, power_of_two_from(max(min(columns, 32), ceil_div(columns, 8))))
    job = _job(step.kernel, "rows", step, rows * row_threads, lowering, rows=rows, columns=columns)
    job.constants["row_threads"] = row_threads
    job.shared_bytes = FOLD_BYTES
    if step.kernel == "label_loss":
        job.members.append(f"static constexpr int64 ignore = {literal(step.attrs['ignore'], 'int64')};")
    elif step.kernel == "arg_extreme":
        job.constants |= {"largest": step.attrs["largest"], "nan_first": True}
    elif step.kernel == "cumulative_sum":
        job.members.append(f"using Total = {'double' if step.inputs[0].dtype == 'float32' else 'uint64'};")
    return [job]


def _argsort(step: Step, lowering: Lowering) -> list[Job]:
    (values,), (out,) = step.inputs, step.outputs
    columns, largest = values.shape[-1], step.attrs["largest"]
    constants = {"rows": values.count // columns, "columns": columns, "largest": largest, "nan_first": largest}
    merges = (ceil_div(columns, SORTED_RUN) - 1).bit_length()
    spares = [lowering.scratch("int64", values.shape) for _ in range(min(merges, 2))]
    jobs, inputs = [], [values]
    for done in range(merges + 1):
        order = out if done == merges else spares[done % 2]
        one_pass = replace(step, inputs=inputs, outputs=[order])
        sizes = {"length": SORTED_RUN << max(done - 1, 0), "kept": order.shape[-1]}
        function = "merge_runs" if done else "sort_runs"
        jobs.append(_job(function, "rows", one_pass, values.count, lowering, **sizes, **constants))
        inputs = [values, order]
    return jobs


def _indexing(step: Step, lowering: Lowering) -> list[Job]:
    (source, indices), (out,) = step.inputs, step.outputs
    if not indices.count:
        return zeroing_jobs(out, lowering)
    constants = dict(zip(("outer", "picks", "inner"), indices.shape, strict=True))
    constants |= zip(("outer_stride", "pick_stride", "inner_stride"), indices.strides, strict=True)
    constants["wraps"] = step.attrs["wraps"]
    if step.kernel == "gather":
        takes_rows = indices.strides[2] == 0 and source.has_packs(4) and out.has_packs(4)
        constants |= {"size": source.shape[1], "width": 4 if takes_rows else 1}
        return [_job("gather", "indexing", step, out.count // constants["width"], lowering, **constants)]
    constants["size"] = out.shape[1]
    if constants["picks"] <= SEARCHED_PICKS and out.count * constants["picks"] <= SEARCHED_PAIRS:
        return [_job("scatter_by_search", "indexing", step, out.count, lowering, **constants)]
    adding = _job("scatter_by_atomics", "indexing", step, source.count, lowering, **constants)
    return [*zeroing_jobs(out, lowering), adding]


def _source(step: Step, lowering: Lowering) -> list[Job]:
    count, stream = step.outputs[0].count, step.attrs.get("stream", 0)
    return [_job(step.kernel, "sources", step, count, lowering, count=count, stream=stream)]


_LOWERINGS: dict[str, Callable[[Step, Lowering], Sequence[Job | Gemm]]] = {
    "map": map_jobs,
    **dict.fromkeys(("matmul", "conv", "conv_input_grad", "conv_filter_grad"), product_jobs),
    **dict.fromkeys(("max_pool", "max_pool_pick", "max_pool_grad", "sum_pool", "sum_pool_grad"), _pooling),
    **dict.fromkeys(("softmax", "log_softmax", "standardize", "label_loss", "cumulative_sum", "arg_extreme"), _rows),
    "argsort": _argsort,
    **dict.fromkeys(("gather", "scatter_add"), _indexing),
    **dict.fromkeys(("iota", "random"), _source),
}


def jobs_of(step: Step, lowering: Lowering) -> Sequence[Job | Gemm]:
    if step.kernel == "host_call":
        raise NotImplementedError(
            "an op made with numpy_op (host_call) cannot run on the cuda backend: "
            "write it from gradloom's ops with custom_op, or use the cpu backend"
        )
    lowering.begin_step()
    return _LOWERINGS[step.kernel](step, lowering)

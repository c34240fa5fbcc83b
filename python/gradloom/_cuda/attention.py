"""Jobs for attention, its gradient and the rotary embedding, whose operands are (batch, position, head, width)."""

from __future__ import annotations

from .._core import KernelStep, Operand
from .jobs import SQUARE, SQUARE_BYTES, THREADS, Job, Lowering, blocks_for, ceil_div, power_of_two_from

# Up to this many positions, a tile would be mostly empty.
FEW_QUERIES = 8
# The tiles of columns whose sums a block keeps in registers.
MAX_PARTS = 2
_INPUTS = ("query", "key", "value", "start", "end", "log_sum", "incoming", "along")


def _job(function: str, step: KernelStep, inputs: tuple[str, ...], **outputs: Operand) -> Job:
    """Each operand's name is a function from a batch, a position and a head of the first input to its row."""
    heads = step.inputs[0].shape[2]
    job = Job(function, "attention", 0, constants={"heads": heads})
    job.add_attributes(step.attrs)
    for name, operand in (dict(zip(inputs, step.inputs, strict=False)) | outputs).items():
        (job.write if name in outputs else job.read)(f"{name}_data", operand)
        batch, position, head = operand.strides[:3]
        own_head = f" + head / {heads // operand.shape[2]} * Index({head})" if len(operand.shape) == 4 else ""
        job.members.append(
            f"DEVICE auto {name}(Index batch, Index position, Index head) const "
            f"{{ return {name}_data + (batch * Index({batch}) + position * Index({position}){own_head}); }}"
        )
    return job


def _attending(function: str, step: KernelStep, **outputs: Operand) -> Job:
    job = _job(function, step, _INPUTS, **outputs)
    (query, key, value), out = step.inputs[:3], outputs["out"]
    job.constants |= {"queries": query.shape[1], "keys": key.shape[1], "out_positions": out.shape[1]}
    job.constants |= {"key_width": key.shape[3], "value_width": value.shape[3], "out_width": out.shape[3]}
    return job


def _tiled(function: str, step: KernelStep, **outputs: Operand) -> Job:
    job = _attending(function, step, **outputs)
    batches, positions, heads, width = outputs["out"].shape
    tiles, column_tiles = ceil_div(positions, SQUARE), ceil_div(max(width, 1), SQUARE)
    column_blocks = ceil_div(column_tiles, MAX_PARTS)
    job.constants |= {"tiles": tiles, "parts": min(column_tiles, MAX_PARTS), "column_blocks": column_blocks}
    job.blocks, job.shared_bytes, job.runs_alone = batches * heads * tiles * column_blocks, 2 * SQUARE_BYTES, True
    return job


def attention_jobs(step: KernelStep, lowering: Lowering) -> list[Job]:
    key, (out, log_sum) = step.inputs[1], step.outputs
    if out.shape[1] > FEW_QUERIES:
        return [_tiled("attend_tiles", step, out=out, log_sum=log_sum)]
    job = _attending("attend_rows", step, out=out, log_sum=log_sum)
    column_threads = min(power_of_two_from(out.shape[3]), THREADS)
    column_blocks = ceil_div(max(out.shape[3], 1), column_threads)
    job.constants |= {"column_threads": column_threads, "column_blocks": column_blocks}
    job.constants["key_pack"] = next((width for width in (8, 4) if key.has_packs(width)), 1)
    job.blocks, job.shared_bytes = log_sum.count * column_blocks, 8 * THREADS
    return [job]


def attention_grad_jobs(step: KernelStep, lowering: Lowering) -> list[Job]:
    jobs = []
    for name, out in zip(_INPUTS, step.outputs, strict=False):
        if out.count:
            jobs.append(_tiled("attention_grad", step, out=out))
            jobs[-1].constants |= {"of_query": name == "query", "of_value": name == "value"}
    return jobs


def rotary_jobs(step: KernelStep, lowering: Lowering) -> list[Job]:
    job = _job("rotary", step, ("x", "cosines", "sines"), out=step.outputs[0])
    batches, positions, _, pairs = step.inputs[1].shape
    job.constants |= {"batches": batches, "positions": positions, "pairs": pairs}
    job.blocks = blocks_for(step.inputs[1].count)
    return [job]

"""Jobs that read quantized weights."""

from __future__ import annotations

import math

from .._core import KernelStep, Operand
from .._quantized import FORMATS
from .jobs import SQUARE, SQUARE_BYTES, WARP, Job, Lowering, blocks_for, ceil_div

# Up to this many tokens, the sums for all of them fit the registers of a warp that reads one row.
FEW_TOKENS = 8


def _job(function: str, format: int, blocks: Operand, out: Operand) -> Job:
    name, (length, size) = list(FORMATS.items())[format]
    job = Job(function, "quantized", 0, members=[f"using Format = quantized::{name};"])
    job.constants = {"rows": math.prod(blocks.shape[:-1]), "columns": blocks.shape[-1] // size * length}
    job.constants |= {"block_length": length, "block_bytes": size}
    job.read("blocks", blocks)
    job.write("out", out)
    return job


def dequantize_jobs(step: KernelStep, lowering: Lowering) -> list[Job]:
    job = _job("dequantize", step.attrs["format"], step.inputs[0], step.outputs[0])
    job.blocks = blocks_for(step.outputs[0].count // 8)
    return [job]


def quantized_product_jobs(step: KernelStep, lowering: Lowering) -> list[Job]:
    """One for each weight. They do not depend on each other, so the light ones share a launch."""
    (x, *weights), transposed, jobs = step.inputs, step.attrs["transposed"], []
    for format, blocks, out in zip(step.attrs["formats"], weights, step.outputs, strict=True):
        tokens, outer = out.shape
        if tokens <= FEW_TOKENS and not transposed:
            job = _job("quantized_rows", format, blocks, out)
            job.blocks = blocks_for(outer * WARP)
        else:
            job = _job("quantized_tiles", format, blocks, out)
            job.blocks = ceil_div(tokens, SQUARE) * ceil_div(outer, SQUARE)
            job.shared_bytes, job.runs_alone = SQUARE_BYTES, True  # Two tiles of half the depth.
        job.constants |= {"tokens": tokens, "transposed": transposed, "x_is_aligned": x.is_aligned(4)}
        job.read("x", x)
        jobs += [job] if out.count else []
    return jobs

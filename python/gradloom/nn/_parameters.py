"""New parameters. They are filled in place, so a large weight never has a NumPy copy."""

from __future__ import annotations

import math

from .. import init
from .._arrays import IntOrInts
from .._frontend import Context, Tensor


def zeros(ctx: Context, shape: IntOrInts, role: str = "param", dtype: str = "float32") -> Tensor:
    if not isinstance(ctx, Context):
        raise TypeError(f"a layer that owns tensors takes a Context first, not {type(ctx).__name__}")
    return ctx._leaf(role, shape, dtype, None)


def ones(ctx: Context, shape: IntOrInts, role: str = "param") -> Tensor:
    tensor = zeros(ctx, shape, role)
    tensor.set([1.0] * tensor.size, offset=0)
    return tensor


def uniform(ctx: Context, shape: IntOrInts, fan_in: float) -> Tensor:
    """PyTorch's default: uniform in ±1 / sqrt(fan_in)."""
    tensor = zeros(ctx, shape)
    return init.uniform(tensor, -1 / math.sqrt(fan_in), 1 / math.sqrt(fan_in)) if fan_in > 0 else tensor

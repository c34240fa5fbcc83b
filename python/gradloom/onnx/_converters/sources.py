"""Ops that make a tensor from a shape. The random ones take no `seed`, as their numbers come from the context's."""

import math

import numpy as np

from ..._arrays import Array
from ..._frontend import Tensor
from .._values import (
    MAX_FOLDED_SIZE,
    Typed,
    Value,
    carrier_of,
    carrying,
    chosen_dtype,
    dtype_of,
    in_carrier,
    is_float,
    wrapped,
)
from .registry import Call, Ints, converts, formulas

_ZERO = np.float32(0)

formulas(Ints, ConstantOfShape=lambda shape, *, value=_ZERO: np.broadcast_to(value.reshape(()), shape))


@converts("Constant")
def constant(*inputs: Value) -> Value:
    """Names no attribute, so that the forms which the parser does not take, sparse and text, are refused."""
    raise ValueError("it has no value")


@converts("Range")
def count_up(call: Call, start: Array, limit: Array, delta: Array) -> Typed:
    first, last, step = (float(bound.item()) if is_float(bound) else bound.item() for bound in (start, limit, delta))
    count = max(int(-((first - last) // step)) if not is_float(start) else math.ceil((last - first) / step), 0)
    steps = np.arange(count) if count <= MAX_FOLDED_SIZE else call.context.arange(count)
    return wrapped((steps * step + first).astype(in_carrier(start).dtype), start.dtype)


@converts("EyeLike")
def eye_like(call: Call, x: Typed, *, dtype: int = 0, k: int = 0) -> Typed:
    (rows, columns), wanted = x.shape, dtype_of(dtype) if dtype else x.dtype
    return carrying(call.context.eye(rows, columns, k, carrier_of(wanted)), wanted)


@converts("Bernoulli", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def random(
    call: Call,
    like: Value | None = None,
    *,
    shape: Ints = (),
    dtype: int = 0,
    low: float = 0.0,
    high: float = 1.0,
    mean: float = 0.0,
    scale: float = 1.0,
) -> Tensor:
    draw = call.context.normal if "Normal" in call.node.op else call.context.random
    draws = draw(shape if like is None else like.shape)
    if call.node.op == "Bernoulli" and like is not None:
        draws = draws < call.tensor(like)
    elif "Normal" in call.node.op:
        draws = draws * scale + mean
    else:
        draws = draws * (high - low) + low
    return draws.astype(chosen_dtype(dtype, draws.dtype if like is None else like.dtype))

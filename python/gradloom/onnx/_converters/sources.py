"""Ops that make a tensor from a shape. The random ones take no `seed`, as their numbers come from the context's."""

import math
from typing import Literal

import numpy as np

from ... import _ops as gl
from ..._arrays import Array
from ..._frontend import Tensor
from .._values import MAX_FOLDED_SIZE, Value, dtype_of, is_float, tensor_dtype
from .registry import Call, Ints, converts


@converts("Constant")
def constant(*inputs: Value) -> Value:
    """Names no attribute, so that the forms which the parser does not take, sparse and text, are refused."""
    raise ValueError("it has no value")


@converts("ConstantOfShape")
def constant_of_shape(shape: Ints, *, value: Array | None = None) -> Array:
    return np.broadcast_to(np.float32(0) if value is None else value.reshape(()), shape)


@converts("Range")
def count_up(call: Call, start: Array, limit: Array, delta: Array, *, stash_type: Literal[1] = 1) -> Value:
    first, last, step = (float(bound.item()) if is_float(bound) else bound.item() for bound in (start, limit, delta))
    count = max(int(-((first - last) // step)) if not is_float(start) else math.ceil((last - first) / step), 0)
    steps = np.arange(count) if count <= MAX_FOLDED_SIZE else call.context.arange(count)
    return (steps * step + first).astype(start.dtype)


@converts("EyeLike")
def eye_like(call: Call, x: Value, *, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = map(call.context.arange, x.shape)
    return (columns - rows[:, None] == k).astype(tensor_dtype(x.dtype if dtype is None else dtype_of(dtype)))


@converts("RandomUniform", "RandomUniformLike")
def random_uniform(
    call: Call,
    like: Value | None = None,
    *,
    shape: Ints | None = None,
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
) -> Tensor:
    draws = call.context.random((shape or ()) if like is None else like.shape)
    return _typed(draws * (high - low) + low, like, dtype)


@converts("RandomNormal", "RandomNormalLike")
def random_normal(
    call: Call,
    like: Value | None = None,
    *,
    shape: Ints | None = None,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
) -> Tensor:
    radius, turn = (call.context.random((shape or ()) if like is None else like.shape) for _ in range(2))
    return _typed(gl.sqrt(gl.log1p(-radius) * -2) * gl.cos(turn * math.tau) * scale + mean, like, dtype)


@converts("Bernoulli")
def bernoulli(call: Call, x: Tensor, *, dtype: int | None = None) -> Tensor:
    return _typed(call.context.random(x.shape) < x, x, dtype)


def _typed(x: Tensor, like: Value | None, dtype: int | None) -> Tensor:
    return x.astype(tensor_dtype(dtype_of(dtype) if dtype else x.dtype if like is None else like.dtype))

"""Lengths and angles of vectors."""

from __future__ import annotations

import math

from .._frontend.objects import Axes, Tensor, TensorLike, operands
from ._checks import checked_axis, common_dtype, common_shape, widened
from .elementwise import maximum, sqrt, stop_gradient, where
from .shapes import broadcast_to


def vector_norm(x: Tensor, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """`ord` is any power, or ±inf for the largest or smallest magnitude, or 0 for the count of nonzero elements."""
    return _norm(widened("vector_norm", x), axis, keepdims, ord).astype(x.dtype)


def normalize(input: Tensor, p: float = 2.0, axis: Axes = 1, eps: float = 1e-12) -> Tensor:
    x = widened("normalize", input)
    return (x / maximum(_norm(x, axis, True, p), eps)).astype(input.dtype)


def cosine_similarity(x1: TensorLike, x2: TensorLike, axis: int = 1, eps: float = 1e-8) -> Tensor:
    op, given = "cosine_similarity", operands(x1, x2)
    shape = common_shape(op, *given)
    axis, units = checked_axis(op, broadcast_to(given[0], shape), axis), []
    for x in given:
        own = [1] * (len(shape) - x.ndim) + list(x.shape)
        own[axis] = shape[axis]
        units.append(normalize(broadcast_to(widened(op, x), own), 2, axis, eps))
    return (units[0] * units[1]).sum(axis).astype(common_dtype(*given))


def _norm(x: Tensor, axis: Axes, keepdims: bool, power: float) -> Tensor:
    if math.isnan(power):
        raise ValueError("the power of a norm cannot be NaN")
    if power == 2:
        return sqrt((x * x).sum(axis, keepdims))
    if power == 1:
        return abs(x).sum(axis, keepdims)
    if power == 0:
        return where(x == 0, stop_gradient(x), 1).sum(axis, keepdims)
    if math.isinf(power):
        return abs(x).max(axis, keepdims) if power > 0 else abs(x).min(axis, keepdims)
    return (abs(x) ** power).sum(axis, keepdims) ** (1 / power)

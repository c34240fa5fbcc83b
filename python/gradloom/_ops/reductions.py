"""Reductions, and ops along one axis."""

from __future__ import annotations

from collections.abc import Callable

from numpy.typing import DTypeLike

from .. import _core
from .._frontend import Axes, Tensor, axes_list, blames_arguments, call, handle_of, variant


def _in_dtype(dtype: DTypeLike | None, function: Callable[..., _core.Tensor], x: Tensor, *arguments: object) -> Tensor:
    return call(function, x, *arguments) if dtype is None else call(function, x.astype(dtype), *arguments).astype(dtype)


@blames_arguments
def sum(x: Tensor, axis: Axes = None, keepdims: bool = False, *, dtype: DTypeLike | None = None) -> Tensor:
    return _in_dtype(dtype, _core.sum, x, axes_list(axis), keepdims)


@blames_arguments
def prod(x: Tensor, axis: Axes = None, keepdims: bool = False, *, dtype: DTypeLike | None = None) -> Tensor:
    return _in_dtype(dtype, _core.prod, x, axes_list(axis), keepdims)


def _reduction(function: Callable[..., _core.Tensor], x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return call(function, x, axes_list(axis), keepdims)


mean = variant("mean", _reduction, _core.mean)
max = variant("max", _reduction, _core.max)
min = variant("min", _reduction, _core.min)
any = variant("any", _reduction, _core.any)
all = variant("all", _reduction, _core.all)
logsumexp = variant("logsumexp", _reduction, _core.logsumexp)
argmax = variant("argmax", _reduction, _core.argmax)
argmin = variant("argmin", _reduction, _core.argmin)


@blames_arguments
def var(x: Tensor, axis: Axes = None, keepdims: bool = False, correction: float = 0) -> Tensor:
    """Divides by the count minus `correction`."""
    return call(_core.var, x, axes_list(axis), keepdims, correction)


@blames_arguments
def std(x: Tensor, axis: Axes = None, keepdims: bool = False, correction: float = 0) -> Tensor:
    return call(_core.standard_deviation, x, axes_list(axis), keepdims, correction)


@blames_arguments
def cumulative_sum(
    x: Tensor, axis: int | None = None, include_initial: bool = False, *, dtype: DTypeLike | None = None
) -> Tensor:
    if axis is None and len(handle_of(x).shape) > 1:
        raise ValueError(f"cumulative_sum: {x._handle} has several axes, so it needs `axis`")
    axis = 0 if axis is None else axis
    sums = _in_dtype(dtype, _core.cumulative_sum, x, axis)
    if not include_initial:
        return sums
    before = [int(other == axis % x.ndim) for other in range(x.ndim)]
    return call(_core.pad, sums, before, [0] * x.ndim, "constant", 0)


@blames_arguments
def argsort(x: Tensor, axis: int = -1, descending: bool = False) -> Tensor:
    """Stable. NaN is the largest value."""
    return call(_core.argsort, x, axis, descending, None)


@blames_arguments
def sort(x: Tensor, axis: int = -1, descending: bool = False) -> Tensor:
    return call(_core.take_along_axis, x, argsort(x, axis, descending)._handle, axis)


@blames_arguments
def top_k(x: Tensor, k: int, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The values and indices of the `k` largest or smallest elements, in order."""
    indices = call(_core.argsort, x, axis, largest, k)
    return call(_core.take_along_axis, x, indices._handle, axis), indices


topk = top_k

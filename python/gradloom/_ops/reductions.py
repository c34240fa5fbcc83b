"""Reductions, and ops along one axis."""

from __future__ import annotations

from collections.abc import Callable

from numpy.typing import DTypeLike

from .. import _core
from .._frontend.blame import variant
from .._frontend.objects import Axes, Tensor, TensorLike, call, handle_of, operands


def _in_dtype(dtype: DTypeLike | None, function: Callable[..., _core.Tensor], x: Tensor, *arguments: object) -> Tensor:
    return call(function, x, *arguments) if dtype is None else call(function, x.astype(dtype), *arguments).astype(dtype)


def sum(x: Tensor, axis: Axes = None, keepdims: bool = False, *, dtype: DTypeLike | None = None) -> Tensor:
    return _in_dtype(dtype, _core.sum, x, axis, keepdims)


def prod(x: Tensor, axis: Axes = None, keepdims: bool = False, *, dtype: DTypeLike | None = None) -> Tensor:
    return _in_dtype(dtype, _core.prod, x, axis, keepdims)


def _reduction(function: Callable[..., _core.Tensor], x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return call(function, x, axis, keepdims)


mean = variant(_reduction, _core.mean)
max = variant(_reduction, _core.max)
min = variant(_reduction, _core.min)
any = variant(_reduction, _core.any)
all = variant(_reduction, _core.all)
logsumexp = variant(_reduction, _core.logsumexp)
argmax = variant(_reduction, _core.argmax)
argmin = variant(_reduction, _core.argmin)


def var(x: Tensor, axis: Axes = None, keepdims: bool = False, correction: float = 0) -> Tensor:
    """Divides by the count minus `correction`."""
    return call(_core.var, x, axis, keepdims, correction)


def std(x: Tensor, axis: Axes = None, keepdims: bool = False, correction: float = 0) -> Tensor:
    return call(_core.standard_deviation, x, axis, keepdims, correction)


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


def argsort(x: Tensor, axis: int = -1, descending: bool = False) -> Tensor:
    """Stable. NaN is the largest value."""
    return call(_core.argsort, x, axis, descending, None)


def sort(x: Tensor, axis: int = -1, descending: bool = False) -> Tensor:
    return call(_core.take_along_axis, x, argsort(x, axis, descending), axis)


def searchsorted(x1: TensorLike, x2: TensorLike, side: str = "left") -> Tensor:
    """Where each element of `x2` would go in the sorted vector `x1`: before its equals, or after them if "right"."""
    if side not in ("left", "right"):
        raise ValueError(f"searchsorted: side {side!r} is neither 'left' nor 'right'")
    x1, x2 = operands(x1, x2)
    return x1.context._wrap(_core.apply("searchsorted", [x1._handle, x2._handle], {"right": side == "right"})[0])


def top_k(x: Tensor, k: int, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The values and indices of the `k` largest or smallest elements, in order."""
    indices = call(_core.argsort, x, axis, largest, k)
    return call(_core.take_along_axis, x, indices, axis), indices


topk = top_k

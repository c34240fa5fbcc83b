"""Reductions, and ops along one axis."""

from __future__ import annotations

from functools import partial
from typing import Any

from ... import _ops as ops
from ..._frontend import Tensor
from .table import TABLE, Converter, Result, converts, with_an_axis


def _axes(dim: Any) -> Any:
    return None if dim in ([], ()) else dim


def _reduce(
    function: Converter, out: Result, x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    return function(with_an_axis(x if dtype is None else x.astype(out.dtype)), _axes(dim))


def _extreme(reduce: Converter, find: Converter, out: Result, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    """Along an axis, only the element that is found gets the gradient."""
    if not isinstance(dim, int):
        return reduce(x) if dim is None else NotImplemented
    indices = find(x := with_an_axis(x), dim, True)
    return ops.take_along_axis(x, indices, dim), indices


def _spread(
    function: Converter, out: Result, x: Tensor, *others: Any, correction: Any = None, keepdim: bool = False
) -> Any:
    if len(others) > 1 or any(isinstance(other, bool) for other in others):  # The overloads that take `unbiased`.
        return NotImplemented
    return function(
        with_an_axis(x), _axes(others[0]) if others else None, correction=1 if correction is None else correction
    )


def _along(function: Converter, out: Result, x: Tensor, dim: int, *dtype: Any, **options: Any) -> Any:
    return function(with_an_axis(x).astype(out.dtype), dim)


for _name in ("sum", "prod", "mean", "any", "all", "logsumexp", "argmax", "argmin"):
    TABLE[_name] = partial(_reduce, getattr(ops, _name))
TABLE.update(
    amax=partial(_reduce, ops.max),
    amin=partial(_reduce, ops.min),
    max=partial(_extreme, ops.max, ops.argmax),
    min=partial(_extreme, ops.min, ops.argmin),
    var=partial(_spread, ops.var),
    std=partial(_spread, ops.std),
    cumsum=partial(_along, ops.cumulative_sum),
    _softmax=partial(_along, ops.softmax),
    _log_softmax=partial(_along, ops.log_softmax),
)


@converts("var_mean")
def _var_mean(out: Result, x: Tensor, *others: Any, **options: Any) -> Any:
    if (variance := TABLE["var"](out, x, *others, **options)) is NotImplemented:
        return NotImplemented
    return variance, TABLE["mean"](out, x, *others)


@converts("linalg_vector_norm")
def _norm(out: Result, x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return ops.vector_norm(with_an_axis(x).astype(out.dtype), _axes(dim), ord=ord)


@converts("sort")
def _sort(out: Result, x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    indices = ops.argsort(x := with_an_axis(x), dim, descending)
    return ops.take_along_axis(x, indices, dim), indices


@converts("topk")
def _topk(out: Result, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return ops.top_k(with_an_axis(x), k, dim, largest)

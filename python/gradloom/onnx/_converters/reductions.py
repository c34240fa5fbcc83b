"""Reductions, running totals and sorting."""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

import gradloom as gl

from ..._frontend import Tensor
from .._values import Value, is_float
from .registry import Call, Ints, along, axis_of, converts


def _mean(total: Tensor, count: int) -> Tensor:
    """Integers round toward zero."""
    return total / count if is_float(total) else gl.sign(total) * (abs(total) // count)


def _extreme(x: Tensor, axes: Ints, largest: bool) -> Tensor:
    if all(x.shape[axis] for axis in axes):
        return (gl.max if largest else gl.min)(x, axes, True)
    limits: tuple[float, float] = (-math.inf, math.inf) if is_float(x) else (False, True)
    if x.dtype.kind in "iu":
        limits = int(np.iinfo(x.dtype).min), int(np.iinfo(x.dtype).max)
    return gl.full_like(x.sum(axes, True), limits[not largest], x.dtype)


_REDUCTIONS: dict[str, Callable[[Tensor, Ints], Tensor]] = {
    "ReduceL1": lambda x, axes: abs(x).sum(axes, True),
    "ReduceL2": lambda x, axes: gl.sqrt((x * x).sum(axes, True)),
    "ReduceLogSum": lambda x, axes: gl.log(x.sum(axes, True)),
    "ReduceLogSumExp": lambda x, axes: gl.logsumexp(x, axes, True),
    "ReduceMax": lambda x, axes: _extreme(x, axes, True),
    "ReduceMean": lambda x, axes: _mean(x.sum(axes, True), math.prod(x.shape[axis] for axis in axes)),
    "ReduceMin": lambda x, axes: _extreme(x, axes, False),
    "ReduceProd": lambda x, axes: gl.prod(x, axes, True),
    "ReduceSum": lambda x, axes: x.sum(axes, True),
    "ReduceSumSquare": lambda x, axes: (x * x).sum(axes, True),
}
_FOLDED: dict[str, Callable[..., Any]] = {"ReduceProd": np.prod, "ReduceSum": np.sum}


@converts(*_REDUCTIONS)
def reduce(call: Call, x: Value, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
    chosen = sorted({axis_of(x, axis) for axis in axes or ([] if noop_with_empty_axes else range(x.ndim))})
    if isinstance(x, np.ndarray) and call.node.op in _FOLDED:
        return _FOLDED[call.node.op](x, tuple(chosen), x.dtype, keepdims=bool(keepdims))
    wide = call.tensor(x).astype("float32" if is_float(x) else x.dtype)
    result = _REDUCTIONS[call.node.op](wide, chosen).astype(x.dtype)
    return result if keepdims else gl.squeeze(result, chosen)


@converts("ArgMax", "ArgMin")
def arg_extreme(call: Call, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    find = gl.argmax if call.node.op == "ArgMax" else gl.argmin
    if select_last_index:
        return x.shape[axis] - 1 - find(gl.flip(x, axis), axis, bool(keepdims))
    return find(x, axis, bool(keepdims))


# Sorted is one of the orders that sorted=0 allows.
@converts("TopK")
def top_k(x: Tensor, k: int, *, axis: int = -1, largest: int = 1, sorted: Literal[0, 1] = 1) -> tuple[Tensor, Tensor]:
    return gl.top_k(x, k, axis, bool(largest))


def _delayed(x: Tensor, axis: int, steps: int, fill: int) -> Tensor:
    return gl.pad(x, [(steps, -steps) if other == axis else (0, 0) for other in range(x.ndim)], constant_values=fill)


@converts("CumSum", "CumProd")
def cumulative(call: Call, x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    axis, is_product = axis_of(x, axis), call.node.op == "CumProd"
    y = along(x, axis, slice(None, None, -1 if reverse else 1)).astype("float32" if is_float(x) else x.dtype)
    if exclusive:
        y = _delayed(y, axis, 1, int(is_product))
    if is_product:  # Each round doubles the span of the partial products.
        for power in range(max(x.shape[axis] - 1, 0).bit_length()):
            y = y * _delayed(y, axis, 2**power, 1)
    else:
        y = gl.cumulative_sum(y, axis)
    return gl.astype(gl.flip(y, axis) if reverse else y, x.dtype)

"""Reductions, running totals and sorting."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from ... import _ops as gl
from ..._arrays import Array
from ..._frontend import Tensor
from .._values import Typed, in_carrier, integer_range, is_float, wrapped
from .registry import Call, Ints, Wide, axis_of, converts, widened


def _mean(x: Tensor, axes: Ints) -> Tensor:
    if is_float(x):
        return x.mean(axes, True)
    total = x.sum(axes, True)
    return gl.sign(total) * (abs(total) // math.prod(x.shape[axis] for axis in axes))  # Toward zero.


def _log_sum(x: Tensor, axes: Ints) -> Tensor:
    total, count = x.sum(axes, True), max(math.prod(x.shape[axis] for axis in axes), 1)
    return gl.where(total == math.inf, gl.log(x.mean(axes, True)) + math.log(count), gl.log(total))


def _exponent(x: Tensor) -> Tensor:
    """log2 of the magnitude, with no gradient. It is 0 for zero and infinity, which no scale changes."""
    logs = gl.log(abs(gl.stop_gradient(x))) * math.log2(math.e)
    return gl.where(gl.isfinite(logs), logs, 0)


def scaled_norm(x: Tensor, axes: Ints, p: int) -> tuple[Tensor, Tensor]:
    """A p-norm as a multiple of a power of two, and that unit, in which no power overflows. Zeros get no gradient."""
    sizes = abs(x.astype("float32"))
    unit = 2 ** gl.clip(gl.round(_exponent(_extreme(sizes, axes, True))), -125, 125)
    total = ((sizes / unit) ** p).sum(axes, True)
    return gl.where(total == 0, 0, total ** (1 / p)), unit


def norm(x: Tensor, axes: Ints, p: int = 2) -> Tensor:
    return gl.multiply(*scaled_norm(x, axes, p))


def _extreme(x: Tensor, axes: Ints, largest: bool) -> Tensor:
    if all(x.shape[axis] for axis in axes):
        return (gl.max if largest else gl.min)(x, axes, True)
    limits: tuple[float, float] = (-math.inf, math.inf) if is_float(x) else (False, True)
    if x.dtype.kind in "iu":
        limits = int(np.iinfo(x.dtype).min), int(np.iinfo(x.dtype).max)
    return gl.full_like(x.sum(axes, True), limits[not largest], x.dtype)


_REDUCTIONS: dict[str, Callable[[Tensor, Ints], Tensor]] = {
    "ReduceL1": lambda x, axes: abs(x).sum(axes, True),
    "ReduceL2": norm,
    "ReduceLogSum": _log_sum,
    "ReduceLogSumExp": lambda x, axes: gl.logsumexp(x, axes, True),
    "ReduceMax": lambda x, axes: _extreme(x, axes, True),
    "ReduceMean": _mean,
    "ReduceMin": lambda x, axes: _extreme(x, axes, False),
    "ReduceProd": lambda x, axes: gl.prod(x, axes, True),
    "ReduceSum": lambda x, axes: x.sum(axes, True),
    "ReduceSumSquare": lambda x, axes: (x * x).sum(axes, True),
}
_FOLDED: dict[str, Callable[..., Array]] = {"ReduceProd": np.prod, "ReduceSum": np.sum}


@converts("TopK")
def top_k(x: Tensor, k: int, *, axis: int = -1, largest: int = 1, sorted: Literal[0, 1] = 1) -> tuple[Tensor, Tensor]:
    return gl.top_k(x, k, axis, bool(largest))


@converts(*_REDUCTIONS)
def reduce(
    call: Call, data: Typed, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Typed:
    x = in_carrier(data)
    chosen = sorted({axis_of(x, axis) for axis in axes or ([] if noop_with_empty_axes else range(x.ndim))})
    if isinstance(x, np.ndarray) and call.node.op in _FOLDED:
        return _FOLDED[call.node.op](widened(x), tuple(chosen), keepdims=bool(keepdims)).astype(data.dtype)
    result = _REDUCTIONS[call.node.op](widened(call.tensor(x)), chosen).astype(x.dtype)
    if not x.size and x.dtype != data.dtype:  # The extremes of nothing are the ends of the narrow range.
        result = gl.clip(result, *integer_range(data.dtype))
    return wrapped(result if keepdims else gl.squeeze(result, chosen), data.dtype)


@converts("ArgMax", "ArgMin")
def arg_extreme(call: Call, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    find = gl.argmax if call.node.op == "ArgMax" else gl.argmin
    if select_last_index:
        return x.shape[axis] - 1 - find(gl.flip(x, axis), axis, bool(keepdims))
    return find(x, axis, bool(keepdims))


def _delayed(x: Tensor, axis: int, steps: int, fill: int) -> Tensor:
    return gl.pad(x, [(steps, -steps) if other == axis else (0, 0) for other in range(x.ndim)], constant_values=fill)


def _shifted(x: Tensor, exponent: Tensor) -> Tensor:
    """x * 2**exponent, in two steps that float32 holds."""
    half = gl.floor(exponent / 2)
    return x * 2 ** gl.clip(half, -126, 127) * 2 ** gl.clip(exponent - half, -126, 127)


def _running_product(x: Tensor, axis: int) -> Tensor:
    """Each round doubles the span of the partial products. Floats are first scaled so that all of those lie near 1."""
    exponents = gl.round(gl.cumulative_sum(_exponent(x), axis)) if is_float(x) else None
    y = x if exponents is None else _shifted(x, _delayed(exponents, axis, 1, 0) - exponents)
    for power in range(max(x.shape[axis] - 1, 0).bit_length()):
        y = y * _delayed(y, axis, 2**power, 1)
    return y if exponents is None else _shifted(y, exponents)


@converts("CumSum", "CumProd")
def cumulative(call: Call, x: Wide, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    axis, is_product = axis_of(x, axis), call.node.op == "CumProd"
    y = gl.flip(x, axis) if reverse else x
    y = _delayed(y, axis, int(bool(exclusive)), int(is_product))
    y = _running_product(y, axis) if is_product else gl.cumulative_sum(y, axis)
    return gl.flip(y, axis) if reverse else y

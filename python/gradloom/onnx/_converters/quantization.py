"""Linear quantization. Tensors can be uint8 or int32; stored weights can be any integer type."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ... import _ops as gl
from ..._frontend import Tensor
from .._values import UnsupportedError, Value, chosen_dtype
from .registry import Call, Fixed, along, axis_of, converts
from .windows import Window, conv

Zero = Value | None

_EXACT_TERMS = 2**24 // 255**2


class Blocks(NamedTuple):
    """Where the scales and zero points lie."""

    axis: int = 1
    block_size: int = 0


def _widened(call: Call, x: Value) -> Tensor:
    if "int" not in x.dtype.name:
        raise UnsupportedError(f"dtype {x.dtype.name} is not supported")
    return call.tensor(x if x.dtype == np.uint8 else x.astype("int32")).astype("int32")


def _spread(factors: Tensor, x: Value, axis: int, block_size: int = 0) -> Tensor:
    """Scales or zero points, given per tensor, per axis or per block, shaped to broadcast over `x`."""
    if factors.size == 1:
        return factors.reshape(())
    if block_size:
        return gl.astype(along(gl.repeat(factors, block_size, axis), axis, slice(x.shape[axis])), factors.dtype)
    return factors.reshape(-1, [1] * (x.ndim - 1 - axis_of(x, axis))) if factors.ndim == 1 else factors


@converts("DequantizeLinear")
def dequantize(
    call: Call, x: Value, scale: Fixed, zero: Value | None = None, *, blocks: Blocks, output_dtype: int = 0
) -> Tensor:
    y = _centered(call, x, zero, *blocks) * _spread(scale, x, *blocks)
    return y.astype(chosen_dtype(output_dtype, scale.dtype))


@converts("QuantizeLinear")
def quantize(
    x: Tensor, scale: Fixed, zero: Tensor | None = None, *, blocks: Blocks, output_dtype: int = 0, precision: int = 0
) -> Tensor:
    dtype = chosen_dtype(output_dtype, np.dtype("uint8") if zero is None else zero.dtype)
    working = chosen_dtype(precision, scale.dtype)
    levels = gl.round(x.astype(working) / _spread(scale, x, *blocks).astype(working)).astype("float32")
    if zero is not None:
        levels = levels + _spread(zero, x, *blocks)
    return gl.clip(levels, float(np.iinfo(dtype).min), float(np.iinfo(dtype).max)).astype(dtype)


def _centered(call: Call, x: Value, zero: Value | None, axis: int, block_size: int = 0) -> Tensor:
    """The levels less their zero points, as float32."""
    offsets = 0 if zero is None else _spread(_widened(call, zero), x, axis, block_size)
    return (_widened(call, x) - offsets).astype("float32")


def _exact_sum(count: int, terms_each: int, product: Callable[[slice], Tensor]) -> Tensor:
    """Adds up `product` over parts of an axis that are short enough for float32 to hold their sums exactly."""
    step = _EXACT_TERMS // terms_each
    if not step:
        raise UnsupportedError(f"an integer kernel of more than {_EXACT_TERMS} taps is not supported")
    parts = [gl.round(product(slice(start, start + step))).astype("int32") for start in range(0, max(count, 1), step)]
    return sum(parts[1:], parts[0])


def _requantized(x: Tensor, zero: Tensor) -> Tensor:
    return gl.clip(gl.round(x) + zero, 0, 255).astype(zero.dtype)


@converts("MatMulInteger")
def integer_matmul(call: Call, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Tensor:
    left, right = _centered(call, a, a_zero, -2), _centered(call, b, b_zero, -1)
    return _exact_sum(a.shape[-1], 1, lambda part: left[..., part] @ along(right, max(b.ndim - 2, 0), part))


@converts("QLinearMatMul")
def quantized_matmul(
    call: Call,
    a: Value,
    a_scale: Fixed,
    a_zero: Value,
    b: Value,
    b_scale: Fixed,
    b_zero: Value,
    scale: Fixed,
    zero: Tensor,
) -> Tensor:
    factor = _spread(a_scale, a, -2).astype("float32") * b_scale / scale
    return _requantized(integer_matmul(call, a, b, a_zero, b_zero) * factor, zero)


@converts("ConvInteger")
def integer_conv(
    call: Call, x: Value, w: Value, x_zero: Zero = None, w_zero: Zero = None, *, window: Window, group: int = 1
) -> Tensor:
    images, filters = _centered(call, x, x_zero, 1), _centered(call, w, w_zero, 0)
    groups = images.reshape(len(images), -1, w.shape[1], x.shape[2:])
    convolve = partial(conv, window=window, group=group)
    taps = math.prod(w.shape[2:])
    return _exact_sum(w.shape[1], taps, lambda part: convolve(gl.flatten(groups[:, :, part], 1, 2), filters[:, part]))


@converts("QLinearConv")
def quantized_conv(
    call: Call,
    x: Value,
    x_scale: Fixed,
    x_zero: Value,
    weight: Value,
    weight_scale: Fixed,
    weight_zero: Value,
    scale: Fixed,
    zero: Tensor,
    bias: Tensor | None = None,
    *,
    window: Window,
    group: int = 1,
) -> Tensor:
    y = integer_conv(call, x, weight, x_zero, weight_zero, window=window, group=group)
    y = y if bias is None else y + _spread(bias, y, 1)
    return _requantized(y * _spread(x_scale * weight_scale / scale, y, 1), zero)

"""Linear quantization. Tensors can be uint8 or int32; stored weights can be any integer type."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from ... import _ops as gl
from ..._frontend import Tensor
from .._program import Node
from .._values import DType, UnsupportedError, Value, dtype_of, tensor_dtype
from .registry import Call, Converter, Fixed, along, axis_of, converts
from .windows import conv

_EXACT_TERMS = 2**24 // 255**2


def _widened(call: Call, x: Value) -> Tensor:
    if "int" not in x.dtype.name:
        raise UnsupportedError(f"dtype {x.dtype.name} is not supported")
    return call.tensor(x if x.dtype == np.uint8 else x.astype("int32")).astype("int32")


def _spread(factors: Tensor, x: Value, axis: int, block_size: int) -> Tensor:
    """Scales or zero points, given per tensor, per axis or per block, shaped to broadcast over `x`."""
    if factors.size == 1:
        return factors.reshape(())
    if block_size:
        return gl.astype(along(gl.repeat(factors, block_size, axis), axis, slice(x.shape[axis])), factors.dtype)
    return factors.reshape(-1, [1] * (x.ndim - 1 - axis_of(x, axis)))


def _chosen(element_type: int, fallback: DType) -> DType:
    return tensor_dtype(dtype_of(element_type) if element_type else fallback)


@converts("DequantizeLinear")
def dequantize(
    call: Call,
    x: Value,
    scale: Fixed,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    levels = _widened(call, x)
    if zero is not None:
        levels = levels - _spread(_widened(call, zero), x, axis, block_size)
    y = levels.astype("float32") * _spread(scale, x, axis, block_size)
    return y.astype(_chosen(output_dtype, scale.dtype))


# `saturate` concerns only float8, which is refused.
@converts("QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Fixed,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: Literal[0, 1] = 1,
) -> Tensor:
    dtype = _chosen(output_dtype, np.dtype("uint8") if zero is None else zero.dtype)
    working = _chosen(precision, scale.dtype)
    levels = gl.round(x.astype(working) / _spread(scale, x, axis, block_size).astype(working)).astype("float32")
    if zero is not None:
        levels = levels + _spread(zero, x, axis, block_size)
    return gl.clip(levels, float(np.iinfo(dtype).min), float(np.iinfo(dtype).max)).astype(dtype)


def _centered(call: Call, x: Value, zero: Value | None, axis: int) -> Tensor:
    """The levels less their zero points, as float32. A vector of zero points lies along `axis`."""
    levels = _widened(call, x)
    if zero is not None:
        levels = levels - (_spread(_widened(call, zero), x, axis, 0) if zero.ndim < 2 else _widened(call, zero))
    return levels.astype("float32")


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
    row_scale = _spread(a_scale, a, -2, 0) if a_scale.ndim == 1 else a_scale
    factor = row_scale.astype("float32") * b_scale / scale
    return _requantized(integer_matmul(call, a, b, a_zero, b_zero) * factor, zero)


def _window_problems(node: Node) -> Iterator[str]:
    """The attributes go to `conv`."""
    return Converter(conv).problems(replace(node, inputs=[]))


@converts("ConvInteger", check=_window_problems)
def integer_conv(
    call: Call, x: Value, weight: Value, x_zero: Value | None = None, weight_zero: Value | None = None, **window: Any
) -> Tensor:
    images, filters = _centered(call, x, x_zero, 1), _centered(call, weight, weight_zero, 0)
    groups = images.reshape(len(images), -1, weight.shape[1], x.shape[2:])
    return _exact_sum(
        weight.shape[1],
        math.prod(weight.shape[2:]),
        lambda part: conv(gl.flatten(groups[:, :, part], 1, 2), filters[:, part], **window),
    )


@converts("QLinearConv", check=_window_problems)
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
    **window: Any,
) -> Tensor:
    y = integer_conv(call, x, weight, x_zero, weight_zero, **window)
    y = y if bias is None else y + _spread(bias, y, 1, 0)
    return _requantized(y * _spread(x_scale * weight_scale / scale, y, 1, 0), zero)

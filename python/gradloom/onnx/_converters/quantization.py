"""Linear quantization. Tensors can be uint8 or int32; stored weights can be any integer type."""

from typing import Literal

import numpy as np

import gradloom as gl

from ..._tensor import Tensor
from .._values import DType, UnsupportedError, Value, dtype_of, tensor_dtype
from .registry import Call, Fixed, along, axis_of, converts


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


@converts("MatMulInteger")
def integer_matmul(call: Call, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Tensor:
    left, right = _widened(call, a), _widened(call, b)
    if a_zero is not None:
        left = left - _widened(call, a_zero.reshape(-1, 1) if a_zero.ndim == 1 and a_zero.size > 1 else a_zero)
    return left @ (right if b_zero is None else right - _widened(call, b_zero))

"""Linear quantization, to integers of any width and to small floats."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ... import _ops as gl
from ..._frontend import Tensor
from .._values import Typed, UnsupportedError, Value, chosen_dtype, dtype_of
from .casts import saturated
from .registry import Call, Fixed, along, axis_of, converts, formulas
from .windows import Window, conv

Zero = Value | None

_EXACT_TERMS = 2**24 // 255**2


class Blocks(NamedTuple):
    """Where the scales and zero points lie."""

    axis: int = 1
    block_size: int = 0


def _spread(factors: Tensor, x: Value, axis: int, block_size: int = 0) -> Tensor:
    """Scales or zero points, given per tensor, per axis or per block, shaped to broadcast over `x`."""
    if factors.size == 1:
        return factors.reshape(())
    if block_size:
        return gl.astype(along(gl.repeat(factors, block_size, axis), axis, slice(x.shape[axis])), factors.dtype)
    return factors.reshape(-1, [1] * (x.ndim - 1 - axis_of(x, axis))) if factors.ndim == 1 else factors


@converts("DequantizeLinear")
def dequantize(call: Call, x: Value, scale: Fixed, zero: Zero = None, *, blocks: Blocks, output_dtype: int = 0) -> Any:
    y = _centered(call, x, zero, *blocks) * _spread(scale, x, *blocks)
    return y.astype(chosen_dtype(output_dtype, scale.dtype))


@converts("QuantizeLinear")
def quantize(
    call: Call,
    x: Tensor,
    scale: Fixed,
    zero: Typed | None = None,
    *,
    blocks: Blocks,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Typed:
    dtype = dtype_of(output_dtype) if output_dtype else np.dtype("uint8") if zero is None else zero.dtype
    working = chosen_dtype(precision, scale.dtype)
    levels = (x.astype(working) / _spread(scale, x, *blocks).astype(working)).astype("float32")
    levels = gl.round(levels) if "int" in dtype.name else levels
    if zero is not None:
        levels = levels + _spread(call.tensor(zero), x, *blocks)
    return saturated(call, levels, dtype, bool(saturate))


def _centered(call: Call, x: Value, zero: Value | None, axis: int, block_size: int = 0) -> Tensor:
    """The levels less their zero points, as float32."""
    levels = call.tensor(x)
    levels = levels.astype("int32") if levels.dtype == np.uint8 else levels
    return (levels if zero is None else levels - _spread(call.tensor(zero), x, axis, block_size)).astype("float32")


def _exact_sum(count: int, terms_each: int, product: Callable[[slice], Tensor]) -> Tensor:
    """Adds up `product` over parts of an axis that are short enough for float32 to hold their sums exactly."""
    step = _EXACT_TERMS // terms_each
    if not step:
        raise UnsupportedError(f"an integer kernel of more than {_EXACT_TERMS} taps is not supported")
    parts = [gl.round(product(slice(start, start + step))).astype("int32") for start in range(0, max(count, 1), step)]
    return sum(parts[1:], parts[0])


@converts("MatMulInteger")
def integer_matmul(call: Call, a: Value, b: Value, a_zero: Zero = None, b_zero: Zero = None) -> Tensor:
    left, right = _centered(call, a, a_zero, -2), _centered(call, b, b_zero, -1)
    return _exact_sum(a.shape[-1], 1, lambda part: left[..., part] @ along(right, max(b.ndim - 2, 0), part))


@converts("ConvInteger")
def integer_conv(call: Call, x: Value, w: Value, x_zero: Zero = None, w_zero: Zero = None, *, window: Window) -> Tensor:
    images, filters = _centered(call, x, x_zero, 1), _centered(call, w, w_zero, 0)
    groups, taps = images.reshape(len(images), -1, w.shape[1], x.shape[2:]), math.prod(w.shape[2:])
    return _exact_sum(
        w.shape[1], taps, lambda part: conv(gl.flatten(groups[:, :, part], 1, 2), filters[:, part], window=window)
    )


def requantized_product(call: Call, *inputs: Any, window: Window) -> Typed:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    if call.node.op == "QLinearMatMul":
        y = integer_matmul(call, x, w, x_zero, w_zero)
        factor = _spread(x_scale, x, -2).astype("float32") * w_scale / scale
    else:
        y = integer_conv(call, x, w, x_zero, w_zero, window=window)
        y, factor = y + _spread(bias[0], y, 1) if bias else y, _spread(x_scale * w_scale / scale, y, 1)
    return saturated(call, gl.round(y * factor) + call.tensor(zero), zero.dtype)


formulas(
    *(Value, Fixed, Value) * 2, Fixed, Typed, Tensor, QLinearConv=requantized_product, QLinearMatMul=requantized_product
)

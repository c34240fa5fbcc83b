"""Changes of dtype. On known values they fold with NumPy."""

import math

import numpy as np

from ... import _ops as gl
from ..._frontend import Tensor
from .._program import Node
from .._values import (
    CARRIERS,
    DType,
    NeedsStages,
    Typed,
    carrier_of,
    carrying,
    dtype_of,
    fits_a_tensor,
    in_carrier,
    integer_range,
    is_float,
    name_of,
    wrapped,
)
from .registry import Call, converts

# Shape arithmetic may pass through these, though no tensor holds them.
_NUMPY_DTYPES = ("float64", "uint64")
_PACKED_INTEGERS = ("int2", "uint2", "int4", "uint4")
_SATURATING_INFINITY_OPSET = 24  # Before it, an infinity becomes NaN in the floats without a negative zero.


def _cast_problem(node: Node) -> str | None:
    dtype = dtype_of(node.attributes["to"])
    return None if fits_a_tensor(dtype) or dtype.name in _NUMPY_DTYPES else f"dtype {name_of(dtype)} (in Cast)"


@converts("Cast", check=_cast_problem)
@converts("CastLike")
def cast(call: Call, x: Typed, like: Typed | None = None, *, to: int = 0, saturate: int = 1) -> Typed:
    dtype = dtype_of(to) if like is None else like.dtype
    if dtype.name in _NUMPY_DTYPES:
        try:
            return in_carrier(call.readings.read(x)).astype(dtype)
        except NeedsStages:
            raise NeedsStages(f"dtype {dtype.name} is not supported, other than in shape arithmetic") from None
    value = in_carrier(x)
    if CARRIERS.get(dtype.name) == "float32":
        return saturated(call, call.tensor(value.astype("float32")), dtype, bool(saturate))
    if is_float(value) and dtype.name in _PACKED_INTEGERS:
        # ONNX leaves a float outside the range undefined. NumPy makes it 0 in these dtypes.
        (low, high), (xp, (number,)) = integer_range(dtype), call.alike(value)
        value = xp.where((number > low - 1) & (number < high + 1), number, 0)
    return wrapped(value.astype(carrier_of(dtype)), dtype)


def saturated(call: Call, x: Tensor, dtype: DType, stays_finite: bool = True) -> Typed:
    """The nearest value that an integer type or a small float has. For the first, `x` must be whole."""
    if "int" in dtype.name:
        return carrying(gl.clip(x, *map(float, integer_range(dtype))).astype(carrier_of(dtype)), dtype)
    if CARRIERS.get(dtype.name) != "float32" or not is_float(x):
        raise TypeError(f"cannot quantize to {name_of(dtype)}")
    # The codes without a sign rise with their values, so an even place in this table is an even mantissa.
    sizes = np.arange(8 if dtype.name.startswith("float4") else 128, dtype=np.uint8).view(dtype).astype(np.float32)
    sizes = sizes[np.isfinite(sizes)]
    beyond = 2 * sizes[-1] - sizes[-2]
    borders = (sizes + np.append(sizes[1:], beyond)) / 2
    table = np.append(sizes, sizes[-1] if stays_finite else np.array(beyond).astype(dtype).astype(np.float32))
    below, above = (gl.searchsorted(borders, abs(x), side) for side in ("left", "right"))
    size = gl.take(table, gl.where(below % 2 == 0, below, above))
    is_nan = gl.isnan(x)
    if dtype.name.endswith("uz") and call.node.opset < _SATURATING_INFINITY_OPSET:
        is_nan = is_nan | gl.isinf(x)
    nan = float(np.array(math.nan).astype(dtype))  # Not every small float has one.
    return carrying(gl.where(is_nan, nan, gl.where((x < 0) | (1 / x < 0), -size, size)), dtype)

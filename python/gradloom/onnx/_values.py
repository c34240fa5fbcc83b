"""What flows through an imported model: tensors, and small NumPy arrays for what is known while the graph is built."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper

from .._arrays import Array
from .._frontend import Context, Tensor

DType = np.dtype[Any]

FLOAT_DTYPES = ("float32", "float16", "bfloat16")
TENSOR_DTYPES = (*FLOAT_DTYPES, "int64", "int32", "uint8", "bool")
# Dtypes that tensors lack, and the one that holds all the values of each.
CARRIERS = {
    **dict.fromkeys(("int2", "uint2", "int4", "uint4", "int8", "int16", "uint16"), "int32"),
    **dict.fromkeys(("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float4_e2m1fn"), "float32"),
    "uint32": "int64",
}
# Shape arithmetic stays in NumPy. Anything larger than this is data, and is left to the graph.
MAX_FOLDED_SIZE = 1024


class UnsupportedError(ValueError, NotImplementedError):
    """A valid model uses something that gradloom cannot express, or a graph something that ONNX cannot."""


class NeedsStages(UnsupportedError):
    """One graph cannot hold a node, but `Model.run` can get past it with the values of the node's inputs."""


@dataclass(frozen=True, eq=False)
class Carried:
    """Values of one of the dtypes in `CARRIERS`, in a tensor of the wider dtype."""

    tensor: Tensor
    dtype: DType

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    @property
    def ndim(self) -> int:
        return self.tensor.ndim

    @property
    def size(self) -> int:
        return self.tensor.size


Value = Tensor | Array
# A value with the dtype that the file gives it.
Typed = Tensor | Array | Carried


def dtype_of(element_type: int) -> DType:
    if element_type == TensorProto.UNDEFINED or element_type not in TensorProto.DataType.values():
        raise ValueError(f"{element_type} is not an ONNX element type")
    return np.dtype(helper.tensor_dtype_to_np_dtype(element_type))


def name_of(dtype: DType) -> str:
    return "string" if dtype.kind == "O" else dtype.name


def fits_a_tensor(dtype: DType) -> bool:
    return dtype.name in TENSOR_DTYPES or dtype.name in CARRIERS


def carrier_of(dtype: DType) -> DType:
    return np.dtype(CARRIERS[dtype.name]) if dtype.name in CARRIERS else tensor_dtype(dtype)


def tensor_dtype(dtype: DType) -> DType:
    if dtype.name not in TENSOR_DTYPES:
        raise UnsupportedError(f"dtype {name_of(dtype)} is not supported")
    return dtype


def chosen_dtype(element_type: int, fallback: DType) -> DType:
    return tensor_dtype(dtype_of(element_type) if element_type else fallback)


def is_float(value: Value) -> bool:
    return value.dtype.name in (*FLOAT_DTYPES, "float64")


def integer_range(dtype: DType) -> tuple[int, int]:
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call, unused-ignore]
    return int(limits.min), int(limits.max)


def each(function: Callable[[Any], Any], value: Any) -> Any:
    """`function` of a value, of each item of a sequence, or of nothing in an empty optional."""
    if isinstance(value, list):
        return [function(item) for item in value]
    return None if value is None else function(value)


def in_carrier(value: Typed) -> Value:
    if isinstance(value, Carried):
        return value.tensor
    return value.astype(CARRIERS[value.dtype.name]) if value.dtype.name in CARRIERS else value


def carrying(tensor: Tensor, dtype: DType) -> Tensor | Carried:
    """`tensor` holds only values that `dtype` has."""
    return tensor if tensor.dtype == dtype else Carried(tensor, dtype)


def wrapped(value: Value, dtype: DType) -> Typed:
    """From the carrier back to `dtype`. Integers that have left its range wrap around."""
    if not isinstance(value, Tensor):
        return np.asarray(value).astype(dtype, copy=False)
    if value.dtype != dtype and not is_float(value):
        low, high = integer_range(dtype)
        value = ((value - low) & (high - low)) + low
    return carrying(value, dtype)


def as_tensor(context: Context, value: Typed) -> Tensor:
    if isinstance(held := in_carrier(value), Tensor):
        return held
    dtype = tensor_dtype(held.dtype)
    if held.size == 1 or (held.size and not any(held.strides)):  # A literal, which the passes can see through.
        number = held.flat[0]
        return context.full(held.shape, float(number) if is_float(held) else number.item(), dtype)
    return context.constant(held)


def as_array(value: Typed) -> Array:
    """What the value is now."""
    return value.tensor.numpy().astype(value.dtype) if isinstance(value, Carried) else np.asarray(value)


def settled(context: Context, value: Typed) -> Typed:
    """Moves a large array into the context."""
    if not isinstance(value, np.ndarray) or value.size <= MAX_FOLDED_SIZE or not fits_a_tensor(value.dtype):
        return value
    if value.dtype.itemsize == 1 and CARRIERS.get(value.dtype.name) == "int32":  # Weights keep to a byte each.
        low = integer_range(value.dtype)[0]
        levels = context.constant((value.astype(np.int16) - low).astype(np.uint8))
        return Carried(levels.astype("int32") + low, value.dtype)
    return carrying(as_tensor(context, value), value.dtype)

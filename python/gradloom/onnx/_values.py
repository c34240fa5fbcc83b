"""What flows through an imported model: tensors, and small NumPy arrays for what is known while the graph is built."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper

from .. import _core
from .._arrays import Array
from .._frontend import Context, Tensor

Value = Tensor | Array
DType = np.dtype[Any]

FLOAT_DTYPES = ("float32", "float16", "bfloat16")
TENSOR_DTYPES = (*FLOAT_DTYPES, "int64", "int32", "uint8", "bool")
# Shape arithmetic stays in NumPy. Anything larger than this is data, and is left to the graph.
MAX_FOLDED_SIZE = 1024


class UnsupportedError(ValueError, NotImplementedError):
    """A valid model uses something that gradloom cannot express, or a graph something that ONNX cannot."""


def dtype_of(element_type: int) -> DType:
    if element_type == TensorProto.UNDEFINED or element_type not in TensorProto.DataType.values():
        raise ValueError(f"{element_type} is not an ONNX element type")
    return np.dtype(helper.tensor_dtype_to_np_dtype(element_type))


def name_of(dtype: DType) -> str:
    return "string" if dtype.kind == "O" else dtype.name


def tensor_dtype(dtype: DType) -> DType:
    if dtype.name not in TENSOR_DTYPES:
        raise UnsupportedError(f"dtype {name_of(dtype)} is not supported")
    return dtype


def chosen_dtype(element_type: int, fallback: DType) -> DType:
    return tensor_dtype(dtype_of(element_type) if element_type else fallback)


def is_float(value: Value) -> bool:
    return value.dtype.name in (*FLOAT_DTYPES, "float64")


def as_tensor(context: Context, value: Value) -> Tensor:
    if isinstance(value, Tensor):
        return value
    dtype = tensor_dtype(value.dtype)
    if value.size == 1 or (value.size and not any(value.strides)):  # A literal, which the passes can see through.
        number = value.flat[0]
        return context.full(value.shape, float(number) if is_float(value) else number.item(), dtype)
    return context.constant(value)


def settled(context: Context, value: Value) -> Value:
    """Moves a large array into the context."""
    is_data = value.size > MAX_FOLDED_SIZE and value.dtype.name in TENSOR_DTYPES
    return as_tensor(context, value) if is_data else value


def varying_source(value: Value) -> Any:
    """A node that may give `value` another value on each run, or None."""
    nodes = _core.topological_order([value._handle]) if isinstance(value, Tensor) else []
    return next((node for node in nodes if node.op in ("input", "random", "host_call")), None)


def known(value: Value) -> Array:
    if (source := varying_source(value)) is not None:
        raise UnsupportedError(
            f"a shape or setting depends on the values in {source}, and it must be known when the graph is built;"
            " pass that input as a NumPy array"
        )
    return np.asarray(value)

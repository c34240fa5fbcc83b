"""Reading an ONNX file without trusting it. No size in the file is allocated before the file is seen to hold it."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import AttributeProto, ModelProto, TensorProto, numpy_helper

from .._arrays import Array
from .._files import check_is_model
from ._values import dtype_of

_LOOKALIKES = {
    b"GGUF": "a GGUF file, not an ONNX model; read it with gl.load",
    b"PK\x03\x04": "a ZIP archive, such as a PyTorch checkpoint, not an ONNX model",
    b"\x80": "a pickle, not an ONNX model; pickles are never loaded",
}
# Element types that are packed several to a byte.
_BITS = {"UINT4": 4, "INT4": 4, "FLOAT4E2M1": 4, "UINT2": 2, "INT2": 2, "FLOAT6E2M3": 6, "FLOAT6E3M2": 6}


def read_model(path: str | os.PathLike[str]) -> ModelProto:
    """A model whose tensors all fit their data. External data is checked and left where it is."""
    check_is_model(path)
    try:
        model = _parse(Path(path))
        nodes = [node for body in (model.graph, *model.functions) for node in body.node]
        settings = [*(node.attribute for node in nodes), *(function.attribute_proto for function in model.functions)]
        for tensor in _tensors(model.graph.initializer, itertools.chain(*settings)):
            _check_tensor(tensor, Path(path))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return model


def read_array(tensor: TensorProto, model_path: Path | None) -> Array:
    """The data of a checked tensor. External data is mapped."""
    if tensor.data_location != TensorProto.EXTERNAL or model_path is None:
        return numpy_helper.to_array(tensor)
    file, offset = _external_place(tensor, model_path)
    dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
    if not math.prod(shape):
        return np.zeros(shape, dtype)
    data = np.asarray(np.memmap(file, np.uint8, "r", offset, _byte_size(tensor)))
    if TensorProto.DataType.Name(tensor.data_type) in _BITS:
        return numpy_helper.to_array(TensorProto(dims=shape, data_type=tensor.data_type, raw_data=data.tobytes()))
    return data.view(dtype).reshape(shape)


def _parse(path: Path) -> ModelProto:
    with path.open("rb") as file:
        head = file.read(4)
        for start, what in _LOOKALIKES.items():
            if head.startswith(start):
                raise ValueError(f"this is {what}")
        size = os.fstat(file.fileno()).st_size
        if size > onnx.checker.MAXIMUM_PROTOBUF:
            raise ValueError(f"the file has {size} bytes, and an ONNX file holds at most 2 GiB")
        file.seek(0)
        try:
            model: ModelProto = ModelProto.FromString(file.read())
        except DecodeError:
            raise ValueError("the file is truncated or corrupt, or is not an ONNX model") from None
    if not model.graph.output or not model.opset_import:
        missing = "opset" if model.graph.output else "graph with outputs"
        raise ValueError(f"the file is truncated or is not an ONNX model: it has no {missing}")
    return model


def _tensors(initializers: Iterable[TensorProto], attributes: Iterable[AttributeProto]) -> Iterator[TensorProto]:
    yield from initializers
    for attribute in attributes:
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("g"):
            yield from _tensors(
                attribute.g.initializer, (inner for node in attribute.g.node for inner in node.attribute)
            )


def _byte_size(tensor: TensorProto) -> int:
    itemsize = dtype_of(tensor.data_type).itemsize
    bits = _BITS.get(TensorProto.DataType.Name(tensor.data_type), 8 * itemsize)
    return -(-math.prod(tensor.dims) * bits // 8)


def _check_tensor(tensor: TensorProto, model_path: Path) -> None:
    if any(size < 0 for size in tensor.dims):
        raise ValueError(f"tensor {tensor.name!r} has the impossible shape {tuple(tensor.dims)}")
    wanted, unit = _byte_size(tensor), "bytes"
    if tensor.data_location == TensorProto.EXTERNAL:
        _external_place(tensor, model_path)
        return
    if tensor.HasField("raw_data"):
        held = len(tensor.raw_data)
    else:
        held, unit = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type))), "values"
        if _BITS.get(TensorProto.DataType.Name(tensor.data_type)) not in (2, 4):
            wanted = math.prod(tensor.dims) * (2 if dtype_of(tensor.data_type).kind == "c" else 1)
    if held != wanted:
        raise ValueError(
            f"tensor {tensor.name!r} of shape {tuple(tensor.dims)} needs {wanted} {unit}, and the file holds {held}"
        )


def _external_place(tensor: TensorProto, model_path: Path) -> tuple[Path, int]:
    """The file and offset of a tensor's external data."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, wanted = entries.get("location", ""), _byte_size(tensor)
    subject = f"the external data {location!r} of tensor {tensor.name!r}"
    if not isinstance(location, str) or tensor.data_type == TensorProto.STRING:
        raise ValueError(f"{subject} is corrupt")
    file = Path(os.path.realpath(model_path.parent / location))
    # A download cache links the model and its data into one folder of blobs.
    is_inside = file.is_relative_to(model_path.parent.resolve()) or file.parent == model_path.resolve().parent
    if not is_inside or Path(location).is_absolute():
        raise ValueError(f"{subject} lies outside the model's folder")
    if not file.is_file():
        raise ValueError(f"{subject} is missing; it belongs next to the model")
    offset, length = entries.get("offset", "0"), entries.get("length", str(wanted))
    if not (offset.isdigit() and length.isdigit()) or int(length) != wanted:
        raise ValueError(f"{subject} has offset {offset!r} and length {length!r}, and its shape needs {wanted} bytes")
    check_is_model(file)
    if int(offset) + wanted > (size := file.stat().st_size):
        raise ValueError(f"{subject} is truncated: it needs {int(offset) + wanted} bytes and has {size}")
    return file, int(offset)

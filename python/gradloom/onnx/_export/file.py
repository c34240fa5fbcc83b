"""Writing a ModelProto, with its weights inside or beside it."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from onnx import ModelProto, TensorProto, external_data_helper, helper

from ..._files import replacing

_MAX_INLINE_BYTES = 2**31 - 2**27  # A protobuf holds 2 GiB, and the nodes need some of it.


def write_file(
    path: str | os.PathLike[str], model: ModelProto, metadata: Mapping[str, str] | None, external_data: bool | None
) -> None:
    helper.set_model_props(model, dict(metadata or {}))
    constants = (node.attribute[0].t for node in model.graph.node if node.op_type == "Constant")
    tensors = [*model.graph.initializer, *constants]
    if external_data is None:
        external_data = sum(len(tensor.raw_data) for tensor in tensors) > _MAX_INLINE_BYTES
    with ExitStack() as files:
        temporary = files.enter_context(replacing(path))
        if external_data:
            beside = Path(f"{os.fspath(path)}.data")
            _move_data(tensors, files.enter_context(replacing(beside)), beside.name)
        temporary.write_bytes(model.SerializeToString())


def _move_data(tensors: list[TensorProto], temporary: Path, location: str) -> None:
    with temporary.open("wb") as file:
        for tensor in tensors:
            if len(data := tensor.raw_data) < 1024:  # Shape inference needs the small ones inline.
                continue
            file.write(bytes(-file.tell() % 64))
            external_data_helper.set_external_data(tensor, location, file.tell(), len(data))
            file.write(data)
            tensor.ClearField("raw_data")

"""Turning a graph into a ModelProto, and writing it."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from onnx import ModelProto, TensorProto, ValueInfoProto, external_data_helper, helper, numpy_helper

from ... import _core
from ..._files import replacing
from ..._frontend import Graph
from ..._version import __version__
from .._values import UnsupportedError
from .batch import FixedBatchError, batch_places, operands
from .primitives import RULES
from .writer import Handle, Writer

T = TypeVar("T")

_OPSET, _IR_VERSION = 19, 9
_MAX_INLINE_BYTES = 2**31 - 2**27  # A protobuf holds 2 GiB, and the nodes need some of it.
_HINTS = {"update_state": " (a layer is in training mode; call eval() first)", "host_call": " (a numpy_op)"}


def save(
    path: str | os.PathLike[str],
    graph: Graph,
    metadata: Mapping[str, str] | None = None,
    *,
    any_batch: bool | None = None,
    external_data: bool | None = None,
) -> None:
    """Writes a forward graph with the weights that it has now. Inputs are listed in the order they were made.

    The file takes any batch size if the graph treats its samples one by one. `any_batch=True` insists on that, and
    False keeps the graph's size. `external_data` puts the weights in PATH.data, by default only near 2 GiB.
    """
    if not isinstance(graph, Graph):
        raise TypeError(f"save: expected a path and then a forward graph, from ctx.graph, not {type(graph).__name__}")
    if graph._handle.params or not graph.outputs:
        raise ValueError("save: expected a forward graph with outputs, not one that computes gradients or trains")
    if not all(isinstance(text, str) for entry in (metadata or {}).items() for text in entry):
        raise TypeError("save: ONNX metadata maps strings to strings")
    model = _model_of(graph, any_batch)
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


def _model_of(graph: Graph, any_batch: bool | None) -> ModelProto:
    outputs = graph._handle.decomposed_outputs(set(RULES))
    every = _core.topological_order(outputs)
    output_ids = {node.id for node in outputs}
    nodes = _needed(every, set(output_ids), lambda node: ([x.id for x in operands(node)], [node.id]))
    if refused := sorted({node.op for node in nodes} - RULES.keys() - {"input", "param"}):
        raise UnsupportedError("save: ONNX has no form for " + ", ".join(op + _HINTS.get(op, "") for op in refused))
    inputs = sorted((node for node in nodes if node.op == "input"), key=lambda node: node.id)
    try:
        writer = Writer({} if any_batch is False else batch_places(nodes, inputs, outputs))
    except FixedBatchError as error:
        if any_batch:
            raise ValueError(f"save: {error}") from None
        writer = Writer({})
    writer.batch_input = inputs[0] if writer.places else None
    # The interface gets its names first, so that nothing else takes them.
    writer.names.update((node.id, writer.unique(node.name or "input")) for node in inputs)
    output_names = [writer.unique(node.name if node.name and node.inputs else "output") for node in outputs]
    parameters = [node for node in nodes if node.op == "param"]
    writer.names.update((node.id, writer.unique(node.name or "parameter")) for node in parameters)
    for node in nodes:
        if node.id in writer.names:
            continue
        if 0 in node.shape:  # Runtimes refuse many ops that give nothing.
            writer.names[node.id] = writer.filled(node, 0)
        else:
            writer.names[node.id] = RULES[node.op](writer, node, *(writer.names[x.id] for x in operands(node)))
        if node.name and node.inputs and node.id not in output_ids:  # So that `load` can be asked for it.
            name = writer.unique(node.name)
            writer.nodes.append(helper.make_node("Identity", [writer.names[node.id]], [name]))
            writer.names[node.id] = name
    for node, name in zip(outputs, output_names, strict=True):
        writer.nodes.append(helper.make_node("Identity", [writer.names[node.id]], [name]))
    model = ModelProto(ir_version=_IR_VERSION, producer_name="gradloom", producer_version=__version__)
    model.opset_import.append(helper.make_opsetid("", _OPSET))
    model.graph.name = "gradloom"
    model.graph.node.extend(_needed(writer.nodes, set(output_names), lambda node: (node.input, node.output)))
    model.graph.input.extend(_declared(writer, node, writer.names[node.id]) for node in inputs)
    model.graph.output.extend(_declared(writer, node, name) for node, name in zip(outputs, output_names, strict=True))
    model.graph.initializer.extend(numpy_helper.from_array(node.read(), writer.names[node.id]) for node in parameters)
    return model


def _needed(nodes: list[T], wanted: set[Any], ends: Callable[[T], tuple[Iterable[Any], Iterable[Any]]]) -> list[T]:
    """The nodes that `wanted` depends on. `ends` gives what a node reads and what it makes."""
    for reads, makes in map(ends, reversed(nodes)):
        if not wanted.isdisjoint(makes):
            wanted.update(reads)
    return [node for node in nodes if not wanted.isdisjoint(ends(node)[1])]


def _declared(writer: Writer, node: Handle, name: str) -> ValueInfoProto:
    shape: list[int | str] = list(node.shape)
    if node.id in writer.places:
        shape[writer.places[node.id].axis] = "batch"
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(node.dtype), shape)


def _move_data(tensors: list[TensorProto], temporary: Path, location: str) -> None:
    with temporary.open("wb") as file:
        for tensor in tensors:
            if len(data := tensor.raw_data) < 1024:  # Shape inference needs the small ones inline.
                continue
            file.write(bytes(-file.tell() % 64))
            external_data_helper.set_external_data(tensor, location, file.tell(), len(data))
            file.write(data)
            tensor.ClearField("raw_data")

"""Turning a program into a ModelProto."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from ..._version import __version__
from .primitives import RULES
from .program import Node, Program, needed
from .terms import Extent, Term
from .writer import Writer, declared

_OPSET, _IR_VERSION = 19, 9


def model_of(
    program: Program,
    output_names: Sequence[str] = (),
    labels: Mapping[str, Mapping[int, str]] | None = None,
    rules: Mapping[str, Callable[..., str]] = RULES,
) -> ModelProto:
    """`labels` has names for the dynamic axes of outputs."""
    model = ModelProto(ir_version=_IR_VERSION, producer_name="gradloom", producer_version=__version__)
    model.opset_import.append(helper.make_opsetid("", _OPSET))
    graph, w = model.graph, Writer(rules)
    graph.name = "gradloom"
    # The interface gets its names first, so that nothing else takes them.
    w.names.update((node, w.unique(node.name or "input")) for node in program.inputs)
    results = [w.unique(name) for name in (*output_names, *map(output_name, program.outputs[len(output_names) :]))]
    parameters = [node for node in program.nodes if node.op == "param" and node not in w.names]
    w.names.update((node, w.unique(node.name or "parameter")) for node in parameters)
    for node in program.inputs:
        graph.input.append(declared(node, w.names[node]))
        _measure(w, node, program.extents, graph)
    for node in program.nodes:
        w.write(node)
        if node.name and node.is_computed and node not in program.outputs:  # So that `load` can be asked for it.
            w.names[node] = w.rename(w.names[node], w.unique(node.name))
    for node, name in zip(program.outputs, results, strict=True):
        graph.output.append(declared(node, w.rename(w.names[node], name), (labels or {}).get(name)))
    graph.node.extend(needed(w.nodes, set(results), lambda node: (_reads(node), node.output)))
    graph.initializer.extend(numpy_helper.from_array(node.source.read(), w.names[node]) for node in parameters)
    return model


def output_name(node: Node) -> str:
    return node.name if node.name and node.is_computed else "output"


def _measure(w: Writer, node: Node, extents: Mapping[str, Extent], graph: GraphProto) -> None:
    """Reads the dynamic axes from an input, after a check of their sizes that the input has to pass through."""
    for axis, size in enumerate(node.shape):
        if not isinstance(size, Term):
            continue
        if (extent := extents.get(str(size), Extent())) != Extent():
            given = w("Gather", w("Shape", w.names[node]), axis)
            is_bad = w("Or", w("Less", given, extent.low), w("Greater", w("Mod", given, extent.step), 0))
            is_bad = is_bad if extent.high is None else w("Or", is_bad, w("Greater", given, extent.high))
            # ONNX has no assertion. A runtime reports an index out of range, along with the node's name.
            message = w.unique(f"{size} of {node.name} must be {extent}")
            zeros = w("Gather", [[0] * len(node.shape)], w.cast(is_bad, "bool", "int64"), name=message)
            w.names[node] = w("Reshape", w.names[node], zeros)
            graph.value_info.append(declared(node, w.names[node]))
        if size not in w.terms:
            w.terms[size] = w("Gather", w("Shape", w.names[node]), axis)


def _reads(node: NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)

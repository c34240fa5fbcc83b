"""A model's nodes as plain Python data, so that the protobuf, with its copy of the weights, can be freed.

Every value gets a name that is unique across subgraphs, local functions are inlined, and Constant nodes join the
initializers in one table.
"""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, OperatorSetIdProto, helper

from .._arrays import Array
from ._reader import read_array
from ._values import UnsupportedError

_Attributes = Mapping[str, AttributeProto]

_MAX_DEPTH = 50
_MAX_NODES = 500_000
_CONSTANT_DTYPES = {"value": None, "value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}


@dataclass
class Node:
    """An absent input or output has an empty name. Ops outside the standard domain are called `domain.type`."""

    op: str
    inputs: list[str]
    outputs: list[str]
    opset: int
    attributes: dict[str, Any] = field(default_factory=dict)
    attribute_types: dict[str, int] = field(default_factory=dict)
    name: str = ""
    metadata: Mapping[str, str] = field(default_factory=dict)

    @property
    def bodies(self) -> list["Program"]:
        return [value for value in self.attributes.values() if isinstance(value, Program)]

    def reads(self) -> set[str]:
        return set(self.inputs).union(*(body.reads() for body in self.bodies))

    def __str__(self) -> str:
        return f"{self.op} node {self.name or next(iter(self.outputs), '')!r}"


@dataclass
class Program:
    inputs: list[str]
    nodes: list[Node]
    outputs: list[str]

    def reads(self) -> set[str]:
        return set(self.outputs).union(*(node.reads() for node in self.nodes))

    def bound(self, inputs: Sequence[Any]) -> dict[str, Any]:
        if len(inputs) != len(self.inputs):
            raise ValueError(f"a subgraph with {len(self.inputs)} inputs is given {len(inputs)}")
        return dict(zip(self.inputs, inputs, strict=True))

    def all_nodes(self) -> Iterator[Node]:
        """In order, with a subgraph's nodes before the node that holds them."""
        for node in self.nodes:
            for body in node.bodies:
                yield from body.all_nodes()
            yield node

    def with_bodies(self, change: Callable[["Program"], "Program"]) -> "Program":
        """With `change` of each subgraph that its own nodes hold."""

        def changed(node: Node) -> Node:
            bodies = {key: change(body) for key, body in node.attributes.items() if isinstance(body, Program)}
            return replace(node, attributes=node.attributes | bodies) if bodies else node

        return replace(self, nodes=list(map(changed, self.nodes)))

    def pruned(self) -> "Program":
        """Without the nodes, and the outputs of nodes, that nothing needs."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            outputs = [name if name in needed else "" for name in node.outputs]
            if any(outputs):
                needed |= node.reads()
                kept.append(replace(node, outputs=outputs))
        return replace(self, nodes=kept[::-1])


@dataclass
class _Scope:
    names: MutableMapping[str, str]  # From the file's names to the unique ones.
    opsets: Mapping[str, int]
    arguments: _Attributes  # Those that the enclosing function was called with.
    nodes: list[Node] = field(default_factory=list)
    depth: int = 0


def _opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in imports}


class Parser:
    def __init__(self, path: Path | None = None, functions: Iterable[FunctionProto] = ()) -> None:
        self.constants: dict[str, Array] = {}
        self.initializers: list[str] = []
        self._path = path
        self._functions = {(function.domain, function.name, function.overload): function for function in functions}
        self._taken: set[str] = set()
        self._node_count = 0

    def model(self, graph: GraphProto, imports: Iterable[OperatorSetIdProto]) -> tuple[Program, dict[str, str]]:
        """The program, and its name for each value of the main graph."""
        names: dict[str, str] = {}
        return self._graph(graph, _Scope(names, _opsets(imports), {})), names

    def function(self, function: FunctionProto, call: NodeProto, opset: int) -> Program:
        """The body of one call, with the call's inputs and outputs."""
        scope = _Scope({}, {"": opset}, {})
        inputs = [self._define(name, scope) for name in call.input]
        self._inline(function, call, {attribute.name: attribute for attribute in call.attribute}, scope)
        return Program(inputs, scope.nodes, [self._find(name, scope) for name in call.output if name]).pruned()

    def unique(self, wish: str) -> str:
        name = f"{wish}#{len(self._taken)}" if wish in self._taken else wish
        self._taken.add(name)
        return name

    def _define(self, name: str, scope: _Scope) -> str:
        if not isinstance(name, str):
            raise ValueError(f"the file is corrupt: the name {name!r} is not text")
        if name:
            scope.names[name] = self.unique(name)
        return name and scope.names[name]

    def _find(self, name: str, scope: _Scope) -> str:
        if name and name not in scope.names:
            raise ValueError(f"the graph is corrupt: the value {name!r} is used before anything defines it")
        return name and scope.names[name]

    def _graph(self, graph: GraphProto, scope: _Scope) -> Program:
        if graph.sparse_initializer:
            raise UnsupportedError("sparse initializers are not supported")
        stored = {tensor.name: tensor for tensor in graph.initializer}
        for tensor in stored.values():
            self.initializers.append(self._define(tensor.name, scope))
            self.constants[self.initializers[-1]] = read_array(tensor, self._path)
        inputs = [self._define(value.name, scope) for value in graph.input if value.name not in stored]
        for node in graph.node:
            self._node(node, scope)
        if not all(value.name for value in (*graph.input, *graph.output)):
            raise ValueError("the graph is corrupt: an input or output has no name")
        return Program(inputs, scope.nodes, [self._find(value.name, scope) for value in graph.output])

    def _node(self, proto: NodeProto, scope: _Scope) -> None:
        self._node_count += 1
        if scope.depth > _MAX_DEPTH or self._node_count > _MAX_NODES:
            raise ValueError(f"the graph nests more than {_MAX_DEPTH} deep or has more than {_MAX_NODES} nodes")
        given = {
            attribute.name: scope.arguments[attribute.ref_attr_name] if attribute.ref_attr_name else attribute
            for attribute in proto.attribute
            if not attribute.ref_attr_name or attribute.ref_attr_name in scope.arguments
        }
        if function := self._functions.get((proto.domain, proto.op_type, proto.overload)):
            self._inline(function, proto, given, scope)
            return
        domain = "" if proto.domain == "ai.onnx" else proto.domain
        op = f"{domain}.{proto.op_type}" if domain else f"{proto.op_type}"
        attributes = {name: self._attribute(attribute, scope) for name, attribute in given.items()}
        inputs = [self._find(name, scope) for name in proto.input]
        outputs = [self._define(name, scope) for name in proto.output]
        if op == "Constant" and len(attributes) == len(outputs) == 1 and attributes.keys() <= _CONSTANT_DTYPES.keys():
            ((name, value),) = attributes.items()
            self.constants[outputs[0]] = np.asarray(value, _CONSTANT_DTYPES[name])
            return
        types = {name: int(attribute.type) for name, attribute in given.items()}
        metadata = {entry.key: entry.value for entry in proto.metadata_props if isinstance(entry.value, str)}
        opset = scope.opsets.get(domain, 0)
        scope.nodes.append(Node(op, inputs, outputs, opset, attributes, types, proto.name, metadata))

    def _attribute(self, attribute: AttributeProto, scope: _Scope) -> Any:
        match attribute.type:
            case AttributeProto.GRAPH:
                inner = replace(scope, names=ChainMap({}, scope.names), nodes=[], depth=scope.depth + 1)
                return self._graph(attribute.g, inner)
            case AttributeProto.TENSOR:
                return read_array(attribute.t, self._path)
            case AttributeProto.STRING:
                return attribute.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in attribute.strings]
        return helper.get_attribute_value(attribute)

    def _inline(self, function: FunctionProto, call: NodeProto, given: _Attributes, scope: _Scope) -> None:
        defaults = {attribute.name: attribute for attribute in function.attribute_proto}
        if unknown := given.keys() - defaults.keys() - set(function.attribute) if function.domain else set():
            raise UnsupportedError(f"the function {function.name} has no attribute {unknown.pop()!r}")
        if len(call.input) > len(function.input) or len(call.output) > len(function.output):
            raise ValueError(f"the function {function.name} is called with too many inputs or outputs")
        actual: Sequence[str] = [self._find(name, scope) for name in call.input]
        names = dict.fromkeys(function.input, "") | dict(zip(function.input, actual, strict=False))
        opsets = {**scope.opsets, **_opsets(function.opset_import)}
        inner = _Scope(names, opsets, {**defaults, **given}, scope.nodes, scope.depth + 1)
        for node in function.node:
            self._node(node, inner)
        for outer, formal in zip(call.output, function.output, strict=False):
            if outer:
                scope.names[outer] = self._find(formal, inner)

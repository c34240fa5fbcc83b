"""A graph as the exporter holds it: primitives whose sizes and settings can be replaced by terms."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from ... import _core
from .._values import DType, UnsupportedError
from .terms import Extent

Handle = _core.Tensor
T = TypeVar("T")

MARKERS = ("stop_gradient", "custom_gradient", "gradient")
_HINTS = {"update_state": " (a layer is in training mode; call eval() first)", "host_call": " (a numpy_op)"}
_IMPLIED = (
    "shape",
    "size",
    "count",
    "stream",
)  # Attributes that the node's shape gives, or that mean nothing in a file.


@dataclass(eq=False)
class Node:
    source: Handle
    op: str
    dtype: DType
    shape: tuple[Any, ...]  # Of integers and terms.
    attrs: dict[str, Any]
    inputs: list[Node]
    name: str
    body: Program | None = None

    @property
    def is_computed(self) -> bool:
        return self.op != "input" and bool(self.source.inputs)


@dataclass(eq=False)
class Program:
    nodes: list[Node]  # Each after its inputs.
    inputs: list[Node]
    outputs: list[Node]
    extents: dict[str, Extent] = field(default_factory=dict)  # By the name of a dynamic axis.

    def all_nodes(self) -> Iterator[Node]:
        for node in self.nodes:
            yield from node.body.all_nodes() if node.body else ()
            yield node


def operands(node: Handle) -> list[Handle]:
    """The inputs that the value depends on."""
    if node.op in ("random", "dequantize"):
        return []
    return node.inputs[:1] if node.op in MARKERS else node.inputs


def needed(nodes: list[T], wanted: set[Any], ends: Callable[[T], tuple[Iterable[Any], Iterable[Any]]]) -> list[T]:
    """The nodes that `wanted` depends on. `ends` gives what a node reads and what it makes."""
    kept = []
    for node in reversed(nodes):
        reads, makes = ends(node)
        if not wanted.isdisjoint(makes):
            wanted.update(reads)
            kept.append(node)
    return kept[::-1]


def read_program(outputs: Sequence[Handle], ops: Collection[str], inputs: Sequence[Handle] = ()) -> Program:
    """In terms of `ops`. Its inputs are those given, and then any others in the order in which they were made."""
    program = _read(outputs, set(ops), inputs)
    if refused := sorted({node.op for node in program.all_nodes()} - {*ops, "input", "param"}):
        raise UnsupportedError("ONNX has no form for " + ", ".join(op + _HINTS.get(op, "") for op in refused))
    return program


def _read(outputs: Sequence[Handle], ops: set[str], inputs: Sequence[Handle]) -> Program:
    outputs = _core.Graph(outputs[0].context, outputs).decomposed_outputs(ops)
    nodes = {x.id: Node(x, "input", x.dtype, x.shape, {}, [], x.name) for x in inputs}
    handles = needed(
        [x for x in _core.topological_order(outputs) if x.id not in nodes],
        {x.id for x in outputs},
        lambda x: ([y.id for y in operands(x)], [x.id]),
    )
    for x in handles:
        nodes[x.id] = Node(x, x.op, x.dtype, x.shape, _attributes(x), [nodes[y.id] for y in operands(x)], x.name)
    for node in nodes.values():
        if node.op == "scan":
            _read_body(node, [x for x in nodes.values() if x.op == "output" and x.inputs[0] is node], ops)
    listed = [*(x.id for x in inputs), *sorted(x.id for x in handles if x.op == "input")]
    return Program(list(nodes.values()), [nodes[key] for key in listed], [nodes[x.id] for x in outputs])


def _read_body(scan: Node, later_outputs: list[Node], ops: set[str]) -> None:
    """A scan offers every value of its body as an output. Only the carries and what is read are kept."""
    arguments, results, carries, sliced, length, reverse = _core.scan_body(scan.source)
    kept = sorted({0, *range(carries), *(node.attrs["index"] for node in later_outputs)})
    for node in later_outputs:
        node.attrs["index"] = kept.index(node.attrs["index"])
    scan.attrs = {"carries": carries, "sliced": sliced, "length": length, "reverse": reverse}
    scan.body = _read([results[index] for index in kept], ops, arguments)


def _attributes(node: Handle) -> dict[str, Any]:
    """In the form that ONNX wants, so that a rule needs no arithmetic on sizes."""
    if node.op in (*MARKERS, "scan", "host_call"):
        return {}
    attrs = {key: value for key, value in node.attrs.items() if key not in _IMPLIED}
    if node.op == "slice":
        end = attrs["start"] + node.attrs["count"] * attrs["step"]
        attrs["end"] = end if end >= 0 else -(2**63)
    elif node.op == "assemble":
        axis, starts = attrs["axis"], attrs.pop("starts")
        ends = [0, *(start + piece.shape[axis] for start, piece in zip(starts, node.inputs, strict=True))]
        attrs["gaps"] = [start - end for start, end in zip([*starts, node.shape[axis]], ends, strict=True)]
    elif node.op in ("conv_input_grad", "sum_pool_grad"):
        window = {key: np.array(value) for key, value in attrs.items()}
        span = (window["kernel"] - 1) * window["dilation"] + 1
        reach = (np.array(node.inputs[0].shape[2:]) - 1) * window["stride"] + span
        attrs["extra"] = (node.shape[2:] - (reach - window["before"] - window["after"])).tolist()
    return attrs

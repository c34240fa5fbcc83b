"""Making one program for all sizes out of builds that have the same structure."""

import math
import operator
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from typing import Any

from .numbers import Numbers, UnexplainedError
from .patterns import Pattern, are_equal
from .primitives import MAY_VARY
from .program import Node, Program
from .terms import Term

Sizes = Mapping[str, int]

_STORED = ("param", "state", "dequantize")
VIEWS = ("reshape", "broadcast", "permute", "literal", "constant")


class FixedAxisError(ValueError):
    def __init__(self, axes: Sequence[str], reason: str) -> None:
        super().__init__(f"{' and '.join(map(repr, axes))} cannot be dynamic: {reason}")


def structure(program: Program) -> tuple[Hashable, ...]:
    """For each node, all that builds must share to be fitted together. Ops treat sizes of 0 and 1 apart."""
    places = {node: place for place, node in enumerate(program.all_nodes())}

    def described(node: Node) -> Hashable:
        kinds = tuple(min(size, 2) for size in node.shape)
        return node.op, node.dtype, kinds, _settings(node), tuple(places[x] for x in node.inputs)

    bodies = [x for node in places if node.body for x in node.body.outputs]
    return (*map(described, places), tuple(places[x] for x in (*bodies, *program.outputs)))


def difference(one: Program, other: Program) -> str:
    """What sets the first apart, for an error."""
    mine, theirs = (Counter(node.op for node in program.all_nodes()) for program in (one, other))
    ops = sorted((op for op in mine | theirs if mine[op] != theirs[op]), key=lambda op: op in VIEWS)
    if ops:
        return ", ".join(f"{mine[op]} {op} ops instead of {theirs[op]}" for op in ops[:4])
    pairs = list(zip(one.all_nodes(), other.all_nodes(), strict=True))
    for node, twin in pairs:
        if node.op == twin.op and _settings(node) != _settings(twin):
            return f"a {node.op} {node.source} that has {_settings(node)} instead of {_settings(twin)}"
    node = next((node for node, twin in pairs if node.op != twin.op or node.dtype != twin.dtype), one.outputs[0])
    return f"another {node.op}, {node.source}"


def _settings(node: Node) -> str:
    """What cannot be a term. Weights must be the very same."""
    if node.op in _STORED:
        return f"id={node.source.id}"
    return ", ".join(f"{key}={value}" for key, value in node.attrs.items() if key not in MAY_VARY.get(node.op, ()))


class Fit:
    """`program` holds at all the sizes, up to the largest for `stored_axes`."""

    def __init__(self, sizes: Sequence[Sizes], builds: Sequence[Program]) -> None:
        self.stored_axes: set[str] = set()
        self._sizes, self._builds = sizes, builds
        self._numbers = Numbers({name: tuple(point[name] for point in sizes) for name in sizes[0]})
        self._fitted: dict[Node, Node] = {}
        every = list(zip(*(build.all_nodes() for build in builds), strict=True))
        for versions in every:  # All shapes come first, as a number may follow one that lies further on.
            self._fitted[versions[0]] = self._shaped(versions)
        for versions in every:
            self._fit_values(self._fitted[versions[0]], versions)
        self.program = self._mapped(builds[0])

    def _mapped(self, program: Program) -> Program:
        parts = program.nodes, program.inputs, program.outputs
        nodes, inputs, outputs = ([self._fitted[node] for node in part] for part in parts)
        return Program(nodes, inputs, outputs)

    def _shaped(self, versions: Sequence[Node]) -> Node:
        first, shapes = versions[0], [version.shape for version in versions]
        inputs, body = [self._fitted[x] for x in first.inputs], first.body and self._mapped(first.body)
        node = replace(first, inputs=inputs, attrs=dict(first.attrs), body=body)
        with self._explaining(first, "shape", shapes):
            self._note_sizes(node, versions)
            node.shape = self._numbers.shape(shapes)
        return node

    def _fit_values(self, node: Node, versions: Sequence[Node]) -> None:
        first = versions[0]
        for key in MAY_VARY.get(node.op, ()):
            with self._explaining(first, key, values := [version.attrs[key] for version in versions]):
                node.attrs[key] = self._attribute(node, values)
        if node.op != "constant" or all(version.source.id == first.source.id for version in versions):
            return
        arrays = [version.source.read() for version in versions]
        if not all(are_equal(arrays[0], array) for array in arrays):
            with self._explaining(first, "values", arrays):
                pattern = Pattern(node, arrays, self._numbers)
            node.op, node.attrs = "pattern", {"write": pattern.write}
            self.stored_axes |= pattern.stored_axes

    def _attribute(self, node: Node, values: Sequence[Any]) -> Any:
        if node.op == "literal":
            return self._numbers.scalar(values, node.dtype)
        if isinstance(values[0], list):
            return [self._numbers.whole(column) for column in zip(*values, strict=True)]
        return self._numbers.whole(values)

    def _note_sizes(self, node: Node, versions: Sequence[Node]) -> None:
        """Gives the formulas that follow from an op's definition, and that would be hard to tell from their values."""
        if node.op in ("conv", "max_pool", "sum_pool"):
            attrs = node.attrs
            for side in (0, 1):
                if isinstance(size := node.inputs[0].shape[2 + side], Term):
                    before, after = (
                        self._numbers.whole([x.attrs[key][side] for x in versions]) for key in MAY_VARY[node.op]
                    )
                    stride, span = attrs["stride"][side], (attrs["kernel"][side] - 1) * attrs["dilation"][side] + 1
                    parts = [before, after, stride - span]
                    self._numbers.note([x.shape[2 + side] for x in versions], _total([size, *parts]) // stride)
        elif node.op == "sum":  # A mean divides by this.
            summed = [node.inputs[0].shape[axis] for axis in node.attrs["axes"]]
            if terms := [size for size in summed if isinstance(size, Term)]:
                counts = [math.prod(x.inputs[0].shape[axis] for axis in node.attrs["axes"]) for x in versions]
                fixed = math.prod(size for size in summed if not isinstance(size, Term))
                self._numbers.note(counts, reduce(operator.mul, terms) * fixed)
        elif node.op == "assemble":
            axis = node.attrs["axis"]
            if any(isinstance(piece.shape[axis], Term) for piece in node.inputs):
                totals = [sum(piece.shape[axis] for piece in x.inputs) for x in versions]
                self._numbers.note(totals, _total([piece.shape[axis] for piece in node.inputs]))

    @contextmanager
    def _explaining(self, node: Node, part: str, values: Sequence[Any]) -> Iterator[None]:
        try:
            yield
        except UnexplainedError:
            raise self._error(node, part, values) from None

    def _error(self, node: Node, part: str, values: Sequence[Any]) -> FixedAxisError:
        same = are_equal if part == "values" else operator.eq
        pairs = [(a, b) for a in range(len(values)) for b in range(a) if not same(values[a], values[b])]
        apart = ([name for name, size in self._sizes[a].items() if self._sizes[b][name] != size] for a, b in pairs)
        subject = f"the {node.op} {node.source}"
        readers = [x.op for x in self._builds[0].all_nodes() if any(y is node for y in _behind_views(x))]
        if node.op in ("literal", "constant") and readers:
            subject += f", which {readers[0]} reads"
        axes = min(apart, key=len, default=list(self._sizes[0]))
        return FixedAxisError(axes, f"no formula of the sizes gives the {part} of {subject}")


def _total(sizes: Sequence[Any]) -> Term:
    first, *others = (size for size in sizes if isinstance(size, Term))
    for term in others:
        first += term
    return first + sum(size for size in sizes if not isinstance(size, Term))


def _behind_views(node: Node) -> list[Node]:
    """The operands of an op that computes."""
    found = [] if node.op in VIEWS else list(node.inputs)
    for operand in found:
        found += operand.inputs if operand.op in VIEWS else []
    return found

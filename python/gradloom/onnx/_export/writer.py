"""Collects ONNX nodes. A value is its name."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import NodeProto, ValueInfoProto, helper, numpy_helper

from ..._arrays import Array
from .program import Node
from .terms import Size, Term

_POWERS_OF_TWO = [2**exponent for exponent in range(63)]


class Writer:
    def __init__(self, rules: Mapping[str, Callable[..., str]]) -> None:
        self.nodes: list[NodeProto] = []
        self.names: dict[Node, str] = {}
        self.results: dict[Node, list[str]] = {}  # Of the nodes with several outputs.
        self.terms: dict[Term, str] = {}
        self._rules = rules
        self._outermost = self.nodes
        self._taken: set[str] = set()
        self._numbers: dict[tuple[Any, ...], str] = {}

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """Adds a node. Python floats among the inputs become float32 constants, and integers int64."""
        return self.several(1, op, *inputs, **attributes)[0]

    def several(self, count: int, op: str, *inputs: Any, **attributes: Any) -> list[str]:
        names = [self.value(given) for given in inputs]
        outputs = [self.unique(op.lower()) for _ in range(count)]
        self.nodes.append(helper.make_node(op, names, outputs, **attributes))
        return outputs

    def write(self, node: Node) -> None:
        if node in self.names:
            return
        if 0 in node.shape and node.op != "scan":  # Runtimes refuse many ops that give nothing.
            self.names[node] = self.filled(node, 0)
        else:
            self.names[node] = self._rules[node.op](self, node, *(self.names[x] for x in node.inputs))

    def rename(self, value: str, name: str) -> str:
        self.nodes.append(helper.make_node("Identity", [value], [name]))
        return name

    @contextmanager
    def into(self, nodes: list[NodeProto]) -> Iterator[None]:
        before, self.nodes = self.nodes, nodes
        yield
        self.nodes = before

    def unique(self, wish: str) -> str:
        name, number = wish, len(self._taken)
        while name in self._taken:
            name, number = f"{wish}_{number}", number + 1
        self._taken.add(name)
        return name

    def value(self, given: Any) -> str:
        """For a name, a number, a term, or a list of integers and terms."""
        if isinstance(given, str):
            return given
        if isinstance(given, Term):
            return self._term(given)
        if not isinstance(given, list | tuple) or not any(isinstance(item, Term) for item in given):
            return self.number(given)
        parts: list[Any] = []
        for are_terms, run in itertools.groupby(given, lambda item: isinstance(item, Term)):
            items = list(run)
            parts += [self._term(Term("Unsqueeze", (item, (0,)))) for item in items] if are_terms else [items]
        return self("Concat", *parts, axis=0) if len(parts) > 1 else str(parts[0])

    def constant(self, array: Array) -> str:
        with self.into(self._outermost):  # Where every subgraph sees it.
            return self("Constant", value=numpy_helper.from_array(array))

    def number(self, value: Any, dtype: DTypeLike | None = None) -> str:
        """A constant that is written once, however often it is asked for."""
        array = np.asarray(value)
        array = array.astype(dtype or ("float32" if array.dtype.kind == "f" and array.size else "int64"))
        key = (array.dtype.name, array.shape, array.tobytes())
        if key not in self._numbers:
            self._numbers[key] = self.constant(array)
        return self._numbers[key]

    def scalar(self, value: float | Term, dtype: DTypeLike) -> str:
        if isinstance(value, Term):
            return self("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
        return self.number(value, dtype)

    def cast(self, value: str, source: DTypeLike, target: DTypeLike) -> str:
        if np.dtype(source) == np.dtype(target):
            return value
        return self("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(target)))

    def filled(self, node: Node, value: float, shape: Sequence[Size] | None = None) -> str:
        """A tensor of one value, with the dtype of `node` and its shape, or `shape`."""
        carrier = carrier_of(node)
        fill = numpy_helper.from_array(np.array([value], carrier))
        return self.cast(
            self("ConstantOfShape", node.shape if shape is None else shape, value=fill), carrier, node.dtype
        )

    def _term(self, term: Term) -> str:
        if term not in self.terms:
            with self.into(self._outermost):
                self.terms[term] = self._computed(term.op, *term.operands)
        return self.terms[term]

    def _computed(self, op: str, first: Any, *others: Any) -> str:
        if op == "floor_divide":  # ONNX rounds toward zero.
            return self("Div", self("Sub", first, self("Mod", first, *others)), *others)
        if op == "real":
            return self.scalar(first, "float32")
        if op == "power_of_two":  # The least that is not below `first`.
            are_below = self.cast(self("Less", _POWERS_OF_TWO, first), "bool", "int64")
            return self("Gather", _POWERS_OF_TWO, self("ReduceSum", are_below, keepdims=0))
        return self(op, first, *others)


def carrier_of(node: Node) -> np.dtype[Any]:
    """ONNX Runtime can neither fill nor expand bfloat16."""
    return np.dtype("float32") if node.dtype.name == "bfloat16" else node.dtype


def declared(node: Node, name: str, labels: Mapping[int, str] | None = None) -> ValueInfoProto:
    """A size that follows the dynamic axes is named after its formula, unless `labels` has a name for its axis."""
    shape = [
        (labels or {}).get(axis, str(size)) if isinstance(size, Term) else size for axis, size in enumerate(node.shape)
    ]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(node.dtype), shape)

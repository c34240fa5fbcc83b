"""Recognizing the layers that exporters spell out in several nodes, so that they run as one."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .._arrays import Array
from ._program import Node, Program
from ._values import is_float

# A pattern is a variable's name, a scalar constant, or an op followed by the patterns of its inputs.
Pattern = str | float | tuple[Any, ...]
Bindings = dict[str, Any]

_CENTERED = ("Sub", "x", ("ReduceMean", "x"))
_LAYER_NORMS = [
    ("Div", _CENTERED, ("Sqrt", ("Add", ("ReduceMean", square), "epsilon")))
    for square in (("Pow", _CENTERED, 2.0), ("Mul", _CENTERED, _CENTERED))
]
_GATE = ("Add", ("Erf", ("Div", "x", math.sqrt(2))), 1.0)
_GELUS = [("Mul", ("Mul", "x", _GATE), 0.5), ("Mul", ("Mul", "x", 0.5), _GATE), ("Mul", "x", ("Mul", _GATE, 0.5))]
_SHIFTED = ("Sub", "x", ("ReduceMax", "x"))
_TOTAL = ("ReduceSum", ("Exp", _SHIFTED))
_SOFTMAXES = {"Softmax": ("Div", ("Exp", _SHIFTED), _TOTAL), "LogSoftmax": ("Sub", _SHIFTED, ("Log", _TOTAL))}
_SINGLE_AXIS_OPSET = 13  # Before it, Softmax spans all axes from the given one on.


def with_fused_layers(program: Program, constants: Mapping[str, Array]) -> Program:
    matcher = _Matcher(program, constants)
    return replace(program, nodes=[matcher.fused(node) for node in program.nodes]).pruned()


class _Matcher:
    def __init__(self, program: Program, constants: Mapping[str, Array]) -> None:
        self._producers = {name: node for node in program.nodes for name in node.outputs if name}
        self._constants = constants

    def fused(self, node: Node) -> Node:
        for norm in _LAYER_NORMS:
            found = self._match(norm, node.outputs[0], {})
            if found and (epsilon := self._scalar(found["epsilon"])) is not None:
                settings = {"axes": found["axes"], "epsilon": epsilon}
                return replace(node, op="Standardize", inputs=[found["x"]], attributes=settings)
        for gelu in _GELUS:
            if found := self._match(gelu, node.outputs[0], {}):
                return replace(node, op="Gelu", inputs=[found["x"]])
        for op, pattern in _SOFTMAXES.items():
            if (found := self._match(pattern, node.outputs[0], {})) and len(found["axes"]) == 1:
                settings = {"axis": found["axes"][0]}
                return replace(node, op=op, inputs=[found["x"]], attributes=settings, opset=_SINGLE_AXIS_OPSET)
        return node

    def _scalar(self, name: str) -> float | None:
        value = self._constants.get(name)
        return float(value) if value is not None and value.ndim == 0 and is_float(value) else None

    def _match(self, pattern: Pattern, name: str, found: Bindings) -> Bindings | None:
        if isinstance(pattern, str):
            return _bind(found, pattern, name)
        if isinstance(pattern, float):
            return found if math.isclose(self._scalar(name) or 0, pattern, rel_tol=1e-7) else None
        node = self._producers.get(name)
        if node is None or node.op != pattern[0]:
            return None
        if node.op.startswith("Reduce"):
            axes = self._kept_axes(node)
            bound = _bind(found, "axes", axes) if axes else None
            return bound and self._match(pattern[1], node.inputs[0], bound)
        for inputs in (node.inputs, node.inputs[::-1]) if node.op in ("Add", "Mul") else (node.inputs,):
            if (bound := self._match_all(pattern[1:], inputs, found)) is not None:
                return bound
        return None

    def _match_all(self, patterns: tuple[Pattern, ...], names: list[str], found: Bindings) -> Bindings | None:
        for pattern, name in zip(patterns, names, strict=True):
            if (bound := self._match(pattern, name, found)) is None:
                return None
            found = bound
        return found

    def _kept_axes(self, node: Node) -> list[int] | None:
        if not node.attributes.get("keepdims", 1):
            return None
        axes = self._constants.get(node.inputs[1]) if len(node.inputs) > 1 else node.attributes.get("axes")
        return None if axes is None else [int(axis) for axis in getattr(axes, "flat", axes)]


def _bind(found: Bindings, variable: str, value: object) -> Bindings | None:
    return {**found, variable: value} if found.get(variable, value) == value else None

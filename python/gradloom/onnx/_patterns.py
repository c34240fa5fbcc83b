"""Recognizing the layers that exporters spell out in several nodes, so that they run as one."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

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
    producers = {name: node for node in program.nodes for name in node.outputs if name}

    def scalar(name: str) -> float | None:
        value = constants.get(name)
        return float(value) if value is not None and value.ndim == 0 and is_float(value) else None

    def match(pattern: Pattern, name: str, found: Bindings | None) -> Bindings | None:
        """`found` with the pattern's variables, or None if they or the pattern do not fit."""
        if found is None or isinstance(pattern, str):
            return _bind(found, str(pattern), name)
        if isinstance(pattern, float):
            return found if math.isclose(scalar(name) or 0, pattern, rel_tol=1e-7) else None
        if (node := producers.get(name)) is None or node.op != pattern[0]:
            return None
        if node.op.startswith("Reduce"):
            axes = np.ravel(constants.get(node.inputs[1], ()) if node.inputs[1:] else node.attributes.get("axes", ()))
            is_kept = axes.size and node.attributes.get("keepdims", 1)
            return match(pattern[1], node.inputs[0], _bind(found, "axes", axes.tolist())) if is_kept else None
        for inputs in (node.inputs, node.inputs[::-1]) if node.op in ("Add", "Mul") else (node.inputs,):
            bound: Bindings | None = found
            for part, other in zip(pattern[1:], inputs, strict=True):
                bound = match(part, other, bound)
            if bound is not None:
                return bound
        return None

    def fused(node: Node) -> Node:
        for norm in _LAYER_NORMS:
            if (found := match(norm, node.outputs[0], {})) and (epsilon := scalar(found["epsilon"])) is not None:
                settings = {"axes": found["axes"], "epsilon": epsilon}
                return replace(node, op="Standardize", inputs=[found["x"]], attributes=settings)
        for gelu in _GELUS:
            if found := match(gelu, node.outputs[0], {}):
                return replace(node, op="Gelu", inputs=[found["x"]])
        for op, pattern in _SOFTMAXES.items():
            if (found := match(pattern, node.outputs[0], {})) and len(found["axes"]) == 1:
                settings = {"axis": found["axes"][0]}
                return replace(node, op=op, inputs=[found["x"]], attributes=settings, opset=_SINGLE_AXIS_OPSET)
        return node

    return replace(program, nodes=list(map(fused, program.nodes))).pruned()


def _bind(found: Bindings | None, variable: str, value: object) -> Bindings | None:
    return {**found, variable: value} if found is not None and found.get(variable, value) == value else None

"""The ops of ONNX Runtime's own domain that its quantizer writes, as standard nodes.

Each of them dequantizes its inputs, applies a standard op and quantizes the result.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ._program import Node, Program

_DOMAIN = "com.microsoft."
_OPSET = 21  # The first in which the standard ops quantize to 4 and 16 bits.
_UNARY = ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
# How many inputs each may have. QLinearConcat takes any number of operands.
_INPUT_COUNTS = {
    **{f"QLinear{op}": range(4, 6) for op in _UNARY},
    **{"QLinearAdd": range(7, 9), "QLinearMul": range(7, 9), "QLinearWhere": range(9, 10), "QGemm": range(6, 10)},
    **{"QLinearConcat": range(5, 2**31, 3), "QuantizeLinear": range(2, 4), "DequantizeLinear": range(2, 4)},
}


def with_standard_ops(program: Program, unique: Callable[[str], str]) -> Program:
    """`unique` makes a new name."""
    program = program.with_bodies(lambda body: with_standard_ops(body, unique))
    return replace(program, nodes=[new for node in program.nodes for new in _standard_nodes(node, unique)])


def _standard_nodes(node: Node, unique: Callable[[str], str]) -> list[Node]:
    op = node.op.removeprefix(_DOMAIN)
    if op == node.op or op not in _INPUT_COUNTS or node.attributes.get("channels_last"):
        return [node]
    if len(node.inputs) not in _INPUT_COUNTS[op] or len(node.outputs) != 1:
        raise ValueError(f"the {node} cannot have {len(node.inputs)} inputs and {len(node.outputs)} outputs")
    if op in ("QuantizeLinear", "DequantizeLinear"):
        return [replace(node, op=op, opset=_OPSET)]
    parts = _Parts(node, unique)
    parts.build(op.removeprefix("QLinear"))
    parts.nodes[-1].outputs = node.outputs
    return parts.nodes


class _Parts:
    """The nodes that take the place of one. An operand is three inputs: levels, a scale and a zero point."""

    def __init__(self, node: Node, unique: Callable[[str], str]) -> None:
        self.nodes: list[Node] = []
        self._node, self._unique = node, unique
        self._inputs = [*node.inputs, "", "", ""]  # The last ones are optional.

    def build(self, op: str) -> None:
        inputs = self._inputs
        settings = {name: value for name, value in self._node.attributes.items() if name != "channels_last"}
        if op == "QGemm":
            operands = [self._real(0), self._real(3, axis=0 if settings.get("transB") else 1)]
            if inputs[6]:  # The bias has the scale of the product.
                operands.append(self._add("DequantizeLinear", [inputs[6], self._add("Mul", inputs[1:5:3])], axis=-1))
            result = self._add("Gemm", operands, **settings | {"beta": settings.get("alpha", 1.0)})
            if inputs[7]:
                self._quantize(result, inputs[7], inputs[8], like=inputs[0])
        elif op == "Add":
            # Counted in the result's levels, as ONNX Runtime does. Its scales often make exact ties, as in a GELU.
            scale, zero = inputs[6:8]
            ratios = {first: self._add("Div", [inputs[first + 1], scale]) for first in (0, 3)}
            terms = [self._add("DequantizeLinear", [inputs[i], ratio, inputs[i + 2]]) for i, ratio in ratios.items()]
            offset = [self._add("CastLike", [zero, scale])] if zero else []
            total = self._add("Sum", [*terms, *offset], **settings)
            self._quantize(total, self._add("Div", [scale, scale]), "", like=inputs[0])
        else:
            last = len(self._node.inputs) - 3
            firsts = {"Concat": range(2, last + 1, 3), "Where": (1, 4)}.get(op, range(0, last, 3))
            target = 0 if op == "Concat" else firsts[-1] + 3
            if not isinstance(opset := settings.pop("opset", _OPSET), int):
                raise ValueError(f"the attribute opset of the {self._node} must have type INT")
            operands = inputs[:1] * (op == "Where") + [self._real(first) for first in firsts]
            result = self._add(op, operands, **settings)
            self.nodes[-1].opset = max(opset, 11)  # Softmax changed its meaning in opset 13, and not before.
            self._quantize(result, inputs[target], inputs[target + 1], like=inputs[firsts[0]])

    def _real(self, first: int, **attributes: int) -> str:
        return self._add("DequantizeLinear", self._inputs[first : first + 3], **attributes)

    def _quantize(self, value: str, scale: str, zero: str, like: str) -> None:
        """Without a zero point, only `like` tells the result's dtype."""
        self._add(
            "QuantizeLinear", [value, scale, zero or self._add("CastLike", [self._add("Sub", [scale] * 2), like])]
        )

    def _add(self, op: str, inputs: Sequence[str], /, **attributes: Any) -> str:
        output = self._unique(f"{self._node.outputs[0]}#{op}")
        types = {name: kind for name, kind in self._node.attribute_types.items() if name in attributes}
        self.nodes.append(Node(op, list(inputs), [output], _OPSET, attributes, types, self._node.name))
        return output

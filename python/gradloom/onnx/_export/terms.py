"""Numbers that follow the dynamic axes, and that the file computes when it runs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

_SIGNS = {"Add": "+", "Mul": "*", "floor_divide": "//", "Mod": "%"}


@dataclass(frozen=True)
class Term:
    """`op` is an ONNX op, or one of the lowercase ones that the writer knows. Operands are terms or plain values."""

    op: str
    operands: tuple[Any, ...]

    def __add__(self, other: Size) -> Term:
        return self if other == 0 else Term("Add", (self, other))

    def __mul__(self, other: Size | float) -> Term:
        return self if other == 1 else Term("Mul", (self, other))

    def __floordiv__(self, divisor: int) -> Term:
        return self if divisor == 1 else Term("floor_divide", (self, divisor))

    def __str__(self) -> str:
        if self.op == "axis":
            return str(self.operands[0])
        if self.op not in _SIGNS:
            return f"{self.op.lower()}({', '.join(map(str, self.operands))})"
        parts = (f"({x})" if isinstance(x, Term) and x.op in _SIGNS else str(x) for x in self.operands)
        return f" {_SIGNS[self.op]} ".join(parts).replace("+ -", "- ")

    def axes(self) -> set[str]:
        if self.op == "axis":
            return {self.operands[0]}
        return {name for x in self.operands if isinstance(x, Term) for name in x.axes()}


Size = int | Term


def axis_named(name: str) -> Term:
    return Term("axis", (name,))


class Extent(NamedTuple):
    """The sizes that a dynamic axis may have: the multiples of `step` from `low` to `high`."""

    low: int = 1
    high: int | None = None
    step: int = 1

    def __str__(self) -> str:
        bounds = f"at least {self.low}" if self.high is None else f"from {self.low} to {self.high}"
        return bounds + f" and a multiple of {self.step}" * (self.step > 1)

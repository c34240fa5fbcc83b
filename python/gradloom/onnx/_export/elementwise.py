"""Elementwise primitives. They compute in float32 or int64, where runtimes have every op, and cast back."""

import math
from collections.abc import Callable

from .._values import FLOAT_DTYPES
from .program import Node
from .writer import Writer

Formula = Callable[..., str]


def _op(name: str) -> Formula:
    return lambda w, *operands: w(name, *operands)


def _log1p(w: Writer, x: str) -> str:
    """Near zero, the error of rounding 1 + x is divided out."""
    rounded = w("Add", x, 1.0)
    corrected = w("Div", w("Mul", w("Log", rounded), x), w("Sub", rounded, 1.0))
    near = w("Where", w("Equal", rounded, 1.0), x, corrected)
    return w("Where", w("Less", w("Abs", x), 0.5), near, w("Log", rounded))


def _expm1(w: Writer, x: str) -> str:
    half = w("Mul", x, 0.5)
    near = w("Mul", w("Mul", w("Sinh", half), 2.0), w("Exp", half))
    return w("Where", w("Less", w("Abs", x), 0.5), near, w("Sub", w("Exp", x), 1.0))


def _atan2(w: Writer, y: str, x: str) -> str:
    def is_negative(value: str) -> str:  # Also true of -0.
        return w("Or", w("Less", value, 0.0), w("Less", w("Reciprocal", value), 0.0))

    height, width = w("Abs", y), w("Abs", x)
    diagonal = w("Where", w("Equal", height, 0.0), 0.0, math.pi / 4)
    angle = w("Where", w("Equal", height, width), diagonal, w("Atan", w("Div", height, width)))
    angle = w("Where", is_negative(x), w("Sub", math.pi, angle), angle)
    return w("Where", is_negative(y), w("Neg", angle), angle)


def _is_past(w: Writer, rest: str, b: str, zero: float = 0.0) -> str:
    """Whether a quotient that was rounded toward zero, leaving `rest`, lies above the floor."""
    return w("Less", w("Mul", w("Sign", rest), w("Sign", b)), zero)


def _remainder(w: Writer, a: str, b: str) -> str:
    rest = w("Mod", a, b, fmod=1)
    return w("Where", _is_past(w, rest, b), w("Add", rest, b), rest)


def _floor_divide(w: Writer, a: str, b: str) -> str:
    rest = w("Mod", a, b, fmod=1)
    whole = w("Round", w("Div", w("Sub", a, rest), b))
    return w("Where", w("Equal", b, 0.0), w("Div", a, b), w("Where", _is_past(w, rest, b), w("Sub", whole, 1.0), whole))


def _whole_floor_divide(w: Writer, a: str, b: str) -> str:
    whole = w("Div", a, b)
    return w("Where", _is_past(w, w("Sub", a, w("Mul", whole, b)), b, 0), w("Sub", whole, 1), whole)


def _chained(w: Writer, gradient: str, slope: str, product: str) -> str:
    is_stopped = w("And", w("Equal", slope, 0.0), w("Equal", gradient, gradient))
    return w("Where", w("Or", w("Equal", gradient, 0.0), is_stopped), 0.0, product)


def _whole_division(formula: Formula) -> Formula:
    """gradloom gives 0 for a divisor of 0, where a runtime may trap."""

    def guarded(w: Writer, a: str, b: str) -> str:
        is_zero = w("Equal", b, 0)
        return w("Where", is_zero, 0, formula(w, a, w("Where", is_zero, 1, b)))

    return guarded


_LOGIC = {f"logical_{op.lower()}": _op(op) for op in ("Not", "And", "Or", "Xor")}
_COMPARISONS: dict[str, Formula] = {
    **{op.lower(): _op(op) for op in ("Equal", "Less", "Greater")},
    **{f"{op.lower()}_equal": _op(f"{op}OrEqual") for op in ("Less", "Greater")},
    "not_equal": lambda w, a, b: w("Not", w("Equal", a, b)),
}
_EITHER: dict[str, Formula] = {
    **_COMPARISONS,
    **{name: _op(name.title()) for name in ("abs", "sign", "add", "pow", "where")},
    **{name: _op(name[:3].title()) for name in ("negative", "subtract", "multiply", "maximum", "minimum")},
}
_REAL: dict[str, Formula] = {
    **_EITHER,
    **{name: _op(name.title()) for name in ("floor", "ceil", "round", "exp", "log", "sqrt", "erf")},
    **{name: _op(name.title()) for name in ("sin", "cos", "tan", "asin", "acos", "atan")},
    **{name: _op(name.title()) for name in ("tanh", "sigmoid", "softplus", "relu")},
    "trunc": lambda w, x: w("Where", w("Less", x, 0.0), w("Ceil", x), w("Floor", x)),
    "expm1": _expm1,
    "log1p": _log1p,
    "rsqrt": lambda w, x: w("Reciprocal", w("Sqrt", x)),
    "relu_grad": lambda w, gradient, y: w("Where", w("LessOrEqual", y, 0.0), 0.0, gradient),
    "divide": _op("Div"),
    "chain": lambda w, a, b: _chained(w, a, b, w("Mul", a, b)),
    "chain_over": lambda w, a, b: _chained(w, a, w("Reciprocal", b), w("Div", a, b)),
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "atan2": _atan2,
}
_WHOLE: dict[str, Formula] = {
    **_EITHER,
    **dict.fromkeys(("floor", "ceil", "round", "trunc"), _op("Identity")),
    "relu": lambda w, x: w("Max", x, 0),
    "floor_divide": _whole_division(_whole_floor_divide),
    "remainder": _whole_division(_op("Mod")),
    **{f"bitwise_{op.lower()}": _op(f"Bitwise{op}") for op in ("And", "Or", "Xor")},
}
ELEMENTWISE = {"cast", *_LOGIC, *_REAL, *_WHOLE}


def write_elementwise(w: Writer, node: Node, *operands: str) -> str:
    dtype = node.inputs[-1].dtype
    if node.op == "cast":
        return w.cast(operands[0], dtype, node.dtype)
    if node.op in _LOGIC:
        return _LOGIC[node.op](w, *operands)
    wide, formulas = ("float32", _REAL) if dtype.name in FLOAT_DTYPES else ("int64", _WHOLE)
    first = int(node.op == "where")
    result = formulas[node.op](w, *operands[:first], *(w.cast(x, dtype, wide) for x in operands[first:]))
    return result if node.op in _COMPARISONS else w.cast(result, wide, node.dtype)

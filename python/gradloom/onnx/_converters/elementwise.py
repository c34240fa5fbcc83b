"""Arithmetic and comparisons. On known values they fold with NumPy."""

import functools
import math
from typing import Any, Literal

import numpy as np

from ... import _ops as gl
from ..._frontend import Tensor
from ..._ops._hyperbolic import HYPERBOLIC
from .._values import Value, is_float
from .registry import Call, Fixed, Wide, converts, formulas, widened

# An op's function has the same name in NumPy and in gradloom. For most, that is the op's own in lower case.
_FUNCTIONS = {
    **{op: op.lower() for op in ("Abs", "Add", "Ceil", "Floor", "Reciprocal", "Round", "Sign", "Sqrt", "Where")},
    **{op: op.lower() for op in ("Acos", "Asin", "Atan", "Cos", "Sin", "Tan", "Tanh", "Exp", "Expm1", "Log", "Log1p")},
    **{op: op.lower() for op in ("Equal", "Greater", "Less", "IsNaN")},
    **{f"{op}OrEqual": f"{op.lower()}_equal" for op in ("Greater", "Less")},
    **{op: f"logical_{op.lower()}" for op in ("And", "Not", "Or", "Xor")},
    **{f"Bitwise{op}": f"bitwise_{op.lower()}" for op in ("And", "Or", "Xor")},
    **{"Mul": "multiply", "Neg": "negative", "Sub": "subtract"},
}

formulas(Value, BitwiseNot=lambda x: ~x)
formulas(Tensor, Fixed, Clip=lambda x, low=None, high=None: gl.clip(x, low, high))


@converts(*_FUNCTIONS)
def same_name(call: Call, *inputs: Value) -> Any:
    xp, operands = call.alike(*inputs)
    return getattr(xp, _FUNCTIONS[call.node.op])(*operands)


@converts("Max", "Min", "Sum", "Mean")
def variadic(call: Call, *inputs: Value) -> Any:
    xp, operands = call.alike(*inputs)
    if call.node.op == "Mean":
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        return gl.stack([gl.broadcast_to(call.tensor(x), shape) for x in operands]).mean(0)
    combine = {"Max": xp.maximum, "Min": xp.minimum}.get(call.node.op, xp.add)
    return functools.reduce(combine, map(widened, operands)).astype(inputs[0].dtype)


@converts("Div")
def divide(call: Call, a: Value, b: Value) -> Any:
    xp, (x, y) = call.alike(a, b)
    if is_float(x):
        return x / y
    quotient = x // y
    return xp.where((quotient < 0) & (quotient * y != x), quotient + 1, quotient)  # Toward zero.


@converts("Mod")
def modulo(call: Call, a: Value, b: Value, *, fmod: Literal[0, 1] = 0) -> Any:
    xp, (x, y) = call.alike(a, b)
    if not fmod:
        return x % y
    if is_float(x):
        return xp.where(x < 0, -(-x % abs(y)), x % abs(y))
    rest = x % y
    return xp.where((rest != 0) & ((x < 0) != (y < 0)), rest - y, rest)


@converts("Pow")
def power(call: Call, base: Value, exponent: Value) -> Any:
    if isinstance(exponent, np.ndarray) and isinstance(base, Tensor):  # An integer's whole powers stay exact.
        is_whole = not is_float(exponent) or (not is_float(base) and ((exponent % 1 == 0) & (exponent >= 0)).all())
        exponent = exponent.astype("int64" if is_whole else "float32")
    xp, (x, y) = call.alike(base, exponent)
    return xp.pow(widened(x), widened(y)).astype(base.dtype)


@converts("BitShift")
def bit_shift(x: Tensor, y: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    wide, count = x.astype("int64"), y.astype("int64")
    count = gl.where((count < 0) | (count > 64), 64, count)
    half = count // 2  # Two steps, as 2**63 is not an int64.
    first, second = 2**half, 2 ** (count - half)
    return (wide * first * second if direction == "LEFT" else wide // first // second).astype(x.dtype)


@converts("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return ((x == -math.inf) & bool(detect_negative)) | ((x == math.inf) & bool(detect_positive))


formulas(Wide, **{name.title(): function for name, function in HYPERBOLIC.items()})

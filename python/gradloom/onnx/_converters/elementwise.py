"""Arithmetic, comparisons and casts. On known values they fold with NumPy."""

import functools
import math
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from ... import _ops as gl
from ..._frontend import Tensor
from .._program import Node
from .._values import TENSOR_DTYPES, UnsupportedError, Value, dtype_of, is_float, tensor_dtype, varying_source
from .registry import Call, Fixed, Wide, converts, widened

# Each has the same name in NumPy and in gradloom.
_FOLDED = {
    "Abs": "abs",
    "Acos": "acos",
    "Add": "add",
    "And": "logical_and",
    "Asin": "asin",
    "Atan": "atan",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "Ceil": "ceil",
    "Cos": "cos",
    "Equal": "equal",
    "Exp": "exp",
    "Expm1": "expm1",
    "Floor": "floor",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "IsNaN": "isnan",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Log": "log",
    "Log1p": "log1p",
    "Mul": "multiply",
    "Neg": "negative",
    "Not": "logical_not",
    "Or": "logical_or",
    "Reciprocal": "reciprocal",
    "Round": "round",
    "Sign": "sign",
    "Sin": "sin",
    "Sqrt": "sqrt",
    "Sub": "subtract",
    "Tan": "tan",
    "Tanh": "tanh",
    "Where": "where",
    "Xor": "logical_xor",
}
# Shape arithmetic may pass through these, though no tensor has them.
_NUMPY_DTYPES = ("float64", "int8", "int16", "uint16", "uint32", "uint64")


@converts(*_FOLDED)
def same_name(call: Call, *inputs: Value) -> Any:
    xp, operands = call.alike(*inputs)
    return getattr(xp, _FOLDED[call.node.op])(*operands)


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


@converts("BitwiseNot")
def bitwise_not(x: Value) -> Any:
    return ~x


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


@converts("Clip")
def clip(x: Tensor, low: Fixed | None = None, high: Fixed | None = None) -> Tensor:
    return gl.clip(x, low, high)


@converts("Sinh", "Cosh", "Asinh", "Acosh", "Atanh")
def hyperbolic(call: Call, x: Wide) -> Tensor:
    match call.node.op:
        case "Sinh" | "Cosh":  # From half the angle, as exp(x) overflows before they do.
            up, down = gl.expm1(x * 0.5), gl.expm1(x * -0.5)
            gap = up - down
            return gap * ((up + down) * 0.5 + 1) if call.node.op == "Sinh" else gap * 0.5 * gap + 1
        case "Asinh":
            sign = gl.where(x < 0, -1.0, 1.0)  # Not abs and sign, whose gradients vanish at zero.
            size = x * sign
            small, large = gl.clip(size, None, 1e4), gl.clip(size, 1e4)  # Beyond this, x * x + 1 is x * x.
            near = gl.log1p(small + small * small / (1 + gl.sqrt(small * small + 1)))
            return sign * gl.where(size > 1e4, gl.log(large) + math.log(2), near)
        case "Acosh":
            return 2 * gl.log(gl.sqrt((x + 1) * 0.5) + gl.sqrt((x - 1) * 0.5))
    return (gl.log1p(x) - gl.log1p(-x)) * 0.5


def _cast_problems(node: Node) -> Iterator[str]:
    if (name := dtype_of(node.attributes["to"]).name) not in TENSOR_DTYPES + _NUMPY_DTYPES:
        yield f"dtype {'string' if name == 'object' else name} (in Cast)"


# `saturate` and `round_mode` concern only casts to float8, which are refused.
@converts("Cast", check=_cast_problems)
@converts("CastLike")
def cast(
    x: Value,
    like: Value | None = None,
    *,
    to: int = 0,
    saturate: Literal[0, 1] = 1,
    round_mode: Literal["up", "down", "nearest"] = "up",
) -> Value:
    dtype = dtype_of(to) if like is None else like.dtype
    if dtype.name not in _NUMPY_DTYPES:
        return x.astype(tensor_dtype(dtype))
    if varying_source(x) is not None:
        raise UnsupportedError(f"dtype {dtype.name} is not supported, other than in shape arithmetic")
    return np.asarray(x).astype(dtype)

"""Elementwise ops. Operands broadcast as in NumPy, and dtypes are promoted as in PyTorch."""

from __future__ import annotations

import math

from numpy.typing import DTypeLike

from .. import _core
from .._arrays import dtype_name
from .._tensor import Tensor, TensorLike, call, elementwise, optional


def negative(x: Tensor) -> Tensor:
    return elementwise("negative", x)


def abs(x: Tensor) -> Tensor:
    return elementwise("abs", x)


def sign(x: Tensor) -> Tensor:
    return elementwise("sign", x)


def floor(x: Tensor) -> Tensor:
    return elementwise("floor", x)


def ceil(x: Tensor) -> Tensor:
    return elementwise("ceil", x)


def round(x: Tensor) -> Tensor:
    return elementwise("round", x)


def trunc(x: Tensor) -> Tensor:
    return elementwise("trunc", x)


def exp(x: Tensor) -> Tensor:
    return elementwise("exp", x)


def expm1(x: Tensor) -> Tensor:
    return elementwise("expm1", x)


def log(x: Tensor) -> Tensor:
    return elementwise("log", x)


def log1p(x: Tensor) -> Tensor:
    return elementwise("log1p", x)


def sqrt(x: Tensor) -> Tensor:
    return elementwise("sqrt", x)


def rsqrt(x: Tensor) -> Tensor:
    return elementwise("rsqrt", x)


def sin(x: Tensor) -> Tensor:
    return elementwise("sin", x)


def cos(x: Tensor) -> Tensor:
    return elementwise("cos", x)


def tan(x: Tensor) -> Tensor:
    return elementwise("tan", x)


def asin(x: Tensor) -> Tensor:
    return elementwise("asin", x)


def acos(x: Tensor) -> Tensor:
    return elementwise("acos", x)


def atan(x: Tensor) -> Tensor:
    return elementwise("atan", x)


def tanh(x: Tensor) -> Tensor:
    return elementwise("tanh", x)


def erf(x: Tensor) -> Tensor:
    return elementwise("erf", x)


def sigmoid(x: Tensor) -> Tensor:
    return elementwise("sigmoid", x)


def relu(x: Tensor) -> Tensor:
    return elementwise("relu", x)


def logical_not(x: Tensor) -> Tensor:
    return elementwise("logical_not", x)


def add(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("add", x1, x2)


def subtract(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("subtract", x1, x2)


def multiply(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("multiply", x1, x2)


def divide(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("divide", x1, x2)


def floor_divide(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("floor_divide", x1, x2)


def remainder(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("remainder", x1, x2)


def pow(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("pow", x1, x2)


def atan2(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("atan2", x1, x2)


def maximum(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("maximum", x1, x2)


def minimum(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("minimum", x1, x2)


def equal(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("equal", x1, x2)


def not_equal(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("not_equal", x1, x2)


def less(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("less", x1, x2)


def less_equal(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("less_equal", x1, x2)


def greater(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("greater", x1, x2)


def greater_equal(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("greater_equal", x1, x2)


def logical_and(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("logical_and", x1, x2)


def logical_or(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("logical_or", x1, x2)


def logical_xor(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("logical_xor", x1, x2)


def bitwise_and(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("bitwise_and", x1, x2)


def bitwise_or(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("bitwise_or", x1, x2)


def bitwise_xor(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("bitwise_xor", x1, x2)


def square(x: Tensor) -> Tensor:
    return multiply(x, x)


def reciprocal(x: Tensor) -> Tensor:
    return divide(1, x)


def isnan(x: Tensor) -> Tensor:
    return not_equal(x, x)


def isinf(x: Tensor) -> Tensor:
    return equal(abs(astype(x, "float32")), math.inf)


def isfinite(x: Tensor) -> Tensor:
    return less(abs(astype(x, "float32")), math.inf)


def where(condition: TensorLike, x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("where", condition, x1, x2)


def clip(x: Tensor, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
    return call(_core.clip, x, optional(x, min), optional(x, max))


def astype(x: Tensor, dtype: DTypeLike) -> Tensor:
    return call(_core.astype, x, dtype_name(dtype))


def stop_gradient(x: Tensor) -> Tensor:
    """The same value, which gradients treat as a constant."""
    return call(_core.stop_gradient, x)

"""Elementwise ops. Operands broadcast as in NumPy, and dtypes are promoted as in PyTorch."""

from __future__ import annotations

import math

from numpy.typing import DTypeLike

from .. import _core
from .._arrays import dtype_name
from .._frontend import Tensor, TensorLike, blames_arguments, call, elementwise, optional


@blames_arguments
def negative(x: Tensor) -> Tensor:
    return elementwise("negative", x)


@blames_arguments
def abs(x: Tensor) -> Tensor:
    return elementwise("abs", x)


@blames_arguments
def sign(x: Tensor) -> Tensor:
    return elementwise("sign", x)


@blames_arguments
def floor(x: Tensor) -> Tensor:
    return elementwise("floor", x)


@blames_arguments
def ceil(x: Tensor) -> Tensor:
    return elementwise("ceil", x)


@blames_arguments
def round(x: Tensor) -> Tensor:
    return elementwise("round", x)


@blames_arguments
def trunc(x: Tensor) -> Tensor:
    return elementwise("trunc", x)


@blames_arguments
def exp(x: Tensor) -> Tensor:
    return elementwise("exp", x)


@blames_arguments
def expm1(x: Tensor) -> Tensor:
    return elementwise("expm1", x)


@blames_arguments
def log(x: Tensor) -> Tensor:
    return elementwise("log", x)


@blames_arguments
def log1p(x: Tensor) -> Tensor:
    return elementwise("log1p", x)


@blames_arguments
def sqrt(x: Tensor) -> Tensor:
    return elementwise("sqrt", x)


@blames_arguments
def rsqrt(x: Tensor) -> Tensor:
    return elementwise("rsqrt", x)


@blames_arguments
def sin(x: Tensor) -> Tensor:
    return elementwise("sin", x)


@blames_arguments
def cos(x: Tensor) -> Tensor:
    return elementwise("cos", x)


@blames_arguments
def tan(x: Tensor) -> Tensor:
    return elementwise("tan", x)


@blames_arguments
def asin(x: Tensor) -> Tensor:
    return elementwise("asin", x)


@blames_arguments
def acos(x: Tensor) -> Tensor:
    return elementwise("acos", x)


@blames_arguments
def atan(x: Tensor) -> Tensor:
    return elementwise("atan", x)


@blames_arguments
def tanh(x: Tensor) -> Tensor:
    return elementwise("tanh", x)


@blames_arguments
def erf(x: Tensor) -> Tensor:
    return elementwise("erf", x)


@blames_arguments
def sigmoid(x: Tensor) -> Tensor:
    return elementwise("sigmoid", x)


@blames_arguments
def relu(x: Tensor) -> Tensor:
    return elementwise("relu", x)


@blames_arguments
def logical_not(x: Tensor) -> Tensor:
    return elementwise("logical_not", x)


@blames_arguments
def add(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("add", x1, x2)


@blames_arguments
def subtract(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("subtract", x1, x2)


@blames_arguments
def multiply(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("multiply", x1, x2)


@blames_arguments
def divide(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("divide", x1, x2)


@blames_arguments
def floor_divide(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("floor_divide", x1, x2)


@blames_arguments
def remainder(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("remainder", x1, x2)


@blames_arguments
def pow(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("pow", x1, x2)


@blames_arguments
def atan2(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("atan2", x1, x2)


@blames_arguments
def maximum(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("maximum", x1, x2)


@blames_arguments
def minimum(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("minimum", x1, x2)


@blames_arguments
def equal(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("equal", x1, x2)


@blames_arguments
def not_equal(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("not_equal", x1, x2)


@blames_arguments
def less(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("less", x1, x2)


@blames_arguments
def less_equal(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("less_equal", x1, x2)


@blames_arguments
def greater(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("greater", x1, x2)


@blames_arguments
def greater_equal(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("greater_equal", x1, x2)


@blames_arguments
def logical_and(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("logical_and", x1, x2)


@blames_arguments
def logical_or(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("logical_or", x1, x2)


@blames_arguments
def logical_xor(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("logical_xor", x1, x2)


@blames_arguments
def bitwise_and(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("bitwise_and", x1, x2)


@blames_arguments
def bitwise_or(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("bitwise_or", x1, x2)


@blames_arguments
def bitwise_xor(x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("bitwise_xor", x1, x2)


@blames_arguments
def square(x: Tensor) -> Tensor:
    return multiply(x, x)


@blames_arguments
def reciprocal(x: Tensor) -> Tensor:
    return divide(1, x)


@blames_arguments
def isnan(x: Tensor) -> Tensor:
    return not_equal(x, x)


@blames_arguments
def isinf(x: Tensor) -> Tensor:
    return equal(abs(astype(x, "float32")), math.inf)


@blames_arguments
def isfinite(x: Tensor) -> Tensor:
    return less(abs(astype(x, "float32")), math.inf)


@blames_arguments
def where(condition: TensorLike, x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise("where", condition, x1, x2)


@blames_arguments
def clip(x: Tensor, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
    return call(_core.clip, x, optional(x, min), optional(x, max))


@blames_arguments
def astype(x: Tensor, dtype: DTypeLike) -> Tensor:
    return call(_core.astype, x, dtype_name(dtype))


@blames_arguments
def stop_gradient(x: Tensor) -> Tensor:
    """The same value, which gradients treat as a constant."""
    return call(_core.stop_gradient, x)

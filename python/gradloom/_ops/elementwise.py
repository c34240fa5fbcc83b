"""Elementwise ops. Operands broadcast as in NumPy, and dtypes are promoted as in PyTorch."""

from __future__ import annotations

import math

from numpy.typing import DTypeLike

from .. import _core
from .._arrays import dtype_name
from .._frontend import Tensor, TensorLike, blames_arguments, call, elementwise as _elementwise, optional, variant


def _unary(name: str, x: Tensor) -> Tensor:
    return _elementwise(name, x)


def _binary(name: str, x1: TensorLike, x2: TensorLike) -> Tensor:
    return _elementwise(name, x1, x2)


negative = variant("negative", _unary, "negative")
abs = variant("abs", _unary, "abs")
sign = variant("sign", _unary, "sign")
floor = variant("floor", _unary, "floor")
ceil = variant("ceil", _unary, "ceil")
round = variant("round", _unary, "round")
trunc = variant("trunc", _unary, "trunc")
exp = variant("exp", _unary, "exp")
expm1 = variant("expm1", _unary, "expm1")
log = variant("log", _unary, "log")
log1p = variant("log1p", _unary, "log1p")
sqrt = variant("sqrt", _unary, "sqrt")
rsqrt = variant("rsqrt", _unary, "rsqrt")
sin = variant("sin", _unary, "sin")
cos = variant("cos", _unary, "cos")
tan = variant("tan", _unary, "tan")
asin = variant("asin", _unary, "asin")
acos = variant("acos", _unary, "acos")
atan = variant("atan", _unary, "atan")
tanh = variant("tanh", _unary, "tanh")
erf = variant("erf", _unary, "erf")
sigmoid = variant("sigmoid", _unary, "sigmoid")
relu = variant("relu", _unary, "relu")
logical_not = variant("logical_not", _unary, "logical_not")

add = variant("add", _binary, "add")
subtract = variant("subtract", _binary, "subtract")
multiply = variant("multiply", _binary, "multiply")
divide = variant("divide", _binary, "divide")
floor_divide = variant("floor_divide", _binary, "floor_divide")
remainder = variant("remainder", _binary, "remainder")
pow = variant("pow", _binary, "pow")
atan2 = variant("atan2", _binary, "atan2")
maximum = variant("maximum", _binary, "maximum")
minimum = variant("minimum", _binary, "minimum")
equal = variant("equal", _binary, "equal")
not_equal = variant("not_equal", _binary, "not_equal")
less = variant("less", _binary, "less")
less_equal = variant("less_equal", _binary, "less_equal")
greater = variant("greater", _binary, "greater")
greater_equal = variant("greater_equal", _binary, "greater_equal")
logical_and = variant("logical_and", _binary, "logical_and")
logical_or = variant("logical_or", _binary, "logical_or")
logical_xor = variant("logical_xor", _binary, "logical_xor")
bitwise_and = variant("bitwise_and", _binary, "bitwise_and")
bitwise_or = variant("bitwise_or", _binary, "bitwise_or")
bitwise_xor = variant("bitwise_xor", _binary, "bitwise_xor")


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
    return _elementwise("where", condition, x1, x2)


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

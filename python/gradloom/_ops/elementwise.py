"""Elementwise ops. Operands broadcast as in NumPy, and dtypes are promoted as in PyTorch."""

from __future__ import annotations

import math

from numpy.typing import DTypeLike

from .. import _core
from .._arrays import dtype_name
from .._frontend.blame import variant
from .._frontend.objects import Tensor, TensorLike, call, elementwise, optional


def _unary(name: str, x: Tensor) -> Tensor:
    return elementwise(name, x)


def _binary(name: str, x1: TensorLike, x2: TensorLike) -> Tensor:
    return elementwise(name, x1, x2)


negative = variant(_unary, "negative")
abs = variant(_unary, "abs")
sign = variant(_unary, "sign")
floor = variant(_unary, "floor")
ceil = variant(_unary, "ceil")
round = variant(_unary, "round")
trunc = variant(_unary, "trunc")
exp = variant(_unary, "exp")
expm1 = variant(_unary, "expm1")
log = variant(_unary, "log")
log1p = variant(_unary, "log1p")
sqrt = variant(_unary, "sqrt")
rsqrt = variant(_unary, "rsqrt")
sin = variant(_unary, "sin")
cos = variant(_unary, "cos")
tan = variant(_unary, "tan")
asin = variant(_unary, "asin")
acos = variant(_unary, "acos")
atan = variant(_unary, "atan")
tanh = variant(_unary, "tanh")
erf = variant(_unary, "erf")
sigmoid = variant(_unary, "sigmoid")
relu = variant(_unary, "relu")
logical_not = variant(_unary, "logical_not")

add = variant(_binary, "add")
subtract = variant(_binary, "subtract")
multiply = variant(_binary, "multiply")
divide = variant(_binary, "divide")
floor_divide = variant(_binary, "floor_divide")
remainder = variant(_binary, "remainder")
pow = variant(_binary, "pow")
atan2 = variant(_binary, "atan2")
maximum = variant(_binary, "maximum")
minimum = variant(_binary, "minimum")
equal = variant(_binary, "equal")
not_equal = variant(_binary, "not_equal")
less = variant(_binary, "less")
less_equal = variant(_binary, "less_equal")
greater = variant(_binary, "greater")
greater_equal = variant(_binary, "greater_equal")
logical_and = variant(_binary, "logical_and")
logical_or = variant(_binary, "logical_or")
logical_xor = variant(_binary, "logical_xor")
bitwise_and = variant(_binary, "bitwise_and")
bitwise_or = variant(_binary, "bitwise_or")
bitwise_xor = variant(_binary, "bitwise_xor")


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

"""Hyperbolic functions of float32 tensors, for the ONNX and PyTorch importers."""

from __future__ import annotations

import math
from collections.abc import Callable

from .._frontend.objects import Tensor
from .elementwise import exp, expm1, log, log1p, sqrt, where


def _odd(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    sign = where(x < 0, -1.0, 1.0)  # Not abs and sign, whose gradients vanish at zero.
    return sign * function(x * sign)


def _sinh(size: Tensor) -> Tensor:
    root = exp(size * 0.5)  # exp(size) overflows before the result does.
    return where(size > 20, root * 0.5 * root, (expm1(size) - expm1(-size)) * 0.5)


def _asinh(size: Tensor) -> Tensor:
    near = log1p(size + size * size / (1 + sqrt(size * size + 1)))
    return where(size > 1e4, log(size) + math.log(2), near)  # Beyond this, x * x + 1 is x * x.


HYPERBOLIC: dict[str, Callable[[Tensor], Tensor]] = {
    "acosh": lambda x: 2 * log(sqrt((x + 1) * 0.5) + sqrt((x - 1) * 0.5)),
    "asinh": lambda x: _odd(_asinh, x),
    "atanh": lambda x: (log1p(x) - log1p(-x)) * 0.5,
    "cosh": lambda x: 2 * _odd(_sinh, x * 0.5) ** 2 + 1,
    "sinh": lambda x: _odd(_sinh, x),
}

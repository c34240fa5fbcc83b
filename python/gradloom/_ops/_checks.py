"""Argument checks for the composites that are written in Python. Each names `op` in its error."""

from __future__ import annotations

import functools
import operator

import numpy as np

from .. import _core
from .._frontend.objects import Tensor, handle_of


def is_float(x: Tensor) -> bool:
    return "float" in handle_of(x).dtype.name


def widened(op: str, x: Tensor) -> Tensor:
    """A float tensor as float32, so that only an op's result is rounded to 16 bits."""
    if not is_float(x):
        raise TypeError(f"{op}: needs a float tensor, not {x._handle}")
    return x.astype("float32")


def as_indices(op: str, role: str, x: Tensor) -> Tensor:
    if x.dtype.kind not in "iu":
        raise TypeError(f"{op}: {role} must be integers, not {x._handle}")
    return x.astype("int64")


def checked_axis(op: str, x: Tensor, axis: int) -> int:
    if not -x.ndim <= (axis := _core.integer(axis)) < x.ndim:
        raise ValueError(f"{op}: axis {axis} is out of range for {x._handle}")
    return axis % x.ndim


def common_shape(op: str, a: Tensor, b: Tensor) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(a.shape, b.shape)
    except ValueError:
        raise ValueError(f"{op}: {a._handle} and {b._handle} do not broadcast") from None


def common_dtype(*tensors: Tensor) -> np.dtype[np.generic]:
    return functools.reduce(operator.add, (x.context.zeros((), x.dtype) for x in tensors)).dtype


def check_choice(op: str, name: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise ValueError(f"{op}: {name} {value!r} is not one of {', '.join(map(repr, choices))}")

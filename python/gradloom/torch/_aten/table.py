"""The table, and what its converters share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ..._frontend import Context, Tensor


class Result(NamedTuple):
    """What PyTorch says of an op's first result."""

    context: Context
    shape: tuple[int, ...]
    dtype: str

    def full(self, value: Any) -> Tensor:
        return self.context.full(self.shape, value, self.dtype)


# A converter takes a Result and the op's arguments, and serves all its overloads. What it returns is given PyTorch's
# dtypes and shapes, so it may ignore `keepdim`. It returns NotImplemented to have the op decomposed.
Converter = Callable[..., Any]

TABLE: dict[str, Converter] = {}


def converts(names: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        TABLE.update(dict.fromkeys(names.split(), converter))
        return converter

    return register


def with_an_axis(x: Tensor) -> Tensor:
    """PyTorch lets a scalar have the axes 0 and -1."""
    return x if x.ndim else x.reshape(1)

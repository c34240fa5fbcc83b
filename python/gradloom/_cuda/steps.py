"""The core's plan as Python sees it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

ITEM_SIZES = {"bool": 1, "uint8": 1, "int32": 4, "int64": 8, "float16": 2, "bfloat16": 2, "float32": 4}

Span = tuple[int, int]  # Addresses from the first up to the second.


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two_from(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


@dataclass(frozen=True)
class Operand:
    """A strided view of device memory. Strides count elements."""

    address: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_leaf: bool = False
    is_product: bool = False  # In an epilogue: the product's result, which is never stored.

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> Span:
        if not self.count:
            return self.address, self.address
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
        return self.address + low * ITEM_SIZES[self.dtype], self.address + (high + 1) * ITEM_SIZES[self.dtype]

    def is_aligned(self, width: int) -> bool:
        """Whether a pack of `width` elements may be loaded from its start."""
        return self.address % min(16, width * ITEM_SIZES[self.dtype]) == 0

    def has_packs(self, width: int, axis: int = -1) -> bool:
        """Whether it consists of aligned packs of `width` elements along `axis`."""
        axis %= len(self.shape)
        others = (stride for i, stride in enumerate(self.strides) if i != axis and self.shape[i] > 1)
        is_whole = self.strides[axis] == 1 and self.shape[axis] % width == 0
        return is_whole and self.is_aligned(width) and all(stride % width == 0 for stride in others)

    def viewed(self, shape: Sequence[int], strides: Sequence[int] | None = None) -> Operand:
        return replace(self, shape=tuple(shape), strides=row_major(shape) if strides is None else tuple(strides))


@dataclass(frozen=True)
class Instruction:
    op: str
    dtype: str
    args: Sequence[int] = ()
    source: str = ""  # A C expression over a, b and c.
    value: float = 0


@dataclass(frozen=True)
class Result:
    value: int
    combine: str = ""  # For a reduction, a C expression over a and b.
    neutral: float = 0


@dataclass(frozen=True)
class Step:
    """One kernel, or a "map": `code` run at every index of one shape, with one of `results` for each output."""

    kernel: str
    inputs: Sequence[Operand]
    outputs: Sequence[Operand]
    attrs: dict[str, Any] = field(default_factory=dict)
    code: Sequence[Instruction] = ()
    results: Sequence[Result] = ()
    epilogue: Step | None = None


def copy_step(source: Operand, destination: Operand) -> Step:
    return Step("map", [source], [destination], code=[Instruction("load", source.dtype, [0])], results=[Result(0)])


def parse_step(raw: dict[str, Any], product_buffer: int | None = None) -> Step:
    def operand(item: dict[str, Any]) -> Operand:
        layout = tuple(item["shape"]), tuple(item["strides"])
        return Operand(item["address"], str(item["dtype"]), *layout, item["is_leaf"], item["buffer"] == product_buffer)

    return Step(
        raw["kernel"],
        [operand(item) for item in raw["inputs"]],
        [operand(item) for item in raw["outputs"]],
        raw["attrs"],
        [Instruction(**{**item, "dtype": str(item["dtype"])}) for item in raw["code"]],
        [Result(**item) for item in raw["results"]],
        raw["epilogue"] and parse_step(raw["epilogue"], raw["outputs"][0]["buffer"]),
    )

"""For the ops whose decomposition in PyTorch reads strides or values, or ends in a function that gradloom lacks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch


def _split(x: Any, sizes: list[int], dim: int = 0) -> Any:
    return [x.narrow(dim, end - size, size) for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]


def _one_hot(x: Any, count: int = -1) -> Any:
    return NotImplemented if count < 0 else (x[..., None] == torch.arange(count, device="cpu")).long()


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "split_with_sizes": _split,
    "one_hot": _one_hot,
    "exp2": lambda x: 2.0**x,
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
}

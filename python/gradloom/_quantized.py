"""Arrays in ggml's quantized formats."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from . import _core
from ._arrays import Array, natural_dtype

# The length and the bytes of a block, for each type that has kernels.
FORMATS: dict[str, tuple[int, int]] = _core.quantized_formats()
ENCODED = tuple(_core.encoded_formats())
# What llama-quantize stores in their place, where rows are not whole blocks of 256.
_FALLBACKS = {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}
_PIECE_LENGTH = 2**18


class QuantizedArray:
    """Floats that are stored in blocks along their last axis. `blocks` is uint8, of shape (..., bytes of a row)."""

    def __init__(self, blocks: Array, dtype: str) -> None:
        self.blocks, self.dtype = np.asarray(blocks), str(dtype).lower()
        if self.dtype not in FORMATS:
            raise ValueError(f"unknown type {dtype!r}: use one of {', '.join(FORMATS)}")
        if self.blocks.dtype != np.uint8:
            raise TypeError(f"quantized blocks are an array of uint8, not of {self.blocks.dtype}")
        length, size = FORMATS[self.dtype]
        if not self.blocks.ndim or self.blocks.shape[-1] % size:
            raise ValueError(f"a block of {self.dtype} has {size} bytes, so the shape cannot be {self.blocks.shape}")
        self.shape: tuple[int, ...] = (*self.blocks.shape[:-1], self.blocks.shape[-1] // size * length)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.blocks.nbytes

    def dequantize(self) -> Array:
        """The values, in a new float32 array."""
        values, blocks = np.empty(self.shape, np.float32), np.ascontiguousarray(self.blocks)
        _in_pieces(self.dtype, values, blocks, lambda part, stored: _core.expand_blocks(self.dtype, stored, part))
        return values

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a quantized array has to be expanded, which makes a copy")
        return np.asarray(self.dequantize(), dtype)

    def __repr__(self) -> str:
        return f"QuantizedArray(shape={self.shape}, dtype={self.dtype!r})"


def _in_pieces(type: str, values: Array, blocks: Array, work: Callable[[Array, Array], Any]) -> None:
    """Calls `work` on all cores, with matching pieces of the values and their blocks."""
    from concurrent.futures import ThreadPoolExecutor

    length, size = FORMATS[type]
    values, blocks, step = values.reshape(-1, length), blocks.reshape(-1, size), _PIECE_LENGTH // length
    if len(values) <= step:
        work(values, blocks)
        return
    with ThreadPoolExecutor(_core.default_thread_count()) as pool:
        list(pool.map(lambda at: work(values[at : at + step], blocks[at : at + step]), range(0, len(values), step)))


def fitting_type(type: str, row_length: int) -> str | None:
    """`type`, or else the one that stands in for it, if its blocks divide such a row."""
    return next((name for name in (type, _FALLBACKS.get(type, type)) if row_length % FORMATS[name][0] == 0), None)


def quantize(array: ArrayLike, type: str) -> QuantizedArray:
    """`array` rounded to a type such as "q4_k". The type's block, of 32 or 256 values, must divide the last axis."""
    if (name := str(type).lower()) not in ENCODED:
        raise ValueError(f"cannot quantize to the type {type!r}: use one of {', '.join(ENCODED)}")
    values, (length, size) = np.asarray(array), FORMATS[name]
    if values.dtype.kind != "f":
        natural_dtype(values)  # Refuses all but real numbers.
    if not values.ndim or values.shape[-1] % length:
        raise ValueError(f"{name} needs a last axis that is a multiple of {length}, and the shape is {values.shape}")

    def encode(part: Array, stored: Array) -> None:
        with np.errstate(all="ignore"):  # The encoder refuses the infinities that this makes.
            _core.quantize_blocks(name, np.require(part, np.float32, ["C", "A"]), stored)

    blocks = np.empty((*values.shape[:-1], values.shape[-1] // length * size), np.uint8)
    _in_pieces(name, values, blocks, encode)
    return QuantizedArray(blocks, name)

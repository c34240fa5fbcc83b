"""Reading one GGUF file. The gguf package's own reader trusts the header's sizes, and is slow on a vocabulary."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType, GGUFValueType as ValueType

from .._arrays import Array
from . import _json
from ._gguf_types import DTYPE_KEY, DTYPES, NUMBERS, WIDENED, python_value
from ._weights import Entry, Weights

_MAX_AXES = 64  # NumPy's limit.


class _Cursor:
    """Reads a mapped file in order, and checks each size against the file first."""

    def __init__(self, path: Path) -> None:
        self.data = np.asarray(np.memmap(path, mode="r")).data
        self.offset = 0
        self.is_big_endian = bytes(self.data[4:6]) == b"\0\0"  # The version is a small number.

    def require(self, size: int) -> None:
        if self.offset + size > len(self.data):
            raise ValueError(f"it needs {self.offset + size:,} bytes or more and has {len(self.data):,}")

    def take(self, size: int) -> memoryview:
        self.require(size)
        self.offset += size
        return self.data[self.offset - size : self.offset]

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "big" if self.is_big_endian else "little")

    def numbers(self, dtype: np.dtype[Any], count: int) -> Array:
        return np.frombuffer(self.take(count * dtype.itemsize), dtype.newbyteorder(">" if self.is_big_endian else "<"))

    def text(self) -> str:
        # Vocabularies hold pieces of characters. This way they are written back as they were.
        return str(self.take(self.integer(8)), "utf-8", "surrogateescape")

    def value(self, kind: int) -> Any:
        if kind == ValueType.STRING:
            return self.text()
        if kind != ValueType.ARRAY:
            return python_value(self.numbers(NUMBERS[ValueType(kind)], 1).reshape(()))
        kind, count = ValueType(self.integer(4)), self.integer(8)
        if kind in NUMBERS:
            return python_value(self.numbers(NUMBERS[kind], count))
        self.require(8 * count)
        return [self.value(kind) for _ in range(count)]

    def tensor_info(self) -> tuple[tuple[int, ...], int, int]:
        """The shape, the type, and the offset in the file's data."""
        if (axes := self.integer(4)) > _MAX_AXES:
            raise ValueError(f"a tensor has {axes:,} axes")
        return tuple([self.integer(8) for _ in range(axes)][::-1]), self.integer(4), self.integer(8)

    def table(self, what: str, count: int, read_item: Any) -> dict[str, Any]:
        self.require(13 * count)  # The least that a name and its item take.
        items: dict[str, Any] = {}
        for _ in range(count):
            if (name := self.text()) in items:
                raise ValueError(f"two {what} are named {name!r}")
            items[name] = read_item()
        return items


def _entry(file: _Cursor, name: str, shape: tuple[int, ...], raw_type: int) -> Entry:
    if raw_type not in gguf.GGML_QUANT_SIZES:
        raise ValueError(f"tensor {name!r} has the unknown type {raw_type}")
    if (kind := TensorType(raw_type)) in DTYPES:
        dtype = DTYPES[kind]
        words = file.numbers(np.dtype(f"u{dtype.itemsize}"), math.prod(shape)).reshape(shape)
        return Entry(shape, dtype, lambda: words.astype(f"=u{dtype.itemsize}", copy=False).view(dtype))
    if file.is_big_endian:
        raise ValueError(f"tensor {name!r} is quantized in the other byte order; convert the file first")
    byte_shape = gguf.quant_shape_to_byte_shape(shape or (1,), kind)
    blocks = file.numbers(np.dtype(np.uint8), math.prod(byte_shape)).reshape(byte_shape)
    return Entry(shape, np.dtype(np.float32), lambda: _dequantized(name, shape, blocks, kind), (kind.name, blocks))


def _dequantized(name: str, shape: tuple[int, ...], blocks: Array, kind: TensorType) -> Array:
    result = np.empty(shape, np.float32)
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    source, destination = blocks.reshape(-1), result.reshape(-1)
    step = 2**18 // block_size  # In pieces, since gguf keeps several copies of what it is given.
    try:
        for first in range(0, source.size // block_bytes, step):
            piece = gguf.dequantize(source[first * block_bytes : (first + step) * block_bytes], kind)
            destination[first * block_size : (first + step) * block_size] = piece
    except NotImplementedError:
        raise ValueError(f"tensor {name!r} has the type {kind.name}, which gguf cannot dequantize") from None
    return result


def _contents(file: _Cursor) -> tuple[dict[str, Entry], dict[str, Any]]:
    if (version := file.integer(4)) not in (2, 3):
        raise ValueError(f"it has version {version}, and this reads 2 and 3")
    tensor_count, key_count = file.integer(8), file.integer(8)
    metadata = file.table("keys", key_count, lambda: file.value(file.integer(4)))
    infos = file.table("tensors", tensor_count, file.tensor_info)
    alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1 or alignment & (alignment - 1):
        raise ValueError(f"general.alignment is {alignment!r}, not a power of two")
    start, entries = file.offset + -file.offset % alignment, {}
    for name, (shape, kind, offset) in infos.items():
        file.offset = start + offset
        entries[name] = _entry(file, name, shape, kind)
    return entries, metadata


def read(path: Path) -> Weights:
    file = _Cursor(path)
    if bytes(file.data[:4]) != b"GGUF":
        raise ValueError("not a GGUF file: it does not start with the bytes GGUF")
    file.take(4)
    try:
        entries, metadata = _contents(file)
    except (ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"truncated or corrupt GGUF file: {error}") from None
    for name, entry in entries.items():
        dtype = metadata.pop(DTYPE_KEY + name, None)
        if isinstance(dtype, str) and WIDENED.get(dtype) == entry.dtype.name:
            entries[name] = Entry(entry.shape, np.dtype(dtype), entry.read)
    return Weights(path, entries, _json.unpacked(metadata))

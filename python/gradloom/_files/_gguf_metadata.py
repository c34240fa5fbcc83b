"""GGUF's metadata: its types, what stands for them in Python, and their bytes."""

from __future__ import annotations

import contextlib
import mmap
import struct
from collections.abc import Callable
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np

from .._arrays import Array
from . import _json, _llama_cpp


class ValueType(IntEnum):
    UINT8, INT8, UINT16, INT16, UINT32, INT32, FLOAT32, BOOL, STRING, ARRAY, UINT64, INT64, FLOAT64 = range(13)


_NUMBERS: dict[ValueType, np.dtype[Any]] = {
    kind: np.dtype(kind.name.lower()) for kind in ValueType if kind not in (ValueType.STRING, ValueType.ARRAY)
}
_VALUE_TYPES = {dtype.name: kind for kind, dtype in _NUMBERS.items()}


class _Stored:
    """A value from a file, which remembers its type there because `_usual` would choose another."""

    stored_as: str


class _Int(_Stored, int): ...


class _Float(_Stored, float): ...


class _List(_Stored, list[Any]): ...


def _usual(value: Any) -> Array | None:
    """A Python number, or a list of them, in the first of GGUF's usual types that holds it exactly."""
    items = value if isinstance(value, list | tuple) else [value]
    kinds = set(map(type, items))
    if not items or not all(issubclass(kind, int | float) for kind in kinds):
        return None
    if kinds == {bool}:
        return np.array(value, bool)
    if not any(issubclass(kind, float) for kind in kinds):
        for name in ("int32", "int64", "uint64") if items is value else ("uint32", "int32", "int64", "uint64"):
            if np.iinfo(name).min <= min(items) and max(items) <= np.iinfo(name).max:
                return np.array(value, name)
        return None
    wide = np.array(value, np.float64)
    with np.errstate(all="ignore"):
        narrow = wide.astype(np.float32)
    return narrow if np.array_equal(narrow, wide, equal_nan=True) else wide


def _python_value(numbers: Array) -> Any:
    """The number or list that `_numbers_of` turns back into this array."""
    value = numbers.tolist()
    if numbers.ndim and numbers.size and numbers.dtype.name in ("int32", "float32"):  # Known without a look at each.
        return value
    if (usual := _usual(value)) is not None and usual.dtype.name == numbers.dtype.name:
        return value
    stored = {int: _Int, float: _Float, list: _List}[type(value)](value)
    stored.stored_as = numbers.dtype.name
    return stored


def _numbers_of(value: Any) -> Array | None:
    """A number or a flat list of them in the type to store it as. None for anything else."""
    if isinstance(value, _Stored):
        numbers = _usual(value) if value or not isinstance(value, list) else np.empty(0)
        with np.errstate(all="ignore"):  # A list may have gained items that its type cannot hold.
            if numbers is not None and np.array_equal(same := numbers.astype(value.stored_as), numbers, equal_nan=True):
                return same
        return numbers
    if isinstance(value, list | tuple) and len(set(map(type, value))) == 1 and isinstance(value[0], np.generic):
        value = np.array(value)
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value) if value.ndim <= 1 and value.dtype.newbyteorder("=") in _NUMBERS.values() else None
    return _usual(value)


class Cursor:
    """Reads a mapped file in order, and checks each size against the file first."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        # Linux then reads the file into huge pages, from which a product streams weights faster.
        with contextlib.suppress(AttributeError, OSError):
            mapped.madvise(mmap.MADV_HUGEPAGE)
        self.data = memoryview(mapped)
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

    def texts(self, count: int) -> list[str]:
        """A vocabulary has up to a million, so most are read by the block."""
        texts: list[str] = []
        while (left := count - len(texts)) > 0:
            run = [] if self.is_big_endian or left < 64 else self._short_texts(left)
            texts += run
            if len(run) < 64:  # Blocks do not pay here.
                texts += [self.text() for _ in range(min(64, count - len(texts)))]
        return texts

    def _short_texts(self, most: int) -> list[str]:
        """The next strings, for as long as they have 1 to 255 bytes and none is zero: then a length is one byte and
        seven zeros, and nothing else is a zero."""
        block = np.frombuffer(self.data[self.offset : self.offset + 2**16], np.uint8).copy()
        zeros = np.flatnonzero(block == 0)
        count = min(most, len(zeros) // 7)
        starts = zeros[: 7 * count : 7] - 1
        ends = starts + 8 + block[starts]
        fits = (starts == np.append(0, ends[:-1])) & (zeros[6 : 7 * count : 7] == starts + 7)
        fits &= ends <= np.append(zeros[7::7], len(block))[:count]
        if not (count := count if fits.all() else int(fits.argmin())):
            return []
        block[starts[:count]] = 0
        self.offset += int(ends[count - 1])
        return str(block[8 : ends[count - 1]].data, "utf-8", "surrogateescape").split("\0" * 8)

    def value(self, kind: int) -> Any:
        if kind == ValueType.STRING:
            return self.text()
        if kind != ValueType.ARRAY:
            return _python_value(self.numbers(_NUMBERS[ValueType(kind)], 1).reshape(()))
        kind, count = ValueType(self.integer(4)), self.integer(8)
        if kind in _NUMBERS:
            return _python_value(self.numbers(_NUMBERS[kind], count))
        self.require(8 * count)
        return self.texts(count) if kind == ValueType.STRING else [self.value(kind) for _ in range(count)]

    def table(self, what: str, count: int, read_item: Callable[[], Any]) -> dict[str, Any]:
        self.require(13 * count)  # The least that a name and its item take.
        items: dict[str, Any] = {}
        for _ in range(count):
            if (name := self.text()) in items:
                raise ValueError(f"two {what} are named {name!r}")
            items[name] = read_item()
        return items


def string_bytes(text: str) -> bytes:
    encoded = text.encode("utf-8", "surrogateescape")
    return struct.pack("<Q", len(encoded)) + encoded


def _value(key: str, value: Any, architecture: str | None) -> bytes | None:
    """With its type in front. None for what ggml does not read, such as a list of lists."""
    if isinstance(value, str):
        return struct.pack("<I", ValueType.STRING) + string_bytes(value)
    if (numbers := _numbers_of(value)) is not None:
        numbers = _llama_cpp.retyped(key, numbers, architecture) if architecture else numbers
        kind, data = _VALUE_TYPES[numbers.dtype.name], numbers.astype(numbers.dtype.newbyteorder("<")).tobytes()
        start = struct.pack("<IIQ", ValueType.ARRAY, kind, len(numbers)) if numbers.ndim else struct.pack("<I", kind)
        return start + data
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return struct.pack("<IIQ", ValueType.ARRAY, ValueType.STRING, len(value)) + b"".join(map(string_bytes, value))
    return None


def key_bytes(metadata: dict[str, Any]) -> list[bytes]:
    if "" in metadata:
        raise ValueError("a metadata key is empty")
    architecture = metadata["general.architecture"] if _llama_cpp.runs(metadata) else None
    values = _json.packed(metadata, lambda key, value: _value(key, value, architecture))
    return [string_bytes(key) + value for key, value in values.items()]

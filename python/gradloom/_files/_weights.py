"""Named tensors that are read one at a time, so that a file need not fit in memory."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .._arrays import Array, is_small_float
from .._mappings import share_with_constants
from .._quantized import ENCODED, FORMATS, QuantizedArray
from ._errors import naming


def dtype_named(name: str) -> np.dtype[Any]:
    """Importing ml_dtypes can take longer than opening a model, so it waits for a dtype that NumPy lacks."""
    return np.dtype(name if name in np.sctypeDict else getattr(importlib.import_module("ml_dtypes"), name))


class Dtypes(Mapping[str, np.dtype[Any]]):
    """A table of dtypes, each made from its name when it is looked up."""

    def __init__(self, **names: str) -> None:
        self.names = names

    def __getitem__(self, key: str) -> np.dtype[Any]:
        return dtype_named(self.names[key])

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


# What `save` can store floats as.
FLOATS = Dtypes(f32="float32", f16="float16", bf16="bfloat16")
QUANTIZED = ENCODED


@dataclass(frozen=True)
class Entry:
    """A tensor that `read` gives in this shape and dtype. A quantized one also has its type's name and its bytes."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[], Array]
    quantized: tuple[str, Array] | None = None
    mapped: Array | None = None  # The same values where they lie in the file, if `read` makes a copy.

    @classmethod
    def of(cls, value: Any) -> Entry:
        """What tells its own shape and dtype, as a Tensor does, is read only when it is wanted."""
        if isinstance(value, QuantizedArray):
            return cls(value.shape, np.dtype(np.float32), value.dequantize, (value.dtype, value.blocks))
        array = value if isinstance(getattr(value, "dtype", None), np.dtype) else np.asarray(value)
        return cls(tuple(array.shape), array.dtype.newbyteorder("="), lambda: np.asarray(array))

    @property
    def type_name(self) -> str:
        return self.quantized[0] if self.quantized else self.dtype.name

    def array(self) -> Array:
        return np.asarray(self.read(), self.dtype)

    def as_stored(self) -> Array | QuantizedArray:
        """With no copy, and not expanded, wherever that can be."""
        if self.quantized and self.type_name in FORMATS:
            share_with_constants(blocks := self.quantized[1])
            return QuantizedArray(blocks, self.type_name)
        share_with_constants(array := self.array() if self.mapped is None else self.mapped)
        return array


class Weights(Mapping[str, Any]):
    """The tensors of a file by name, and its `metadata`."""

    def __init__(
        self, path: Path, entries: dict[str, Entry], metadata: dict[str, Any], is_foreign: bool = False
    ) -> None:
        self.metadata = metadata
        self._is_foreign = is_foreign  # The file bears the mark of a program that splits models.
        self._parts: dict[Path, Weights] = {}  # Those that were joined to give this, by their real paths.
        self._path = path
        self._entries = entries
        self._read: Callable[[Entry], Array | QuantizedArray] = Entry.array

    def _keep_as_stored(self) -> None:
        self._read = Entry.as_stored
        for name in sorted({entry.type_name for entry in self._entries.values() if entry.quantized} - FORMATS.keys()):
            message = f"{self._path}: the type {name.upper()} has no kernels, so its tensors are expanded to float32"
            warnings.warn(message, stacklevel=3)

    def __getitem__(self, name: str) -> Any:
        entry = self._entries[name]
        with naming(self._path):
            return self._read(entry)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors of {self._path}>"


def entries_of(tensors: Mapping[str, Any]) -> dict[str, Entry]:
    if not isinstance(tensors, Mapping):
        raise TypeError(f"expected a mapping of names to arrays or Tensors, not {type(tensors).__name__}")
    entries = {}
    for name in tensors:
        if not isinstance(name, str) or not name:
            raise TypeError(f"a tensor's name must be a string that is not empty, not {name!r}")
        entry = tensors._entries[name] if isinstance(tensors, Weights) else Entry.of(tensors[name])
        if entry.dtype.kind not in "biuc" and not is_float(entry.dtype):
            raise TypeError(f"tensor {name!r} has dtype {entry.dtype}, and only numbers can be saved")
        entries[name] = entry
    return entries


def storage_type(name: str | None) -> str | None:
    """Such as "f16" for "F16" or "float16"."""
    if name is None:
        return None
    lowered = str(name).lower()
    short = {long: key for key, long in FLOATS.names.items()}.get(lowered, lowered)
    if short not in (*FLOATS, *QUANTIZED):
        raise ValueError(f"unknown type {name!r}: use one of {', '.join((*FLOATS, *QUANTIZED))}")
    return short


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16" or is_small_float(dtype)


def cast(name: str, entry: Entry, stored_as: str | None) -> Entry:
    """The entry in a float type, if it holds floats."""
    if stored_as in QUANTIZED:
        raise ValueError(f"only GGUF files can hold the type {stored_as}")
    if stored_as is None or not is_float(entry.dtype):
        return entry
    dtype = FLOATS[stored_as]

    def read() -> Array:
        source = entry.array()
        with np.errstate(all="ignore"):
            result = (source.astype(np.float32) if source.itemsize == 1 else source).astype(dtype, copy=False)
            if result is not source and np.any(np.isinf(result) & np.isfinite(source)):
                raise ValueError(f"tensor {name!r} has values too large for {stored_as}")
        return result

    return Entry(entry.shape, dtype, read)

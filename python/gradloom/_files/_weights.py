"""Named tensors that are read one at a time, so that a file need not fit in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from .._arrays import Array
from ._errors import naming

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
SMALL_FLOATS = [np.dtype(getattr(ml_dtypes, name)) for name in ml_dtypes.__all__ if name.startswith("float")]


@dataclass(frozen=True)
class Entry:
    """A tensor that `read` gives in this shape and dtype. A quantized one also has its type's name and its bytes."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[], Array]
    quantized: tuple[str, Array] | None = None

    @classmethod
    def of(cls, value: Any) -> Entry:
        """What tells its own shape and dtype, as a Tensor does, is read only when it is wanted."""
        array = value if isinstance(getattr(value, "dtype", None), np.dtype) else np.asarray(value)
        return cls(tuple(array.shape), array.dtype.newbyteorder("="), lambda: np.asarray(array))

    @property
    def type_name(self) -> str:
        return self.quantized[0].lower() if self.quantized else self.dtype.name

    def array(self) -> Array:
        return np.asarray(self.read(), self.dtype)


class Weights(Mapping[str, Array]):
    """The tensors of a file by name, and its `metadata`."""

    def __init__(self, path: Path, entries: dict[str, Entry], metadata: dict[str, Any], part_count: int = 1) -> None:
        self.metadata = metadata
        self._part_count = part_count
        self._path = path
        self._entries = entries

    def __getitem__(self, name: str) -> Array:
        entry = self._entries[name]
        with naming(self._path):
            return entry.array()

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors of {self._path}>"


def check_numeric(name: str, dtype: np.dtype[Any]) -> None:
    if dtype.kind not in "biufc" and dtype not in (BFLOAT16, *SMALL_FLOATS):
        raise TypeError(f"tensor {name!r} has dtype {dtype}, and only numbers can be saved")


def entries_of(tensors: Mapping[str, Any]) -> dict[str, Entry]:
    if not isinstance(tensors, Mapping):
        raise TypeError(f"expected a mapping of names to arrays or Tensors, not {type(tensors).__name__}")
    entries = {}
    for name in tensors:
        if not isinstance(name, str) or not name:
            raise TypeError(f"a tensor's name must be a string that is not empty, not {name!r}")
        entry = tensors._entries[name] if isinstance(tensors, Weights) else Entry.of(tensors[name])
        check_numeric(name, entry.dtype)
        entries[name] = entry
    return entries

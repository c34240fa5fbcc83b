"""GGUF's types of tensors and of metadata, and what stands for them in NumPy and Python."""

from __future__ import annotations

from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as TensorType, GGUFValueType as ValueType

from .._arrays import Array
from ._weights import BFLOAT16, SMALL_FLOATS

DTYPES: dict[TensorType, np.dtype[Any]] = {
    TensorType.BF16: BFLOAT16,
    **{TensorType[f"F{bits}"]: np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{TensorType[f"I{bits}"]: np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
}
# A tensor that cannot keep its dtype is stored wider, and this key plus its name gives the dtype back.
DTYPE_KEY = "gradloom.dtype."
WIDENED = {"bool": "int8", "uint8": "int16", "uint16": "int32", "uint32": "int64", "uint64": "int64"}
WIDENED |= dict.fromkeys(["float16", "bfloat16", *(dtype.name for dtype in SMALL_FLOATS)], "float32")
NUMBERS: dict[ValueType, np.dtype[Any]] = {
    kind: np.dtype(kind.name.lower()) for kind in ValueType if kind not in (ValueType.STRING, ValueType.ARRAY)
}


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


def python_value(numbers: Array) -> Any:
    """The number or list that `numbers_of` turns back into this array."""
    value = numbers.tolist()
    if (usual := _usual(value)) is not None and usual.dtype.name == numbers.dtype.name:
        return value
    stored = {int: _Int, float: _Float, list: _List}[type(value)](value)
    stored.stored_as = numbers.dtype.name
    return stored


def numbers_of(value: Any) -> Array | None:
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
        return np.asarray(value) if value.ndim <= 1 and value.dtype.newbyteorder("=") in NUMBERS.values() else None
    return _usual(value)

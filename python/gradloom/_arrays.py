"""Turning what users pass into the exact arrays and dtypes that the core takes."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import _core

Array = NDArray[Any]
IntOrInts = SupportsIndex | Iterable[SupportsIndex]
# One integer or several, as a list.
ints = _core.ints

# What data of a dtype that tensors do not have is stored as.
_WIDENED = {
    "float64": "float32",
    "int8": "int32",
    "int16": "int32",
    "uint16": "int32",
    "uint32": "int64",
    "uint64": "int64",
}


def dtype_name(dtype: DTypeLike) -> str:
    if isinstance(dtype, str) and dtype == "bfloat16":  # NumPy knows it only once ml_dtypes is imported.
        return dtype
    return _core.check_dtype("float32" if dtype is float else np.dtype(dtype).name)


def is_small_float(dtype: np.dtype[Any]) -> bool:
    """One of ml_dtypes' floats of 8 bits or fewer."""
    return dtype.itemsize == 1 and dtype.name.startswith("float")


def natural_dtype(array: Array) -> str:
    if array.dtype.kind in "OSUcmM":
        raise TypeError(f"a tensor holds real numbers or booleans, not data of dtype {array.dtype}")
    return _stored_as(array.dtype)


@functools.cache  # A dtype's name is slow to get.
def _stored_as(dtype: np.dtype[Any]) -> str:
    return _core.check_dtype("float32" if is_small_float(dtype) else _WIDENED.get(dtype.name, dtype.name))


def converted(data: object, handle: _core.Tensor) -> Array:
    """`data` as a contiguous array of the tensor's dtype. Refuses what would lose more than precision."""
    array, dtype = np.asarray(data), handle.dtype
    is_whole = array.dtype.kind in "biu"
    if not is_whole and not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise TypeError(f"{handle} cannot hold data of dtype {array.dtype}")
    if dtype.kind in "biu" and array.size and not np.can_cast(array.dtype, dtype):
        if not is_whole:
            raise TypeError(f"{handle} cannot hold data of dtype {array.dtype}; convert it with astype")
        if not np.array_equal(array.astype(dtype), array):
            raise ValueError(f"{handle} cannot hold values from {array.min()} to {array.max()}")
    return np.require(array, dtype, ["C", "A", "E"])


def exact(data: object, handle: _core.Tensor) -> Array:
    """Like `converted`, and of the tensor's shape."""
    array = converted(data, handle)
    if array.shape != handle.shape:
        raise ValueError(f"{handle} cannot hold data of shape {array.shape}")
    return array

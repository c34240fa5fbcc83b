"""safetensors."""

from __future__ import annotations

import math
import os
import re
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from .._arrays import Array, is_small_float
from . import _json, _parts
from ._atomic import replacing
from ._weights import Entry, Weights, cast

_FLOAT8: dict[str, np.dtype[Any]] = {
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
# Those that share bytes.
_PACKED: dict[str, np.dtype[Any]] = {
    "F4": np.dtype(ml_dtypes.float4_e2m1fn),
    "F6_E2M3": np.dtype(ml_dtypes.float6_e2m3fn),
    "F6_E3M2": np.dtype(ml_dtypes.float6_e3m2fn),
}
_DTYPES: dict[str, np.dtype[Any]] = {
    **_FLOAT8,
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "C64": np.dtype(np.complex64),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}


def _tensor(file: Any, name: str) -> Array:
    try:
        array: Array = file.get_tensor(name)
    except safetensors.SafetensorError as error:
        raise ValueError(f"cannot read tensor {name!r}: {error}") from None
    return array


def _small_floats(name: str, kind: str, shape: tuple[int, ...], data: Array) -> Array:
    """The library gives these to PyTorch, but not to NumPy."""
    if kind in _FLOAT8:
        return np.array(data).view(_FLOAT8[kind]).reshape(shape)
    if kind == "F4":
        return np.stack([data & 15, data >> 4], axis=1).view(_PACKED[kind]).reshape(shape)
    raise ValueError(f"tensor {name!r} has the type {kind}, which is not supported")


def read(path: Path) -> Weights:
    try:
        file: Any = safetensors.safe_open(path, framework="numpy", backend="pread")
    except safetensors.SafetensorError as error:
        raise ValueError(f"truncated or corrupt safetensors file: {error}") from None
    data, entries = np.asarray(np.memmap(path, mode="r")), {}
    end = 8 + int.from_bytes(data[:8].data, "little")
    for name in file.offset_keys():  # The library has checked that they follow each other with no gaps.
        header = file.get_slice(name)
        kind, shape = header.get_dtype(), tuple(header.get_shape())
        if (dtype := _DTYPES.get(kind, _PACKED.get(kind))) is None:
            raise ValueError(f"tensor {name!r} has the type {kind}, which is not supported")
        start, end = end, end + math.prod(shape) * (int(kind[1]) if kind in _PACKED else 8 * dtype.itemsize) // 8
        if is_small_float(dtype):
            entries[name] = Entry(shape, dtype, partial(_small_floats, name, kind, shape, data[start:end]))
        else:
            mapped = data[start:end].view(dtype).reshape(shape) if end > start and len(shape) <= 64 else None
            entries[name] = Entry(shape, dtype, partial(_tensor, file, name), mapped=mapped)
    strings = dict(sorted((file.metadata() or {}).items()))
    is_foreign = "format" in strings and _json.KEY not in strings  # Hugging Face's libraries always write "format".
    return Weights(path, entries, _json.unpacked(strings), is_foreign)


def write(path: Path, entries: dict[str, Entry], metadata: dict[str, Any], stored_as: str | None) -> None:
    strings = _json.packed(metadata, lambda _, value: value if isinstance(value, str) else None)
    if _parts.numbered_like(path):  # Or a copied "format" would pass it off as a shard whose siblings are lost.
        strings.setdefault(_json.KEY, "{}")
    arrays = {}
    for name, entry in entries.items():
        if name == "__metadata__":
            raise ValueError("safetensors reserves the name '__metadata__'")
        if entry.dtype not in _DTYPES.values() and not is_small_float(entry.dtype):
            raise TypeError(f"tensor {name!r} has dtype {entry.dtype}, which safetensors cannot hold")
        stored = cast(name, entry, stored_as or (None if entry.dtype in _DTYPES.values() else "f32"))
        arrays[name] = np.asarray(stored.array(), order="C")
    with replacing(path) as temporary:
        try:
            safetensors.numpy.save_file(arrays, temporary, strings or None)
        except safetensors.SafetensorError as error:
            if number := re.search(r"os error (\d+)", str(error)):
                raise OSError(int(number[1]), os.strerror(int(number[1]))) from None
            raise ValueError(str(error)) from None

"""safetensors."""

from __future__ import annotations

import os
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from .._arrays import Array
from . import _json
from ._atomic import replacing
from ._types import cast
from ._weights import BFLOAT16, Entry, Weights

_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    "BF16": BFLOAT16,
    "C64": np.dtype(np.complex64),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
# The format's metadata is all strings. Other values go under this key, as one JSON object.
_JSON_KEY = "gradloom.json"


def _tensor(file: Any, name: str) -> Array:
    try:
        array: Array = file.get_tensor(name)
    except safetensors.SafetensorError as error:
        raise ValueError(f"cannot read tensor {name!r}: {error}") from None
    return array


def read(path: Path) -> Weights:
    try:
        file: Any = safetensors.safe_open(path, framework="numpy", backend="pread")
    except safetensors.SafetensorError as error:
        raise ValueError(f"truncated or corrupt safetensors file: {error}") from None
    entries = {}
    for name in file.offset_keys():
        header = file.get_slice(name)
        if header.get_dtype() not in _DTYPES:
            raise ValueError(f"tensor {name!r} has the type {header.get_dtype()}, which is not supported")
        entries[name] = Entry(tuple(header.get_shape()), _DTYPES[header.get_dtype()], partial(_tensor, file, name))
    metadata = dict(sorted((file.metadata() or {}).items()))
    others = _json.decode(metadata.pop(_JSON_KEY, "{}"))
    return Weights(path, entries, metadata | others)


def write(path: Path, entries: dict[str, Entry], metadata: dict[str, Any], stored_as: str | None) -> None:
    strings = {key: value for key, value in metadata.items() if isinstance(value, str) and key != _JSON_KEY}
    if others := {key: value for key, value in metadata.items() if key not in strings}:
        strings[_JSON_KEY] = _json.encode(others)
    for name, entry in entries.items():
        if name == "__metadata__":
            raise ValueError("safetensors reserves the name '__metadata__'")
        if entry.dtype not in _DTYPES.values():
            raise TypeError(f"tensor {name!r} has dtype {entry.dtype}, which safetensors cannot hold")
    arrays = {name: np.asarray(cast(name, entry, stored_as).array(), order="C") for name, entry in entries.items()}
    with replacing(path) as temporary:
        try:
            safetensors.numpy.save_file(arrays, temporary, strings or None)
        except safetensors.SafetensorError as error:
            if number := re.search(r"os error (\d+)", str(error)):
                raise OSError(int(number[1]), os.strerror(int(number[1]))) from None
            raise ValueError(str(error)) from None

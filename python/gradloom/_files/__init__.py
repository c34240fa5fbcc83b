"""Weight files: GGUF, safetensors, .npz and folders of .npy."""

from __future__ import annotations

import importlib
import os
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from . import _npy, _parts
from ._atomic import replacing
from ._errors import PathLike, check_is_model, inside, naming
from ._weights import Weights, entries_of, storage_type

__all__ = ["PathLike", "Weights", "check_is_model", "format_of", "load", "naming", "replacing", "save"]

_FORMATS = {".gguf": "_gguf", ".safetensors": "_safetensors", ".npz": "_npz"}


def format_of(path: PathLike) -> ModuleType:
    """A module with `read` and `write`, imported now so that one format does not load the others' libraries."""
    suffix = Path(path).suffix.lower()
    if suffix in _FORMATS:
        name = _FORMATS[suffix]
    elif Path(path).is_dir() or os.fspath(path).endswith(os.sep) or not (suffix or Path(path).exists()):
        name = "_npy"
    else:
        raise ValueError("the name must end in .gguf, .safetensors or .npz, or be that of a folder of .npy files")
    return importlib.import_module(f".{name}", __name__)


def _whole(path: Path) -> Weights:
    suffix = path.suffix.lower()
    if path.is_dir():
        if _parts.indexes_in(path) or not any(map(_npy.is_array, path.iterdir())):
            with inside(model := _parts.model_in(path)):
                return _whole(model)
        return _npy.read(path)
    is_index = _parts.INDEX.fullmatch(path.name)
    read: _parts.Reader = _npy.read if suffix == ".npy" else format_of("shard.safetensors" if is_index else path).read
    check_is_model(path)
    if is_index or suffix == ".safetensors":
        return _parts.whole_safetensors(path, read)
    return _parts.whole_gguf(path, read) if suffix == ".gguf" else read(path)


def load(path: PathLike, *, quantized: bool = False) -> Weights:
    """A read-only mapping of names to arrays, with a `metadata` dict. The suffix picks the format.

    Any part of a model that lies in several files gives the whole. Each array is read when it is looked up. Quantized
    tensors come back as float32, or with `quantized` as QuantizedArrays. That also maps the other arrays, and lets
    `ctx.constant` share them all. Nothing is ever unpickled.
    """
    with naming(path):
        weights = _whole(Path(path))
    if quantized:
        weights._keep_as_stored()
    return weights


def save(
    path: PathLike, tensors: Mapping[str, Any], metadata: Mapping[str, Any] | None = None, *, type: str | None = None
) -> None:
    """Writes arrays, quantized or not, or Tensors. The suffix picks the format. A failed save leaves the old file.

    `type` stores floats as "f32", "f16" or "bf16", or in GGUF as a type of `quantize`. There, vectors stay float32.
    """
    with naming(path):
        file_format = format_of(path)
        entries, stored_as = entries_of(tensors), storage_type(type)
        if not all(isinstance(key, str) for key in metadata or ()):
            raise TypeError("metadata is keyed by strings")
        metadata = dict(metadata or {})
        # The whole model in the place of one of its parts would clash with the others.
        if isinstance(tensors, Weights) and (part := tensors._parts.get(Path(path).resolve())) is not None:
            entries = part._entries
            metadata |= {key: value for key, value in part.metadata.items() if key in _parts.SPLIT_KEYS}
        file_format.write(Path(path), entries, metadata, stored_as)

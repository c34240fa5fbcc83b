"""Weight files: GGUF, safetensors, .npz and folders of .npy."""

from __future__ import annotations

import importlib
import os
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from ._atomic import replacing
from ._errors import PathLike, check_is_model, naming
from ._types import storage_type
from ._weights import Weights, entries_of

__all__ = ["PathLike", "Weights", "check_is_model", "load", "naming", "replacing", "save"]

_FORMATS = {".gguf": "_gguf", ".safetensors": "_safetensors", ".npz": "_npz"}


def _format_of(path: PathLike) -> ModuleType:
    """A module with `read` and `write`, imported now so that one format does not load the others' libraries."""
    suffix = Path(path).suffix.lower()
    if suffix in _FORMATS:
        name = _FORMATS[suffix]
    elif Path(path).is_dir() or os.fspath(path).endswith(os.sep) or not (suffix or Path(path).exists()):
        name = "_npy"
    else:
        raise ValueError("the name must end in .gguf, .safetensors or .npz, or be that of a folder of .npy files")
    return importlib.import_module(f".{name}", __name__)


def load(path: PathLike) -> Weights:
    """A read-only mapping of names to arrays, with a `metadata` dict. The suffix picks the format.

    Each array is read when it is looked up. Quantized tensors come back as float32. Nothing is ever unpickled.
    """
    with naming(path):
        file_format = _format_of(path)
        if not Path(path).is_dir() or Path(path).suffix.lower() in _FORMATS:
            check_is_model(path)
        weights: Weights = file_format.read(Path(path))
        return weights


def save(
    path: PathLike, tensors: Mapping[str, Any], metadata: Mapping[str, Any] | None = None, *, type: str | None = None
) -> None:
    """Writes arrays or Tensors by name. The suffix picks the format, and a failed save leaves the old file whole.

    `type` stores the float tensors as "f32", "f16" or "bf16", or in GGUF as "q8_0" or "q4_0".
    """
    with naming(path):
        file_format = _format_of(path)
        entries, stored_as = entries_of(tensors), storage_type(type)
        if not all(isinstance(key, str) for key in metadata or ()):
            raise TypeError("metadata is keyed by strings")
        file_format.write(Path(path), entries, dict(metadata or {}), stored_as)

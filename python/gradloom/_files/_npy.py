"""NumPy's .npy files, and folders of them."""

from __future__ import annotations

import math
import os
import re
import sys
import tokenize
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any
from urllib.parse import unquote

import numpy as np
from numpy.lib import format as npy

from .._arrays import Array, is_small_float
from . import _json
from ._atomic import replacing_folder
from ._errors import check_is_model, inside, naming
from ._weights import Entry, Weights, cast, dtype_named

# The array that holds the metadata, as a JSON string.
METADATA = "__metadata__"
# Each mapping holds a file descriptor, so only large files get one.
_MAP_FROM_BYTES = 2**20


def read_header(file: IO[bytes], size: int) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The shape and dtype of a .npy file of `size` bytes, once it is known to hold them."""
    try:
        is_first_version = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(file)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise ValueError(f"not a .npy file, or a corrupt one: {error}") from None
    if dtype.hasobject:
        raise ValueError("it holds pickled Python objects, which are never loaded")
    needed = file.tell() + math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or needed > size:
        raise ValueError(f"truncated or corrupt: {dtype}{list(shape)} needs {needed:,} bytes and it has {size:,}")
    return shape, restored(dtype)


def restored(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """NumPy writes bfloat16 as two opaque bytes."""
    return dtype_named("bfloat16") if dtype == np.dtype("V2") else dtype


def read_array(path: Path) -> Array:
    """One .npy file."""
    check_is_model(path)
    with naming(path), path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        _, dtype = read_header(file, size)
        array = np.load(path, mmap_mode="r" if size >= _MAP_FROM_BYTES else None, allow_pickle=False)
    return np.asarray(array).view(dtype)


def write_array(file: IO[bytes], array: Array) -> None:
    # Given a real file, NumPy calls ndarray.tofile, whose errors do not say that the disk is full.
    sink: Any = SimpleNamespace(write=file.write)
    npy.write_array(sink, array, allow_pickle=False)


def weights_of(path: Path, entries: dict[str, Entry]) -> Weights:
    stored = entries.pop(METADATA, None)
    return Weights(path, entries, _json.decode(str(stored.array())) if stored else {})


def arrays_of(
    entries: dict[str, Entry], metadata: dict[str, Any], stored_as: str | None
) -> Iterator[tuple[str, Array]]:
    if METADATA in entries:
        raise ValueError(f"the name {METADATA!r} is reserved")
    if metadata:
        yield METADATA, np.array(_json.encode(metadata))
    for name, entry in entries.items():
        # The format has no name for floats of under 16 bits.
        yield name, cast(name, entry, stored_as or ("f32" if is_small_float(entry.dtype) else None)).array()


def is_array(file: Path) -> bool:
    return file.suffix.lower() == ".npy" and not file.name.startswith(".") and not file.is_dir()


def read(path: Path) -> Weights:
    """A folder, or one file."""
    if not path.is_dir():
        return Weights(path, {path.stem: Entry.of(read_array(path))}, {})
    entries = {}
    for file in sorted(filter(is_array, path.iterdir())):
        with inside(file):
            if (name := unquote(file.stem)) in entries:
                raise ValueError(f"another file holds the tensor {name!r} too")
            entries[name] = Entry.of(read_array(file))
    return weights_of(path, entries)


def _file_name(name: str) -> str:
    """Escapes, as in a URL, what would lead out of the folder or hide the file, and what Windows forbids there."""
    forbidden = r'|[:*?"<>|\x01-\x1f]' if sys.platform == "win32" else ""
    return re.sub(rf"[%/\\\0]|^\.{forbidden}", lambda match: f"%{ord(match[0]):02X}", name) + ".npy"


def write(path: Path, entries: dict[str, Entry], metadata: dict[str, Any], stored_as: str | None) -> None:
    if path.exists():
        if other := next((file.name for file in path.iterdir() if not is_array(file)), None):
            raise ValueError(f"saving replaces the whole folder, and this one also holds {other!r}")
        if path.samefile(os.curdir):
            raise ValueError("saving replaces the whole folder, and this is the current one")
    with replacing_folder(path) as temporary:
        for name, array in arrays_of(entries, metadata, stored_as):
            with (temporary / _file_name(name)).open("xb") as file:
                write_array(file, array)
        if not entries and not metadata:
            np.save(temporary / _file_name(METADATA), "{}")

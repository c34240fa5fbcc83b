"""NumPy's .npz archives."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from numpy.lib import format as npy

from .._arrays import Array
from . import _npy
from ._atomic import replacing
from ._weights import Entry, Weights

# The most that the two methods which NumPy writes can expand their data.
_EXPANSION = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}


@contextmanager
def _unzipping(member: str = "") -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OverflowError) as error:
        raise ValueError(f"truncated or corrupt .npz file: {error}") from None
    except ValueError as error:
        raise ValueError(f"{member}: {error}" if member else f"corrupt .npz file: {error}") from None


def _entry(archive: zipfile.ZipFile, member: zipfile.ZipInfo, archive_size: int) -> Entry:
    with _unzipping(member.filename):
        if member.compress_type not in _EXPANSION:
            raise ValueError("it is compressed by a method other than deflate")
        if member.file_size > min(member.compress_size, archive_size) * _EXPANSION[member.compress_type]:
            raise ValueError(f"corrupt: the archive cannot hold its {member.file_size:,} bytes")
        with archive.open(member) as file:
            shape, dtype = _npy.read_header(file, member.file_size)

    def read() -> Array:
        with _unzipping(member.filename), archive.open(member) as file:
            array: Array = npy.read_array(file, allow_pickle=False)
        return array.view(dtype)

    return Entry(shape, dtype.newbyteorder("="), read)


def read(path: Path) -> Weights:
    with _unzipping():
        archive = zipfile.ZipFile(path)
    size = path.stat().st_size
    entries = {member.filename.removesuffix(".npy"): _entry(archive, member, size) for member in archive.infolist()}
    return _npy.weights_of(path, entries)


def write(path: Path, entries: dict[str, Entry], metadata: dict[str, Any], stored_as: str | None) -> None:
    # Unlike numpy.savez, this takes any name, "file" included, and holds one array at a time.
    with replacing(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        for name, array in _npy.arrays_of(entries, metadata, stored_as):
            if "\0" in name:
                raise ValueError(f"the name {name!r} has a NUL character")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                _npy.write_array(file, array)

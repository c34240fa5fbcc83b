"""Replacing a file or a folder so that no reader, and no crash, sees half of it."""

from __future__ import annotations

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ._errors import PathLike


def _beside(target: Path) -> Path:
    """An unused hidden name on the same file system. It keeps the suffix, by which writers pick a format."""
    return target.with_name(f".{target.stem[:40]}.partial-{os.urandom(6).hex()}{target.suffix[:16]}")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)  # Windows syncs only what it may write.
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _errors_about(path: PathLike, temporary: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None or (error.filename is not None and temporary.name not in str(error.filename)):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yields an empty temporary file, which takes the place of `path` if the block ends without an error."""
    target = Path(os.path.realpath(path))  # A symbolic link stays, and the file that it names is replaced.
    if target.is_dir():
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
    if target.exists() and not target.is_file():
        raise OSError(errno.EINVAL, "Not a regular file", os.fspath(path))
    if target.exists() and not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))
    temporary = _beside(target)
    with _errors_about(path, temporary):
        temporary.touch(exist_ok=False)
        try:
            mode = stat.S_IMODE((target if target.exists() else temporary).stat().st_mode)
            yield temporary
            _sync(temporary)
            temporary.chmod(mode)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    with suppress(OSError):  # Not every file system can sync a folder, and the file is in place.
        _sync(target.parent)


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Like `replacing`, for a folder. No portable call swaps two folders, so the old one moves aside first."""
    target = Path(os.path.realpath(path))
    temporary, old = _beside(target), _beside(target)
    with _errors_about(path, temporary):
        temporary.mkdir()
        try:
            yield temporary
            for file in temporary.iterdir():
                _sync(file)
            if target.exists():
                shutil.copymode(target, temporary)
                target.rename(old)
            temporary.rename(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)
            shutil.rmtree(temporary, ignore_errors=True)
            shutil.rmtree(old, ignore_errors=True)

"""One-line errors that name the file and the cause."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PathLike = str | os.PathLike[str]


@contextmanager
def naming(path: PathLike) -> Iterator[None]:
    """Makes the errors raised inside name `path`, and never a temporary file."""
    name = os.fspath(path)
    try:
        yield
    except OSError as error:
        if error.errno is not None:
            raise OSError(error.errno, error.strerror, name) from None
        raise OSError(_prefixed(name, error)) from None
    except ValueError as error:
        raise ValueError(_prefixed(name, error)) from None
    except TypeError as error:
        raise TypeError(_prefixed(name, error)) from None


@contextmanager
def inside(part: Path) -> Iterator[None]:
    """Makes the errors raised inside name one file of a model that has several."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror or error} ({part.name})") from None
    except ValueError as error:
        raise ValueError(_prefixed(part.name, error).replace(f"{part.name}: {part}: ", f"{part.name}: ")) from None


def _prefixed(name: str, error: Exception) -> str:
    message = " ".join(str(error).splitlines())
    return message if message.startswith(f"{name}: ") else f"{name}: {message}"


def check_is_model(path: PathLike) -> None:
    """Refuses what a failed download leaves in a model's place."""
    with naming(path), open(path, "rb") as file:
        start = file.read(256).removeprefix(b"\xef\xbb\xbf")
        if not start:
            raise ValueError("the file is empty")
        if start.startswith(b"version https://git-lfs"):
            raise ValueError("this is a Git LFS pointer, not the model; fetch the model with `git lfs pull`")
        if start.lstrip().lower().startswith((b"<!doctype html", b"<html", b"<head")):
            raise ValueError("this is an HTML page, not a model; download the raw file instead")

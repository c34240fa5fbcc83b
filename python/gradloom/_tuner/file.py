"""The tuner's file: JSON with an entry for each device and problem."""

from __future__ import annotations

import itertools
import json
import os
from pathlib import Path
from typing import Any

from .._files import replacing

FORMAT = "gradloom tuner 1"

Entries = dict[str, dict[str, Any]]  # By problem. Only an entry's "choice" is read back; the rest is for people.


class DamagedFileError(Exception):
    pass


def read(path: Path) -> dict[str, Entries]:
    """The entries by device."""
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is not a regular file")
    with path.open("rb") as file:
        start = file.read(64)
        if b"{" not in start:  # Spares reading a large file that was named by mistake.
            raise DamagedFileError("it is not a tuner's file" if start else "it is empty")
        try:
            content = json.loads(start + file.read())
        except (ValueError, RecursionError):
            raise DamagedFileError("it is not valid JSON") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise DamagedFileError(f"its format is not {FORMAT!r}")
    devices = content.get("devices")
    if not isinstance(devices, dict) or not all(map(_are_entries, devices.values())):
        raise DamagedFileError("its entries are malformed")
    return devices


def _are_entries(entries: object) -> bool:
    return isinstance(entries, dict) and all(
        isinstance(entry, dict)
        and isinstance(choice := entry.get("choice"), dict)
        and all(map(_is_pick, choice.items()))
        for entry in entries.values()
    )


def _is_pick(item: tuple[str, object]) -> bool:
    name, value = item
    return name.isascii() and (isinstance(value, str) or (type(value) is int and 0 <= value < 2**31))


def add(path: Path, device: str, entries: Entries) -> None:
    """Reads the file again first, as other processes and machines may share it."""
    try:
        devices = read(path)
    except FileNotFoundError:
        devices = {}
    except DamagedFileError:
        devices = {}
        _set_aside(Path(os.path.realpath(path)))
    devices[device] = devices.get(device, {}) | entries
    with replacing(path) as temporary:
        temporary.write_text(json.dumps({"format": FORMAT, "devices": devices}, indent=1) + "\n", "utf-8")


def _set_aside(path: Path) -> None:
    """It may be some other file that was named by mistake."""
    names = (path.with_name(f"{path.name}.damaged{number or ''}") for number in itertools.count())
    if path.stat().st_size:
        path.rename(next(name for name in names if not name.exists()))

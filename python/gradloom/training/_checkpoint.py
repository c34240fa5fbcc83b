"""The checkpoint file: safetensors, with the place in the run as JSON in its metadata."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from .._arrays import Array
from ._reports import Epoch, Metrics

FORMAT = "gradloom-checkpoint"
VERSION = 1


@dataclass
class Place:
    """Everything but the arrays."""

    recipe: dict[str, Any]  # What has to stay the same for `position` and the optimizer's state to keep their meaning.
    first_settings: dict[str, float]  # The optimizer's, as the caller made it.
    settings: dict[str, float]
    epoch: int
    step: int
    position: int
    totals: list[float]
    seconds: float
    history: list[Epoch]


@dataclass
class Checkpoint:
    place: Place
    model: dict[str, Array]
    optimizer: dict[str, Array]
    random: dict[str, Array]  # By rank.


_GROUPS = [field.name for field in fields(Checkpoint)[1:]]


def check_writable(path: Path) -> None:
    """Fails before training, rather than after the first epoch."""
    if path.is_dir():
        raise IsADirectoryError(f"{path}: cannot save the checkpoint: it is a folder")
    with _saving(path):
        tempfile.TemporaryFile(dir=path.parent).close()


@contextlib.contextmanager
def _saving(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"cannot save the checkpoint: {error.strerror or error}", str(path)) from error


def write(path: Path, checkpoint: Checkpoint) -> None:
    from safetensors.numpy import save

    from .._files import replacing

    arrays = {
        # float32 holds every bfloat16, and any reader knows it.
        f"{group}/{name}": array.astype(np.float32) if array.dtype.name == "bfloat16" else array
        for group in _GROUPS
        for name, array in getattr(checkpoint, group).items()
    }
    place = json.dumps(asdict(checkpoint.place))
    metadata = {"format": FORMAT, "format_version": str(VERSION), "place": place, "crc32": _checksum(place, arrays)}
    with _saving(path), replacing(path) as temporary:
        temporary.write_bytes(save(arrays, metadata))


def read(path: Path) -> Checkpoint:
    from safetensors import SafetensorError, safe_open

    with path.open("rb"):  # Gives the usual errors, which name the file.
        pass
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ValueError(f"{path}: not a checkpoint: it holds tensors, but no training state")
            if (version := metadata.get("format_version")) != str(VERSION):
                raise ValueError(f"{path}: the checkpoint has format version {version}, and this reads {VERSION}")
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, TypeError) as error:
        raise ValueError(f"{path}: not a checkpoint, or a damaged one: {error}") from None
    if metadata.get("crc32") != _checksum(metadata.get("place", ""), arrays):
        raise ValueError(f"{path}: the checkpoint is damaged: its checksum does not match")
    place = Place(**json.loads(metadata["place"]))
    place.history = [_epoch(entry) for entry in place.history]
    groups: dict[str, dict[str, Array]] = {group: {} for group in _GROUPS}
    for key, array in arrays.items():
        group, _, name = key.partition("/")
        groups[group][name] = array
    return Checkpoint(place, **groups)


def load_weights(path: str | os.PathLike[str]) -> dict[str, Array]:
    """The parameters and running statistics in a checkpoint of any name, for `load_state_dict` or `gl.save`."""
    return read(Path(path)).model


def _epoch(entry: Any) -> Epoch:
    return Epoch(**entry | {key: entry[key] and Metrics(**entry[key]) for key in ("train", "validation")})


def _checksum(place: str, arrays: dict[str, Array]) -> str:
    checksum = zlib.crc32(place.encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, zlib.crc32(name.encode(), checksum))
    return f"{checksum:08x}"

"""CIFAR-10 in its binary format: each record is a label byte, then the red, green and blue planes."""

from __future__ import annotations

import math
import tarfile
import tempfile
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _common

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
IMAGE_SHAPE = (3, 32, 32)
RECORD_BYTES = 1 + math.prod(IMAGE_SHAPE)
SUBFOLDER = "cifar-10-batches-bin"
MIRROR, ARCHIVE = "https://www.cs.toronto.edu/~kriz", "cifar-10-binary.tar.gz"
CHECKSUM = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
_TRAINING, _TEST = "data_batch_*.bin", "test_batch.bin"


class Samples(NamedTuple):
    images: NDArray[np.uint8]
    labels: NDArray[np.uint8]


def _records(path: Path) -> NDArray[np.uint8]:
    data = np.frombuffer(path.read_bytes(), np.uint8)
    if not data.size:
        raise ValueError(f"{path}: the file is empty")
    if data.size % RECORD_BYTES:
        raise ValueError(
            f"{path}: truncated, or not a CIFAR-10 batch: its length of {data.size} bytes is not a multiple of "
            f"a record's {RECORD_BYTES}"
        )
    records = data.reshape(-1, RECORD_BYTES)
    if (wrong := np.flatnonzero(records[:, 0] >= len(CLASSES))).size:
        raise ValueError(f"{path}: record {wrong[0] + 1} has the label {records[wrong[0], 0]}, and labels are 0 to 9")
    return records


def read_batches(paths: Sequence[Path]) -> Samples:
    records = np.concatenate([_records(path) for path in paths])
    return Samples(records[:, 1:].reshape(-1, *IMAGE_SHAPE), records[:, 0])


def _matching(folder: Path, pattern: str) -> list[Path]:
    return sorted(path for path in folder.iterdir() if fnmatch(path.name.lower(), pattern))


def read_folder(folder: Path) -> tuple[Samples, Samples | None]:
    """The training batches that are there, and the test batch if it is."""
    for place in (folder, *_matching(folder, SUBFOLDER)):
        if training := _matching(place, _TRAINING):
            return read_batches(training), read_batches(test) if (test := _matching(place, _TEST)) else None
    raise ValueError(f"{folder}: no {_TRAINING} here or in {SUBFOLDER}; use CIFAR-10's binary version, or --download")


def download(mirror: str, folder: Path) -> None:
    """Fetches the archive into `folder`, and unpacks beside it the batches that are not there yet."""
    archive, target = _common.download(f"{mirror.rstrip('/')}/{ARCHIVE}", CHECKSUM, folder), folder / SUBFOLDER
    target.mkdir(exist_ok=True)
    # Each batch is moved into place whole, so that an interruption or another rank never sees a part of one.
    with tarfile.open(archive) as members, tempfile.TemporaryDirectory(dir=target) as staging:
        for member in members:
            name = Path(member.name).name
            if name.endswith(".bin") and not (target / name).exists() and (source := members.extractfile(member)):
                Path(staging, name).write_bytes(source.read())
                Path(staging, name).replace(target / name)

"""Where the digits come from: the user's files, a download, or the bundled sample."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import gradloom as gl
import numpy as np
from numpy.typing import NDArray

from .._common import cache_folder, download, note

SIDE = 28
CLASSES = 10
SHARD_SIZE = 10

SAMPLE = Path(__file__).with_name("sample")
MIRROR = "https://storage.googleapis.com/cvdf-datasets/mnist"
# The images, then the labels, each with its SHA-256.
DOWNLOADS = {
    "train": {
        "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    },
    "test": {
        "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    },
}


class Digits(NamedTuple):
    images: NDArray[np.uint8]
    labels: NDArray[Any]

    def dataset(self) -> gl.Dataset:
        return gl.Dataset(self.images, self.labels, shard_size=SHARD_SIZE, transform=scaled)


def scaled(pixels: gl.Tensor) -> gl.Tensor:
    """What the models take: one channel, from 0 to 1."""
    return pixels.reshape(-1, 1, SIDE, SIDE).astype("float32") / 255


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", nargs="?", type=Path, metavar="IMAGES", help="an IDX file, gzipped or not")
    parser.add_argument("labels", nargs="?", type=Path, metavar="LABELS", help="an IDX file, gzipped or not")
    parser.add_argument("backend_name", nargs="?", metavar="BACKEND", help="the same as --backend")
    parser.add_argument("--download", action="store_true", help="use all of MNIST, fetching it once")
    parser.add_argument("--mirror", default=MIRROR, metavar="URL", help="where --download looks (default: %(default)s)")


def parse(parser: argparse.ArgumentParser, argv: Any) -> argparse.Namespace:
    args = parser.parse_intermixed_args(argv)
    if args.images and not args.labels:
        parser.error("IMAGES needs LABELS after it")
    if args.images and args.download:
        parser.error("give either IMAGES and LABELS, or --download")
    args.backend = args.backend_name or args.backend
    args.uses_sample = not args.images and not args.download
    return args


def load(args: argparse.Namespace, part: str) -> Digits:
    """`part` is "train" or "test"."""
    if args.download:
        mirror, folder = args.mirror.rstrip("/"), cache_folder("mnist")
        return read(*(download(f"{mirror}/{name}", checksum, folder) for name, checksum in DOWNLOADS[part].items()))
    if args.images:
        return read(args.images, args.labels)
    digits = sample(part)
    note(f"using the bundled sample of {len(digits.labels)} {part} digits; pass IMAGES LABELS or --download for more")
    return digits


def sample(part: str) -> Digits:
    return read(SAMPLE / f"{part}-images-idx3-ubyte.gz", SAMPLE / f"{part}-labels-idx1-ubyte.gz")


def read(images_path: Path, labels_path: Path) -> Digits:
    images, labels = gl.read_idx(images_path), gl.read_idx(labels_path)
    hint = "; IMAGES and LABELS look swapped" if images.ndim == 1 and labels.ndim > 1 else ""
    if images.shape[1:] not in ((SIDE, SIDE), (SIDE * SIDE,)) or images.dtype != np.uint8:
        raise ValueError(f"{images_path}: expected {SIDE}x{SIDE} images of bytes, not {_described(images)}{hint}")
    if labels.ndim != 1 or labels.dtype.kind not in "iu":
        raise ValueError(f"{labels_path}: expected a list of whole-number labels, not {_described(labels)}")
    if len(images) != len(labels):
        raise ValueError(f"{images_path} has {len(images)} images, but {labels_path} has {len(labels)} labels")
    if not len(images):
        raise ValueError(f"{images_path}: there are no images")
    if len(wrong := np.flatnonzero((labels < 0) | (labels >= CLASSES))):
        raise ValueError(
            f"{labels_path}: the label {labels[wrong[0]]} at index {wrong[0]} is out of the range 0 to {CLASSES - 1}"
        )
    return Digits(images.reshape(-1, SIDE, SIDE), labels)


def _described(array: NDArray[Any]) -> str:
    return f"{array.dtype} of shape {array.shape}"

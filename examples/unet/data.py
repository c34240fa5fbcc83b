"""The data set, which reads a pair of files for each sample, and its augmentation."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._common import note
from ..resnet50.photos import read_photo
from .folders import Pair
from .masks import Classes, read_values

Sample = tuple[NDArray[Any], NDArray[Any]]  # Bytes of shape (side, side, 3), and class numbers of shape (side, side).

CACHE_BYTES = 256 << 20


class Pairs:
    """Each image and its mask, stretched to a square. `gl.fit` needs only `__len__` and `__getitem__`."""

    def __init__(self, pairs: Sequence[Pair], classes: Classes, side: int) -> None:
        self._pairs, self._classes, self._side, self._has_told = pairs, classes, side, False
        self._cached = functools.lru_cache(CACHE_BYTES // (5 * side * side))(self._read)

    def __len__(self) -> int:
        return len(self._pairs)

    def __getitem__(self, index: int) -> Sample:
        return self._cached(index)

    def _read(self, index: int) -> Sample:
        from PIL.Image import Resampling

        image_path, mask_path = self._pairs[index]
        image, values = read_photo(image_path, self._tell_once), read_values(mask_path)
        height, width = values.shape
        if abs(width * image.height / (height * image.width) - 1) > 0.02:
            raise ValueError(f"{mask_path}: the mask is {width}x{height}, and its image {image.width}x{image.height}")
        # A mask takes the nearest pixel, as the mean of two classes is no class.
        rows, columns = (((np.arange(self._side) + 0.5) * size / self._side).astype(int) for size in values.shape)
        pixels = np.asarray(image.resize((self._side, self._side), Resampling.BILINEAR))
        return pixels, self._classes.numbers(values[rows[:, None], columns])

    def _tell_once(self, remark: str) -> None:
        if not self._has_told:
            self._has_told = True
            note(remark)


def augment(sample: Sample, rng: np.random.Generator) -> Sample:
    """Crops and mirrors the image and its mask alike, and changes the image's contrast and brightness."""
    from PIL import Image

    image, mask = sample
    side = len(mask)
    cut = side * rng.uniform(0.7, 1)
    left, top = rng.uniform(0, side - cut, 2)
    size, box = (side, side), (left, top, left + cut, top + cut)
    image = np.asarray(Image.fromarray(image).resize(size, Image.Resampling.BILINEAR, box))
    mask = np.asarray(Image.fromarray(mask.astype(np.int32)).resize(size, Image.Resampling.NEAREST, box))
    if rng.random() < 0.5:
        image, mask = image[:, ::-1], mask[:, ::-1]
    levels = (np.arange(256) - 128) * rng.uniform(0.8, 1.2) + 128 + rng.uniform(-20, 20)
    return levels.clip(0, 255).astype(np.uint8)[image], mask

"""From mask files, however they mark their classes, to class numbers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

IGNORED = -100
MOST_CLASSES = 256
# A pixel's value is its grey level, or this plus its colour as 0xRRGGBB, or else transparent.
COLOUR, TRANSPARENT = 1 << 24, -1
PASCAL_VOC_BORDER = COLOUR + 0xE0E0C0
_JPEG_SUFFIXES = (".jpg", ".jpeg")


def read_values(path: Path) -> NDArray[np.int32]:
    """A palette counts by its colours, as programs that save one are free to reorder it."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    with path.open("rb") as file:
        try:
            mask = ImageOps.exif_transpose(Image.open(file))
            if mask.mode.startswith(("I", "F")) or (mask.mode == "L" and not mask.has_transparency_data):
                return np.asarray(mask).round().astype(np.int32)
            red, green, blue, alpha = np.asarray(mask.convert("RGBA"), np.int32).transpose(2, 0, 1)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            cause = "not an image" if isinstance(error, UnidentifiedImageError) else error
            raise ValueError(f"{path}: cannot read the mask: {cause}") from None
    values = np.where((red == green) & (green == blue), red, COLOUR + (red << 16 | green << 8 | blue))
    return np.where(alpha < 128, TRANSPARENT, values).astype(np.int32)


def name_of(value: int) -> str:
    return "transparent" if value == TRANSPARENT else f"#{value - COLOUR:06x}" if value >= COLOUR else str(value)


class Classes:
    """Reads each mask once, to find the values in use. `names` are those of the classes, and `pixels` their sizes."""

    def __init__(self, paths: Sequence[Path], ignore: str | None = None) -> None:
        counts: Counter[int] = Counter()
        most_in_one = 0
        for path in paths:
            values, pixels = np.unique(read_values(path), return_counts=True)
            counts.update(dict(zip(values.tolist(), pixels.tolist(), strict=True)))
            most_in_one = max(most_in_one, len(values))
            if sum(value >= COLOUR for value in counts) > MOST_CLASSES:
                raise ValueError(f"{path}: the masks have over {MOST_CLASSES} colours: each class needs exactly one")
        self._values = np.array(sorted(counts))
        is_lossy = any(path.suffix.lower() in _JPEG_SUFFIXES for path in paths)
        merged = _merged(counts, is_lossy, most_in_one)
        ignored = _ignored(set(merged.values()), ignore)
        kept = sorted(set(merged.values()) - {ignored})
        if not 2 <= len(kept) <= MOST_CLASSES:
            raise ValueError(f"the masks have {len(kept)} different values, and 2 to {MOST_CLASSES} classes are needed")
        numbers = {value: number for number, value in enumerate(kept)}
        self._numbers = np.array([numbers.get(merged[value], IGNORED) for value in sorted(counts)], np.int16)
        self.names = list(map(name_of, kept))
        self.ignored = None if ignored is None else name_of(ignored)
        self.pixels = [sum(count for value, count in counts.items() if merged[value] == one) for one in kept]

    def numbers(self, values: NDArray[Any]) -> NDArray[np.int16]:
        return self._numbers[np.searchsorted(self._values, values)]


def _merged(counts: Counter[int], is_lossy: bool, most_in_one: int) -> dict[int, int]:
    """For each value, the one that stands for its class."""
    between = {value: count for value, count in counts.items() if 0 < value < 255}
    has_soft_edges = len(between) > 4 and min(between) < 128 <= max(between) and 5 * max(between.values()) < counts[255]
    if max(counts) <= 255 and (is_lossy or has_soft_edges):
        return {value: 255 * (value >= 128) for value in counts}
    if is_lossy:
        raise ValueError("JPEG blurs the colours of masks into each other: save them as PNG")
    if most_in_one <= 2 and set(counts) == {0, 1, 255}:  # Two programs have saved the same two classes.
        return {0: 0, 1: 255, 255: 255}
    return {value: value for value in counts}


def _ignored(values: set[int], wanted: str | None) -> int | None:
    """Unless the user says otherwise, the usual marks for pixels without a label."""
    if wanted is not None:
        named = {name_of(value): value for value in sorted(values)}
        if wanted.lower() not in (*named, "none"):
            raise ValueError(f"--ignore: the masks have the values {', '.join(named)}, and not {wanted}")
        return named.get(wanted.lower())
    others = sorted(values - {255})
    if 255 in values and len(others) > 1 and others[-1] < 2 * len(others):  # They count the classes, and 255 does not.
        return 255
    return PASCAL_VOC_BORDER if PASCAL_VOC_BORDER in values else None

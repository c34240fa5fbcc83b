"""From image files as people have them to the network's input."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .._common import note
from .model import SIDE

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class Preprocessing:
    """The shorter side is resized to `side / crop_share` and the centre is cut out. Pixels run from 0 to 255."""

    side: int = SIDE
    crop_share: float = 0.875
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (123.675, 116.28, 103.53)
    deviation: tuple[float, ...] = (58.395, 57.12, 57.375)

    def crop(self, photo: Image) -> NDArray[np.uint8]:
        from PIL.Image import Resampling

        short = int(self.side / self.crop_share)
        resized = np.array(photo.size) * short // min(photo.size)
        corner = (resized - self.side) // 2
        # Only the part that is kept is resized, so a panorama or a thin strip needs no more memory than a photo.
        left, top, right, bottom = (np.array([corner, corner + self.side]) * photo.size / resized).ravel().tolist()
        resampling = Resampling[self.interpolation.upper()]
        return np.asarray(photo.resize((self.side, self.side), resampling, (left, top, right, bottom)))

    def normalize(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        """A batch of one image, channels first."""
        return np.asarray((pixels - np.array(self.mean)) / self.deviation, np.float32).transpose(2, 0, 1)[None]


ARM = Preprocessing(crop_share=1, mean=(122.68, 116.67, 104.01), deviation=(1, 1, 1))


def read_photo(path: Path, tell: Callable[[str], object] = note) -> Image:
    """The picture in RGB, upright, and over white where it is transparent. `tell` hears of a guess at its depth."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            opened = Image.open(file)
            photo = _eight_bits(ImageOps.exif_transpose(opened), opened, lambda guess: tell(f"{path}: {guess}"))
            if photo.has_transparency_data:
                photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
            return photo.convert("RGB")
        except UnidentifiedImageError:
            raise ValueError(f"{path}: not an image, or in a format that Pillow does not read") from None
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise ValueError(f"{path}: cannot read the image: {error}") from None


def _eight_bits(photo: Image, opened: Image, tell: Callable[[str], object]) -> Image:
    """Pillow's own conversion clips deep grey images at 255. Only `opened` still has the file's format and tags."""
    from PIL import Image
    from PIL.ExifTags import Base as Tag

    tags = getattr(opened, "tag_v2", {})
    bits, kind = (np.max(tags.get(tag, default)) for tag, default in ((Tag.BitsPerSample, 0), (Tag.SampleFormat, 1)))
    if not photo.mode.startswith(("I", "F")):
        # Pillow keeps the upper byte of a 16-bit colour, where a 12-bit camera has only four bits.
        if bits == 16 and photo.mode in ("RGB", "RGBA") and (brightest := np.asarray(photo)[..., :3].max()) < 16:
            top = 3 if brightest <= 3 else 15
            tell(f"no value is over {256 * top + 255}, so that is taken as white")
            return photo.point(lambda value: min(255 // top * value, 255))
        return photo
    grey = np.asarray(photo)
    if bits == 32 and kind == 1:
        grey = grey.view(np.uint32)
    if opened.format in ("PNG", "PPM", "JPEG2000") and photo.mode != "F":
        white = 65535.0  # These formats, or Pillow, stretch every depth to 16 bits.
    elif 8 < bits < 16:
        white = 2 ** int(bits) - 1
    elif not (white := np.max(tags.get(Tag.MaxSampleValue) or tags.get(Tag.SMaxSampleValue) or 0)):
        white = _likely_white(grey, 32767 if (bits, kind) == (16, 2) else 65535, tell)
    pixels = np.rint(np.nan_to_num(grey.astype(np.float64).clip(0, white)) * (255 / white)).astype(np.uint8)
    if tags.get(Tag.PhotometricInterpretation) == 0:  # White is zero.
        pixels = 255 - pixels
    return Image.fromarray(np.where(grey == photo.info.get("transparency"), np.uint8(255), pixels))


def _likely_white(grey: NDArray[Any], full: int, tell: Callable[[str], object]) -> float:
    """The least usual scale that holds the values. Cameras store 10, 12 or 14 bits in 16, and seldom say so."""
    brightest = float(grey.max(where=np.isfinite(grey), initial=0))
    if grey.dtype.kind == "f":
        tops = [top for top in (1, 255, 4095, full) if brightest <= 1.25 * top]  # Filters overshoot.
    elif brightest <= full and not np.any(grey % 257):  # Eight bits, stretched to 16.
        return full
    else:
        tops = [top for top in (1, 255, 1023, 4095, 16383, full) if brightest <= top]
    white = tops[0] if tops else brightest
    if white not in (1, full):
        tell(f"the brightest value is {brightest:.6g}, so {white:.6g} is taken as white")
    return white

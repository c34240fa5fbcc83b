"""From image files as people have them to the network's input."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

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


def read_photo(path: Path) -> Image:
    """The picture in RGB, upright, and over white where it is transparent."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            photo: Image.Image = ImageOps.exif_transpose(Image.open(file))
            if photo.mode.startswith(("I", "F")):
                photo = Image.fromarray(_eight_bits(np.asarray(photo)))
            if photo.has_transparency_data:
                photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
            return photo.convert("RGB")
        except UnidentifiedImageError:
            raise ValueError(f"{path}: not an image, or in a format that Pillow does not read") from None
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise ValueError(f"{path}: cannot read the image: {error}") from None


def _eight_bits(grey: NDArray[np.generic]) -> NDArray[np.uint8]:
    """Pillow's own conversion clips deep grey images at 255. White is the least usual full scale that holds them."""
    values = np.nan_to_num(grey.astype(np.float32))
    brightest = values.max()
    white = 65535 if grey.dtype.itemsize == 2 else next((top for top in (1, 255, 65535) if brightest <= top), brightest)
    return np.asarray(np.rint(values.clip(0) * (255 / white)), np.uint8)

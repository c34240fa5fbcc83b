"""A generated data set, to try the command on: discs and triangles among lines that belong to the background."""

from __future__ import annotations

from pathlib import Path

import numpy as np

PALETTE = (0, 0, 0, 230, 80, 60, 60, 140, 230)


def write_shapes(folder: Path, count: int, seed: int = 0) -> None:
    """JPEG files of different sizes in `images`, and PNG files with a palette in `masks`."""
    from PIL import Image, ImageDraw

    rng = np.random.default_rng(seed)
    for name in ("images", "masks"):
        (folder / name).mkdir(parents=True)
    for number in range(count):
        width, height = rng.integers(140, 200, 2).tolist()
        image = Image.fromarray(rng.integers(0, 130, (4, 4, 3), np.uint8)).resize((width, height))
        mask = Image.new("P", image.size)
        mask.putpalette(PALETTE)
        paint, label = ImageDraw.Draw(image), ImageDraw.Draw(mask)
        for _ in range(4):
            paint.line(rng.uniform(0, 200, 4).tolist(), tuple(rng.integers(90, 256, 3).tolist()), 3)
        for kind in rng.integers(1, 3, rng.integers(2, 6)).tolist():
            x, y, radius = rng.uniform((15, 15, 14), (width - 15, height - 15, 28)).tolist()
            corners, turn = 3 if kind == 2 else 40, rng.uniform(0, 120)
            paint.regular_polygon((x, y, radius), corners, turn, tuple(rng.integers(90, 256, 3).tolist()))
            label.regular_polygon((x, y, radius), corners, turn, kind)
        noisy = np.asarray(image) + rng.normal(0, 10, (height, width, 3))
        Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(folder / "images" / f"{number:03}.jpg", quality=90)
        mask.save(folder / "masks" / f"{number:03}.png")

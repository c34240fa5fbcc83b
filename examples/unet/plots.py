"""The curves of a run, and a picture of what the network predicts."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gradloom as gl
import numpy as np
from numpy.typing import NDArray


def curves(history: gl.training.History, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((10, 4), layout="constrained")
    losses, overlaps = figure.subplots(1, 2)
    epochs = [epoch.epoch for epoch in history]
    for part in ("train", "validation"):
        metrics = [getattr(epoch, part) for epoch in history]
        losses.plot(epochs, [one.loss for one in metrics], marker=".", label=part)
        overlaps.plot(epochs, [one.custom["iou"] for one in metrics], marker=".", label=part)
    losses.set(ylabel="cross-entropy", ylim=(0, None))
    overlaps.set(ylabel="mean intersection over union", ylim=(0, 1))
    for axes in (losses, overlaps):
        if history.best:
            axes.axvline(history.best.epoch, color="grey", linestyle=":", label="the saved weights")
        axes.set(xlabel="epoch")
        axes.locator_params("x", integer=True)
        axes.legend()
    figure.savefig(path)


def predictions(
    images: NDArray[Any], masks: NDArray[Any], predicted: NDArray[Any], names: Sequence[str], path: Path
) -> None:
    """A column for each image. Pixels without a label are white."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    others = np.resize(colormaps["tab20"](np.r_[0:20:2, 1:20:2])[:, :3], (len(names) - 1, 3))
    colours = np.vstack([[0.1, 0.1, 0.1], others, [1, 1, 1]])
    rows = {"image": images, "mask": colours[np.maximum(masks, -1)], "prediction": colours[predicted]}
    figure = Figure((2 * max(len(images), 3), 6.6), layout="constrained")
    for row, (title, pictures) in zip(figure.subplots(3, len(images), squeeze=False), rows.items(), strict=True):
        row[0].set(ylabel=title)
        for axes, picture in zip(row, pictures, strict=True):
            axes.imshow(picture, interpolation="nearest")
            axes.set(xticks=[], yticks=[])
    patches = [Patch(color=colour, label=name) for name, colour in zip(names[:20], colours, strict=False)]
    figure.legend(handles=patches, loc="outside lower center", ncols=7, title="value in the mask files")
    figure.savefig(path)

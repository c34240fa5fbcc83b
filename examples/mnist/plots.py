"""The pictures of --plot."""

from __future__ import annotations

import io
from pathlib import Path
from typing import Any

import gradloom as gl
import numpy as np
from numpy.typing import NDArray

from .._common import check_writable, require
from .digits import CLASSES

SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


def check(path: Path | None) -> None:
    """Fails now if the plot could not be written later."""
    if path is not None:
        require("matplotlib", "plot", "--plot")
        if path.suffix.lower() not in SUFFIXES:
            raise ValueError(f"{path}: a plot's name must end in one of {', '.join(SUFFIXES)}")
        check_writable(path)


def learning_curves(history: gl.training.History, path: Path) -> None:
    figure = _figure(10, 4)
    for axes, quantity in zip(figure.subplots(1, 2), ("loss", "accuracy"), strict=True):
        for part in ("train", "validation"):
            points = [
                (epoch.epoch, getattr(metrics, quantity), getattr(metrics, f"{quantity}_uncertainty"))
                for epoch in history
                if (metrics := getattr(epoch, part))
            ]
            if points:
                axes.errorbar(*zip(*points, strict=True), marker=".", label=part)
        axes.set(xlabel="epoch", ylabel=quantity)
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.legend()
    _save(figure, path)


def confusion_matrix(labels: NDArray[Any], predictions: NDArray[Any], path: Path) -> None:
    counts = np.zeros((CLASSES, CLASSES), np.int64)
    np.add.at(counts, (labels, predictions), 1)
    figure = _figure(6, 6)
    axes = figure.subplots()
    shades = np.log1p(counts)  # The mistakes are few, and they are what matters.
    axes.imshow(shades, cmap="Blues")
    for (label, predicted), count in np.ndenumerate(counts):
        color = "white" if shades[label, predicted] > 0.6 * shades.max() else "black"
        axes.text(predicted, label, str(count), ha="center", va="center", color=color)
    axes.set(xlabel="predicted", ylabel="label", xticks=range(CLASSES), yticks=range(CLASSES))
    _save(figure, path)


def _figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def _save(figure: Any, path: Path) -> None:
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix[1:].lower())
    path.write_bytes(picture.getvalue())

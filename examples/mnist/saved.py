"""Networks as saved graphs, which run with no model code."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import gradloom as gl
import numpy as np
from numpy.typing import NDArray

from .digits import CLASSES, SIDE
from .models import Network


def export(network: Network, path: Path, batch_size: int) -> None:
    logits = network(network.ctx.input((batch_size, 1, SIDE, SIDE), name="images"))
    logits.name = "logits"
    network.ctx.graph(logits).save(path)


def is_saved_graph(path: Path) -> bool:
    return path.suffix.lower() == ".gguf" and "gradloom.graph.version" in gl.load(path).metadata


class SavedNetwork:
    """The logits of any saved graph that takes a batch of images. A training graph takes no step here."""

    def __init__(self, ctx: gl.Context, path: Path) -> None:
        graph = gl.load_graph(ctx, path)
        logits = [y for y in graph.outputs if y.ndim == 2 and y.shape[1] == CLASSES and len(y)]
        if len(logits) != 1:
            raise ValueError(f"{path}: not an MNIST model: {len(logits)} outputs have the shape (N, {CLASSES})")
        self.graph, self._batch_size = ctx.graph(*logits).freeze(), len(logits[0])
        inputs = self.graph.inputs
        if [x.size for x in inputs] != [self._batch_size * SIDE * SIDE]:
            raise ValueError(f"{path}: not an MNIST model: its logits come from the shapes {[x.shape for x in inputs]}")
        self._images = inputs[0]

    def logits(self, images: NDArray[np.uint8]) -> NDArray[Any]:
        """An input of integers gets the pixels as they are, and one of floats gets them from 0 to 1."""
        parts = []
        for start in range(0, len(images), self._batch_size):
            batch = images[start : start + self._batch_size]
            self._images.set(batch if self._images.dtype.kind in "iu" else batch / np.float32(255), offset=0)
            parts.append(self.graph.run()[: len(batch)])
        return np.concatenate(parts, dtype=np.float32)

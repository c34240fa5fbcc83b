"""The network, and the measure of its masks."""

from __future__ import annotations

import itertools
from typing import Any

import gradloom as gl
import numpy as np
from gradloom import nn
from numpy.typing import NDArray

LEVELS = 4
SIDE_MULTIPLE = 2 ** (LEVELS - 1)


def _two_convolutions(ctx: gl.Context, channels: int, width: int) -> nn.Sequential:
    block = nn.Sequential()
    for size in (channels, width):
        block.extend([nn.Conv2d(ctx, size, width, 3, padding=1, bias=False), nn.BatchNorm2d(ctx, width), nn.ReLU()])
    return block


class UNet(nn.Module):
    """From bytes of shape (batch, height, width, 3) to scores of shape (batch, classes, height, width)."""

    def __init__(self, ctx: gl.Context, classes: int, width: int = 16) -> None:
        widths = [width << level for level in range(LEVELS)]
        self.down = nn.ModuleList([_two_convolutions(ctx, *pair) for pair in itertools.pairwise([3, *widths])])
        self.widen = nn.ModuleList([nn.ConvTranspose2d(ctx, 2 * size, size, 2, stride=2) for size in widths[-2::-1]])
        self.up = nn.ModuleList([_two_convolutions(ctx, 2 * size, size) for size in widths[-2::-1]])
        self.head = nn.Conv2d(ctx, width, classes, 1)

    def forward(self, pixels: gl.Tensor) -> Any:
        x = pixels.astype("float32").transpose(0, 3, 1, 2) / 127.5 - 1
        skips: list[gl.Tensor] = []
        for block in self.down:
            x = block(gl.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for widen, block, skip in zip(self.widen, self.up, skips[-2::-1], strict=True):
            x = block(gl.concat([skip, widen(x)], axis=1))
        return self.head(x)


def _overlaps(scores: gl.Tensor, mask: gl.Tensor) -> tuple[gl.Tensor, gl.Tensor]:
    """For each class, the pixels in the intersection and in the union. Those with a negative label do not count."""
    labels, classes = mask.reshape(1, -1), scores.context.arange(scores.shape[1]).reshape(-1, 1)
    predicted, actual = (gl.argmax(scores, 1).reshape(1, -1) == classes) & (labels >= 0), labels == classes
    return (predicted & actual).astype("float32").sum(1), (predicted | actual).astype("float32").sum(1)


def _mean_ratio(intersections: NDArray[Any], unions: NDArray[Any]) -> float:
    return float(np.sum(intersections / np.maximum(unions, 1)) / np.count_nonzero(unions))


MEAN_IOU = gl.training.Metric(_overlaps, _mean_ratio)

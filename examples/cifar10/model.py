"""The two networks of Glow's CIFAR-10 example."""

from __future__ import annotations

import gradloom as gl
from gradloom import nn

from .. import _glow
from .data import CLASSES, IMAGE_SHAPE

# The kernel size, the widths of the convolutions before each pool, and the widths of the hidden linear layers.
MODELS = {
    "simple": (5, [[16], [20], [20]], []),
    "vgg": (3, [[64], [128], [256, 256], [512, 512], [512, 512]], [4096, 4096]),
}


def build_model(ctx: gl.Context, name: str) -> nn.Sequential:
    kernel, stages, hidden = MODELS[name]
    model, (size, side, _) = nn.Sequential(), IMAGE_SHAPE
    for stage in stages:
        for width in stage:
            model.extend([nn.Conv2d(ctx, size, width, kernel, padding="same"), nn.ReLU()])
            size = width
        model.append(nn.MaxPool2d(2))
        side //= 2
    model.append(nn.Flatten())
    size *= side * side
    for width in hidden:
        model.extend([nn.Linear(ctx, size, width), nn.ReLU()])
        size = width
    model.append(nn.Linear(ctx, size, len(CLASSES)))
    _glow.initialize(model)
    return model


def scale_pixels(pixels: gl.Tensor) -> gl.Tensor:
    return pixels.astype("float32") / 255

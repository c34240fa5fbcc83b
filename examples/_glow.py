"""What the two commands that follow Glow's examples share."""

from __future__ import annotations

import math
from pathlib import Path

import gradloom as gl
import numpy as np

from . import _common


def initialize(model: gl.nn.Module) -> None:
    """Weights uniform in ±sqrt(3 / fan-in), and biases at 0.1."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.set(np.full(parameter.shape, 0.1))
        else:
            bound = math.sqrt(3 / math.prod(parameter.shape[1:]))
            gl.init.uniform(parameter, -bound, bound)


def check_output(path: Path, checkpoint: Path | None) -> None:
    """Fails before training if the model could not be saved after it."""
    if path.suffix.lower() not in (".gguf", ".safetensors", ".npz"):
        raise ValueError(f"{path}: the model's name must end in .gguf, .safetensors or .npz")
    if checkpoint and checkpoint.resolve() == path.resolve():
        raise ValueError(f"{path}: the model and the checkpoint need different files")
    _common.check_writable(path)

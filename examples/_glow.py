"""What the two commands that follow Glow's examples share."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import gradloom as gl
import numpy as np

from . import _common

SUFFIXES = (".gguf", ".safetensors", ".npz")


def initialize(model: gl.nn.Module) -> None:
    """Weights uniform in ±sqrt(3 / fan-in), and biases at 0.1."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.set(np.full(parameter.shape, 0.1))
        else:
            bound = math.sqrt(3 / math.prod(parameter.shape[1:]))
            gl.init.uniform(parameter, -bound, bound)


def read_model(path: Path, architecture: str) -> Any:
    """The weights that `--output` saved."""
    weights = gl.load(path)
    if (found := weights.metadata.get("general.architecture")) != architecture:
        if weights.metadata.get("format") == "gradloom-checkpoint":
            raise ValueError(f"{path}: this is a checkpoint; continue from it with --checkpoint FILE --resume")
        raise ValueError(f"{path}: not a {architecture} model: its general.architecture is {found!r}")
    return weights


def set_weights(model: gl.nn.Module, weights: Any, path: Path) -> None:
    try:
        model.load_state_dict(weights)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from None


def check_output(path: Path, checkpoint: Path | None) -> None:
    """Fails before training if the model could not be saved after it."""
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"{path}: the model's name must end in .gguf, .safetensors or .npz")
    if checkpoint and checkpoint.resolve() == path.resolve():
        raise ValueError(f"{path}: the model and the checkpoint need different files")
    _common.check_writable(path)

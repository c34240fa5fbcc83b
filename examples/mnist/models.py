"""The two networks, with the tensor names and shapes of ggml's files."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path

import gradloom as gl
import numpy as np

SHAPES: dict[str, dict[str, tuple[int, ...]]] = {
    "mnist-fc": {"fc1.weight": (500, 784), "fc1.bias": (500,), "fc2.weight": (10, 500), "fc2.bias": (10,)},
    "mnist-cnn": {
        "conv1.kernel": (8, 1, 3, 3),
        "conv1.bias": (8, 1, 1),
        "conv2.kernel": (16, 8, 3, 3),
        "conv2.bias": (16, 1, 1),
        "dense.weight": (10, 784),
        "dense.bias": (10,),
    },
}
ARCHITECTURE_KEY = "general.architecture"
SUFFIXES = (".gguf", ".safetensors", ".onnx")

Model = Callable[[gl.Tensor], gl.Tensor]


class Network:
    """Maps images of shape (N, 1, 28, 28) to logits. It starts from He's uniform weights and zero biases."""

    def __init__(self, ctx: gl.Context, architecture: str) -> None:
        self.ctx, self.architecture = ctx, architecture
        self.tensors = {
            name: ctx.param(np.zeros(shape, np.float32), name=name) for name, shape in SHAPES[architecture].items()
        }
        for name, tensor in self.tensors.items():
            if not name.endswith(".bias"):
                bound = math.sqrt(6 / math.prod(tensor.shape[1:]))
                gl.init.uniform(tensor, -bound, bound)

    def __call__(self, images: gl.Tensor) -> gl.Tensor:
        if self.architecture == "mnist-fc":
            return self._linear("fc2", gl.relu(self._linear("fc1", gl.flatten(images, 1))))
        features = self._convolve_and_pool("conv2", self._convolve_and_pool("conv1", images))
        return self._linear("dense", gl.flatten(features.transpose(0, 2, 3, 1), 1))

    def _linear(self, layer: str, x: gl.Tensor) -> gl.Tensor:
        return gl.linear(x, self.tensors[f"{layer}.weight"], self.tensors[f"{layer}.bias"])

    def _convolve_and_pool(self, layer: str, x: gl.Tensor) -> gl.Tensor:
        kernel, bias = self.tensors[f"{layer}.kernel"], self.tensors[f"{layer}.bias"]
        return gl.max_pool2d(gl.relu(gl.conv2d(x, kernel, bias.reshape(-1), padding=1)), 2)


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def save(network: Network, path: Path) -> None:
    gl.save(path, network.tensors, {ARCHITECTURE_KEY: network.architecture})


def load(ctx: gl.Context, path: Path) -> Model:
    weights = gl.load(path)
    architecture = weights.metadata.get(ARCHITECTURE_KEY)
    if not isinstance(architecture, str) or architecture not in SHAPES:
        found = "is missing" if architecture is None else f"is {architecture!r}"
        raise ValueError(f"{path}: not an MNIST model: {ARCHITECTURE_KEY} {found}, and must be {' or '.join(SHAPES)}")
    network = Network(ctx, architecture)
    for name, tensor in network.tensors.items():
        if name not in weights:
            raise ValueError(f"{path}: the tensor {name} of {architecture} is missing")
        values = weights[name]
        if values.shape != tensor.shape:
            raise ValueError(f"{path}: the tensor {name} has the shape {values.shape}, not {tensor.shape}")
        if values.dtype.kind in "biu" or not np.isfinite(values).all():
            raise ValueError(f"{path}: the tensor {name} must hold finite floating-point numbers")
        tensor.set(values)
    if extra := sorted(weights.keys() - network.tensors.keys()):
        raise ValueError(f"{path}: the tensor {extra[0]} is no part of {architecture}")
    return network

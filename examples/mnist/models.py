"""The two networks, with the tensor names and shapes of ggml's files."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path

import gradloom as gl
import numpy as np

from .digits import CLASSES, SIDE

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
# On top of He's scale. AdamW's steps have a fixed size, so strong features let a small last layer learn sooner.
GAINS = {"conv1.kernel": 2, "conv2.kernel": 2, "dense.weight": 0.05}
ARCHITECTURE_KEY = "general.architecture"
SUFFIXES = (".gguf", ".safetensors", ".onnx")

Model = Callable[[gl.Tensor], gl.Tensor]


class Network:
    """Maps images of shape (N, 1, 28, 28) to logits. It starts from uniform weights and zero biases."""

    def __init__(self, ctx: gl.Context, architecture: str) -> None:
        self.ctx, self.architecture = ctx, architecture
        self.tensors = {
            name: ctx.param(np.zeros(shape, np.float32), name=name) for name, shape in SHAPES[architecture].items()
        }
        for name, tensor in self.tensors.items():
            if not name.endswith(".bias"):
                bound = GAINS.get(name, 1) * math.sqrt(6 / math.prod(tensor.shape[1:]))
                gl.init.uniform(tensor, -bound, bound)
            if name.endswith(".kernel"):
                # A filter's inputs are never negative, so one with a negative sum could be silent from the start.
                kernel = tensor.numpy()
                tensor.set(kernel - kernel.mean(axis=(1, 2, 3), keepdims=True))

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
    metadata = {ARCHITECTURE_KEY: network.architecture}
    if is_onnx(path):
        logits = network(network.ctx.input((2, 1, SIDE, SIDE), name="images"))  # The file takes any batch size.
        logits.name = "logits"
        gl.onnx.save(path, network.ctx.graph(logits), metadata)
    else:
        gl.save(path, network.tensors, metadata)


def load(ctx: gl.Context, path: Path) -> Model:
    return ImportedNetwork(ctx, path) if is_onnx(path) else _from_weights(ctx, path)


class ImportedNetwork:
    """Any ONNX model from 784 pixels per image to ten logits. `batch_size` is None unless the file fixes it."""

    def __init__(self, ctx: gl.Context, path: Path) -> None:
        self._model = gl.onnx.load(ctx, path)
        inputs, outputs = self._model.inputs, self._model.outputs
        if len(inputs) != 1 or len(outputs) != 1:
            raise ValueError(f"{path}: not an MNIST model: it has {len(inputs)} inputs and {len(outputs)} outputs")
        batch, *image = inputs[0].shape or (None,)
        self._image_shape = [size if isinstance(size, int) else SIDE for size in image]
        dtype = inputs[0].dtype
        if math.prod(self._image_shape) != SIDE * SIDE or dtype is None or dtype.kind in "biu":
            raise ValueError(f"{path}: not an MNIST model: its input is {dtype} of shape {inputs[0].shape}")
        self._dtype = dtype
        self.batch_size = batch if isinstance(batch, int) else None
        try:
            shape = self(ctx.input((1, 1, SIDE, SIDE))).shape
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path}: the model does not run on digits: {error}") from None
        if shape != (1, CLASSES):
            raise ValueError(f"{path}: not an MNIST model: an image gives the shape {shape[1:]}, not {CLASSES} logits")

    def __call__(self, images: gl.Tensor) -> gl.Tensor:
        count, batch = len(images), gl.flatten(images, 1).astype(self._dtype)
        if self.batch_size:
            batch = gl.pad(batch, ((0, self.batch_size - count), (0, 0)))
        logits: gl.Tensor = self._model(batch.reshape(-1, *self._image_shape))
        return logits[:count]


def _from_weights(ctx: gl.Context, path: Path) -> Network:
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

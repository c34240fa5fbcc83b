"""What is measured: each workload's model, data, weights, optimizer and targets, in no framework's terms."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Plain:
    """ReLU convolutions of `kernel` x `kernel` to each width, with a 2x2 max pool for each 0, then linear layers."""

    widths: tuple[int, ...]
    kernel: int
    features: tuple[int, ...]
    flattens_channels_last: bool = False
    leak: float = 0  # The slope of the linear layers' ReLU below zero.

    def flat_shape(self, shape: tuple[int, ...]) -> tuple[int, int, int]:
        """The channels, height and width that reach the linear layers from a batch of this shape."""
        shrink = 2 ** self.widths.count(0)
        return next((width for width in self.widths[::-1] if width), shape[1]), shape[2] // shrink, shape[3] // shrink


@dataclass(frozen=True)
class CharLSTM:
    """One LSTM layer over one-hot characters."""

    hidden: int = 256


@dataclass(frozen=True)
class ResNet50:
    """Version 1.5."""


@dataclass(frozen=True)
class BasicResNet:
    """Units of two 3x3 convolutions. The defaults make ResNet-18."""

    widths: tuple[int, ...] = (64, 128, 256, 512)
    units: int = 2


@dataclass(frozen=True)
class MobileNet:
    """Version 1: a depthwise and a pointwise convolution for each (width, stride)."""

    units: tuple[tuple[int, int], ...] = (
        *((64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2)),
        *((512, 1),) * 5,
        *((1024, 2), (1024, 1)),
    )


@dataclass(frozen=True)
class Transformer:
    """A causal language model with learned positions, and layer norm before each branch."""

    width: int = 256
    heads: int = 4
    depth: int = 4


@dataclass(frozen=True)
class HubModel:
    """A BERT-style encoder, as an ONNX file on the Hugging Face hub."""

    repository: str
    file: str


@dataclass(frozen=True)
class Recipe:
    optimizer: str
    lr: float
    momentum: float = 0.0
    weight_decay: float = 0.0
    batches: int = 1  # Physical batches per optimizer step.


@dataclass(frozen=True)
class Target:
    """`must` and `aim` are ratios of the fastest peer's time to ours."""

    must: float | None = 1.0
    aim: float | None = None
    peak_mb: int | None = None


@dataclass(frozen=True)
class Workload:
    """One optimizer step or, without a recipe, one inference. `shape` is that of a physical batch.

    `gflop` is the arithmetic of the step's products and direct convolutions. `tolerance` bounds the difference between
    two sides' losses or outputs. `imported` makes gradloom load the ONNX file that the runtimes get. `zeros` is
    the share of the inputs that are zero, in place of the usual dense images or one-hot characters.
    """

    name: str
    model: Plain | CharLSTM | ResNet50 | BasicResNet | MobileNet | Transformer | HubModel
    shape: tuple[int, ...]
    classes: int
    recipe: Recipe | None
    peers: tuple[str, ...]
    gflop: float
    target: Target = Target()
    tolerance: float = 1e-3
    fast_math: bool = False
    imported: bool = False
    zeros: float | None = None


class Side(Protocol):
    """One framework's implementation of a workload."""

    def load_weights(self) -> None:
        """Replaces the framework's initial weights by `initial_value`'s."""

    def step(self) -> Any:
        """Does the work, and returns the loss from before the update, or the output."""


_ADAMW = Recipe("adamw", 1e-3)
_MNIST = replace(_ADAMW, batches=2)
_SGD = Recipe("sgd", 1e-3, 0.9, 1e-4)
_TRAINERS = ("torch", "jax")
_RUNTIMES = ("torch", "onnxruntime", "openvino")
_DIGITS, _CIFAR, _PHOTO = (500, 1, 28, 28), (8, 3, 32, 32), (1, 3, 224, 224)
_SIMPLE = Plain((16, 0, 20, 0, 20, 0), 5, ())
_VGG = Plain((64, 0, 128, 0, 256, 256, 0, 512, 512, 0, 512, 512, 0), 3, (4096, 4096))
_MINILM = HubModel("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
_MNIST_FC = Workload("mnist-fc", Plain((), 0, (500,)), _DIGITS, 10, _MNIST, _TRAINERS, 1.60, Target(1.3, 1.5, 80))
_CHAR_LSTM = Workload(
    "char-lstm", CharLSTM(), (32, 50), 128, Recipe("sgd", 0.05, 0.9), _TRAINERS, 3.67, Target(1.7, 2, 100)
)
_RESNET50 = Workload("resnet50", ResNet50(), _PHOTO, 1000, None, _RUNTIMES, 8.18, Target(1.15, None, 300))
_RESNET18 = Workload("resnet18-train", BasicResNet(), (8, 3, 128, 128), 1000, _SGD, ("torch",), 27.8, Target(2.1))
_TRANSFORMER = Workload("transformer", Transformer(), (8, 128), 512, _ADAMW, ("torch",), 21.7, Target(1.7, 2.2))
_MID_3X3, _MID_5X5 = Plain((32, 32, 0, 64, 64, 0, 128, 0), 3, ()), Plain((32, 0, 64, 0, 128, 0), 5, ())

WORKLOADS = {
    workload.name: workload
    for workload in (
        _MNIST_FC,
        Workload(
            "mnist-cnn", Plain((8, 0, 16, 0), 3, (), True), _DIGITS, 10, _MNIST, _TRAINERS, 1.63, Target(4.5, 6, 80)
        ),
        Workload("cifar-simple", _SIMPLE, _CIFAR, 10, _SGD, _TRAINERS, 0.169, Target(3.2, 5, 80)),
        Workload("cifar-vgg", _VGG, _CIFAR, 10, _SGD, _TRAINERS, 8.22, Target(3.2, 5, 400)),
        _CHAR_LSTM,
        _RESNET50,
        replace(_RESNET50, name="resnet50-fast", target=Target(1.6, 2, 450), tolerance=1e-2, fast_math=True),
        # Sparse inputs are faster. Real digits have this many zeros; the other two have none, even in their gradients.
        replace(_MNIST_FC, name="mnist-fc-sparse", zeros=0.81, target=Target()),
        replace(_MNIST_FC, name="mnist-fc-dense", model=Plain((), 0, (500,), leak=0.01), target=Target()),
        replace(_CHAR_LSTM, name="char-lstm-dense", zeros=0, target=Target()),
        Workload("cnn-3x3", _MID_3X3, (32, 3, 32, 32), 10, _SGD, ("torch",), 5.55, Target(2, 3)),
        Workload("cnn-5x5", _MID_5X5, (32, 3, 32, 32), 10, _SGD, ("torch",), 5.35, Target(2, 3)),
        _RESNET18,
        replace(_RESNET18, name="resnet18-train-fast", target=Target(2.1, 3), tolerance=1e-2, fast_math=True),
        Workload("mobilenet", MobileNet(), _PHOTO, 1000, None, ("torch",), 1.14),
        # At the usual rate, rounding alone parts two runs of this network within four steps, even two of PyTorch.
        Workload("mobilenet-train", MobileNet(), (8, 3, 128, 128), 1000, replace(_SGD, lr=1e-5), ("torch",), 8.88),
        _TRANSFORMER,
        replace(_TRANSFORMER, name="transformer-fast", target=Target(None), tolerance=1e-2, fast_math=True),
        Workload("minilm-onnx", _MINILM, (1, 128), 30522, None, ("onnxruntime",), 2.87, Target(None), imported=True),
        replace(_RESNET50, name="resnet50-onnx", peers=("onnxruntime",), target=Target(None), imported=True),
    )
}


def batch(workload: Workload, seed: int = 0) -> tuple[Array, Array]:
    """One physical batch of inputs, and their labels as a vector."""
    rng = np.random.default_rng(seed)
    inputs, labels = _usual_batch(workload, rng)
    if workload.zeros is not None:
        inputs = rng.random(inputs.shape, np.float32) * (rng.random(inputs.shape) >= workload.zeros)
    return inputs, labels


def _usual_batch(workload: Workload, rng: np.random.Generator) -> tuple[Array, Array]:
    if len(workload.shape) == 4:
        return rng.random(workload.shape, np.float32), rng.integers(workload.classes, size=workload.shape[0])
    rows, steps = workload.shape
    text = rng.integers(workload.classes, size=(rows, steps + 1))
    tokens, labels = np.ascontiguousarray(text[:, :-1]), text[:, 1:].ravel()
    is_one_hot = isinstance(workload.model, CharLSTM)
    return np.eye(workload.classes, dtype=np.float32)[tokens] if is_one_hot else tokens, labels


def initial_pieces(name: str, shape: tuple[int, ...], piece: int = 1 << 18) -> Iterator[tuple[int, Array]]:
    """The tensor's first value as (offset, elements), in pieces so that loading it does not raise peak memory.

    It depends only on the name and shape, so every process gets the same weights without a file.
    """
    if len(shape) > 1:
        high = math.sqrt(3 / math.prod(shape[1:]))
        low = -high
    else:
        low, high = (0.8, 1.2) if name.endswith(("weight", "running_var")) else (-0.1, 0.1)
    rng, size = np.random.default_rng(zlib.crc32(name.encode())), math.prod(shape)
    for offset in range(0, size, piece):
        yield offset, low + (high - low) * rng.random(min(piece, size - offset), np.float32)


def initial_value(name: str, shape: tuple[int, ...]) -> Array:
    return np.concatenate([elements for _, elements in initial_pieces(name, shape)]).reshape(shape)

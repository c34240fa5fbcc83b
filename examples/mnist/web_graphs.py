"""The graphs that the page runs. It has no model code of its own."""

from __future__ import annotations

import tempfile
from pathlib import Path

import gradloom as gl
import numpy as np

from .._common import note
from . import digits, models, saved
from .digits import SIDE

ARCHITECTURE = "mnist-cnn"
BATCH_SIZE = 50
TEST_BATCH_SIZE = 100
LEARNING_RATE = 0.004
AVERAGED_STEPS = 100
READY_MADE_STEPS = 2500
# The most that a digit is stretched, sheared or turned, as a share of its size; and moved, in pixels.
STRETCH, SHIFT = 0.17, 1.5


def distorted(images: gl.Tensor) -> gl.Tensor:
    """Each of the (N, 1, 28, 28) images under a new random affine map. A few thousand digits then go much further."""
    ctx, count = images.context, len(images)
    middle = (SIDE - 1) / 2
    places = np.indices((SIDE, SIDE), np.float32).reshape(2, -1) - middle

    def source(axis: int) -> tuple[gl.Tensor, gl.Tensor]:
        """Where each pixel comes from in the padded image: the pixel before it, and how far past that."""
        down, across, shift = gl.split(2 * ctx.random((count, 3)) - 1, 3, axis=1)
        place = STRETCH * (down * places[0] + across * places[1]) + SHIFT * shift + places[axis]
        place = gl.clip(place + (middle + 1), 0, SIDE + 1)
        return gl.floor(place), place - gl.floor(place)

    padded = gl.flatten(gl.pad(images, ((0, 0), (0, 0), (1, 2), (1, 2))), 1)
    (row, below), (column, beside) = source(0), source(1)
    corner = (row * (SIDE + 3) + column).astype("int32")

    def along_row(start: int) -> gl.Tensor:
        left, right = (gl.take_along_axis(padded[:, start + step :], corner, axis=1) for step in (0, 1))
        return left + beside * (right - left)

    upper = along_row(0)
    return (upper + below * (along_row(SIDE + 3) - upper)).reshape(images.shape)


def training_step(network: models.Network) -> tuple[gl.Graph, dict[str, gl.Tensor]]:
    """One step on a distorted batch, and the weights' running averages, which test better than the last weights."""
    ctx = network.ctx
    images = ctx.input((BATCH_SIZE, SIDE, SIDE), "uint8", name="images")
    labels = ctx.input(BATCH_SIZE, "int64", name="labels")
    loss = gl.cross_entropy(network(distorted(digits.scaled(images))), labels)
    loss.name = "loss"
    averages = {name: ctx.state(weight.numpy(), name=f"average.{name}") for name, weight in network.tensors.items()}
    updates = {mean: mean + (network.tensors[name] - mean) / AVERAGED_STEPS for name, mean in averages.items()}
    return ctx.graph(loss).backward(loss).optimize(gl.optim.AdamW(LEARNING_RATE)).assign(updates), averages


def trained(train: digits.Digits) -> gl.Graph:
    """What the page's training gives, if it goes on for longer."""
    note(f"training {ARCHITECTURE} on {len(train.labels)} digits, which takes a few seconds")
    network = models.Network(gl.Context(threads=1), ARCHITECTURE)
    step, averages = training_step(network)
    for rows in np.random.default_rng(0).integers(len(train.labels), size=(READY_MADE_STEPS, BATCH_SIZE)):
        step.compute({"images": train.images[rows], "labels": train.labels[rows]})
    for name, average in averages.items():
        network.tensors[name].set(average)
    return classifier(network.ctx, network, 1)


def classifier(ctx: gl.Context, model: models.Model, batch_size: int) -> gl.Graph:
    logits = model(ctx.input((batch_size, 1, SIDE, SIDE), name="images")).astype("float32")
    logits.name = "logits"
    return ctx.graph(logits)


def loaded(path: Path) -> gl.Graph:
    ctx = gl.Context()
    if not saved.is_saved_graph(path):
        return classifier(ctx, models.load(ctx, path), 1)
    graph = saved.SavedNetwork(ctx, path).graph
    [images], [logits] = graph.inputs, graph.outputs
    if images.dtype.name not in ("float32", "uint8"):
        raise ValueError(f"{path}: the page gives images as float32 or uint8, and this graph takes {images.dtype}")
    return ctx.graph(logits.astype("float32"))


def files(model_path: Path | None, train: digits.Digits) -> dict[str, bytes]:
    """The saved graphs, by the names that the page asks for."""
    untrained = models.Network(gl.Context(), ARCHITECTURE)
    graphs = {
        "network.gguf": loaded(model_path) if model_path else trained(train),
        "step.gguf": training_step(untrained)[0],
        "untrained.gguf": classifier(untrained.ctx, untrained, TEST_BATCH_SIZE),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, graph in graphs.items():
            graph.save(Path(folder, name))
        return {name: Path(folder, name).read_bytes() for name in graphs}

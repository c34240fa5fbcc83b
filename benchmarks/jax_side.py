"""The plain networks and the LSTM in JAX: channels last, a scan over time, and one jitted step with donation."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax  # type: ignore[import-untyped]

from . import workloads
from .workloads import Array, Workload

Source = Callable[[str, tuple[int, ...]], Array]


def plain_weights(source: Source, spec: workloads.Plain, shape: tuple[int, ...], classes: int) -> Any:
    """Asks for each tensor by PyTorch's name and shape, and rearranges it for channels last."""
    convolutions, linears = [], []
    position, size = 0, shape[1]
    for width in spec.widths:
        if width:
            weight = source(f"{position}.weight", (width, size, spec.kernel, spec.kernel))
            convolutions.append((weight.transpose(2, 3, 1, 0), source(f"{position}.bias", (width,))))
            size = width
        position += 2 if width else 1
    size = math.prod(spec.flat_shape(shape))
    for index, width in enumerate((*spec.features, classes)):
        position += 2
        weight = source(f"{position}.weight", (width, size))
        if index == 0 and not spec.flattens_channels_last:
            weight = weight.reshape(width, *spec.flat_shape(shape)).transpose(0, 2, 3, 1).reshape(width, size)
        linears.append((weight.T, source(f"{position}.bias", (width,))))
        size = width
    return convolutions, linears


def plain_logits(spec: workloads.Plain, weights: Any, x: Any) -> Any:
    convolutions, linears = iter(weights[0]), weights[1]
    for width in spec.widths:
        if width:
            weight, bias = next(convolutions)
            x = jax.lax.conv_general_dilated(x, weight, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
            x = jax.nn.relu(x + bias)
        else:
            rows, height, columns, channels = x.shape
            x = x.reshape(rows, height // 2, 2, columns // 2, 2, channels).max((2, 4))
    x = x.reshape(len(x), -1)
    for weight, bias in linears[:-1]:
        x = x @ weight + bias
        x = jax.nn.leaky_relu(x, spec.leak) if spec.leak else jax.nn.relu(x)
    return x @ linears[-1][0] + linears[-1][1]


def lstm_weights(source: Source, hidden: int, classes: int) -> Any:
    shapes = {
        "lstm.weight_ih_l0": (4 * hidden, classes),
        "lstm.weight_hh_l0": (4 * hidden, hidden),
        "lstm.bias_ih_l0": (4 * hidden,),
        "lstm.bias_hh_l0": (4 * hidden,),
        "head.weight": (classes, hidden),
        "head.bias": (classes,),
    }
    return [source(name, shape).T for name, shape in shapes.items()]


def lstm_logits(weights: Any, x: Any) -> Any:
    weight_ih, weight_hh, bias_ih, bias_hh, head, head_bias = weights

    def advance(state: Any, projected: Any) -> Any:
        write, keep, candidate, show = jnp.split(projected + state[0] @ weight_hh, 4, axis=1)
        c = jax.nn.sigmoid(keep) * state[1] + jax.nn.sigmoid(write) * jnp.tanh(candidate)
        h = jax.nn.sigmoid(show) * jnp.tanh(c)
        return (h, c), h

    zeros = jnp.zeros((len(x), len(weight_hh)))
    _, outputs = jax.lax.scan(advance, (zeros, zeros), x.swapaxes(0, 1) @ weight_ih + (bias_ih + bias_hh))
    return outputs.swapaxes(0, 1).reshape(-1, len(head)) @ head + head_bias


class Training:
    def __init__(self, workload: Workload) -> None:
        spec, recipe = workload.model, workload.recipe
        inputs, labels = workloads.batch(workload)
        logits: Callable[[Any, Any], Any]
        self._weights_from: Callable[[Source], Any]
        if recipe and isinstance(spec, workloads.Plain):
            self._weights_from = lambda source: plain_weights(source, spec, workload.shape, workload.classes)
            logits, inputs = functools.partial(plain_logits, spec), inputs.transpose(0, 2, 3, 1)
        elif recipe and isinstance(spec, workloads.CharLSTM):
            self._weights_from = lambda source: lstm_weights(source, spec.hidden, workload.classes)
            logits = lstm_logits
        else:
            raise ValueError(f"{workload.name} has no JAX version")
        if recipe.optimizer == "adamw":
            optimizer = optax.adamw(recipe.lr, weight_decay=recipe.weight_decay)
        else:
            decay = optax.add_decayed_weights(recipe.weight_decay)
            optimizer = optax.chain(decay, optax.sgd(recipe.lr, recipe.momentum))

        def loss(weights: Any, batches: Any) -> Any:
            losses = [optax.softmax_cross_entropy_with_integer_labels(logits(weights, x), y).mean() for x, y in batches]
            return sum(losses) / len(losses)

        def update(weights: Any, state: Any, batches: Any) -> Any:
            value, gradients = jax.value_and_grad(loss)(weights, batches)
            changes, state = optimizer.update(gradients, state, weights)
            return value, optax.apply_updates(weights, changes), state

        self._update = jax.jit(update, donate_argnums=(0, 1))
        self._batches = [(jnp.array(inputs), jnp.array(labels)) for _ in range(recipe.batches)]
        self._weights = jax.tree.map(jnp.array, self._weights_from(lambda _, shape: np.zeros(shape, np.float32)))
        self._state = optimizer.init(self._weights)

    def load_weights(self) -> None:
        del self._weights
        self._weights = jax.tree.map(jnp.array, self._weights_from(workloads.initial_value))

    def step(self) -> float:
        results = self._update(self._weights, self._state, self._batches)
        value, self._weights, self._state = jax.block_until_ready(results)  # type: ignore[no-untyped-call]
        return float(value)

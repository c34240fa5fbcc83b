"""Winograd convolution, which only `fast_math` allows."""

import gradloom as gl
import numpy as np
import pytest
import torch
from support.instruction_sets import FLOAT_ISAS

# batch, inputs, outputs, height, width, padding: both tile sizes, ragged edges and channels, and sliced batches.
SHAPES = [
    (1, 32, 32, 16, 16, 1),
    (1, 64, 48, 7, 7, 1),
    (1, 25, 37, 13, 18, 0),
    (3, 24, 70, 30, 9, 2),
    (8, 40, 24, 5, 6, 1),
    (1, 24, 24, 47, 45, 1),
]


def network(ops, x, first, bias, second, padding):
    hidden = ops.relu(ops.conv2d(x, first, bias, padding=padding))
    return ops.relu(ops.conv2d(hidden, second, padding=1) + hidden) * 0.5


def run(arrays, padding, **options):
    ctx = gl.Context(**options)
    x = ctx.input(arrays[0].shape)
    return ctx.graph(network(gl, x, *map(ctx.param, arrays[1:]), padding)).run({x: arrays[0]})


@pytest.mark.parametrize("isa", FLOAT_ISAS)
@pytest.mark.parametrize("shape", SHAPES)
def test_winograd_is_close_to_pytorch_and_is_used_only_when_asked(shape, isa, monkeypatch):
    monkeypatch.setenv("GRADLOOM_ISA", isa)
    batch, inputs, outputs, height, width, padding = shape
    rng = np.random.default_rng(0)
    sizes = [(batch, inputs, height, width), (outputs, inputs, 3, 3), (outputs,), (outputs, outputs, 3, 3)]
    arrays = [rng.standard_normal(size, "f") / 8 for size in sizes]
    expected = network(torch.nn.functional, *(torch.from_numpy(array).double() for array in arrays), padding).numpy()
    exact = run(arrays, padding)
    for threads in (1, 2, 3):
        fast = run(arrays, padding, threads=threads, fast_math=True)
        np.testing.assert_allclose(fast, expected, atol=1e-4 * np.abs(expected).max())
        assert not np.array_equal(fast, exact)


def test_transformed_weights_follow_their_parameter():
    ctx = gl.Context(fast_math=True)
    x, w = ctx.input((1, 32, 16, 16)), ctx.param(np.ones((32, 32, 3, 3)))
    graph = ctx.graph(gl.conv2d(x, w))
    np.testing.assert_allclose(graph.run({x: np.ones(x.shape)}), 288, rtol=1e-4)
    w.set(np.full(w.shape, 2))
    np.testing.assert_allclose(graph.run(), 576, rtol=1e-4)

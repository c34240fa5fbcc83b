"""Winograd convolution and products in bfloat16, which only `fast_math` allows."""

import sys
from pathlib import Path

import gradloom as gl
import numpy as np
import pytest
import torch
from gradloom import _core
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


def training_step(ops, x, w, b, probe, **options):
    y = ops.conv2d(ops.relu(x), w, b, **options) if w.ndim == 4 else ops.linear(ops.relu(x), w, b)
    return y, (y * probe).sum()


def gradients_against_pytorch(x_shape, w_shape, rounded=lambda array: array, **options):
    """For each of the result and the gradients of x and w: PyTorch's in float64, and ours on 1 to 3 threads."""
    rng = np.random.default_rng(0)
    arrays = [rounded(rng.standard_normal(size, "f")) for size in (x_shape, w_shape, w_shape[:1])]
    x, w, b = (torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays)
    probe = rounded(rng.standard_normal(training_step(torch.nn.functional, x, w, b, 1, **options)[0].shape, "f"))
    y, loss = training_step(torch.nn.functional, x, w, b, torch.from_numpy(probe), **options)
    loss.backward()
    for threads in (1, 2, 3):
        ctx = gl.Context(threads=threads, fast_math=True)
        params = [ctx.param(array) for array in arrays]
        our_y, our_loss = training_step(gl, *params, ctx.constant(probe), **options)
        ours = ctx.graph(our_y).backward(our_loss).run(), params[0].grad.numpy(), params[1].grad.numpy()
        yield from zip((y.detach().numpy(), x.grad.numpy(), w.grad.numpy()), ours, strict=True)


def small_integers(array):
    """Direct sums of their products are exact, also in bfloat16."""
    return np.round(3 * array)


@pytest.mark.parametrize("isa", FLOAT_ISAS)
@pytest.mark.parametrize(
    "shape", [(4, 32, 32, 16, 16, 1), (7, 25, 37, 18, 21, 0), (4, 70, 24, 31, 16, 2), (3, 136, 130, 20, 16, 1)]
)
def test_training_takes_winograd_for_all_three_products(shape, isa, monkeypatch):
    monkeypatch.setenv("GRADLOOM_ISA", isa)
    batch, inputs, outputs, height, width, padding = shape
    sizes = (batch, inputs, height, width), (outputs, inputs, 3, 3)
    for expected, ours in gradients_against_pytorch(*sizes, small_integers, padding=padding):
        np.testing.assert_allclose(ours, expected, atol=1e-4 * np.abs(expected).max())
        assert not np.array_equal(ours, expected)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((67, 45), (33, 45), {}),
        ((300, 1701), (130, 1701), {}),
        ((3, 500, 64), (64, 64), {}),
        ((2, 3, 21, 19), (40, 3, 7, 7), {"stride": 2, "padding": 3}),
        ((4, 50, 4, 4), (66, 50, 5, 5), {"padding": 2}),
        ((3, 49, 3, 3), (51, 49, 3, 3), {"padding": 1}),
        ((2, 70, 9, 8), (66, 35, 3, 3), {"stride": (2, 3), "padding": 1, "groups": 2}),
        ((2, 64, 8, 8), (96, 64, 1, 1), {"stride": 2}),
    ],
)
def test_training_rounds_its_operands_to_bfloat16_at_most(x_shape, w_shape, options):
    for expected, ours in gradients_against_pytorch(x_shape, w_shape, small_integers, **options):
        np.testing.assert_array_equal(ours, expected)
    for expected, ours in gradients_against_pytorch(x_shape, w_shape, **options):
        assert np.linalg.norm(ours - expected) < 2**-8 * np.linalg.norm(expected)


def test_only_training_and_bfloat16_weights_round_the_input():
    x = np.full((64, 64), 1 + 2**-10, "f")

    def product(dtype, fast_math=True, trains=False):
        ctx = gl.Context(fast_math=fast_math)
        y = gl.linear(ctx.constant(x), ctx.param(np.ones((2048, 64)), dtype=dtype))
        return float((ctx.graph(y).backward(y.sum()) if trains else ctx.graph(y)).run()[0, 0])

    assert product("float32") == product("bfloat16", False) == product("float32", False, trains=True) == 64.0625
    cpu = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else pytest.skip("needs the CPU's flags")
    rounds = "AuthenticAMD" in cpu and "avx512_bf16" in cpu and _core.default_isa() == "avx512_vnni"
    assert product("bfloat16") == product("float32", trains=True) == (64 if rounds else 64.0625)

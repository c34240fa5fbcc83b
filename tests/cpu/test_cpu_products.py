"""Convolutions large enough for the CPU's blocking, thread splits and skipping of padded rows."""

import gradloom as gl
import numpy as np
import pytest
import torch
from gradloom import _core
from support.instruction_sets import FLOAT_ISAS
from support.layouts import stored_as

# batch, inputs, outputs, height, width, kernel, options
CONVOLUTIONS = [
    (1, 128, 100, 7, 7, 3, {"padding": 1}),
    (8, 130, 64, 2, 2, 3, {"padding": 1}),
    (3, 48, 50, 9, 5, 5, {"padding": 2}),
    (5, 64, 96, 8, 7, 3, {"padding": 1, "stride": 2}),
    (2, 96, 96, 4, 6, 3, {"padding": 5, "dilation": 2, "groups": 2}),
    (6, 48, 48, 1, 4, 3, {"padding": (3, 1), "stride": (3, 1)}),
    (4, 1100, 49, 6, 5, 1, {"padding": 1}),
]
# Several megabytes once padded, so each thread pads a window, and the filters' gradient is cut along the pixels.
LARGE_IMAGES = [
    (7, 16, 17, 131, 150, 3, {"padding": 1}),
    (9, 40, 35, 77, 70, 3, {"padding": (4, 1), "stride": (2, 3), "dilation": (2, 1)}),
    (8, 33, 33, 90, 85, 5, {"padding": 2, "groups": 33}),
    (1700, 20, 9, 5, 6, 2, {"padding": (1, 0)}),
    (6, 3, 20, 401, 300, 3, {"padding": 9, "stride": 5}),
]


@pytest.mark.parametrize("isa", FLOAT_ISAS)
@pytest.mark.parametrize("convolution", CONVOLUTIONS)
def test_a_training_step_matches_pytorch(convolution, isa, monkeypatch):
    monkeypatch.setenv("GRADLOOM_ISA", isa)
    check_training_step(convolution)


@pytest.mark.parametrize("convolution", LARGE_IMAGES)
def test_a_training_step_on_large_images_matches_pytorch(convolution):
    check_training_step(convolution)


def test_large_images_are_never_padded_whole():
    ctx = gl.Context(threads=2)
    x, weight = ctx.input((8, 128, 128, 16)), ctx.param(np.ones((16, 16, 3, 3), "f"))
    graph = ctx.graph(gl.conv2d(x.transpose(0, 3, 1, 2), weight, padding=1).transpose(0, 2, 3, 1))
    assert graph.run({x: np.ones(x.shape, "f")})[7, :2, :2, 0].tolist() == [[64, 96], [96, 144]]
    [phases] = [phases for label, _, phases in _core.log_tasks(graph.compute) if label.startswith("conv")]
    assert len(phases) == 1


def check_training_step(convolution):
    batch, inputs, outputs, height, width, kernel, options = convolution
    rng = np.random.default_rng(0)
    shapes = [(batch, inputs, height, width), (outputs, inputs // options.get("groups", 1), kernel, kernel), outputs]
    arrays = [rng.standard_normal(shape, "f") / 8 for shape in shapes]
    theirs = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    result = torch.nn.functional.conv2d(*theirs, **options).tanh()
    incoming = rng.standard_normal(result.shape, "f")
    (result * torch.from_numpy(incoming)).sum().backward()
    for threads in (1, 2, 5):
        ctx = gl.Context(threads=threads)
        ours = list(map(ctx.param, arrays))
        output = gl.tanh(gl.conv2d(*ours, **options))
        step = ctx.graph(output).backward(gl.sum(output * incoming)).optimize(gl.optim.SGD(1, momentum=0.5))
        np.testing.assert_allclose(output.numpy(), result.detach(), atol=1e-5)
        np.testing.assert_allclose(step.run(), result.detach(), atol=1e-5)
        for param, tensor in zip(ours, theirs, strict=True):
            expected = (tensor - tensor.grad).detach().numpy()
            np.testing.assert_allclose(param.numpy(), expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("keeps_shortcut", [False, True])
def test_a_residual_sum_overwrites_its_shortcut_only_if_that_is_dead(keeps_shortcut):
    rng = np.random.default_rng(0)
    x, first, second, third = (rng.standard_normal(shape, "f") / 32 for shape in [(40, 1100), *[(1100, 1100)] * 3])
    ctx = gl.Context()
    source = ctx.input(x.shape)
    shortcut = source @ first
    joined = gl.relu(gl.relu(shortcut @ second) @ third + shortcut)
    result = ctx.graph(joined @ first + (shortcut if keeps_shortcut else 0)).run({source: x})
    plain = x.astype(float) @ first
    expected = np.maximum(np.maximum(plain @ second, 0) @ third + plain, 0) @ first + plain * keeps_shortcut
    np.testing.assert_allclose(result, expected, atol=1e-5)


@pytest.mark.parametrize("isa", FLOAT_ISAS)
@pytest.mark.parametrize("layouts", ["NN", "NT", "TN", "TT"])
@pytest.mark.parametrize("shape", [(403, 520, 530), (261, 2307, 301), (998, 131, 771)])
def test_a_long_product_matches_numpy(shape, layouts, isa, monkeypatch):
    monkeypatch.setenv("GRADLOOM_ISA", isa)
    rows, depth, columns = shape
    rng = np.random.default_rng(0)
    a, b, c = (rng.standard_normal(size, "f") for size in [(rows, depth), (depth, columns), (rows, columns)])
    expected = a.astype(float) @ b
    for threads in (1, 3):
        ctx = gl.Context(threads=threads)
        stored = np.ascontiguousarray(a.T if layouts[0] == "T" else a)
        left = ctx.input(stored.shape)
        product = (left.T if layouts[0] == "T" else left) @ stored_as(ctx, b, layouts[1])
        other = stored_as(ctx, c, "N")
        finished, mapped = ctx.graph(gl.relu(product + other)), ctx.graph(abs(product) - other)
        for sign in (1, -1):  # No thread may reuse what it packed in the last run.
            feeds = {left: sign * stored}
            np.testing.assert_allclose(finished.run(feeds), (sign * expected + c).clip(0), atol=5e-4)
        np.testing.assert_allclose(mapped.run(), abs(expected) - c, atol=5e-4)


@pytest.mark.parametrize("isa", FLOAT_ISAS)
@pytest.mark.parametrize("layout", ["N", "T"])
@pytest.mark.parametrize("rows", range(1, 10))
def test_a_product_of_few_rows_matches_numpy(rows, layout, isa, monkeypatch):
    monkeypatch.setenv("GRADLOOM_ISA", isa)
    rng = np.random.default_rng(0)
    for depth, columns, threads in [(301, 307, 2), (29, 17011, 1), (13, 2 * 16384 // rows, 2)]:
        a, b = rng.standard_normal((rows, depth), "f"), rng.standard_normal((depth, columns), "f")
        ctx = gl.Context(threads=threads)
        product = stored_as(ctx, a, "N") @ stored_as(ctx, b, layout)
        np.testing.assert_allclose(ctx.graph(product).run(), a.astype(float) @ b, atol=1e-4)

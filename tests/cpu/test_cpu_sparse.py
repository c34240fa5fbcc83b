"""Matrix products and convolutions with an operand that is mostly zeros, which the CPU backend skips.

cpp/tests/cpu_test.cpp checks that it does.
"""

import gradloom as gl
import numpy as np
import pytest
import torch
from support.instruction_sets import FLOAT_ISAS
from support.layouts import stored_as


@pytest.fixture(params=FLOAT_ISAS, autouse=True)
def isa(request, monkeypatch):
    monkeypatch.setenv("GRADLOOM_ISA", request.param)


def operands(rows, depth, columns, sparse_side, density=0.05):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, "f") for shape in [(rows, depth), (depth, columns)]]
    arrays[sparse_side] *= rng.random(arrays[sparse_side].shape) < density
    return arrays


@pytest.mark.parametrize("sparse_side", [0, 1])
@pytest.mark.parametrize("layouts", ["NN", "NT", "TN", "TT"])
@pytest.mark.parametrize("shape", [(301, 277, 221), (131, 2309, 101), (541, 45, 803)])
def test_the_result_is_the_dense_one(shape, layouts, sparse_side):
    a, b = operands(*shape, sparse_side)
    bias = np.linspace(-1, 1, shape[2], dtype="f")
    expected = a.astype(float) @ b
    for threads in (1, 3):
        ctx = gl.Context(threads=threads)
        product = stored_as(ctx, a, layouts[0]) @ stored_as(ctx, b, layouts[1])
        np.testing.assert_allclose(ctx.graph(product).run(), expected, atol=1e-4)
        np.testing.assert_allclose(ctx.graph(gl.relu(product + bias)).run(), (expected + bias).clip(0), atol=1e-4)


@pytest.mark.parametrize("columns", [130, 200, 333])
def test_each_run_of_a_frozen_layer_takes_its_input_as_it_comes(columns):
    ctx = gl.Context()
    x, weights = ctx.input((400, 500)), operands(400, 500, columns, 0)[1]
    graph = ctx.graph(x @ ctx.param(weights)).freeze()
    for density in (0.02, 1, 0, 0.15):
        values = operands(400, 500, columns, 0, density)[0]
        np.testing.assert_allclose(graph.run({x: values}), values.astype(float) @ weights, atol=2e-4)


@pytest.mark.parametrize("sparse_side", [0, 1])
@pytest.mark.parametrize("bad_side", [0, 1])
def test_zero_times_infinity_is_still_nan(sparse_side, bad_side):
    arrays = operands(300, 280, 290, sparse_side)
    arrays[bad_side][[0, 150, 279], [5, 270, 100]] = np.inf, np.nan, -np.inf
    ctx = gl.Context()
    result = ctx.graph(stored_as(ctx, arrays[0], "N") @ stored_as(ctx, arrays[1], "N")).run()
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(result, np.einsum("mk,kn->mn", *arrays, dtype=float), atol=1e-4)


def test_a_layer_trains_on_one_hot_rows():
    rng = np.random.default_rng(0)
    tokens, start = rng.integers(150, size=700), rng.standard_normal((260, 150), "f")
    incoming = rng.standard_normal((700, 260), "f")
    ctx = gl.Context()
    x, weights = ctx.input((700, 150)), ctx.param(start)
    output = gl.linear(x, weights)
    step = ctx.graph(output).backward(gl.sum(output * incoming)).optimize(gl.optim.SGD(1))
    np.testing.assert_array_equal(step.run({x: np.eye(150, dtype="f")[tokens]}), start.T[tokens])
    expected = start.T.astype(float)
    np.subtract.at(expected, tokens, incoming)
    np.testing.assert_allclose(weights.numpy().T, expected, atol=1e-5)


@pytest.mark.parametrize("layout", ["N", "T"])
def test_rows_of_zeros_do_not_change_how_the_other_rows_are_rounded(layout):
    for rows in range(330, 335):
        a, b = operands(rows, 403, 790, 0, density=1)
        kept = np.arange(rows) % 5 > 0
        ctx = gl.Context(threads=1)
        full, thinned = (
            ctx.graph(stored_as(ctx, each, layout) @ stored_as(ctx, b, "N")).run() for each in (a, a * kept[:, None])
        )
        np.testing.assert_array_equal(thinned, full * kept[:, None])


EPILOGUES = [
    lambda ops, product, other: product,
    lambda ops, product, other: product + other,
    lambda ops, product, other: ops.maximum(product + other[0], 0),
    lambda ops, product, other: other - product * other[:, :1],
]


def check_random_product(seed):
    rng = np.random.default_rng(seed)
    rows, columns = (int(np.exp(rng.uniform(3, 7.3))) for _ in range(2))
    depth = min(int(rng.uniform(1.2e7, 1.2e8) / rows / columns), 9000)
    arrays = [rng.standard_normal(shape, "f") for shape in [(rows, depth), (depth, columns), (rows, columns)]]
    for array in arrays[:2]:
        for pattern in (array.shape, (len(array), 1), (1, array.shape[1])):
            if rng.random() < 0.3:
                array *= rng.random(pattern) < rng.random() ** 2
    epilogue, layouts = rng.choice(EPILOGUES), rng.choice(["N", "T"], 3)
    ctx = gl.Context(threads=int(rng.choice([1, 2, 3, 7])))
    a, b, other = (stored_as(ctx, array, layout) for array, layout in zip(arrays, layouts, strict=True))
    if rng.random() < 0.3:
        b = ctx.param(arrays[1])
    expected = epilogue(np, arrays[0].astype(float) @ arrays[1], arrays[2])
    np.testing.assert_allclose(ctx.graph(epilogue(gl, a @ b, other)).run(), expected, atol=2e-5 * abs(expected).max())


@pytest.mark.parametrize("seed", range(15))
def test_a_large_product_of_random_shape_and_zeros(seed):
    check_random_product(seed)


def convolution_and_gradients(ctx, x, w, incoming, padding, learns):
    """With `learns`, the filters' gradient goes through an optimizer's fused update."""
    images, given = ctx.input(x.shape), ctx.input(incoming.shape)
    filters = ctx.param(w)
    y = gl.conv2d(images, filters, np.arange(len(w), dtype="f") % 3, padding=padding)
    loss, feeds = gl.sum(y * given), {images: x, given: incoming}
    if not learns:
        return ctx.graph(y, *gl.grad(loss, [images, filters])).run(feeds)
    results = ctx.graph(y, *gl.grad(loss, [images])).backward(loss).optimize(gl.optim.SGD(1)).run(feeds)
    return *results, w - filters.numpy()


def expected_convolution(x, w, incoming, padding):
    x, w = (torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in (x, w))
    y = torch.conv2d(torch.nn.functional.pad(x, padding[1] + padding[0]), w, torch.arange(len(w)).double() % 3)
    return y.detach(), *torch.autograd.grad(y, [x, w], torch.tensor(incoming, dtype=torch.float64))


def check_convolution(rng, threads, inputs, outputs, kernel, padding, size, batch, densities):
    result_size = np.add(size, np.sum(padding, 1)) - kernel + 1
    shapes = (batch, inputs, *size), (outputs, inputs, *kernel), (batch, outputs, *result_size)
    x, w, incoming = (rng.standard_normal(shape, "f") for shape in shapes)
    for array, density in zip((x, incoming), densities, strict=True):
        array *= rng.random(array.shape) < density
    actual = convolution_and_gradients(gl.Context(threads=threads), x, w, incoming, padding, rng.random() < 0.5)
    for value, expected in zip(actual, expected_convolution(x, w, incoming, padding), strict=True):
        np.testing.assert_allclose(value, expected, atol=1e-5 * max(float(expected.abs().max()), 1))


def check_random_convolution(seed):
    rng = np.random.default_rng(seed)
    inputs, outputs = (int(np.exp(rng.uniform(1, 5.7))) for _ in range(2))
    kernel = rng.choice([1, 2, 3, 3, 3, 5, 7], 2)
    padding = [rng.choice([side // 2] * 4 + [0, side - 1, side], 2).tolist() for side in kernel]
    size = kernel + np.exp(rng.uniform(0, 3.5, 2)).astype(int) - 1
    batch = int(np.clip(rng.uniform(2e6, 4e7) / (inputs * outputs * kernel.prod() * size.prod()), 1, 40))
    threads, densities = int(rng.choice([1, 2, 3, 7])), rng.choice([0.02, 0.02, 0.1, 0.3, 1], 2)
    check_convolution(rng, threads, inputs, outputs, kernel, padding, size, batch, densities)


@pytest.mark.parametrize("seed", range(40))
def test_a_convolution_of_random_shape_and_zeros_and_its_gradients(seed):
    check_random_convolution(seed)


@pytest.mark.parametrize("sides", [[0, 1], [1, 0]])
def test_a_pointwise_convolution_with_padding_on_one_side(sides):
    check_convolution(np.random.default_rng(2), 1, 190, 180, (1, 1), [[0, 0], sides], (12, 12), 2, (0.02, 0.02))


@pytest.mark.parametrize("channels", [20, 96])
@pytest.mark.parametrize("bad", ["images", "filters", "gradient"])
def test_a_convolution_keeps_zeros_beside_infinity(bad, channels):
    rng = np.random.default_rng(0)
    shapes = {"images": (3, channels, 16, 16), "filters": (channels, channels, 3, 3), "gradient": (3, channels, 14, 14)}
    arrays = {name: rng.integers(-9, 10, shape).astype("f") for name, shape in shapes.items()}  # Sums are exact.
    for name in {"images", "gradient"} - {bad}:
        arrays[name] *= rng.random(shapes[name]) < 0.03
    arrays[bad][(1, 17, 2, 1) if bad == "filters" else (1, 17, 7, 7)] = np.inf
    actual = convolution_and_gradients(gl.Context(), *arrays.values(), [[0, 0], [0, 0]], False)
    expected = expected_convolution(*arrays.values(), [[0, 0], [0, 0]])
    # Whether a filter meets the zeros around the gradient is left open.
    inner = np.s_[..., 2:-2, 2:-2]
    for value, right in zip(
        (actual[0], actual[1][inner], actual[2]), (expected[0], expected[1][inner], expected[2]), strict=True
    ):
        np.testing.assert_array_equal(value, right)

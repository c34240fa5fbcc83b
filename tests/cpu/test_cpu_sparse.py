"""Matrix products with an operand that is mostly zeros, which the CPU backend skips.

cpp/tests/cpu_test.cpp checks that it does.
"""

import gradloom as gl
import numpy as np
import pytest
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

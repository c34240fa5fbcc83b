"""Products that read float16 and bfloat16 operands as they are stored."""

import gradloom as gl
import ml_dtypes
import numpy as np
import pytest
import torch
from support.instruction_sets import FLOAT_ISAS

DTYPES = [np.float16, ml_dtypes.bfloat16]


@pytest.fixture(params=FLOAT_ISAS)
def isa(request, monkeypatch):
    monkeypatch.setenv("GRADLOOM_ISA", request.param)


def uniform(shape, dtype=np.float32):
    return (np.random.default_rng(shape).random(shape, "f") - 0.5).astype(dtype)


def fed(ctx, array):
    leaf = ctx.input(array.shape, array.dtype.name)
    leaf.set(array)
    return leaf


def check(ctx, tensor, expected, converts=False):
    """`converts` allows a step that makes a float32 copy."""
    graph = ctx.graph(tensor)
    np.testing.assert_allclose(graph.run(), expected, atol=3e-6 * np.abs(expected).max())
    assert converts or len(graph.profile(repeats=1)) == 1


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("transposed", [False, True])
def test_narrow_weights_on_either_side(isa, dtype, transposed):
    stored = uniform((779, 701), dtype)
    exact = stored.astype(float).T if transposed else stored.astype(float)
    for rows, threads in [(1, 1), (2, 3), (7, 1), (8, 2), (11, 3), (16, 1), (17, 1), (67, 3), (203, 2)]:
        ctx = gl.Context(threads=threads)
        w = ctx.constant(stored).T if transposed else ctx.constant(stored)
        x, y = uniform((rows, len(exact))), uniform((rows, exact.shape[1]))
        check(ctx, fed(ctx, x) @ w, x @ exact)
        check(ctx, abs(fed(ctx, x) @ w), abs(x @ exact))
        check(ctx, w @ fed(ctx, y).T, exact @ y.T)


@pytest.mark.parametrize("dtype", DTYPES)
def test_views_batches_and_two_narrow_operands(isa, dtype):
    ctx = gl.Context(threads=2)
    a, b, x = uniform((3, 190, 370), dtype), uniform((3, 370, 210), dtype), uniform((3, 2, 370))
    left, right = (fed(ctx, each).astype("float32") for each in (a, b))
    a, b = a.astype(float), b.astype(float)
    check(ctx, left @ right, a @ b)
    check(ctx, fed(ctx, x) @ right, x @ b)
    check(ctx, left[2, 1:, 5:] @ right[1, 5:, 3:], a[2, 1:, 5:] @ b[1, 5:, 3:])
    check(ctx, left[1, :3] @ right[2], a[1, :3] @ b[2], converts=True)
    one_hot = np.eye(370, dtype="f")
    check(ctx, fed(ctx, one_hot) @ right[1], b[1])
    check(ctx, left[1] @ fed(ctx, one_hot), a[1])


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_bit_pattern_is_widened_exactly(isa, dtype):
    values = np.resize(np.arange(2**16, dtype=np.uint16), 2**16 + 21).view(dtype)
    ctx = gl.Context()
    with np.errstate(invalid="ignore"):
        for rows in (1, 20):
            product = fed(ctx, np.ones((rows, 1), "f")) @ fed(ctx, values[None])
            np.testing.assert_array_equal(ctx.graph(product).run()[-1], values.astype("f"))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", [{}, {"stride": 2}, {"groups": 2}])
def test_a_narrow_filter_and_the_gradient_of_its_input(isa, dtype, options):
    images, filters = uniform((2, 134, 7, 6)), uniform((118, 134 // options.get("groups", 1), 3, 3), dtype)
    theirs = torch.tensor(images, dtype=torch.float64, requires_grad=True)
    expected = torch.nn.functional.conv2d(theirs, torch.tensor(filters.astype(float)), padding=1, **options)
    expected.square().sum().backward()
    ctx = gl.Context(threads=3)
    x = fed(ctx, images)
    result = gl.conv2d(x, ctx.constant(filters), padding=1, **options)
    graph = ctx.graph(result, *gl.grad(gl.sum(result * result), [x]))
    for actual, wanted in zip(graph.run(), (expected.detach(), theirs.grad), strict=True):
        np.testing.assert_allclose(actual, wanted, atol=3e-6 * wanted.abs().max().item())


@pytest.mark.parametrize("dtype", DTYPES)
def test_fast_math_transforms_a_narrow_filter_like_a_float32_one(dtype):
    images, filters = uniform((1, 250, 12, 12)), uniform((243, 250, 3, 3), dtype)
    ctx = gl.Context(fast_math=True)
    narrow, wide = (
        ctx.graph(gl.conv2d(fed(ctx, images), ctx.constant(each))).run() for each in (filters, filters.astype("f"))
    )
    np.testing.assert_array_equal(narrow, wide)


@pytest.mark.parametrize("size", [300, 800, 1200])
def test_a_recurrence_follows_its_narrow_weights(size):
    ctx = gl.Context()
    start, w = uniform((20, size)), ctx.param(np.zeros((size, size), np.float16))
    graph = ctx.graph(gl.tanh(gl.tanh(fed(ctx, start) @ w) @ w))
    for scale in (0.125, 0.0625):
        w.set(weights := uniform((size, size), np.float16) * np.float16(scale))
        exact = weights.astype(float)
        np.testing.assert_allclose(graph.run(), np.tanh(np.tanh(start @ exact) @ exact), atol=1e-5)
    assert (graph._handle.persistent_bytes() > 0) == (size == 300)
    assert graph.arena_bytes < 4 << 20

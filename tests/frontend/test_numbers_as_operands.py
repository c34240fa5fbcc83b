"""A NumPy scalar acts as a Python number, and neither is rounded to 16 bits before an op computes with it."""

import operator

import gradloom as gl
import ml_dtypes
import numpy as np
import pytest

SCALARS = [np.uint8, np.int8, np.int32, np.uint32, np.int64, np.uint64, np.float16, np.float32, np.float64]
SCALARS += [np.longdouble, np.bool_, ml_dtypes.bfloat16]
OPS = [operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod, operator.pow]
OPS += [operator.lt, operator.ge, operator.eq, gl.atan2, gl.maximum, gl.logical_and]


@pytest.fixture(params=["cpu", "reference"])
def ctx(request):
    return gl.Context(request.param, threads=1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "int32", "uint8"])
def test_numpy_scalars_are_python_numbers(dtype):
    ctx = gl.Context(threads=1)
    x = ctx.state([1, 2, 5], dtype)

    def results(number):
        tensors = [op(x, number) for op in OPS] + [op(number, x) for op in OPS]
        return ctx.graph(*tensors, gl.clip(x, number, 4), gl.where(x > 1, number, x)).run()

    for scalar in (kind(3) for kind in SCALARS):
        python = bool if scalar.dtype == bool else int if scalar.dtype.kind in "iu" else float
        for ours, expected in zip(results(scalar), results(python(scalar)), strict=True):
            np.testing.assert_array_equal(ours, expected, repr(scalar), strict=True)


@pytest.mark.parametrize("kind", [int, float, np.int32, np.int64, np.uint64, np.float32, np.array, np.atleast_1d])
@pytest.mark.parametrize(
    ("op", "in_float64", "value"),
    [
        (operator.truediv, np.divide, 1000),
        (operator.mul, np.multiply, 0.01),
        (operator.add, np.add, -60000),
        (operator.sub, np.subtract, 60000),
        (operator.floordiv, np.floor_divide, 768),
        (operator.mod, np.remainder, 768),
        (gl.atan2, np.arctan2, 1000),
    ],
)
def test_a_number_beyond_float16_gives_an_answer_within_it(ctx, kind, op, in_float64, value):
    x = ctx.state([value], "float16")
    exact, number = x.numpy().astype("float64"), kind(100_000)
    for result, expected in [(op(x, number), in_float64(exact, 1e5)), (op(number, x), in_float64(1e5, exact))]:
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal(result.numpy(), expected.astype("float16"), strict=True)


def test_small_numbers_bfloat16_and_gradients(ctx):
    assert (ctx.state([60000], "float16") * np.float32(1e-8)).item() == np.float16(6e-4)
    assert (ctx.state([256], "bfloat16") - np.int64(257)).item() == -1
    assert (ctx.state([256], "bfloat16") - ctx.state([257])).item() == -1
    assert (ctx.state([1], "float16") / -0.0).item() == -np.inf
    x = ctx.param([1000], "float16")
    assert gl.grad(gl.sum(x / np.int64(100_000)), x)[0].item() == np.float16(1e-5)

"""`gl.scan` as ONNX's Scan, against loops in NumPy."""

import gradloom as gl
import numpy as np
import onnx
import pytest
from support.onnx_models import run_both, runtime_session
from support.op_cases import assert_close

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def check(path, feeds, wanted):
    onnx.checker.check_model(path, full_check=True)
    for results in run_both(path, feeds):
        for got, value in zip(results, wanted, strict=True):
            assert_close(got, np.asarray(value))


@pytest.mark.parametrize("reverse", [False, True])
def test_carries_stacks_and_shared_weights_at_any_length_and_batch(reverse, tmp_path):
    ctx, matrix = gl.Context(threads=1), normal(3, 3)
    weight = ctx.param(matrix, name="w")

    def model(xs):
        def step(carry, x):
            h = gl.tanh(gl.linear(carry[0], weight) + x)
            return (h, carry[1] + 1), h.mean(0)

        (h, count), means = gl.scan(step, (ctx.zeros(xs.shape[1:]), 0), xs, reverse=reverse)
        return h, count, means

    axes = {"xs": {0: "steps", 1: "batch"}}
    gl.onnx.export(model, ctx.input((4, 2, 3), name="xs"), tmp_path / "m.onnx", dynamic_axes=axes)
    for steps, batch in [(1, 1), (9, 5)]:
        xs, h, means = normal(steps, batch, 3), np.zeros((batch, 3), np.float32), np.zeros((steps, 3), np.float32)
        for step in range(steps)[:: -1 if reverse else 1]:
            h = np.tanh(h @ matrix.T + xs[step])
            means[step] = h.mean(0)
        check(tmp_path / "m.onnx", {"xs": xs}, [h, steps, means])


def test_a_length_without_stacks_and_stacks_without_a_carry(tmp_path):
    ctx = gl.Context(threads=1)

    def model(x):
        halved, _ = gl.scan(lambda c, _: (c * 0.5, None), x, length=len(x))
        return halved, gl.scan(lambda _, row: (None, row * row), None, x)[1]

    gl.onnx.export(model, ctx.input(3, name="x"), tmp_path / "m.onnx")
    x = normal(6)
    check(tmp_path / "m.onnx", {"x": x}, [x / 64, x * x])


def test_a_loop_in_a_loop(tmp_path):
    ctx, data = gl.Context(threads=1), normal(3, 4)
    x = ctx.input(data.shape, name="x")
    total, sums = gl.scan(lambda start, row: gl.scan(lambda c, item: (c + item * x[0, 0],) * 2, start, row), 0.0, x)
    gl.onnx.save(tmp_path / "m.onnx", ctx.graph(total, sums), any_batch=False)
    check(tmp_path / "m.onnx", {"x": data}, [data.sum() * data[0, 0], data.cumsum().reshape(3, 4) * data[0, 0]])


def test_the_gradient_of_a_loop(tmp_path):
    ctx, data = gl.Context(threads=1), normal(5)
    x = ctx.input(5, name="x")
    product, _ = gl.scan(lambda c, item: (c * gl.sin(item), None), 1.0, x)
    gl.onnx.save(tmp_path / "m.onnx", ctx.graph(*gl.grad(product, x)), any_batch=False)
    check(tmp_path / "m.onnx", {"x": data}, [np.sin(data).prod() / np.tan(data)])


def test_each_step_draws_its_own_numbers(tmp_path):
    ctx = gl.Context(threads=1)
    _, ys = gl.scan(lambda _, row: (None, gl.dropout(row, 0.5)), None, ctx.input((4, 200), name="x"))
    gl.onnx.save(tmp_path / "m.onnx", ctx.graph(ys), any_batch=False)
    (rows,) = runtime_session(tmp_path / "m.onnx").run(None, {"x": np.ones((4, 200), np.float32)})
    assert set(rows.flat) == {0, 2}
    assert len(np.unique(rows, axis=0)) == 4


def test_an_op_without_a_form_in_the_body_is_named(tmp_path):
    ctx = gl.Context(threads=1)

    def step(_, image):
        return None, gl.grad(gl.max_pool2d(image, 2).sum(), image)[0]

    with pytest.raises(gl.onnx.UnsupportedError, match="max_pool_grad"):
        gl.onnx.save(tmp_path / "m.onnx", ctx.graph(gl.scan(step, None, ctx.input((2, 1, 1, 4, 4)))[1]))

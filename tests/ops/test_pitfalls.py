"""Kinds of fault that other tensor libraries have shipped, each with its right result."""

import os
import subprocess
import sys

import gradloom as gl
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.op_cases import assert_close

INF, NAN = np.inf, np.nan


@pytest.fixture(params=["reference", "cpu"])
def ctx(request):
    return gl.Context(request.param, threads=2)


def with_gradient(y, x):
    return y.context.graph(y, *gl.grad(gl.sum(y), [x])).run()


def test_accumulated_gradients_are_kept_until_the_step_and_no_longer(ctx):
    w, x = ctx.param(0.0), ctx.input(())
    loss = w * x / 2
    backward = ctx.graph(loss).backward(loss, accumulate=True)
    update = backward.optimize(gl.optim.SGD(0.1))
    for wanted in (-0.2, -0.4):
        backward.run({x: 1})
        assert w.grad.item() == 0.5
        update.run({x: 3})
        assert w.item() == pytest.approx(wanted)
        assert w.grad.item() == 0


def test_a_broadcast_gradient_is_reduced(ctx):
    b = ctx.param([[10], [20]])
    assert_array_equal(with_gradient(ctx.constant([[1.0, 2, 3], [4, 5, 6]]) * b, b)[1], [[6], [15]])


def test_the_gradient_of_a_gather_adds_up(ctx):
    rows = ctx.param(np.zeros(3))
    assert_array_equal(with_gradient(gl.take(rows, [0, 0, 2]) * [1, 2, 4], rows)[1], [3, 0, 4])


def test_a_tie_in_a_max_pool_gets_the_gradient_once(ctx):
    x = ctx.param([[[[1, 2], [2, 2]]]])
    assert_array_equal(with_gradient(gl.max_pool2d(x, 2), x)[1][0, 0], [[0, 1], [0, 0]])


def test_a_shared_parameter_is_updated_once(ctx):
    w = ctx.param(1.0)
    loss = w * ctx.state(0.5) + w * ctx.state(1.5)
    ctx.graph(loss).backward(loss).optimize(gl.optim.SGD(0.1)).run()
    assert w.item() == pytest.approx(0.8)


def test_max_pool_does_not_pad_with_zero(ctx):
    x = ctx.state(-np.arange(1.0, 10).reshape(1, 1, 3, 3))
    assert_array_equal(gl.max_pool2d(x, 3, 2, 1).numpy()[0, 0], [[-1, -2], [-4, -5]])


@pytest.mark.parametrize("channels", [1, 8, 35])
def test_a_maximum_does_not_hide_nan(ctx, channels):
    x = ctx.state(np.tile([[[1, NAN]], [[NAN, 1]]], (1, channels, 1)))
    assert_array_equal(gl.relu(x).numpy(), x.numpy())
    assert np.isnan(gl.max_pool1d(x, 2).numpy()).all()
    fused = gl.max_pool1d(gl.relu(gl.conv1d(x, ctx.param(np.ones((channels, channels, 1))))), 2)
    assert np.isnan(fused.numpy()).all()
    assert np.isnan(gl.relu(gl.linear(x, ctx.param(np.ones((channels, 2))))).numpy()).all()


@pytest.mark.parametrize(
    ("logits", "target", "loss", "gradient"),
    [
        ([1e8, 1e8], [0], 0.693147, [-0.5, 0.5]),
        ([1e8, 1e8], [[1.0, 0.0]], 0.693147, [-0.5, 0.5]),
        ([-INF, 0], [1], 0, [0, 0]),
        ([-INF, 0], [[0.0, 1.0]], 0, [0, 0]),
    ],
)
def test_cross_entropy_of_huge_and_masked_logits(ctx, logits, target, loss, gradient):
    x = ctx.param([logits])
    got = with_gradient(gl.cross_entropy(x, target), x)
    assert_allclose(got[0], loss, atol=1e-6)
    assert_allclose(got[1], [gradient], atol=1e-6)


def test_a_saturated_sigmoid_has_a_gradient(ctx):
    x = ctx.param([-200, 0, 200])
    assert_allclose(with_gradient(gl.sigmoid(x), x), [[0, 0.5, 1], [0, 0.25, 0]], atol=1e-30)


def test_convolution_keeps_the_images_of_a_batch_apart(ctx):
    images, filters = ctx.state(np.reshape([1.0, 2, 3, 4], (2, 1, 1, 2))), ctx.param(np.reshape([1, 10], (2, 1, 1, 1)))
    assert_array_equal(gl.conv2d(images, filters).numpy()[:, :, 0], [[[1, 2], [10, 20]], [[3, 4], [30, 40]]])


def test_float32_is_not_computed_in_less(ctx):
    x = ctx.state(np.full((2, 64, 8, 8), 2049.0))
    assert (x @ ctx.param(np.eye(8))).numpy().min() == 2049
    identity = np.zeros((64, 64, 3, 3))
    identity[:, :, 1, 1] = np.eye(64)
    assert_array_equal(gl.conv2d(x, ctx.param(identity), padding=1).numpy(), 2049)


def test_the_planner_keeps_memory_that_is_still_wanted(ctx):
    x = ctx.input((2,))
    x.set([1, 2])
    y = 2 * x
    graph = ctx.graph(y, gl.sum(y + 1))
    for _ in range(2):
        doubled, total = graph.run()
        assert (doubled.tolist(), total) == ([2, 4], 8)


@pytest.mark.parametrize(
    ("op", "x_shape", "w_shape"), [(gl.linear, (40, 70), (50, 70)), (gl.conv2d, (4, 20, 9, 9), (24, 20, 3, 3))]
)
def test_packed_weights_follow_every_kind_of_write(ctx, op, x_shape, w_shape):
    x, w = ctx.state(np.ones(x_shape)), ctx.param(np.ones(w_shape))
    y, terms = op(x, w), np.prod(w_shape[1:])
    forward, loss = ctx.graph(y), gl.sum(w)
    writes = [
        (lambda: None, 1),
        (lambda: w.set(np.full(w_shape, 2)), 2),
        (ctx.graph(loss).backward(loss).optimize(gl.optim.SGD(3)).run, -1),
        (ctx.graph().assign({w: w * 5}).run, -5),
        (lambda: w.set(np.full(w.size, 3), offset=0), 3),
        (lambda: gl.init.uniform(w, 4, 4), 4),
        (lambda: forward.run({w: np.full(w_shape, 6)}), 6),
    ]
    for write, weight in writes:
        write()
        assert_close(forward.run(), np.full(y.shape, float(weight * terms)))


def run_script(script):
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.split()


def test_a_forked_child_can_run_a_graph():
    script = """
import os, signal, numpy as np, gradloom as gl
ctx = gl.Context(threads=3)
x = gl.init.normal(ctx.param(np.zeros((200, 200))))
graph = ctx.graph(gl.tanh(x @ x))
before = graph.run()
if (child := os.fork()) == 0:
    signal.alarm(60)
    same = (graph.run() == before).all() and (gl.tanh(x @ x).numpy() == before).all()
    ctx.close()
    os._exit(0 if same else 1)
print(os.waitpid(child, 0)[1], (graph.run() == before).all())
"""
    assert run_script(script) == ["0", "True"]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no affinity masks")
@pytest.mark.parametrize("cores", [1, 2])
def test_the_thread_count_follows_the_affinity_mask(cores):
    mask = sorted(os.sched_getaffinity(0))[:cores]
    (threads,) = run_script(f"import os, gradloom as gl; os.sched_setaffinity(0, {mask}); print(gl.Context().threads)")
    assert 1 <= int(threads) <= len(mask)

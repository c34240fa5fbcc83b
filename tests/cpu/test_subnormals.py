"""What decays must reach zero, as subnormal numbers are slow on x86; what the caller gets must stay exact."""

import platform

import gradloom as gl
import numpy as np
import pytest

pytestmark = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="only x86 flushes")
TINY = np.finfo(np.float32).tiny


def has_subnormals(array):
    return bool(((array != 0) & (np.abs(array) < TINY)).any())


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("is_product", [False, True])
@pytest.mark.parametrize("make", [lambda: gl.optim.SGD(0.01, 0.9), lambda: gl.optim.AdamW(betas=(0.9, 0.9))])
def test_the_moments_of_a_dead_unit_never_turn_subnormal(make, is_product, threads):
    ctx, optimizer = gl.Context(threads=threads), make()
    x, w = ctx.input((128, 128)), ctx.param(np.ones((128, 128)), name="w")
    loss = (x[:20] @ w if is_product else x * w).sum()
    step = ctx.graph(loss).backward(loss).optimize(optimizer)
    step.run({x: np.full(x.shape, 1e-17)})
    x.set(np.zeros(x.shape))
    for _ in range(8):
        for _ in range(80):
            step.compute()
        moments = [np.asarray(value) for value in optimizer.state_dict({"w": w}).values() if np.ndim(value) == 2]
        assert moments and not any(map(has_subnormals, moments))


def test_running_statistics_and_decayed_weights_reach_zero():
    ctx = gl.Context()
    norm, x, w = gl.nn.BatchNorm2d(ctx, 4, momentum=0.3), ctx.input((2, 4, 3, 3)), ctx.param(np.ones(4))
    loss = (norm(x) * 0).sum() + (w * x[0, :, 0, 0]).sum()
    step = ctx.graph(loss).backward(loss).optimize(gl.optim.SGD(1, weight_decay=0.3))
    x.set(np.zeros(x.shape))
    for _ in range(400):
        step.compute()
        assert not has_subnormals(norm.running_var.numpy()) and not has_subnormals(w.numpy())
    assert norm.running_var.numpy().max() < 1e-36 and w.numpy().max() < 1e-36


@pytest.mark.parametrize("threads", [1, 3])
def test_outputs_and_the_caller_keep_subnormals(threads):
    ctx = gl.Context(threads=threads)
    x, w = ctx.input((256, 256)), ctx.param(np.eye(256) * 2.0**-20)
    y = x @ w
    step = ctx.graph(y).backward(y.sum()).optimize(gl.optim.SGD(0))
    for _ in range(2):
        assert (step.run({x: np.full(x.shape, 2.0**-120)}).astype(float) == 2.0**-140).all()
    assert TINY / np.float32(2) > 0

"""Large logits are computed a few rows at a time, with all that reads them."""

import gradloom as gl
import numpy as np
import pytest
import torch
from torch.nn import functional as F

BATCH, TOKENS, WIDTH, CLASSES = 2, 450, 32, 4000
ROWS, CHUNKS = BATCH * TOKENS, 7
LOGITS_BYTES = 4 * ROWS * CLASSES
RNG = np.random.default_rng(0)
X, BIAS = RNG.normal(size=(BATCH, TOKENS, WIDTH)).astype("f4"), RNG.normal(size=CLASSES).astype("f4")
WEIGHT = RNG.normal(0, 0.3, (CLASSES, WIDTH)).astype("f4")
LABELS = np.where(RNG.random((BATCH, TOKENS)) < 0.2, -100, RNG.integers(CLASSES, size=(BATCH, TOKENS)))


def flat(f, logits, labels, **options):
    return f.cross_entropy(logits.reshape(ROWS, CLASSES), labels.reshape(ROWS), **options)


# Each takes gradloom or torch.nn.functional first.
LOSSES = {
    "bias": lambda f, x, w, b, y: flat(f, f.linear(x, w, b), y),
    "transposed": lambda f, x, w, b, y: flat(f, x @ w.T, y, reduction="sum"),
    "classes second": lambda f, x, w, b, y: f.cross_entropy(f.linear(x, w).mT, y),
    "smoothed": lambda f, x, w, b, y: flat(f, x @ w.T, y, label_smoothing=0.1),
    "capped": lambda f, x, w, b, y: flat(f, f.tanh(f.linear(x, w, b) / 3) * 3, y),
    "two products": lambda f, x, w, b, y: flat(f, x @ w.T + x[..., :4] @ w[:, 4:8].T, y),
    "function of the losses": lambda f, x, w, b, y: (flat(f, f.linear(x, w, b), y, reduction="none") ** 2).mean(),
    "two losses": lambda f, x, w, b, y: flat(f, x @ w.T, y) + flat(f, f.linear(x * x, w, b), y),
}


def close(got, wanted):
    wanted = wanted.detach().numpy()
    np.testing.assert_allclose(got, wanted, 0, 1e-5 * np.abs(wanted).max())


def leaves(weight=WEIGHT):
    ctx = gl.Context(threads=2)
    labels = ctx.input(LABELS.shape, "int64")
    labels.set(LABELS)
    ours = [ctx.param(array) for array in (X, weight, BIAS)]
    theirs = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in (X, weight, BIAS)]
    return ctx, [*ours, labels], [*theirs, torch.tensor(LABELS)]


@pytest.mark.parametrize("name", LOSSES)
def test_losses_and_gradients(name):
    ctx, ours, theirs = leaves()
    loss, wanted = LOSSES[name](gl, *ours), LOSSES[name](F, *theirs)
    wanted.backward()
    for graph in (ctx.graph(loss), ctx.graph(loss).backward(loss)):
        close(graph.run(), wanted)
        assert graph.arena_bytes < LOGITS_BYTES
    for mine, other in zip(ours[:3], theirs, strict=False):
        if other.grad is not None:
            close(mine.grad.numpy(), other.grad)


def test_second_derivatives():
    ctx, ours, theirs = leaves()
    (slope,) = gl.grad(gl.linear_cross_entropy(*ours[:2], ours[3], bias=ours[2]), ours[0])
    (wanted,) = torch.autograd.grad(LOSSES["bias"](F, *theirs), theirs[0], create_graph=True)
    got = ctx.graph(*gl.grad((slope**2).sum(), ours[:3])).run()
    for mine, other in zip(got, torch.autograd.grad((wanted**2).sum(), theirs[:3]), strict=True):
        close(mine, other)


def products(graph):
    return sum("matmul" in step.name for step in graph.profile(repeats=1))


@pytest.mark.parametrize("kind", ["trained", "frozen", "quantized"])
def test_each_chunk_is_computed_once(kind):
    blocks = gl.quantize(WEIGHT, "q8_0")
    ctx, (x, w, _, labels), theirs = leaves(blocks.dequantize())
    w.requires_grad = kind == "trained"
    w = ctx.constant(blocks) if kind == "quantized" else w
    loss, wanted = gl.linear_cross_entropy(x, w, labels), flat(F, theirs[0] @ theirs[1].T, theirs[3])
    choices = gl.argmax(gl.linear(x, w), -1)
    graph = ctx.graph(loss, choices).backward(loss)
    assert products(graph) == CHUNKS * (3 if kind == "trained" else 2)
    assert graph.arena_bytes < LOGITS_BYTES * 2 / 3
    got = graph.run()
    close(got[0], wanted)
    np.testing.assert_array_equal(got[1], (theirs[0] @ theirs[1].T).argmax(-1))
    close(x.grad.numpy(), torch.autograd.grad(wanted, theirs[0])[0])


def test_logits_that_are_wanted_whole_are_computed_once():
    ctx, (x, w, _, labels), theirs = leaves()
    logits, wanted = gl.linear(x, w), theirs[0] @ theirs[1].T
    loss = flat(gl, logits, labels)
    assert products(ctx.graph(loss, logits)) == 1
    close(gl.grad(loss, logits)[0].numpy(), torch.autograd.grad(flat(F, wanted, theirs[3]), wanted)[0])


def test_a_bad_label_in_the_last_chunk_changes_nothing():
    ctx, (x, w, _, labels), _ = leaves()
    loss = gl.linear_cross_entropy(x, w, labels)
    labels.set([CLASSES], offset=ROWS - 1)
    with pytest.raises(IndexError, match=f"label {CLASSES}"):
        ctx.graph(loss).backward(loss).optimize(gl.optim.SGD(1)).run()
    np.testing.assert_array_equal(w.numpy(), WEIGHT)
    with pytest.raises(ValueError, match="a label for each row"):
        gl.linear_cross_entropy(x, w, labels.T)

"""Graphs whose form, more than their ops, strains the passes: `cpu` against `reference`."""

import gradloom as gl
import numpy as np
import pytest
from support.op_cases import assert_close

GRAPHS = []


def graph(build):
    """`build(param)` gives a tensor, where `param(*shape)` makes a random parameter."""
    GRAPHS.append(build)
    return build


@graph
def sum_of_200_leaves(param):
    return sum(gl.tanh(param(37)) * param() for _ in range(100))


@graph
def many_values_alive_at_once(param):
    powers = [param(3, 70)]
    for _ in range(80):
        powers.append(gl.sin(powers[-1]) + 0.1)
    return sum(a * b for a, b in zip(powers, powers[::-1], strict=True)) / 80


@graph
def concat_of_300_pieces(param):
    x = param(300, 5)
    return gl.concat([x[row : row + 1 + row % 2] * row for row in range(300)]) / 300


@graph
def sixteen_axes(param):
    x = param(2, *[2] * 8, *[1] * 5, 3, 1)
    return gl.sum(x.T * param(*[2, 1] * 8), tuple(range(0, 16, 3)))


@graph
def one_weight_in_every_role(param):
    w = param(24, 24)
    return gl.relu(gl.linear(w, w, w[0]) @ w + w.T) @ w[::-1]


@graph
def filter_that_is_computed(param):
    w = param(8, 3, 3, 3)
    images = gl.conv2d(param(6, 3, 9, 9), w / gl.sqrt(gl.sum(w * w, (1, 2, 3), True)), padding=1)
    return gl.conv_transpose2d(gl.tanh(images), w, stride=2) + gl.conv2d(w, w).mean()


@graph
def dropout_between_layers(param):
    hidden = gl.dropout(gl.tanh(gl.conv2d(param(30, 3, 8, 8), param(8, 3, 3, 3))), 0.3)
    return gl.dropout(gl.flatten(hidden, 1), 0.5) @ param(288, 10)


@graph
def tied_embedding(param):
    table, tokens = param(50, 16), np.arange(30 * 7).reshape(30, 7) ** 2 % 50
    logits = gl.linear(gl.tanh(gl.linear(gl.embedding(tokens, table), param(16, 16))), table)
    return gl.cross_entropy(logits.reshape(-1, 50), np.roll(tokens, 1).ravel(), reduction="none")


@graph
def samples_that_meet_in_the_middle(param):
    hidden = gl.tanh(gl.linear(param(30, 20), param(30, 20)))
    mixed = gl.softmax(hidden @ hidden.T, 0) + hidden[::-1] + hidden.T + hidden[:1] + gl.cumulative_sum(hidden, 0)
    return gl.tanh(gl.concat([mixed[15:], mixed[:15]])) @ param(30, 4)


@graph
def gradient_penalty(param):
    x = param(12, 2, 6, 6)
    score = gl.avg_pool2d(gl.gelu(gl.conv2d(x, param(4, 2, 3, 3), param(4))), 2).reshape(12, -1) @ param(16)
    return gl.square(gl.grad(gl.sum(gl.tanh(score)), x)[0])


@graph
def windows_that_see_mostly_padding(param):
    sparse = gl.conv2d(param(2, 3, 2, 2), param(4, 3, 2, 2), stride=7, padding=20, dilation=9)
    return gl.avg_pool2d(sparse, 21, 3, 10) + gl.conv2d(param(2, 3, 0, 4), param(4, 3, 1, 1), param(4), padding=1).sum()


@graph
def layers_with_no_channels(param):
    nothing = gl.max_pool2d(gl.conv2d(param(6, 3, 4, 4), param(0, 3, 1, 1)), 2)
    return gl.tanh(gl.conv2d(nothing, param(5, 0, 1, 1), param(5))).reshape(6, -1) @ param(20, 3)


def results_of(build, ctx):
    rng, params = np.random.default_rng(0), []

    def param(*shape):
        params.append(ctx.param(rng.normal(size=shape) / np.sqrt(max(np.prod(shape[1:]), 1))))
        return params[-1]

    y = build(param)
    loss = gl.sum(y * ctx.state(rng.normal(size=y.shape)))
    backward = ctx.graph(y).backward(loss)
    results = [backward.run(), *(p.grad.numpy() for p in params)]
    update = backward.optimize(gl.optim.SGD(1e-3, momentum=0.9))
    return [*results, update.run(), update.run(), *(p.numpy() for p in params)]


@pytest.mark.parametrize("build", GRAPHS, ids=lambda build: build.__name__)
def test_cpu_agrees_with_reference(build):
    wanted = results_of(build, gl.Context("reference"))
    for threads in (1, 3):
        for place, got in enumerate(results_of(build, gl.Context("cpu", threads))):
            assert_close(got, wanted[place], 1e-4, label=f"result {place} on {threads} threads")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_16_bit_parameters_train_with_float32_gradients_and_moments(backend, dtype):
    ctx = gl.Context(backend, threads=2)
    w = ctx.param(np.zeros((3, 40)), dtype)
    loss = gl.mse_loss(gl.linear(ctx.constant(np.eye(40), dtype), w), np.full((40, 3), 0.5))
    update = ctx.graph(loss).backward(loss).optimize(gl.optim.AdamW(0.02, betas=(0.5, 0.99)))
    for _ in range(100):
        update.compute()
    assert (w.dtype, w.grad.dtype) == (dtype, "float32")
    assert_close(w.numpy(), np.full((3, 40), 0.5), 0.02)

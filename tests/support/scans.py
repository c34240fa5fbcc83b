"""Checks of scan that every backend must pass."""

import gradloom as gl
import numpy as np
import pytest


def train_lstm(ctx, by_scan, batch=2):
    """The losses of three steps and the weights after them, by scan or by the unrolled layer."""
    layer, x = gl.nn.LSTM(ctx, 3, 7, batch_first=False), ctx.input((5, batch, 3))

    def step(state, x):
        gates = gl.linear(x, layer.weight_ih_l0, layer.bias_ih_l0) + gl.linear(state[0], layer.weight_hh_l0)
        write, keep, candidate, show = gl.split(gates + layer.bias_hh_l0, 4, axis=1)
        c = gl.sigmoid(keep) * state[1] + gl.sigmoid(write) * gl.tanh(candidate)
        h = gl.sigmoid(show) * gl.tanh(c)
        return (h, c), h

    outputs = gl.scan(step, (ctx.zeros((batch, 7)),) * 2, x)[1] if by_scan else layer(x)[0]
    loss = gl.mean((outputs - 0.5) ** 2)
    graph, rng = ctx.graph(loss).backward(loss).optimize(gl.optim.SGD(2.0)), np.random.default_rng(0)
    losses = np.array([graph.run({x: rng.normal(size=x.shape)}) for _ in range(3)])
    return [losses, *(param.numpy() for param in layer.parameters())]


def check_dropout_in_a_loop(ctx):
    xs, outside = ctx.param(np.ones((4, 200))), ctx.random(200)
    _, (dropped, same) = gl.scan(lambda _, x: (None, (gl.dropout(x, 0.5), outside)), None, xs)
    graph = ctx.graph(dropped, same, *gl.grad(gl.sum(dropped), xs))
    (first, same, gradient), (second, _, _) = graph.run(), graph.run()
    np.testing.assert_array_equal(gradient, first)
    assert (same == same[0]).all()
    masks = np.concatenate([first, second]) / 2
    agreement = (masks[:, None] == masks).mean(axis=-1)[~np.eye(8, dtype=bool)]
    assert set(masks.flat) == {0, 1} and np.abs(agreement - 0.5).max() < 0.15


def check_index_error_changes_nothing(ctx):
    table, picks = ctx.param(np.arange(3)), ctx.input(3, "int64")
    total, _ = gl.scan(lambda c, i: (c + gl.take(table, i), None), 0.0, picks)
    graph = ctx.graph(total).backward(total).optimize(gl.optim.SGD(1.0))
    with pytest.raises(IndexError, match="index 7"):
        graph.run({picks: [0, 7, 1]})
    assert graph.run({picks: [2, 2, 1]}) == 5 and table.numpy().tolist() == [0, 0, 0]

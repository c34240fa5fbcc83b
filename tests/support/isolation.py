"""Checks, for any backend, that a graph does what was written and touches nothing else. Each takes a context."""

import gradloom as gl
import numpy as np
import pytest
import torch


def random_tensors_differ_however_they_are_read(ctx):
    def by_set(tensor):
        leaf = ctx.param(np.zeros(8))
        leaf.set(tensor)
        return leaf.numpy()

    readers = [gl.Tensor.numpy, np.asarray, by_set, lambda t: ctx.constant(t).numpy(), lambda t: ctx.graph(t).run()]
    readers += [lambda t: ctx.graph(t).freeze().run(), lambda t: (t + 0).numpy()]
    assert len({read(ctx.random(8)).tobytes() for read in readers for _ in range(2)}) == 2 * len(readers)
    ones = ctx.ones(64)
    assert not np.array_equal(gl.dropout(ones, 0.5).numpy(), gl.dropout(ones, 0.5).numpy())


def a_random_tensor_reads_the_same_alone_and_in_company(ctx):
    first, second = ctx.random(8), ctx.random(8)
    np.testing.assert_array_equal(gl.stack([second, first]).numpy(), [second.numpy(), first.numpy()])


def reset_optimizer_leaves_other_parameters_alone(ctx):
    a, b, adamw = ctx.param([1.0]), ctx.param([1.0]), gl.optim.AdamW(0.1)
    both, only_a = (ctx.graph().backward(loss).optimize(adamw) for loss in (gl.sum(a * a + b * b), gl.sum(a * a)))
    theirs = torch.ones(1, requires_grad=True)
    peer = torch.optim.AdamW([theirs], 0.1, weight_decay=0)
    for _ in range(4):
        both.run()
        only_a.reset_optimizer()
        peer.zero_grad()
        (theirs * theirs).sum().backward()
        peer.step()
    np.testing.assert_allclose(b.numpy(), theirs.detach(), rtol=1e-5)


def a_step_that_raises_changes_nothing(ctx):
    norm, head = gl.nn.BatchNorm1d(ctx, 3), gl.nn.Linear(ctx, 3, 3)
    model, table = gl.nn.Sequential(norm, head), ctx.param(np.arange(15.0).reshape(5, 3))
    ids, labels = ctx.input(4, "int64"), ctx.input(4, "int64")
    loss = gl.cross_entropy(model(gl.embedding(ids, table)), labels)
    forward = ctx.graph(loss)
    graphs = [forward, forward.backward(loss, accumulate=True), ctx.graph().backward(loss).optimize(gl.optim.AdamW())]
    leaves = [*model.state_dict().values(), table, table.grad, head.weight.grad]
    before = [np.array(leaf) for leaf in leaves]
    for graph in graphs:
        for feeds in ({ids: [0, 1, 2, 3], labels: [0, 1, 2, 3]}, {ids: [0, 1, 2, 5], labels: [0, 1, 2, 2]}):
            with pytest.raises(IndexError):
                graph.run(feeds)
                table.numpy()  # A GPU may report the fault of a run without outputs only now.
            for leaf, value in zip(leaves, before, strict=True):
                np.testing.assert_array_equal(np.array(leaf), value)


def a_bad_index_in_an_assigned_gradient_changes_nothing(ctx):
    w, counts, ids = ctx.param(np.ones(3)), ctx.state(np.zeros(5, np.float32)), ctx.input(2, "int64")
    step = ctx.graph().backward(gl.sum(w * w)).optimize(gl.optim.SGD(0.1))
    with pytest.raises(IndexError):
        step.assign({counts: gl.grad(gl.sum(counts[ids]), [counts])[0]}).run({ids: [0, 5]})
        w.numpy()
    assert w.numpy().tolist() == [1, 1, 1]


def clipping_holds_where_the_squares_leave_the_range(ctx):
    for scale, limit in [(1e19, 1), (5e37, 2), (1e19, 1e30), (1, 1), (1e-30, 1)]:
        first, second = ctx.param([0.0]), ctx.param([0.0])
        loss = gl.sum(first * (3 * scale) + second * (4 * scale))
        ctx.graph().backward(loss).optimize(gl.optim.SGD(1, max_grad_norm=limit)).run()
        expected = np.array([3, 4]) * min(scale, limit / 5)
        np.testing.assert_allclose([-first.item(), -second.item()], expected, rtol=1e-5)


def adamw_steps_on_a_gradient_whose_square_overflows(ctx):
    w = ctx.param([0.0])
    ctx.graph().backward(gl.sum(w * 3e19)).optimize(gl.optim.AdamW(0.5)).run()
    np.testing.assert_allclose(w.numpy(), [-0.5], rtol=1e-5)


def gradients_of_16_bit_pieces_add_up_in_float32(ctx):
    def gradient(p, scaled_pieces):
        loss = sum(gl.sum(piece.astype("float32")) * scale for piece, scale in scaled_pieces)
        return gl.grad(loss, [p])[0].numpy().tolist()

    wide, narrow = ctx.param(np.zeros(4)), ctx.param(np.zeros(4), "float16")
    for pick in (lambda x: x[:2], lambda x: gl.take(x, [0, 1]), lambda x: x.reshape(2, 2)[0]):
        assert gradient(wide, [(pick(wide.astype("float16")), 40_000) for _ in range(3)]) == [120_000, 120_000, 0, 0]
        pieces = [(pick(narrow), 40_000), (pick(narrow), 40_000), (narrow[:3], -60_000)]
        assert gradient(narrow, pieces) == [20_000, 20_000, -60_000, 0]


CHECKS = [
    random_tensors_differ_however_they_are_read,
    a_random_tensor_reads_the_same_alone_and_in_company,
    reset_optimizer_leaves_other_parameters_alone,
    a_step_that_raises_changes_nothing,
    a_bad_index_in_an_assigned_gradient_changes_nothing,
    clipping_holds_where_the_squares_leave_the_range,
    adamw_steps_on_a_gradient_whose_square_overflows,
    gradients_of_16_bit_pieces_add_up_in_float32,
]

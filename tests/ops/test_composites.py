"""What the table of op cases cannot hold: distributions, the order of an einsum, errors, and use in training."""

import math

import gradloom as gl
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

DRAWS = 20_000
WEIGHTS = np.array([2, 0, 5, 1, 2], np.float32)


@pytest.fixture
def ctx():
    return gl.Context(threads=1)


def assert_shares(indices, wanted):
    assert_allclose(np.bincount(indices, minlength=5) / DRAWS, wanted, atol=4 * math.sqrt(0.25 / DRAWS))
    assert 1 not in indices


def test_normal_draws_have_the_right_distribution_and_gradient(ctx):
    std = ctx.param(np.full(DRAWS, 3.0))
    sample = gl.normal(2.0, std)
    graph = ctx.graph(sample, *gl.grad(gl.sum(sample), [std]))
    (values, noise), (again, _) = graph.run(), graph.run()
    assert_allclose(values, 2 + 3 * noise, atol=1e-5)
    levels = torch.special.ndtr(torch.tensor(np.sort(noise))).numpy()
    assert np.abs(levels - np.linspace(0, 1, DRAWS)).max() < 2 / math.sqrt(DRAWS)  # Kolmogorov's test, at p = 0.001.
    assert abs(np.corrcoef(values, again)[0, 1]) < 4 / math.sqrt(DRAWS)


def test_indices_are_drawn_by_their_probabilities(ctx):
    rows, shares = gl.broadcast_to(ctx.constant(WEIGHTS), (DRAWS, 5)), WEIGHTS / 10
    assert_shares(gl.categorical(gl.log(rows.T) + 1000, axis=0).numpy(), shares)
    assert_shares(gl.multinomial(rows[0], DRAWS, replacement=True).numpy(), shares)
    assert_shares(gl.multinomial(rows[:100], DRAWS // 100, replacement=True).numpy().ravel(), shares)
    first, second = gl.multinomial(rows, 2).numpy().T
    assert_shares(first, shares)
    assert_shares(second, shares * (np.sum(shares / (1 - shares)) - shares / (1 - shares)))
    assert (first != second).all()


@pytest.mark.parametrize("arguments", [(3,), (2, 5, 1), (4, 2, -1), (0,), (2, 2, 7)])
def test_eye(ctx, arguments):
    assert_array_equal(ctx.eye(*arguments).numpy(), np.eye(*arguments, dtype=np.float32), strict=True)


def test_einsum_multiplies_the_cheap_pair_first(ctx):
    thin = ctx.input((500, 2))
    nodes = ctx.graph(gl.einsum("ik,jk,jl->il", thin, thin, ctx.input((500, 3)))).nodes
    assert sorted(node.size for node in nodes if node._handle.op == "matmul") == [2 * 3, 500 * 3]


def test_ctc_loss_of_a_long_sequence_with_lengths_in_tuples(ctx):
    rng = np.random.default_rng(0)
    logits, arguments = rng.normal(0, 3, (150, 2, 9)).astype(np.float32), ((150, 120), (30, 11))
    targets, ours, theirs = rng.integers(1, 9, 41), ctx.param(logits), torch.tensor(logits).double().requires_grad_()
    loss = gl.ctc_loss(gl.log_softmax(ours), targets, *arguments, reduction="sum")
    wanted = torch.nn.functional.ctc_loss(theirs.log_softmax(-1), torch.tensor(targets), *arguments, reduction="sum")
    wanted.backward()
    value, gradient = ctx.graph(loss, *gl.grad(loss, [ours])).run()
    assert_allclose(value, wanted.item(), rtol=1e-5)
    assert_allclose(gradient, theirs.grad, atol=1e-4)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda x: gl.einsum("ij,jk", x, x), ValueError, "labelled 'j' differ"),
        (lambda x: gl.einsum("ii", x), ValueError, "labelled 'i' differ"),
        (lambda x: gl.einsum("ijk", x), ValueError, "a letter for each axis"),
        (lambda x: gl.einsum("ij->k", x), ValueError, "be in an operand"),
        (lambda x: gl.einsum("ij,jk", x), ValueError, "2 operands"),
        (lambda x: gl.roll(x, 1, 2), ValueError, "roll: axis 2"),
        (lambda x: gl.scatter(x, [0], 1.0), ValueError, "scatter: the indices"),
        (lambda x: gl.scatter(x, [[0.5]], 1.0), TypeError, "must be integers"),
        (lambda x: gl.scatter(x, [[2]], 1.0).numpy(), IndexError, "index 2"),
        (lambda x: gl.scatter(x, [[-3]], 1.0).numpy(), IndexError, "index -3"),
        (lambda x: gl.vector_norm(x > 0), TypeError, "vector_norm: needs a float"),
        (lambda x: gl.multinomial(x, 4), ValueError, "without replacement"),
        (lambda x: gl.multinomial(x - 2, 1, True).numpy(), IndexError, "out of range"),
        (lambda x: gl.multinomial(gl.tril(x), 2).numpy(), IndexError, "out of range"),
        (lambda x: gl.huber_loss(x[:, :1], x[:, 0]), ValueError, "does not fit"),
        (lambda x: gl.kl_div(x, x, reduction="avg"), ValueError, "'batchmean'"),
        (lambda x: gl.nll_loss(x, [0, -1]).numpy(), IndexError, "index -1"),
        (lambda x: gl.nll_loss(x, [0, 1], [1.0]), ValueError, "a weight for each class"),
        (lambda x: gl.ctc_loss(x, [1], 3, 1).numpy(), IndexError, "index 3"),
        (lambda x: gl.ctc_loss(x, [-1], 2, 1).numpy(), IndexError, "index -1"),
        (lambda x: gl.ctc_loss(x, [1], [2, 2], 1), ValueError, "two lengths for each sample"),
        (lambda x: gl.grid_sample(x[None, None], x[None, None]), ValueError, "one coordinate per size"),
        (lambda x: gl.conv3d(x, x), ValueError, "conv3d: the input must be shaped"),
        (lambda x: gl.conv3d(x[None, None], np.ones((1, 2, 1, 1, 1))), ValueError, "has 1 channels"),
        (lambda x: gl.conv3d(x[None, None], np.ones((1, 1, 2, 1, 1))), ValueError, "conv3d of .* depth of 1"),
        (lambda x: gl.max_pool3d(x[None, None], (1, 1)), ValueError, "1 or 3 values"),
    ],
)
def test_errors(ctx, build, error, message):
    with pytest.raises(error, match=message):
        build(ctx.constant(np.ones((2, 3))))


@pytest.mark.parametrize(
    "loss",
    [
        lambda logits, y: gl.nll_loss(gl.log_softmax(logits), y, WEIGHTS, ignore_index=3),
        lambda logits, y: gl.kl_div(gl.log_softmax(logits), gl.one_hot(y, 5), reduction="batchmean"),
        lambda logits, y: gl.huber_loss(logits, gl.one_hot(y, 5), delta=0.3),
    ],
)
def test_the_pieces_of_a_batch_add_up_in_fit(loss):
    data, weights = gl.Dataset(np.random.default_rng(0).normal(size=(12, 3)), np.arange(12) % 5), []
    for pieces in (12, 5):
        model = gl.nn.Linear(ctx := gl.Context(threads=1), 3, 5)
        gl.fit(ctx, model, data, gl.optim.SGD(1), batch_size=12, physical_batch_size=pieces, loss=loss)
        weights.append(model.weight.numpy())
    assert_allclose(*weights, atol=1e-6)


def test_the_layers_for_volumes_are_pytorchs(ctx):
    def network(nn, *first):
        return nn.Sequential(
            nn.Conv3d(*first, 2, 4, 3, padding=1),
            nn.BatchNorm3d(*first, 4),
            nn.MaxPool3d(2),
            nn.ConvTranspose3d(*first, 4, 3, 3, 2),
            nn.AvgPool3d(2, 1),
            nn.AdaptiveAvgPool3d((2, 1, 3)),
        )

    ours, theirs, x = network(gl.nn, ctx), network(torch.nn), torch.randn(2, 2, 4, 6, 4)
    theirs.load_state_dict({name: torch.tensor(array) for name, array in ours.state_dict().items()})
    assert_allclose(ours(ctx.constant(x.numpy())).numpy(), theirs(x).detach(), atol=1e-5)

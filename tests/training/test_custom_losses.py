"""A custom loss gives the update and the metrics of whole batches, however they are split."""

import functools

import gradloom as gl
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

F = torch.nn.functional
CLASS_WEIGHTS = np.float32([0.2, 1, 5, 2, 0.5])
_random = np.random.default_rng(0)
# As many steps as classes, so shapes do not tell the class axis. Label 0 is padding, and two samples hold nothing else.
X, START = _random.normal(size=(11, 5, 3)), _random.normal(size=(5, 3))
Y = _random.integers(5, size=(11, 5)) * (np.arange(11) // 2 != 1)[:, None]


def entropy(output, target, **options):
    """For logits with the classes last, in either library."""
    if isinstance(output, gl.Tensor):
        return gl.cross_entropy(output.mT, target, **options)
    options = {key: torch.tensor(value).double() if key == "weight" else value for key, value in options.items()}
    return F.cross_entropy(output.mT, target, **options)


def masked(output, target, guard):
    return (entropy(output, target, reduction="none") * (target != 0)).sum() / guard((target != 0).sum())


def rows_of(output):
    return output.context.arange(len(output)) if isinstance(output, gl.Tensor) else torch.arange(len(output))


# Each takes the library, the output, the target and the model's weight.
LOSSES = {
    "class weights": lambda m, o, y, w: entropy(o, y, weight=CLASS_WEIGHTS),
    "ignored": lambda m, o, y, w: entropy(o, y, ignore_index=0),
    "smoothed": lambda m, o, y, w: entropy(o, y, weight=CLASS_WEIGHTS, ignore_index=0, label_smoothing=0.1),
    "sum": lambda m, o, y, w: entropy(o, y, reduction="sum") / 20,
    "sum over the batch size": lambda m, o, y, w: entropy(o, y, reduction="sum") * (0.5 / len(o)),
    "sum of means": lambda m, o, y, w: (o**2).mean((1, 2)).sum() * 0.1,
    "mean of sums": lambda m, o, y, w: (o**2).mean(0).sum() * 0.1,
    "penalty": lambda m, o, y, w: 2 * entropy(o, y, ignore_index=0) + 0.1 * (w**2).sum(),
    "mixed": lambda m, o, y, w: entropy(o, y, ignore_index=0) - (w.sum() - (o**2).sum() / 99) + abs(o).mean(),
    "two means": lambda m, o, y, w: entropy(o, y, ignore_index=0) + entropy(-o, y, weight=CLASS_WEIGHTS) / 2,
    "stacked": lambda m, o, y, w: m.stack([entropy(o, y, ignore_index=label) for label in (0, 1)]).mean(),
    "mask": lambda m, o, y, w: masked(o, y, lambda total: total),
    "mask and epsilon": lambda m, o, y, w: masked(o, y, lambda total: total + 1e-9),
    "mask and clip": lambda m, o, y, w: masked(o, y, lambda total: m.clip(total, 1)),
    "mean over a mask's mean": lambda m, o, y, w: (o[..., 0] ** 2 * (y != 0)).mean() / ((y != 0) * 1.0).mean(),
    "picked by index": lambda m, o, y, w: o[:, 0][rows_of(o), y[:, 0]].sum() * 0.1,
    "summing loop": lambda m, o, y, w: sum((row**2).mean() for row in o) * 0.1,
    "loop": lambda m, o, y, w: sum((row**2).mean() for row in o) / len(o),
}


def linear_model():
    ctx = gl.Context(threads=1)
    weight = ctx.param(START)
    return ctx, weight, lambda x: gl.linear(x, weight)


@pytest.mark.parametrize(("physical", "resident"), [(None, False), (1, False), (2, True), (4, False)])
@pytest.mark.parametrize("name", LOSSES)
def test_the_update_is_pytorchs_for_the_whole_batch(name, physical, resident):
    expected, values = torch.tensor(START, requires_grad=True), []
    optimizer = torch.optim.SGD([expected], 0.3)
    for rows in (slice(0, 6), slice(6, 11)):
        optimizer.zero_grad()
        values.append(LOSSES[name](torch, torch.tensor(X[rows]) @ expected.T, torch.tensor(Y[rows]), expected))
        values[-1].backward()
        optimizer.step()

    ctx, weight, model = linear_model()
    options = {"batch_size": 6, "physical_batch_size": physical, "resident": resident}
    options["loss"] = lambda output, target: LOSSES[name](gl, output, target, weight)
    assert gl.evaluate(ctx, model, gl.Dataset(X[:6], Y[:6]), **options).loss == pytest.approx(values[0].item(), 1e-5)
    gl.fit(ctx, model, gl.Dataset(X, Y), gl.optim.SGD(0.3), shuffle=False, **options)
    assert_allclose(weight.numpy(), expected.detach(), atol=1e-5)


@pytest.mark.parametrize("name", ["class weights", "ignored", "penalty", "two means", "mask"])
def test_a_weighted_mean_is_measured_over_the_whole_set(name):
    ctx, weight, model = linear_model()
    found = gl.evaluate(ctx, model, gl.Dataset(X, Y), batch_size=2, loss=lambda o, y: LOSSES[name](gl, o, y, weight))
    expected = LOSSES[name](torch, torch.tensor(X @ START.T), torch.tensor(Y), torch.tensor(START))
    assert found.loss == pytest.approx(expected.item(), 1e-5)


@pytest.mark.parametrize(
    "loss",
    [
        lambda o, y: gl.cross_entropy(o, y, CLASS_WEIGHTS),
        lambda o, y: gl.cross_entropy(o, y, CLASS_WEIGHTS * (CLASS_WEIGHTS > 0.2), label_smoothing=0.1),
        lambda o, y: (o[:, 0] - y).sum() + (o[:, 1] / (y + 1)).mean(),
        lambda o, y: (o[:, 0] * (y + 1) * 2).sum() / ((y + 1) * 2).sum(),
    ],
)
def test_a_piece_of_one_label_combines_like_any_other(loss):
    results = []
    for physical in (None, 1, 2):
        ctx, weight, model = linear_model()
        data = gl.Dataset(X[:, 0], Y[:, 0])
        gl.fit(ctx, model, data, gl.optim.SGD(0.1), loss=loss, batch_size=7, physical_batch_size=physical)
        results.append(weight.numpy())
    assert_allclose(results[1:], [results[0]] * 2, atol=1e-5)


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_a_loss_that_the_model_computes_combines_as_a_whole(reduction):
    expected = torch.tensor(START, requires_grad=True)
    logits = torch.tensor(X) @ expected.T
    (entropy(logits, torch.tensor(Y), reduction=reduction, weight=CLASS_WEIGHTS) + (logits**2).sum()).backward()
    ctx, weight, linear = linear_model()
    kept = {}

    def model(x, y):
        kept["penalty"] = (linear(x) ** 2).sum()
        return entropy(linear(x), y, reduction=reduction, weight=CLASS_WEIGHTS)

    options = {"loss": lambda value: value + kept["penalty"], "physical_batch_size": 4}
    gl.fit(ctx, model, gl.Dataset((X, Y)), gl.optim.SGD(0.01), **options)
    assert_allclose(weight.numpy(), START - 0.01 * expected.grad.numpy(), atol=1e-5)


def test_batch_norm_inside_such_a_model_is_not_taken_for_the_loss():
    ctx = gl.Context()
    norm, data = gl.nn.BatchNorm1d(ctx, 5), gl.Dataset(X)
    gl.fit(ctx, lambda x: norm(x).sum(), data, gl.optim.SGD(1), loss=lambda value: value, physical_batch_size=4)
    assert_allclose(norm.bias.numpy(), -X.size / 5, 1e-5)


def by_hand(output, target, axis):
    chosen = gl.take_along_axis(gl.log_softmax(output, axis), gl.expand_dims(target, axis), axis)
    return -chosen.mean()


@pytest.mark.parametrize(
    ("loss", "axis", "padding"),
    [
        (lambda o, y: gl.cross_entropy(o, y), 1, None),
        (functools.partial(gl.cross_entropy, label_smoothing=0.1), 1, None),
        (functools.partial(gl.cross_entropy, ignore_index=0), 1, 0),
        (functools.partial(gl.cross_entropy, ignore_index=0, reduction="none"), 1, 0),
        (lambda o, y: gl.cross_entropy(o.reshape(-1, 5), y.reshape(-1), ignore_index=0), 2, 0),
        (lambda o, y: entropy(o, gl.where(y == 0, -100, y)), 2, 0),
        (lambda o, y: masked(o, y, lambda total: total), 2, 0),
        (functools.partial(by_hand, axis=1), 1, None),
        (functools.partial(by_hand, axis=2), 2, None),
    ],
)
def test_accuracy_takes_the_class_axis_and_the_ignored_labels_from_the_loss(loss, axis, padding):
    logits = X @ START.T
    found = gl.evaluate(gl.Context(), lambda x: x, gl.Dataset(logits, Y), loss=loss, batch_size=4)
    assert found.accuracy == pytest.approx((logits.argmax(axis) == Y)[np.not_equal(Y, padding)].mean())


def test_a_perfect_model_scores_all():
    labels = np.array([0, -1, 2, -1])
    loss = functools.partial(gl.cross_entropy, ignore_index=-1)
    assert gl.evaluate(gl.Context(), lambda x: x, gl.Dataset(np.eye(3)[[0, 1, 2, 1]], labels), loss=loss).accuracy == 1
    distances = gl.Dataset(1 - np.eye(3), [0, 1, 2])
    for loss in (lambda o, y: gl.cross_entropy(-o, y), lambda o, y: gl.cross_entropy(o[:, ::-1] * -2, 2 - y)):
        assert gl.evaluate(gl.Context(), lambda x: x, distances, loss=loss).accuracy == 1
    margin = lambda o, y: gl.cross_entropy(o - 9 * gl.one_hot(y, 3), y)  # noqa: E731
    assert gl.evaluate(gl.Context(), lambda x: -x, distances, loss=margin).accuracy == 1
    next_steps = gl.Dataset(np.eye(5)[np.roll(Y[:, :4], -1, 1)], Y[:, :4])
    found = gl.evaluate(gl.Context(), lambda x: x, next_steps, loss=lambda o, y: entropy(o[:, :-1], y[:, 1:]))
    assert found.accuracy == 1


@pytest.mark.parametrize(
    "loss",
    [
        lambda o, y: gl.sqrt((o**2).mean()),
        lambda o, y: o.max(),
        lambda o, y: (o**2).sum() / y.max(),
        lambda o, y: (gl.softmax(o[:, 0, 0], 0) * y[:, 0]).sum(),
        lambda o, y: gl.sort(o[:, 0, 0])[: len(o) // 2].mean(),
        lambda o, y: (o[..., 0] * y).sum() / (o**2).sum(),
        lambda o, y: gl.var(o, 0).mean(),
        lambda o, y: (o[:, 0] @ o[:, 0].T).mean(),
        lambda o, y: (o[..., 0] * (y / y.sum())).sum(),
    ],
)
def test_a_loss_that_joins_the_samples_is_not_split(loss):
    ctx, _, model = linear_model()
    assert gl.fit(ctx, model, gl.Dataset(X, Y), gl.optim.SGD(0.01), loss=loss).train.samples == 11
    with pytest.raises(ValueError, match=r"not a sum or a mean.*physical_batch_size"):
        gl.fit(ctx, model, gl.Dataset(X, Y), gl.optim.SGD(0.01), loss=loss, physical_batch_size=4)

import io
import sys
import tracemalloc

import gradloom as gl
import numpy as np
import pytest
import torch
from gradloom.training import _batches
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose
from support.training_runs import After, assert_same_bits, samples, train

F = torch.nn.functional
both_paths = pytest.mark.parametrize("resident", [False, True])


def linear_model(features=5, classes=4):
    ctx = gl.Context(threads=1)
    start = np.random.default_rng(0).normal(size=(classes, features))
    weight = ctx.param(start, name="weight")
    return ctx, weight, lambda x: gl.linear(x, weight)


def problem(shape=(23,)):
    random = np.random.default_rng(1)
    return random.normal(size=(*shape, 5)), random.integers(4, size=shape)


@both_paths
@pytest.mark.parametrize("loss", [gl.mean, lambda output: output], ids=["mean", "per sample"])
def test_uneven_physical_batches_are_weighted_by_size(loss, resident):
    ctx = gl.Context()
    w = ctx.param(0.0)
    data = gl.Dataset([1.0, 2.0, 3.0, 10.0, 100.0])
    options = {"batch_size": 4, "physical_batch_size": 3, "shuffle": False, "resident": resident}
    seen = []
    callbacks = [After(step, lambda progress: seen.append(float(w))) for step in (1, 2)]
    gl.fit(ctx, lambda x: w * x, data, gl.optim.SGD(1), loss=loss, callbacks=callbacks, **options)
    assert seen == [-4, -104]


def test_accumulated_gradients_are_neither_lost_nor_kept():
    ctx = gl.Context()
    w = ctx.param(0.0)
    w.grad.set(99)
    seen = []
    options = {"epochs": 2, "batch_size": 2, "physical_batch_size": 1, "callbacks": [lambda _: seen.append(float(w))]}
    gl.fit(ctx, lambda x: w * x, gl.Dataset([1.0, 3.0]), gl.optim.SGD(0.1), loss=gl.mean, **options)
    assert_allclose(seen, [-0.2, -0.4], rtol=1e-6)


@both_paths
@pytest.mark.parametrize("physical", [None, 4])
@pytest.mark.parametrize("targets", ["labels", "sequences", "ignored", "ignored, custom loss", "probabilities"])
def test_fit_follows_pytorch(targets, physical, resident):
    x, y = problem((23,) if targets in ("labels", "probabilities") else (23, 3))
    if targets.startswith("ignored"):
        y[:, 1:][np.random.default_rng(2).random((23, 2)) < 0.5] = -100
    if targets == "probabilities":
        y = np.random.default_rng(2).dirichlet(np.ones(4), 23)
    loss = (lambda output, y: gl.cross_entropy(output.mT, y)) if "custom" in targets else None
    ctx, weight, model = linear_model()
    expected = torch.tensor(weight.numpy(), dtype=torch.float64, requires_grad=True)
    data = gl.Dataset(x, y)
    options = {"batch_size": 10, "physical_batch_size": physical, "loss": loss, "resident": resident}
    schedule = gl.optim.step_schedule(0.5, 2, 0.5)
    history = gl.fit(ctx, model, data, gl.optim.SGD(1, 0.9), epochs=2, seed=7, schedule=schedule, **options)

    optimizer = torch.optim.SGD([expected], 0.5, 0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    for epoch in range(2):
        losses, weights = [], []
        for rows in np.split(data.indices(7, epoch), [10, 20]):
            optimizer.zero_grad()
            value = F.cross_entropy((torch.tensor(x[rows]) @ expected.T).movedim(-1, 1), torch.tensor(y[rows]))
            value.backward()
            optimizer.step()
            scheduler.step()
            losses.append(value.item())
            weights.append((y[rows] != -100).sum())
        assert history[epoch].train.loss == pytest.approx(np.average(losses, weights=weights), rel=1e-5)
    assert_allclose(weight.numpy(), expected.detach(), atol=1e-5)
    assert [(epoch.epoch, epoch.step, epoch.train.samples) for epoch in history] == [(1, 3, 23), (2, 6, 23)]


@both_paths
@pytest.mark.parametrize(("batch", "physical"), [(100, None), (10, 3), (1, 5)])
def test_evaluate_gives_means_and_standard_errors(batch, physical, resident):
    x, y = problem()
    ctx, weight, model = linear_model()
    logits = torch.tensor(x @ weight.numpy().T)
    losses, accuracy = (
        F.cross_entropy(logits, torch.tensor(y), reduction="none"),
        (logits.argmax(1).numpy() == y).mean(),
    )
    found = gl.evaluate(ctx, model, gl.Dataset(x, y), batch_size=batch, physical_batch_size=physical, resident=resident)
    assert_allclose(
        [found.loss, found.loss_uncertainty, found.accuracy, found.accuracy_uncertainty, found.samples],
        [losses.mean(), losses.std() / 23**0.5, accuracy, (accuracy * (1 - accuracy) / 22) ** 0.5, 23],
        rtol=1e-5,
    )


def test_a_scalar_loss_gets_its_uncertainty_from_the_batches():
    x = np.arange(12.0)
    found = gl.evaluate(gl.Context(), lambda a, b: a + b, gl.Dataset((x, x), x), loss=gl.mse_loss, batch_size=3)
    batches = (x**2).reshape(4, 3).mean(1)
    assert_allclose([found.loss, found.loss_uncertainty], [batches.mean(), batches.std(ddof=1) / 2], rtol=1e-6)
    assert found.accuracy is None and "acc" not in str(found)


def test_the_resident_path_equals_the_fed_one():
    (fed, fed_history), (resident, resident_history) = train(resident=False), train(resident=True)
    for name in fed:
        assert_allclose(resident[name], fed[name], atol=1e-5)
    for one, other in zip(fed_history, resident_history, strict=True):
        assert other.train.loss == pytest.approx(one.train.loss, rel=1e-5)
        assert other.validation.accuracy == one.validation.accuracy


def test_the_resident_path_seldom_touches_the_host(monkeypatch):
    calls = []
    for owner, name in ((gl.Graph, "run"), (gl.Tensor, "numpy"), (gl.Tensor, "set")):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, method=method, **k: calls.append(1) or method(*a, **k))
    ctx, _, model = linear_model()
    history = gl.fit(ctx, model, gl.Dataset(*problem((400,))), gl.optim.SGD(0.1), batch_size=1, resident=True)
    assert history[-1].step == history.train.samples == 400 and len(calls) < 80


@pytest.mark.parametrize("hop", [1, 3])
def test_windows_of_a_text_are_never_copied_out(hop):
    text = np.random.default_rng(0).integers(4, size=100_000, dtype=np.uint8)
    windows = sliding_window_view(text, 201)[::hop]
    results = []
    for resident in (False, True):
        ctx, table, _ = linear_model(4)
        data = gl.Dataset(windows[:, :-1], windows[:, 1:])
        tracemalloc.start()
        history = gl.fit(ctx, table.__getitem__, data, gl.optim.SGD(1), steps=3, batch_size=2, resident=resident)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < windows.size / 3 and history[-1].step == 3 and history.train.samples == 6
        results.append(table.numpy())
    assert_allclose(*results, atol=1e-6)


def test_data_that_does_not_fit_the_device_is_fed(monkeypatch):
    def full(self, data, *rest, **options):
        raise MemoryError

    expected, _ = train(resident=False)
    monkeypatch.setattr(gl.Context, "constant", full)
    assert_same_bits(train(resident=True)[0], expected)


@both_paths
def test_a_memory_map_larger_than_memory_is_streamed(tmp_path, resident):
    x = np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=(2**20, 2**18))
    assert x.nbytes > _batches.MAX_RESIDENT_MAPPED_BYTES
    x[:4, 0] = [1, 2, 3, 10]
    ctx = gl.Context()
    w = ctx.param(0.0)
    options = {"steps": 1, "batch_size": 4, "shuffle": False, "resident": resident}
    gl.fit(ctx, lambda rows: w * rows[:, 0], gl.Dataset(x), gl.optim.SGD(1), loss=gl.mean, **options)
    assert float(w) == -4


def test_modes_are_set_for_each_graph_and_given_back():
    ctx = gl.Context()
    trained, frozen = gl.nn.BatchNorm1d(ctx, 6), gl.nn.BatchNorm1d(ctx, 6).eval()
    model = gl.nn.Sequential(trained, frozen, gl.nn.Dropout(), gl.nn.Linear(ctx, 6, 3))
    history = gl.fit(ctx, model, samples(), gl.optim.SGD(0.1), batch_size=30, validation=samples())
    assert (int(trained.num_batches_tracked), int(frozen.num_batches_tracked)) == (3, 0)
    assert model.training and trained.training and not frozen.training
    assert gl.evaluate(ctx, model, samples(), batch_size=30) == history.validation


@both_paths
def test_limits_and_callbacks_end_a_run(resident):
    def ends(**options):
        return [epoch.step for epoch in train(resident=resident, **options)[1]]

    assert ends(epochs=None) == [5]
    assert ends(epochs=None, steps=12) == [5, 10, 12]
    assert ends(steps=10) == ends(epochs=2, steps=99) == [5, 10]
    assert ends(epochs=0) == ends(steps=0) == []
    assert ends(callbacks=[After(7, gl.training.Progress.stop)]) == [5, 7]
    assert ends(callbacks=[gl.training.Progress.stop]) == [5]


def test_evaluate_takes_callbacks():
    ctx, _, model = linear_model()
    ends = []
    callbacks = [After(2, gl.training.Progress.stop), lambda progress: ends.append(progress.metrics)]
    metrics = gl.evaluate(ctx, model, gl.Dataset(*problem()), batch_size=4, callbacks=callbacks)
    assert ends == [metrics] and metrics.samples == 8


@pytest.mark.parametrize("is_terminal", [False, True])
def test_the_bar_shows_only_on_a_terminal(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    train(epochs=1)
    assert "epoch 1" in stream.getvalue() if is_terminal else not stream.getvalue()


@both_paths
def test_a_nan_loss_stops_training_and_debug_mode_names_its_source(resident):
    def fit(**options):
        ctx = gl.Context()
        w = ctx.param(1.0)
        data = gl.Dataset([2.0, 3.0, -1.0])
        options |= {"batch_size": 1, "shuffle": False, "resident": resident, "epochs": 5}
        gl.fit(ctx, lambda x: gl.tanh(gl.log(w * x)), data, gl.optim.SGD(0.01), loss=gl.mean, **options)

    with pytest.raises(FloatingPointError, match="loss is NaN at step 3"):
        fit()
    with pytest.raises(FloatingPointError, match=r"step 3: the first NaN .* result of log"):
        fit(debug=True)


def test_debug_mode_lets_a_discarded_nan_pass_and_changes_nothing():
    ctx = gl.Context()
    w = ctx.param(0.0)
    data = gl.Dataset([-1.0, 4.0])
    gl.fit(ctx, lambda x: w * gl.where(x > 0, gl.sqrt(x), 0), data, gl.optim.SGD(1), loss=gl.mean, debug=True)
    assert float(w) == -1
    assert_same_bits(train(debug=True, epochs=1)[0], train(epochs=1)[0])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"physical_batch_size": -1}, ValueError, "physical_batch_size"),
        ({"epochs": -1}, ValueError, "epochs"),
        ({"resume": True}, ValueError, "needs a checkpoint"),
        ({"validation": 5}, ValueError, "between 0 and 1"),
        ({"loss": lambda output, y: 1.0}, TypeError, "must return a Tensor"),
        ({"loss": lambda output, y: output.sum(0)}, ValueError, "first axis of 8 samples"),
        ({"callbacks": [3]}, TypeError, "callback"),
        ({"optimizer": "adam"}, TypeError, "optimizer"),
    ],
)
def test_bad_arguments_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        train(**options)


def test_bad_targets_are_refused():
    ctx, _, model = linear_model()
    x, y = problem()
    with pytest.raises(IndexError, match="label 4"):
        gl.evaluate(ctx, model, gl.Dataset(x, np.full_like(y, 4)))
    with pytest.raises(ValueError, match="pass another `loss`"):
        gl.evaluate(ctx, model, gl.Dataset(x, y / 2))


def test_a_regression_is_not_trained_as_a_classification():
    ctx, _, model = linear_model()
    x, labels = problem()
    for targets in (x[:, :4], x[:, :4] * 0.1 + 5):
        with pytest.raises(ValueError, match="not probabilities"):
            gl.fit(ctx, model, gl.Dataset(x, targets), gl.optim.SGD(0.1))
    padded = np.eye(4)[labels] * (np.arange(len(x)) % 3 > 0)[:, None]
    assert gl.fit(ctx, model, gl.Dataset(x, padded), gl.optim.SGD(0.1)).train.loss > 0
    assert gl.fit(ctx, model, gl.Dataset(x, padded * 2), gl.optim.SGD(0.1), loss=gl.cross_entropy).train.loss > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [({"validation": problem()}, "gl.Dataset"), ({"loss": "mse"}, "function"), ({"callbacks": print}, "list")],
)
def test_an_option_of_the_wrong_kind_is_named(options, message):
    ctx, _, model = linear_model()
    with pytest.raises(TypeError, match=f"{next(iter(options))} is a {message}"):
        gl.fit(ctx, model, gl.Dataset(*problem()), gl.optim.SGD(0.1), **options)

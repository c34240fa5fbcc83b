"""Metrics of the user's choice, and early stopping."""

import gradloom as gl
import numpy as np
import pytest
from gradloom.training import EarlyStopping, Metric
from support.training_runs import assert_same_bits, data_of_kind, train


@pytest.mark.parametrize("options", [{}, {"physical_batch_size": 3}, {"resident": True}])
def test_metrics_cover_all_samples_however_they_are_batched(options):
    rng = np.random.default_rng(0)
    scores, labels = rng.normal(0.5, size=(23, 2)), rng.integers(2, size=23)  # A mean near 0 would be all rounding.

    def counts(output, y):
        predicted = gl.argmax(output, 1)
        return (predicted * y).sum(), gl.stack([predicted.sum(), y.sum()])

    metrics = {
        "f1": Metric(counts, lambda hits, sizes: 2 * hits / sizes.sum()),
        "scalar": lambda output, y: output.mean(),
        "each": lambda output, y: output[:, 0] > y,
    }
    ctx = gl.Context(threads=1)
    w, data, options = ctx.param(1.0), gl.Dataset(scores, labels), options | {"batch_size": 10, "metrics": metrics}
    history = gl.fit(ctx, lambda x: w * x, data, gl.optim.SGD(0), epochs=2, validation=data, **options)
    precision, recall = labels[scores.argmax(1) == 1].mean(), scores.argmax(1)[labels == 1].mean()
    expected = {"f1": 2 / (1 / precision + 1 / recall), "scalar": scores.mean(), "each": np.mean(scores[:, 0] > labels)}
    for found in (history.train, history.validation, gl.evaluate(ctx, lambda x: x, data, **options)):
        assert found.custom == pytest.approx(expected, rel=1e-5) and found.samples == 23
        assert found.accuracy == pytest.approx(np.mean(scores.argmax(1) == labels))
    assert f"val_f1={expected['f1']:.4g}" in str(history[-1])


def test_metrics_change_nothing_in_training():
    state, history = train(metrics=[gl.cross_entropy], epochs=1)
    assert_same_bits(state, train(epochs=1)[0])
    assert history.train.custom == {"cross_entropy": pytest.approx(history.train.loss)}


def climb(optimum=3.0, **options):
    """Each epoch adds 1 to the weight, and the validation loss is its distance from `optimum`."""
    ctx = gl.Context(threads=1)
    w = ctx.param(0.0, name="w")
    sets = {"dataset": gl.Dataset([1.0], [100.0]), "validation": gl.Dataset([1.0], [optimum])}
    options = {"epochs": 20, "loss": gl.l1_loss, "metrics": {"gain": lambda output, y: -abs(output - y)}} | options
    history = gl.fit(ctx, lambda x: w * x, optimizer=gl.optim.SGD(1), **sets, **options)
    return float(w), len(history), history.best.epoch


def test_early_stopping_waits_and_keeps_the_best_weights():
    assert climb(early_stopping=2) == climb(early_stopping=EarlyStopping(2, "gain", "max")) == (3, 5, 3)
    assert climb(early_stopping=2, epochs=4) == (3, 4, 3)
    assert climb(early_stopping=EarlyStopping(1, restore_best=False)) == (4, 4, 3)
    assert climb(early_stopping=1, optimum=3.5) == (3, 4, 3)  # A tie is no gain.
    assert climb(early_stopping=EarlyStopping(2, min_delta=1.5), optimum=4.0) == (3, 5, 3)


def test_early_stopping_restores_running_statistics_too():
    state, history = train(early_stopping=EarlyStopping(1, "loss", "max"), epochs=9)
    assert history.best.epoch == len(history) - 1
    assert_same_bits(state, train(epochs=history.best.epoch)[0])


def test_early_stopping_resumes_and_its_checkpoint_holds_both_weights(tmp_path):
    options = {"early_stopping": 3, "checkpoint": tmp_path / "run", "resume": True}
    assert climb(epochs=4, **options) == (3, 4, 3)
    assert climb(**options) == climb(**options) == (3, 6, 3)
    assert [gl.training.load_weights(tmp_path / "run", best)["w"] for best in (False, True)] == [6, 3]
    train(checkpoint=tmp_path / "plain", epochs=1)
    with pytest.raises(ValueError, match="no best weights"):
        gl.training.load_weights(tmp_path / "plain", best=True)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        (lambda: {"metrics": gl.mse_loss}, TypeError, "metrics is a dict"),
        (lambda: {"metrics": ["accuracy"]}, TypeError, "a metric is a function"),
        (lambda: {"metrics": [lambda *_: 1, lambda *_: 2]}, ValueError, "same name"),
        (lambda: {"metrics": {"one": lambda *_: 1.0}}, TypeError, "'one' must return a Tensor"),
        (lambda: {"metrics": {"all": Metric(lambda _, y: y, sum)}}, ValueError, "'all' have the shapes"),
        (lambda: {"early_stopping": 2, "validation": None}, ValueError, "needs validation"),
        (lambda: {"early_stopping": 0}, ValueError, "patience >= 1"),
        (lambda: {"early_stopping": EarlyStopping(monitor="f1")}, ValueError, "needs mode"),
        (lambda: {"early_stopping": EarlyStopping(2, "f1", "max")}, ValueError, "'loss' or 'accuracy', not 'f1'"),
    ],
)
def test_bad_metrics_and_rules_are_refused(options, error, cause):
    with pytest.raises(error, match=cause):
        train(**options())


@pytest.mark.parametrize("rule", ["Adam", "Muon"])
def test_groups_averages_and_the_best_weights_resume_together(tmp_path, rule):
    def run(**options):
        ctx, optimizer = gl.Context(threads=1), getattr(gl.optim, rule)(0.1)
        model, ema = gl.nn.Linear(ctx, 6, 3), gl.optim.EMA(optimizer, 0.8)
        group = optimizer.add_param_group({"params": [model.bias], "lr": 0.01})
        options |= data_of_kind("map-style") | {"validation": 0.2, "early_stopping": EarlyStopping(5, "loss", "max")}
        history = gl.fit(ctx, model, optimizer=optimizer, epochs=3, schedule=lambda step: 0.1 / (step + 1), **options)
        assert group["lr"] == pytest.approx(0.01 / history[-1].step)
        return model.state_dict() | {"average": ema[model.weight].numpy()}

    run(checkpoint=tmp_path / "run", steps=4)
    assert_same_bits(run(checkpoint=tmp_path / "run", resume=True), run())

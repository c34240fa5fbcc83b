"""`fit` and `evaluate` follow changes to the model, and change nothing that they should not."""

import gc
import random

import gradloom as gl
import numpy as np
import pytest
from gradloom import nn
from support.training_runs import After, assert_same_bits, samples

split_or_whole = pytest.mark.parametrize("physical", [None, 1])
BITS = np.random.PCG64(0)
GENERATOR = np.random.default_rng(0)


@pytest.fixture
def ctx():
    return gl.Context(threads=1)


class Shift(nn.Module):
    def __init__(self, ctx):
        self.by = ctx.param(0.0)

    def forward(self, x):
        return x + self.by


def descend(ctx, model, steps, **options):
    """Each step takes 1 from every shift that is trained."""
    return gl.fit(ctx, model, gl.Dataset(np.zeros(2 * steps)), gl.optim.SGD(1), loss=gl.mean, batch_size=2, **options)


@split_or_whole
@pytest.mark.parametrize("resident", [False, True])
def test_callbacks_freeze_unfreeze_and_replace_layers(ctx, physical, resident):
    first, second, third = Shift(ctx), Shift(ctx).freeze(), Shift(ctx)
    second.by.grad.set(99)
    model = nn.Sequential(first, second)
    changes = {1: second.unfreeze, 3: first.freeze, 6: lambda: model.__setitem__(1, third), 8: model.freeze}
    callbacks = [After(step, lambda _, change=change: change()) for step, change in changes.items()]
    descend(ctx, model, 10, callbacks=callbacks, physical_batch_size=physical, resident=resident)
    assert [float(shift.by) for shift in (first, second, third)] == [-3, -5, -2]


def test_callbacks_change_modes_and_settings(ctx):
    shift, dropout = Shift(ctx), nn.Dropout(0.0)
    callbacks = [After(2, lambda _: setattr(dropout, "p", 1.0)), After(4, lambda _: dropout.eval())]
    descend(ctx, nn.Sequential(shift, dropout), 7, callbacks=callbacks)
    assert float(shift.by) == -5


SLOPE = 1.0


class Weighted:
    def __init__(self):
        self.weights = {"main": [1.0]}

    def __call__(self, output):
        return output.mean() * self.weights["main"][0]


@split_or_whole
def test_callbacks_change_what_the_loss_reads_from_python(ctx, physical, monkeypatch):
    shift, weighted, factor, log, traces = Shift(ctx), Weighted(), 1.0, {"scale": 1.0, "step": 0}, []

    def loss(output):
        traces.append(output)
        return weighted(output) * factor * SLOPE * log["scale"]

    class Changes(gl.training.Callback):
        def on_step(self, progress):
            nonlocal factor
            log["step"] = progress.step
            factor, log["scale"] = 1.0 + (progress.step >= 1), 1.0 + (progress.step >= 2)
            weighted.weights["main"][0] = 1.0 + (progress.step >= 3)
            monkeypatch.setitem(globals(), "SLOPE", 1.0 + (progress.step >= 4))

    options = {"loss": loss, "batch_size": 2, "physical_batch_size": physical, "callbacks": [Changes()]}
    gl.fit(ctx, shift, gl.Dataset(np.zeros(40)), gl.optim.SGD(1), **options)
    assert float(shift.by) == -(1 + 2 + 4 + 8 + 16 * 16)
    assert sum(len(output) < 4 for output in traces) == 5


def test_saving_uses_up_none_of_a_transforms_numbers(tmp_path):
    def end(**options):
        ctx, generator = gl.Context(), np.random.default_rng(0)
        w, data = ctx.param(0.0), gl.Dataset(np.ones(4), transform=lambda x: x * generator.random())
        gl.fit(ctx, lambda x: w * x, data, gl.optim.SGD(1), loss=gl.mean, batch_size=1, **options)
        return float(w)

    assert end() == end(checkpoint=tmp_path / "run", checkpoint_every=1)


def test_validation_follows_a_replaced_layer(ctx):
    model = nn.Sequential(Shift(ctx), nn.Identity())
    callbacks = [lambda _: model.__setitem__(1, lambda x: x + 10)]
    history = descend(ctx, model, 1, epochs=2, validation=gl.Dataset([0.0]), callbacks=callbacks)
    assert [epoch.validation.loss for epoch in history] == [-1, 8]


class Augmenter:
    def __call__(self, x):
        return self.noisy(x)

    def noisy(self, x):
        return -x if GENERATOR.random() < 0.5 else x


@split_or_whole
@pytest.mark.parametrize(
    "transform",
    [
        lambda x: x + GENERATOR.normal(size=x.shape),
        lambda x: x * np.random.rand(),
        lambda x: x * random.random(),
        lambda x: x + np.random.default_rng().normal(size=x.shape),
        lambda x: -x if np.random.default_rng().random() < 0.5 else x,
        lambda x: -x if np.random.Generator(BITS).random() < 0.1 else x,
        Augmenter(),
    ],
)
def test_a_transform_draws_anew_for_each_batch(ctx, transform, physical):
    w, seen = ctx.param(0.0), [0.0]
    callbacks = [After(step, lambda _: seen.append(float(w))) for step in range(1, 41)]
    options = {"batch_size": 2, "physical_batch_size": physical, "loss": gl.mean, "callbacks": callbacks}
    gl.fit(ctx, lambda x: w * x, gl.Dataset(np.ones(80), transform=transform), gl.optim.SGD(1), **options)
    assert np.ptp(np.diff(seen)) > 0.1


def test_a_steady_run_traces_each_size_once(ctx):
    sizes, shift = [], Shift(ctx)
    data = gl.Dataset(np.ones(7), transform=lambda x: x * np.random.default_rng(0).random() + ctx.random(x.shape))
    gl.fit(ctx, lambda x: sizes.append(len(x)) or shift(x), data, gl.optim.SGD(1), loss=gl.mean, batch_size=3, epochs=3)
    assert sizes == [3, 1]


def test_pieces_that_use_different_layers_all_count(ctx):
    generator, shifts, used = np.random.default_rng(0), [Shift(ctx), Shift(ctx)], []

    def model(x):
        used.append(generator.integers(2))
        return shifts[used[-1]](x)

    descend(ctx, model, 8, physical_batch_size=1)
    assert [float(shift.by) for shift in shifts] == (np.bincount(used[-16:]) / -2).tolist()


def normalized(ctx):
    return nn.Sequential(nn.BatchNorm1d(ctx, 6), nn.Dropout(), nn.Linear(ctx, 6, 3))


def test_a_module_behind_a_function_is_measured_in_evaluation_mode(ctx):
    model = normalized(ctx)
    before, expected = model.state_dict(), gl.evaluate(ctx, model, samples(), batch_size=89)
    for hidden in (model.forward, lambda x: model(x)):
        assert gl.evaluate(ctx, hidden, samples(), batch_size=89) == expected
    assert_same_bits(model.state_dict(), before)
    assert all(module.training for module in model.modules())


def test_a_batch_that_fails_in_a_later_piece_changes_nothing(ctx):
    model = normalized(ctx).eval()
    before, data = model.state_dict(), gl.Dataset(np.arange(24.0).reshape(4, 6), [0, 1, 2, 3])
    with pytest.raises(IndexError, match="label 3"):
        gl.fit(ctx, model, data, gl.optim.SGD(1), physical_batch_size=2, shuffle=False)
    assert_same_bits(model.state_dict(), before)
    assert not any(param.grad.numpy().any() for param in model.parameters())
    assert not any(module.training for module in model.modules())


def test_fit_keeps_no_parameter_alive(ctx):
    gc.disable()
    try:
        model = Shift(ctx)
        history = descend(ctx, model, 2, physical_batch_size=1, validation=0.5)
        del model
        assert history and "by" not in ctx
    finally:
        gc.enable()


@pytest.mark.parametrize("options", [{}, {"resident": True}, {"debug": True}])
@pytest.mark.parametrize(("name", "bad"), [("x", np.nan), ("y", np.nan), ("x", np.inf)])
def test_bad_data_is_named_and_the_learning_rate_is_not(ctx, name, bad, options):
    arrays = {"x": np.ones((9, 2)), "y": np.ones((9, 2))}
    arrays[name][5, 1] = bad
    with pytest.raises(FloatingPointError, match=f"the data holds .* in sample 5 of {name}$") as raised:
        data = gl.Dataset(**arrays)
        gl.fit(ctx, nn.Linear(ctx, 2, 2), data, gl.optim.SGD(0.1), loss=gl.mse_loss, batch_size=2, epochs=2, **options)
    assert "learning rate" not in str(raised.value)


def test_only_a_run_that_diverges_blames_the_learning_rate(ctx):
    model, options = nn.Linear(ctx, 2, 2), {"loss": gl.mse_loss, "epochs": 99}
    with pytest.raises(FloatingPointError, match="step 1, so training stopped; look at the data, the transform"):
        gl.fit(ctx, lambda x: model(x / 0), gl.Dataset(np.eye(2), np.eye(2)), gl.optim.SGD(1), **options)
    data = gl.Dataset([[1.0, 1], [1, 1], [1, -1]], np.ones((3, 2)), transform=gl.log)
    with pytest.raises(FloatingPointError, match="step 3, so training stopped; the data set's transform gives NaN"):
        gl.fit(ctx, nn.Linear(ctx, 2, 2), data, gl.optim.SGD(0.1), batch_size=1, shuffle=False, **options)
    with pytest.raises(FloatingPointError, match="lower learning rate"):
        gl.fit(ctx, nn.Linear(ctx, 2, 2), gl.Dataset(np.eye(2), np.eye(2)), gl.optim.SGD(1e9), **options)


@pytest.mark.parametrize("sizes", [{"batch_size": 89}, {"batch_size": 9, "physical_batch_size": 4}])
def test_a_last_batch_of_one_under_batch_norm_is_named(ctx, sizes):
    with pytest.raises(ValueError, match=r"90 samples with batch_size=.* leave a last batch of 1.*batch_norm"):
        gl.fit(ctx, normalized(ctx), samples(), gl.optim.SGD(0.1), **sizes)

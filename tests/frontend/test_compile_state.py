"""A compiled function follows the state of the modules and parameters that it reads."""

import gc
import random
from types import SimpleNamespace

import gradloom as gl
import numpy as np
import pytest
from gradloom import nn
from numpy.testing import assert_array_equal

ONES = np.ones(200)


@pytest.fixture
def ctx():
    return gl.Context(threads=1)


class Scale(nn.Module):
    def __init__(self, ctx, factor):
        self.factor = ctx.param(factor)

    def forward(self, x):
        return x * self.factor


class Noisy(nn.Module):
    def forward(self, x):
        return gl.dropout(x, 0.5, self.training)


@pytest.mark.parametrize(
    "function", [lambda model: model.forward, lambda model: lambda x: gl.dropout(x, 0.5, model.training)]
)
def test_the_mode_is_followed_wherever_it_is_read(ctx, function):
    model = Noisy()
    run = gl.compile(function(model), ctx=ctx)
    assert set(run(ONES)) == {0, 2}
    for training in (False, True, False):
        model.train(training)
        assert set(run(ONES)) == ({0, 2} if training else {1})
    assert len(run.graphs) == 2


def test_freezing_is_followed(ctx):
    first, second = Scale(ctx, 0.0), ctx.param(0.0)
    step = gl.compile(lambda x: first(x) + second * x, optimizer=gl.optim.SGD(1))
    for change, expected in [
        (first.unfreeze, [-1, -1]),
        (first.freeze, [-1, -2]),
        (lambda: setattr(second, "requires_grad", False), [-1, -2]),
        (first.unfreeze, [-2, -2]),
    ]:
        change()
        step(1.0)
        assert [first.factor.item(), second.item()] == expected
    with pytest.raises(ValueError, match="no gradient reaches"):
        gl.compile(lambda x: second * x, optimizer=gl.optim.SGD(1))(1.0)


def test_freezing_is_followed_in_a_graph_that_the_function_returns(ctx):
    first, second, optimizer = Scale(ctx, 0.0), Scale(ctx, 0.0), gl.optim.SGD(1)
    step = gl.compile(lambda x: ctx.graph(loss := first(x) + second(x)).backward(loss).optimize(optimizer))
    step(1.0), first.freeze(), step(1.0)
    assert [first.factor.item(), second.factor.item()] == [-1, -2]


def test_changed_layers_parameters_and_settings_are_followed(ctx):
    class Model(nn.Module):
        def forward(self, x):
            for layer in self.layers:
                x = layer(x)
            return self.tail(x) + self.config.shift + self.options["shift"]

    model = Model()
    model.layers, model.tail = [Scale(ctx, 2.0)], nn.Sequential(Scale(ctx, 1.0), nn.Dropout(0.0))
    model.config, model.options = SimpleNamespace(shift=0), {"shift": 0}
    run = gl.compile(model)
    assert run(1.0) == 2
    for change, expected in [
        (lambda: model.layers.append(Scale(ctx, 3.0)), 6),
        (lambda: model.layers.__setitem__(0, Scale(ctx, 5.0)), 15),
        (lambda: model.layers.pop(), 5),
        (lambda: setattr(model.layers[0], "factor", ctx.param(7.0)), 7),
        (lambda: model.tail.__setitem__(0, Scale(ctx, 2.0)), 14),
        (lambda: model.tail.append(gl.negative), -14),
        (lambda: model.load_state_dict({"layers.0.factor": 1, "tail.0.factor": 1}), -1),
        (lambda: setattr(model.tail[1], "p", 1.0), 0),
        (lambda: setattr(model.config, "shift", 4), 4),
        (lambda: model.options.update(shift=5), 9),
    ]:
        change()
        assert run(1.0) == expected
    assert len(run.graphs) == 1


def test_a_replaced_layer_is_not_kept_alive(ctx):
    model = nn.Sequential(Scale(ctx, 2.0))
    model[0].factor.name = "old"
    run = gl.compile(model)
    run(ONES), run(1.0)
    model[0] = Scale(ctx, 3.0)
    assert run(1.0) == 3
    gc.collect()
    assert "old" not in ctx


def test_what_a_trace_records_or_does_not_read_rebuilds_nothing(ctx):
    class Recording(nn.Module):
        def forward(self, x):
            self.calls += 1
            self.shapes.append(x.shape)
            self.hidden = x * self.gain
            return self.hidden + 1

    model = Recording()
    model.calls, model.shapes, model.gain = 0, [], 0.5
    run = gl.compile(model, ctx=ctx)
    for step in range(6):
        model.step, model.gain = step, float("0.5")
        assert_array_equal(run(np.full(1 + step % 2, 2.0)), 2)
    assert model.calls == 2


@pytest.mark.parametrize("generator", [np.random.default_rng(), np.random, random.Random(), random], ids=range(4))
def test_a_function_that_draws_in_python_draws_on_every_call(ctx, generator):
    run = gl.compile(lambda x: x + generator.random(), ctx=ctx)
    assert len({run(0.0).item() for _ in range(4)}) == 4
    assert len(run.graphs) == 1


def test_a_generator_that_is_made_without_a_seed_draws_anew(ctx):
    fresh = gl.compile(lambda x: x + np.random.default_rng().random(), ctx=ctx)
    seeded = gl.compile(lambda x: x + np.random.default_rng(0).random(), ctx=ctx)
    assert len({fresh(0.0).item() for _ in range(4)}) == 4
    assert (seeded(0.0), *seeded.graphs) == (seeded(0.0), *seeded.graphs)


def test_parameters_that_a_trace_makes_are_drawn_once(ctx):
    generator = np.random.default_rng(0)
    step = gl.compile(lambda x: ctx.param(generator.random()) * x, optimizer=gl.optim.SGD(1))
    assert step(1.0) - step(1.0) == pytest.approx(1)


def test_appending_to_a_slice_replaces_nothing():
    assert list(nn.Sequential(gl.exp, gl.sin, gl.cos)[1:].append(gl.tanh)) == [gl.sin, gl.cos, gl.tanh]

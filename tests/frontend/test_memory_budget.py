"""Recomputation under `backward(memory_budget=)`. The random networks also run under budgets, against PyTorch."""

import functools

import gradloom as gl
import numpy as np
import pytest
from gradloom import nn
from support.budgets import least_budget, within_budget


def data(ctx, *shape):
    return ctx.constant(np.random.default_rng(0).normal(size=shape), "float32")


def fed(ctx, *shape):
    x = ctx.input(shape)
    x.set(data(ctx, *shape))
    return x


def perceptron(ctx):
    layers = [layer for _ in range(12) for layer in (nn.Linear(ctx, 24, 24), nn.GELU(), nn.Dropout(0.1))]
    model = nn.Sequential(*layers)
    return model, (model(fed(ctx, 61, 24)) ** 2).mean()


def convolutions(ctx):
    blocks = [[nn.Conv2d(ctx, 4, 4, 3, padding=1), nn.BatchNorm2d(ctx, 4), nn.ReLU()] for _ in range(6)]
    model = nn.Sequential(*(layer for block in blocks for layer in block), nn.MaxPool2d(2))
    return model, (model(fed(ctx, 8, 4, 8, 8)) ** 2).mean()


def recurrence(ctx):
    model = nn.LSTM(ctx, 8, 8, num_layers=2, dropout=0.2)
    return model, (model(fed(ctx, 16, 12, 8))[0] ** 2).mean()


def transformer(ctx):
    x, model = fed(ctx, 2, 24, 16), nn.ModuleList()
    for _ in range(4):
        norm, attention = nn.LayerNorm(ctx, 16), nn.MultiheadAttention(ctx, 16, 2, dropout=0.1)
        mlp = nn.Sequential(nn.RMSNorm(ctx, 16), nn.Linear(ctx, 16, 48), nn.SiLU(), nn.Linear(ctx, 48, 16))
        model.extend([norm, attention, mlp])
        x = x + attention(*[norm(x)] * 3, is_causal=True)[0]
        x = x + mlp(x)
    return model, (x**2).mean()


def training_step(ctx, loss, budget):
    return ctx.graph(loss).backward(loss, memory_budget=budget).optimize(gl.optim.SGD(0.1, momentum=0.9))


def after_steps(network, backend, room):
    ctx = gl.Context(backend, threads=2, seed=3)
    model, loss = network(ctx)
    build = functools.partial(training_step, ctx, loss)
    step = build(None) if room is None else within_budget(build, room)
    return step.arena_bytes, {"losses": [step.run() for _ in range(3)], **model.state_dict()}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("network", [perceptron, convolutions, recurrence, transformer])
def test_steps_masks_and_statistics_are_those_without_a_budget(network, backend):
    whole, wanted = after_steps(network, backend, None)
    for room in (0, 0.5):
        arena, got = after_steps(network, backend, room)
        assert arena < whole * (0.7 if room == 0 else 1)
        np.testing.assert_equal(got, wanted)


def step_names(graph):
    return [step.name for step in graph.profile(repeats=1)]


def products(graph):
    return sum("matmul" in name for name in step_names(graph))


def test_a_budget_that_is_met_changes_nothing_and_cheap_steps_are_repeated_first():
    ctx = gl.Context(threads=2)
    x = fed(ctx, 511, 512)
    for _ in range(6):
        x = nn.Linear(ctx, 512, 512)(gl.silu(x))
    build = functools.partial(training_step, ctx, (x**2).mean())
    plain = build(None)
    assert step_names(build(plain.arena_bytes)) == step_names(plain) == step_names(build(np.inf))
    tighter, tightest = build(0.75 * plain.arena_bytes), build(least_budget(build))
    assert len(step_names(tighter)) > len(step_names(plain))
    assert products(plain) == products(tighter) < products(tightest)


@pytest.mark.parametrize("network", [perceptron, recurrence])
def test_the_least_budget_is_the_border(network):
    ctx = gl.Context(threads=2)
    build = functools.partial(training_step, ctx, network(ctx)[1])
    least = least_budget(build)
    with pytest.raises(ValueError, match=f"at least {least} bytes, and was given {least - 1}"):
        build(least - 1).run()
    for budget in np.linspace(least, build(None).arena_bytes, 12):
        assert build(budget).arena_bytes <= budget


def test_derived_graphs_keep_the_budget():
    ctx = gl.Context()
    loss, total = perceptron(ctx)[1], ctx.state(0.0)
    backward = ctx.graph(loss).backward(loss, accumulate=True, memory_budget=100)
    for graph in (backward.extend(loss), backward.assign({total: loss}), backward.optimize(gl.optim.AdamW())):
        with pytest.raises(MemoryError, match="was given 100"):
            graph.run()


def test_fit_takes_a_budget():
    def trained(budget):
        ctx = gl.Context(threads=1)
        model = gl.nn.Sequential(*(layer for _ in range(8) for layer in (gl.nn.Linear(ctx, 16, 16), gl.nn.GELU())))
        x = np.random.default_rng(0).standard_normal((300, 16))
        data, options = gl.Dataset(x, x.argmax(1)), {"batch_size": 200, "physical_batch_size": 100}
        gl.fit(ctx, model, data, gl.optim.AdamW(max_grad_norm=1), memory_budget=budget, **options)
        return model.state_dict()

    least = least_budget(trained)
    expected = trained(None)
    for name, values in trained(least * 3 // 2).items():
        np.testing.assert_allclose(values, expected[name], atol=1e-6)


def test_a_numpy_op_runs_once():
    calls = []

    @gl.numpy_op(gradient=lambda g, y, x: 2 * g)
    def doubled(x):
        calls.append(1)
        return 2 * x

    ctx = gl.Context()
    x = fed(ctx, 64, 16)
    for _ in range(6):
        x = gl.tanh(doubled(nn.Linear(ctx, 16, 16)(x)))
    step = within_budget(functools.partial(training_step, ctx, x.sum()), 0)
    calls.clear()
    step.run()
    assert len(calls) == 6


def test_a_run_that_raises_changes_nothing():
    ctx = gl.Context()
    model, loss = convolutions(ctx)
    index, table = ctx.input(1, "int64"), ctx.constant([1.0, 2.0])
    build = functools.partial(training_step, ctx, loss)
    step, before = within_budget(lambda budget: build(budget).extend(gl.take(table, index)), 0), model.state_dict()
    with pytest.raises(IndexError):
        step.run({index: [2]})
    np.testing.assert_equal(model.state_dict(), before)


@pytest.mark.parametrize(("budget", "error"), [(-1, ValueError), ("1G", TypeError), (np.nan, TypeError)])
def test_a_budget_is_a_number_of_bytes(budget, error):
    ctx = gl.Context()
    with pytest.raises(error, match="memory_budget"):
        training_step(ctx, perceptron(ctx)[1], budget)


@pytest.mark.parametrize("spells_out_attention", [False, True])
def test_a_hand_written_smollm2_fits_2048_tokens(spells_out_attention):
    """It is only planned. Spelled out, a layer's scores take 151 MB, and their gradient as much again."""
    budget = 500_000_000
    ctx, tokens, width, wide, heads, groups, size = gl.Context(threads=2), 2048, 576, 1536, 9, 3, 64
    frozen = functools.cache(lambda *shape: ctx.constant(gl.quantize(np.zeros(shape, "f4"), "q8_0")))
    angles = np.arange(tokens)[:, None] * 1e5 ** -(np.arange(size) % 32 / 32)
    cos, sin = ctx.constant(np.cos(angles)), ctx.constant(np.sin(angles))

    def linear(x, outputs):
        down, up = ctx.param(np.zeros((16, x.shape[-1]))), ctx.param(np.zeros((outputs, 16)))
        return gl.linear(x, frozen(outputs, x.shape[-1])) + 2 * gl.linear(gl.linear(x, down), up)

    def norm(x):
        return x * gl.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5)

    def rotated(x):
        return x * cos + gl.concat([-x[..., 32:], x[..., :32]], axis=-1) * sin

    ids, labels, places = ctx.input(tokens, "int64"), ctx.input(tokens, "int64"), ctx.arange(tokens)
    x = gl.embedding(ids, frozen(49152, width))
    for _ in range(30):
        h = norm(x)
        q, k, v = (
            gl.permute_dims(linear(h, count * size).reshape(tokens, groups, -1, size), (1, 2, 0, 3))
            for count in (heads, groups, groups)
        )
        if spells_out_attention:
            mixed = gl.softmax(gl.where(places[:, None] >= places, rotated(q) @ rotated(k).mT / 8, -np.inf)) @ v
        else:
            mixed = gl.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=True)
        x = x + linear(gl.permute_dims(mixed, (2, 0, 1, 3)).reshape(tokens, width), width)
        x = x + linear(gl.silu(linear(h := norm(x), wide)) * linear(h, wide), width)
    loss = gl.cross_entropy(gl.linear(norm(x), frozen(49152, width)), labels)
    step = ctx.graph(loss).backward(loss, memory_budget=budget).optimize(gl.optim.AdamW())
    assert step.arena_bytes <= budget


def test_a_deep_chain_needs_few_of_its_activations():
    ctx = gl.Context(threads=2)
    hidden = ctx.input((4096, 512))
    for _ in range(100):
        hidden = gl.tanh(hidden @ ctx.param(np.zeros((512, 512))))
    loss, budget = hidden.sum(), 10 * 4 * hidden.size
    assert ctx.graph(loss).backward(loss, memory_budget=budget).optimize(gl.optim.SGD(1)).arena_bytes <= budget

"""scan with the rest of the library: layers, training, random ops, memory and errors."""

import gradloom as gl
import numpy as np
import pytest
from support.op_cases import assert_close
from support.scans import check_dropout_in_a_loop, check_index_error_changes_nothing, train_lstm

backends = pytest.mark.parametrize("backend", ["reference", "cpu"])


def unrolled(f, carry, xs):
    ys = []
    for x in xs:
        carry, y = f(carry, x)
        ys.append(y)
    return carry, gl.stack(ys)


@pytest.mark.parametrize(("backend", "batch"), [("reference", 2), ("cpu", 2), ("cpu", 64)])
def test_an_lstm_trains_like_the_layer(backend, batch):
    wanted = train_lstm(gl.Context(threads=1), False, batch)
    for got, value in zip(train_lstm(gl.Context(backend, threads=2), True, batch), wanted, strict=True):
        assert_close(got, value)


def test_the_graph_does_not_grow_with_the_length():
    def sizes(length):
        ctx = gl.Context(threads=1)
        w = ctx.param(np.eye(4))
        last, _ = gl.scan(lambda h, _: (gl.tanh(h @ w), None), ctx.ones((2, 4)), length=length)
        loss = gl.sum(last)
        return len(ctx.graph(loss).backward(loss).nodes), ctx.graph(loss).arena_bytes

    assert sizes(3) == sizes(10**6)


@backends
def test_layers_with_every_kind_of_kernel(backend):
    ctx, rng = gl.Context(backend, threads=2), np.random.default_rng(0)
    conv, norm, table = gl.nn.Conv2d(ctx, 2, 2, 3, padding=1), gl.nn.RMSNorm(ctx, 32), gl.nn.Embedding(ctx, 5, 32)
    quantized = ctx.constant(gl.quantize(rng.normal(size=(32, 32)).astype(np.float32) / 6, "q8_0"))
    halves = ctx.param(rng.normal(size=(32, 32)).astype(np.float16) / 6)
    tokens = ctx.constant(rng.integers(0, 5, (3, 4)))

    def step(image, token):
        rows = norm(conv(image).reshape(4, 32) + table(token))
        rows = gl.scaled_dot_product_attention(rows[None, None], rows[None, None], (rows @ halves)[None, None])[0, 0]
        return gl.linear(rows, quantized).reshape(4, 2, 4, 4), gl.cross_entropy(rows, token)

    results, start = [], ctx.param(rng.normal(size=(4, 2, 4, 4)))
    for loop in (gl.scan, unrolled):
        last, losses = loop(step, start, tokens)
        wanted = [start, *conv.parameters(), *norm.parameters(), *table.parameters()]
        results.append(ctx.graph(last, *gl.grad(gl.sum(losses) + gl.sum(last), wanted)).run())
    for got, wanted in zip(*results, strict=True):
        assert_close(got, wanted, 1e-4)


def test_running_statistics_follow_every_step():
    results, data = [], np.random.default_rng(0).normal(size=(3, 2, 5, 4))
    for loop in (gl.scan, unrolled):
        ctx = gl.Context(threads=1)
        norm, xs = gl.nn.BatchNorm1d(ctx, 4), ctx.constant(data)

        def inner(h, x, norm=norm):
            return norm(norm(h + x) ** 2), h

        last, ys = loop(lambda h, xs, loop=loop, inner=inner: loop(inner, h, xs), xs[0, 0], xs)
        graph = ctx.graph(last, ys, *gl.grad(gl.sum(last * xs), norm.weight))
        results.append([*graph.run(), *graph.run(), *map(np.asarray, norm.state_dict().values())])
    for got, wanted in zip(*results, strict=True):
        assert_close(got, wanted, 1e-4)


@backends
def test_random_ops(backend):
    check_dropout_in_a_loop(gl.Context(backend, threads=1))


def test_random_numbers_are_the_same_on_each_backend_and_independent_everywhere():
    def draws(ctx):
        def row(x):
            inner = lambda c, _: (c, gl.stack([ctx.random(50), ctx.random(50)]))  # noqa: E731
            return gl.scan(lambda c, _: gl.scan(inner, c, length=3), x, length=4)[1]

        return ctx.graph(gl.vmap(row)(ctx.zeros(2))).run().reshape(-1, 50)

    rows = draws(gl.Context(threads=1))
    np.testing.assert_array_equal(rows, draws(gl.Context("reference")))
    assert np.unique(rows).size > rows.size - 3 and abs(rows.mean() - 0.5) < 0.02
    assert np.abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 0.6


@backends
def test_an_index_error_changes_nothing(backend):
    check_index_error_changes_nothing(gl.Context(backend, threads=1))


def test_it_follows_its_weights_and_a_moving_arena():
    ctx = gl.Context(threads=1)
    w, x = ctx.param(2 * np.eye(40)), ctx.input((8, 40))
    graph = ctx.graph(gl.scan(lambda h, _: (gl.linear(h, w), None), x + gl.sum(w @ w) * 0, length=3)[0] + 1)
    frozen, ones = graph.freeze(), np.ones((8, 40), np.float32)
    assert (graph.run({x: ones}) == 9).all()
    larger = ctx.graph(ctx.random(10**6))
    larger.run()
    w.set(3 * np.eye(40))
    assert (graph.run() == 28).all() and (frozen.run() == 9).all()
    assert "scan" in [step.name for step in graph.profile()]


def test_a_numpy_op_runs_once_per_step_also_for_a_gradient():
    ctx, seen = gl.Context(threads=1), []
    square = gl.numpy_op(lambda x: seen.append(float(x)) or x * x, lambda g, y, x: 2 * x * g)
    start = ctx.param(2.0)
    last, _ = gl.scan(lambda c, _: (square(c), None), start, length=3)
    assert ctx.graph(last, *gl.grad(last, start)).run() == (256, 8 * 2**7) and seen == [2, 4, 16]


def test_an_op_without_a_gradient_matters_only_where_one_is_needed():
    ctx = gl.Context(threads=1)
    opaque, w, xs = gl.custom_op(lambda x: x + 1, name="opaque"), ctx.param(2.0), ctx.param(np.arange(3))
    (total, _), _ = gl.scan(lambda c, x: ((c[0] + w * opaque(x), opaque(c[1] * w)), None), (0.0, 1.0), xs)
    assert gl.grad(total, w)[0].item() == 6
    with pytest.raises(ValueError, match="opaque has no gradient"):
        gl.grad(total, xs)


def test_fit_compile_and_a_memory_budget():
    class Model(gl.nn.Module):
        def __init__(self, ctx, loop):
            super().__init__()
            self.cell, self.loop = gl.nn.Linear(ctx, 4, 4), loop

        def forward(self, x):
            return self.loop(lambda h, row: (gl.tanh(self.cell(h) + row), h), x[:, 0], gl.swapaxes(x, 0, 1))[0]

    rng = np.random.default_rng(0)
    x, y, results = rng.normal(size=(20, 5, 4)).astype(np.float32), rng.integers(0, 4, 20), []
    for loop in (gl.scan, unrolled):
        ctx = gl.Context(threads=1)
        model = Model(ctx, loop)
        gl.fit(ctx, model, gl.Dataset(x, y), gl.optim.SGD(0.1), epochs=2, batch_size=8, progress=False)
        loss = gl.sum(model(ctx.constant(x)))
        ctx.graph(loss).backward(loss, memory_budget=10**5).run()
        results.append([gl.compile(model)(x), model.cell.weight.grad.numpy()])
    for got, wanted in zip(*results, strict=True):
        assert_close(got, wanted)

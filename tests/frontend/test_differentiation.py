"""Optimizer graphs and Glow's autograd graphs, against PyTorch in float64."""

import gradloom as gl
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.op_cases import assert_close
from support.op_cases.harness import to_torch
from support.random_programs.oracle import TorchAsGradloom

TORCH = TorchAsGradloom()


@pytest.fixture(params=["reference", "cpu"])
def ctx(request):
    return gl.Context(request.param, threads=2)


def arrays(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [(rng.normal(size=shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32) for shape in shapes]


def assert_follow(params, theirs, tolerance=1e-5):
    for place, (ours, wanted) in enumerate(zip(params, theirs, strict=True)):
        wanted = wanted.numpy(force=True)
        assert_close(ours.numpy(), wanted, tolerance, np.abs(wanted).max(), f"tensor {place}")


class Pair:
    """One two-layer model in both libraries."""

    def __init__(self, ctx, rows=24):
        *weights, self.x = arrays((19, 7), (19,), (5, 19), (rows, 7))
        self.ctx, self.y = ctx, np.arange(rows) % 5
        self.ours, self.theirs = list(map(ctx.param, weights)), list(map(to_torch, weights))

    @staticmethod
    def loss(library, params, x, y):
        return library.cross_entropy(library.linear(library.tanh(library.linear(x, *params[:2])), params[2]), y)

    def backward(self, rows=slice(None), scale=1, accumulate=False):
        loss = self.loss(gl, self.ours, self.ctx.state(self.x[rows]), self.y[rows]) * scale
        return self.ctx.graph(loss).backward(loss, accumulate)

    def torch_step(self, optimizer, max_norm=np.inf):
        optimizer.zero_grad()
        self.loss(TORCH, self.theirs, to_torch(self.x), to_torch(self.y)).backward()
        torch.nn.utils.clip_grad_norm_(self.theirs, max_norm)
        optimizer.step()


RULES = [
    ("SGD", {"lr": 0.5}),
    ("SGD", {"lr": 0.2, "momentum": 0.9, "weight_decay": 0.05}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.02, "betas": (0.5, 0.8), "eps": 1e-3, "weight_decay": 0.3}),
    ("AdamW", {"lr": 0.02, "betas": (0.0, 0.0), "eps": 1e-3}),
]


def optimizers(rule, settings, their_params, **more):
    return getattr(gl.optim, rule)(**settings, **more), getattr(torch.optim, rule)(
        their_params, **{"weight_decay": 0, **settings}
    )


@pytest.mark.parametrize("max_norm", [0, 0.05, 100])
@pytest.mark.parametrize(("rule", "settings"), RULES)
def test_steps_follow_pytorch_while_the_rate_changes(ctx, rule, settings, max_norm):
    pair = Pair(ctx)
    ours, theirs = optimizers(rule, settings, pair.theirs, max_grad_norm=max_norm)
    update = pair.backward().optimize(ours)
    for _ in range(8):
        update.run()
        pair.torch_step(theirs, max_norm or np.inf)
        ours.lr = theirs.param_groups[0]["lr"] = ours.lr * 0.8
    assert_follow(pair.ours, pair.theirs)


@pytest.mark.parametrize(("rule", "settings"), [RULES[1], RULES[3]])
def test_decay_per_parameter(ctx, rule, settings):
    pair = Pair(ctx)
    groups = [
        {"params": [p], **own}
        for p, own in zip(pair.theirs, [{}, {"weight_decay": 0}, {"weight_decay": 0.7}], strict=True)
    ]
    ours, theirs = optimizers(rule, settings, groups)
    ours.set_weight_decay(pair.ours[1], 0)
    ours.set_weight_decay(pair.ours[2:], 0.7)
    update = pair.backward().optimize(ours)
    for _ in range(4):
        update.run()
        pair.torch_step(theirs)
    assert_follow(pair.ours, pair.theirs)


@pytest.mark.parametrize(("rule", "settings"), [RULES[1], RULES[3]])
def test_two_accumulated_batches_of_500_are_one_of_1000(ctx, rule, settings):
    """The second round is one whole batch, so graphs of both sizes must share the optimizer's state."""
    pair = Pair(ctx, rows=1000)
    ours, theirs = optimizers(rule, settings, pair.theirs)
    halves = [pair.backward(slice(500), 0.5, True), pair.backward(slice(500, None), 0.5, True).optimize(ours)]
    for graphs in (halves, [pair.backward().optimize(ours)], halves):
        for graph in graphs:
            graph.run()
        pair.torch_step(theirs)
        assert_follow(pair.ours, pair.theirs)


@pytest.mark.parametrize(("rule", "settings"), [RULES[1], RULES[3]])
@pytest.mark.parametrize("through_graph", [True, False])
def test_a_reset_optimizer_is_as_new(ctx, rule, settings, through_graph):
    pair = Pair(ctx)
    ours, _ = optimizers(rule, settings, pair.theirs)
    update = pair.backward().optimize(ours)
    for _ in range(2):
        _, theirs = optimizers(rule, settings, pair.theirs)
        for _ in range(3):
            update.run()
            pair.torch_step(theirs)
        (update.reset_optimizer if through_graph else ours.reset)()
    assert_follow(pair.ours, pair.theirs)


def test_adamw_counts_steps_per_parameter(ctx):
    start = arrays((4,), (4,))
    (a, b), theirs = list(map(ctx.param, start)), list(map(to_torch, start))
    ours, optimizer = optimizers("AdamW", {"lr": 0.1}, theirs)
    losses = [gl.sum(a * a * b), gl.sum(gl.sin(a))]
    graphs = [ctx.graph().backward(loss).optimize(ours) for loss in losses]
    for choice in (1, 1, 0, 1, 0):
        graphs[choice].run()
        optimizer.zero_grad()
        (theirs[0].sin() if choice else theirs[0] ** 2 * theirs[1]).sum().backward()
        optimizer.step()
    assert_follow([a, b], theirs)


def test_a_convolutional_network_under_sgd_with_both_decays(ctx):
    def loss_of(library, x, labels, params):
        for first in (0, 2):
            x = library.max_pool2d(library.conv2d(x, *params[first : first + 2], padding=2), 3, 3, 0)
        return library.cross_entropy(library.relu(library.linear(library.flatten(x, 1), *params[4:])), labels)

    images, *start = arrays((10, 1, 28, 28), (16, 1, 5, 5), (16,), (16, 16, 5, 5), (16,), (10, 144), (10,), seed=1)
    params, theirs = list(map(ctx.param, start)), list(map(to_torch, start))
    loss = loss_of(gl, ctx.state(images * 28), np.arange(10), params)
    update = ctx.graph(loss).backward(loss).optimize(gl.optim.SGD(0.02, 0.9, weight_decay=0.01, l1_decay=0.003))
    optimizer = torch.optim.SGD(theirs, 0.02, 0.9, weight_decay=0.01)
    for _ in range(2):
        update.run()
        optimizer.zero_grad()
        (
            loss_of(TORCH, to_torch(images * 28), torch.arange(10), theirs) + 0.003 * sum(p.abs().sum() for p in theirs)
        ).backward()
        optimizer.step()
    assert_follow(params, theirs)


def test_training_a_graph_does_not_touch_what_its_copy_adds(ctx):
    a, b, c = ctx.param([1.0, 2]), ctx.param([3.0, 5]), ctx.param([7.0, 7])
    total = a + b
    loss = gl.mse_loss(total, [0, 1])
    first = ctx.graph(loss)
    second = first.copy().extend(total + c)
    first.backward(loss).optimize(gl.optim.SGD(0.25, weight_decay=1)).run()
    assert [p.numpy().tolist() for p in (a, b, c, c.grad)] == [[-0.25, 0], [1.25, 2.25], [7, 7], [0, 0]]
    assert second.run()[1].tolist() == [8, 9.25]


def _normalized_classifier(library, x, w, b):
    features = library.flatten(library.local_response_norm(x * 300, 5, 1e-4, 0.75, 2.0), 1) / 20
    labels = np.arange(10) if library is gl else torch.arange(10)
    return library.cross_entropy(library.relu(library.linear(features, w, b)), labels)


GLOW_GRAPHS = {
    "local response norm": ([(10, 7, 6, 6), (10, 252), (10,)], _normalized_classifier),
    "relu": ([(20, 13)], lambda library, x: library.relu(x)),
    "float16": ([(20, 13)], lambda library, x: library.astype(library.astype(x, "float16"), "float32")),
    "matmul": ([(20, 13), (13, 30)], lambda _, a, b: a @ b),
    "batched matmul": ([(5, 20, 13), (13, 30)], lambda _, a, b: a @ b),
    "tile": ([(10, 10)], lambda library, x: library.tile(x, (1, 5))),
    "sum": ([(10, 4)], lambda library, x: library.sum(x, 0)),
    "gather by 1-D indices": ([(8, 4)], lambda library, x: library.take(x, [7, 0, 7], 0)),
    "gather by 2-D indices": ([(8, 4)], lambda library, x: library.take(x, [[1, 2], [2, 5]], 0)),
    "gather by 3-D indices": ([(8, 4)], lambda library, x: library.take(x, [[[1, 2], [2, 5]], [[0, 0], [3, 2]]], 0)),
    "adaptive pool": ([(1, 2, 8, 4)], lambda _, x: (gl if isinstance(x, gl.Tensor) else F).adaptive_avg_pool2d(x, 3)),
}


@pytest.mark.parametrize("name", GLOW_GRAPHS)
def test_glow_graphs_with_a_squared_error(ctx, name):
    shapes, function = GLOW_GRAPHS[name]
    params, theirs = list(map(ctx.param, arrays(*shapes))), list(map(to_torch, arrays(*shapes)))
    y = function(gl, *params)
    target = np.asarray(np.random.default_rng(1).normal(size=y.shape), np.float32)
    loss, their_loss = gl.mse_loss(y, target), F.mse_loss(function(TORCH, *theirs), to_torch(target))
    assert_close(ctx.graph(loss).backward(loss).run(), their_loss.numpy(force=True))
    assert_follow(
        [p.grad for p in params], torch.autograd.grad(their_loss, theirs), 1e-3 if name == "float16" else 1e-5
    )

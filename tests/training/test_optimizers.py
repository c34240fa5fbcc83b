"""The update rules, groups and averages, against PyTorch in float64 and optax."""

import gradloom as gl
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from support import training_runs
from support.training_runs import After, assert_same_bits

X = np.random.default_rng(0).normal(size=(24, 7)).astype(np.float32)


class Adamax(gl.optim.Optimizer):
    def __init__(self, lr=2e-3, betas=(0.9, 0.999), eps=1e-8):
        super().__init__(lr=lr, betas=betas, eps=eps)

    def update(self, weight, grad, step):
        mean = step.average("exp_avg", grad, "beta1")
        peak = gl.maximum(step.state("exp_inf") * step.setting("beta2"), abs(grad) + step.setting("eps"))
        step.store("exp_inf", peak)
        return weight - mean / peak * (step.setting("lr") / step.bias_correction("beta1"))


def rule(update, **settings):
    return type("Rule", (gl.optim.Optimizer,), {"update": staticmethod(update)})(**settings)


class Pair:
    """A tall matrix, a bias and a wide matrix, in both libraries."""

    def __init__(self, backend="cpu"):
        self.ctx, rng = gl.Context(backend, threads=1), np.random.default_rng(1)
        start = [rng.normal(0, 0.3, shape).astype(np.float32) for shape in [(19, 7), (19,), (5, 19)]]
        self.ours = list(map(self.ctx.param, start))
        self.theirs = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in start]

    def graph(self, optimizer):
        a, b, c = self.ours
        loss = gl.mean(gl.sin(gl.tanh(X @ a.T + b) @ c.T))
        return self.ctx.graph(loss).backward(loss).optimize(optimizer)

    def torch_step(self, *optimizers):
        a, b, c = self.theirs
        a.grad = b.grad = c.grad = None
        ((torch.tensor(X).double() @ a.T + b).tanh() @ c.T).sin().mean().backward()
        for optimizer in optimizers:
            optimizer.step()

    def check(self):
        for ours, theirs in zip(self.ours, self.theirs, strict=True):
            assert_allclose(ours.numpy(), theirs.detach(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Adam", {}),
        ("Adam", {"lr": 0.02, "betas": (0.5, 0.6), "eps": 1e-3, "weight_decay": 0.3, "amsgrad": True}),
        ("RMSprop", {"lr": 1e-3}),
        ("RMSprop", {"alpha": 0.8, "eps": 1e-3, "weight_decay": 0.1, "momentum": 0.7, "centered": True}),
        ("Adagrad", {}),
        ("Adagrad", {"lr": 0.1, "lr_decay": 0.2, "weight_decay": 0.1, "initial_accumulator_value": 0.01}),
        ("Adamax", {"lr": 0.01}),
    ],
)
def test_weights_and_state_follow_pytorch(backend, name, settings):
    pair = Pair(backend)
    ours, theirs = getattr(gl.optim, name, Adamax)(**settings), getattr(torch.optim, name)(pair.theirs, **settings)
    graph = pair.graph(ours)
    for _ in range(6):
        graph.run()
        pair.torch_step(theirs)
        ours.lr = theirs.param_groups[0]["lr"] = ours.lr * 0.8
    pair.check()
    state, wanted = ours.state_dict({"w": pair.ours[0]}), theirs.state[pair.theirs[0]]
    assert state.keys() == {f"w.{key}" for key in wanted}
    for key, value in wanted.items():
        assert_allclose(state[f"w.{key}"], value, atol=1e-4 * value.abs().max().item())


def test_lion_follows_optax():
    import optax

    pair, lion = Pair(), optax.lion(0.01, b1=0.8, b2=0.95, weight_decay=0.5)
    graph = pair.graph(gl.optim.Lion(0.01, (0.8, 0.95), 0.5))
    state = lion.init([param.numpy() for param in pair.ours])
    for _ in range(6):
        graph.run()
        pair.torch_step()
        weights = [param.detach().numpy() for param in pair.theirs]
        changes, state = lion.update([param.grad.numpy() for param in pair.theirs], state, weights)
        for weight, change in zip(weights, changes, strict=True):
            weight += np.asarray(change)
    pair.check()


@pytest.mark.parametrize("settings", [{}, {"nesterov": False, "ns_steps": 3, "adjust_lr_fn": "match_rms_adamw"}])
def test_muon_follows_pytorch_and_gives_vectors_to_adamw(settings, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # Its iterations then run in float64.
    pair = Pair()
    graph = pair.graph(gl.optim.Muon(0.01, **settings))
    muon = torch.optim.Muon(pair.theirs[::2], 0.01, **settings)
    adamw = torch.optim.AdamW(pair.theirs[1:2], 0.01, eps=1e-7, weight_decay=0.1)
    for _ in range(4):
        graph.run()
        pair.torch_step(muon, adamw)
    pair.check()


def test_muon_takes_a_filter_as_a_matrix():
    ctx, start = gl.Context(threads=1), X.reshape(4, 2, 3, 7)
    params = [ctx.param(start), ctx.param(start.reshape(4, -1))]
    ctx.graph().backward(sum(gl.sum(gl.sin(param)) for param in params)).optimize(gl.optim.Muon(0.1)).run()
    assert_allclose(params[0].numpy().reshape(4, -1), params[1].numpy(), atol=1e-6)


@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop"])
def test_groups_keep_their_ratio_and_change_without_a_rebuild(name):
    pair, own = Pair(), [{}, {"lr": 0.002, "weight_decay": 0}, {"weight_decay": 0.5}]
    ours = getattr(gl.optim, name)(0.02, weight_decay=0.1)
    for param, settings in zip(pair.ours[1:], own[1:], strict=True):
        ours.add_param_group({"params": [param], **settings})
    groups = [{"params": [param], **settings} for param, settings in zip(pair.theirs, own, strict=True)]
    theirs = getattr(torch.optim, name)(groups, 0.02, weight_decay=0.1)
    graph, scheduler = pair.graph(ours), torch.optim.lr_scheduler.LambdaLR(theirs, lambda step: step / 3)
    for step in range(4):
        ours.lr = 0.02 * step / 3
        graph.run()
        pair.torch_step(theirs, scheduler)
    ours.lr = theirs.param_groups[0]["lr"]
    for group in [*ours.param_groups, *theirs.param_groups]:
        group["lr"] *= 0.5
        group["weight_decay"] += 0.4
    graph.run()
    pair.torch_step(theirs)
    pair.check()


def test_a_group_or_setting_that_is_refused_changes_nothing():
    pair, optimizer = Pair(), gl.optim.Adam()
    group = optimizer.add_param_group({"params": pair.ours[0], "betas": (0.5, 0.6)})
    for entries, message in [
        ({"params": pair.ours}, "already in another group"),
        ({"params": pair.ours[1:], "rate": 1}, "no setting called 'rate'"),
        ({"params": pair.ours[1:], "lr": -1}, "not negative"),
        ({"params": pair.ours[1:], "betas": (0.5,)}, "two numbers"),
        ({"params": pair.ours[1:], "max_grad_norm": 1}, "all gradients"),
        ({"params": [pair.ours[1].T + 1]}, "not a parameter"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.add_param_group(entries)
    pair.graph(optimizer)
    with pytest.raises(ValueError, match="before building"):
        optimizer.add_param_group({"params": pair.ours[1:]})
    for name in ("weight_decay", "amsgrad"):
        with pytest.raises(ValueError, match=f"{name} was 0"):
            setattr(optimizer, name, 1)
    assert len(optimizer.param_groups) == 2
    assert (group["betas"], group["weight_decay"], optimizer.betas) == ((0.5, 0.6), 0, (0.9, 0.999))


def plan(optimizer, layers):
    ctx = gl.Context(threads=1)
    model = gl.nn.Sequential(*(gl.nn.Linear(ctx, 512, 512, bias=False) for _ in range(layers)))
    loss = gl.mean(gl.square(model(ctx.state(np.ones((4, 512))) + ctx.random((4, 512)))))
    graph = ctx.graph(loss).backward(loss).optimize(optimizer)
    return len(graph.profile(repeats=1)), graph.arena_bytes


def averaging(optimizer):
    gl.optim.EMA(optimizer)
    return optimizer


@pytest.mark.parametrize(
    "make", [Adamax, gl.optim.Adam, gl.optim.RMSprop, gl.optim.Adagrad, gl.optim.Lion, lambda: averaging(Adamax())]
)
def test_a_rule_in_python_is_fused_like_adamw(make):
    """A further layer adds its three products and no other step, and no weight's gradient is ever stored."""
    (few, _), (more, arena_bytes) = plan(make(), 2), plan(make(), 5)
    assert more - few == plan(gl.optim.AdamW(), 5)[0] - plan(gl.optim.AdamW(), 2)[0] == 3 * 3
    assert arena_bytes < 512 * 512 * 4


def test_state_of_any_shape_and_a_count_alone_are_saved():
    def update(weight, grad, step):
        if weight.ndim == 2:
            step.average("rows", gl.sum(grad, -1), "decay")
        return weight - step.count * step.setting("shift")

    ctx, optimizer = gl.Context(threads=1), rule(update, decay=0.5, shift=-1)
    params = {"matrix": ctx.param(np.zeros((2, 3))), "number": ctx.param(0.0)}
    graph = ctx.graph().backward(gl.sum(params["matrix"]) + params["number"]).optimize(optimizer)
    graph.run()
    optimizer.shift = -10
    graph.run()
    state = optimizer.state_dict(params)
    np.testing.assert_equal(state, {"matrix.step": 2, "matrix.rows": [2.25, 2.25], "number.step": 2})
    optimizer.reset()
    optimizer.load_state_dict(params, state)
    graph.run()
    assert params["number"].item() == 51 == params["matrix"].numpy()[0, 0]


@pytest.mark.parametrize(
    ("update", "error", "message"),
    [
        (lambda weight, grad, step: None, TypeError, "must return"),
        (lambda weight, grad, step: gl.sum(weight), ValueError, "as the next value"),
        (lambda weight, grad, step: step.setting("rate"), ValueError, "no setting called 'rate'"),
        (lambda weight, grad, step: step.state("a") + step.store("a", gl.sum(grad)), ValueError, "has the shape"),
        (lambda weight, grad, step: step.store("step", grad), ValueError, "cannot be called"),
        (lambda weight, grad, step: gl.Context().zeros(weight.shape), ValueError, "context"),
        (lambda weight, grad, step: 1 / 0, ZeroDivisionError, "zero"),
    ],
)
def test_a_faulty_rule_raises_where_the_graph_is_built(update, error, message):
    with pytest.raises(error, match=message):
        Pair().graph(rule(update))


def test_a_step_cannot_be_kept():
    kept = []
    Pair().graph(rule(lambda weight, grad, step: kept.append(step) or weight))
    with pytest.raises(ValueError, match="only during"):
        kept[0].setting("lr")


@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_the_average_follows_pytorch(name):
    pair, ours = Pair(), getattr(gl.optim, name)(0.1)
    ema, theirs = gl.optim.EMA(ours, 0.7), getattr(torch.optim, name)(pair.theirs, 0.1)
    model = torch.nn.ParameterList(pair.theirs)
    averaged = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.7))
    graph, reader = pair.graph(ours), pair.ctx.graph(ema[pair.ours[0]] * 2)
    assert_allclose(reader.run(), pair.ours[0].numpy() * 2)
    for _ in range(5):
        graph.run()
        pair.torch_step(theirs)
        averaged.update_parameters(model)
        assert_allclose(reader.run(), averaged.module[0].detach() * 2, atol=2e-5)
    with pytest.raises(ValueError, match="one average"):
        gl.optim.EMA(ours)


def test_an_averaged_module_shares_buffers_and_frozen_parameters():
    ctx = gl.Context(threads=1)
    model = gl.nn.Sequential(gl.nn.Linear(ctx, 2, 2).freeze(), gl.nn.BatchNorm1d(ctx, 2))
    ema = gl.optim.EMA(gl.optim.SGD(1))
    first, second = averaged = ema.averaged(model)
    assert first.weight is model[0].weight and second.running_mean is model[1].running_mean
    assert second.weight is ema[model[1].weight] is not model[1].weight
    assert list(averaged.state_dict()) == list(model.state_dict())


def test_groups_and_averages_resume_to_the_same_bits(tmp_path):
    options = {"averaged": True, "checkpoint": tmp_path / "run.ckpt", "resume": True}
    training_runs.train(callbacks=[After(7, lambda progress: progress.stop())], **options)
    assert_same_bits(training_runs.train(**options)[0], training_runs.train(averaged=True)[0])


def test_a_saved_graph_keeps_a_rule_its_groups_and_the_average(tmp_path):
    pair, optimizer = Pair(), averaging(Adamax(0.01))
    pair.ours[0].name, group = "w", optimizer.add_param_group({"params": pair.ours[:1], "lr": 0.1})
    graph = pair.graph(optimizer)
    graph.run()
    graph.save(tmp_path / "step.gguf")
    loaded = gl.load_graph(other := gl.Context(threads=1), tmp_path / "step.gguf")
    group["lr"] = 0.25
    other["optimizer.groups.1.lr"].set(0.25)
    assert [loaded.run() for _ in range(3)] == [graph.run() for _ in range(3)]
    np.testing.assert_array_equal(other["w.ema"].numpy(), pair.ctx["w.ema"].numpy())


def test_a_checkpoint_keeps_what_a_callback_did_to_a_group(tmp_path):
    def run(callbacks, **options):
        optimizer = gl.optim.Lion()
        optimizer.add_param_group({"params": [], "lr": 1e-5})
        callbacks = [After(2, lambda _: optimizer.param_groups[1].update(lr=0.5, betas=(0.1, 0.2)))] * callbacks
        training_runs.train(optimizer=optimizer, callbacks=callbacks, checkpoint=tmp_path / "run.ckpt", **options)
        return dict(optimizer.param_groups[1])

    assert run(True, epochs=1) == run(False, epochs=1, resume=True)

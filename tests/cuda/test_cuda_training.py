"""Whole training steps: against `reference`, captured against uncaptured, and through `fit`."""

import functools
from dataclasses import replace
from unittest import mock

import gradloom as gl
import numpy as np
import pytest
from support.budgets import within_budget
from support.op_cases.harness import assert_close

from benchmarks import gradloom_side, workloads
from benchmarks.workloads import WORKLOADS

SMALL = {
    "mnist-fc": {"shape": (6, 1, 8, 8), "model": workloads.Plain((), 0, (20,))},
    "mnist-cnn": {"shape": (3, 1, 8, 8)},
    "cifar-simple": {"shape": (2, 3, 8, 8)},
    "cifar-vgg": {"shape": (2, 3, 4, 4), "model": workloads.Plain((8, 0, 16, 16, 0), 3, (32, 32))},
    "char-lstm": {"shape": (3, 5), "classes": 12, "model": workloads.CharLSTM(8)},
    "resnet18-train": {"shape": (4, 3, 16, 16), "classes": 5, "model": workloads.BasicResNet((4, 8), 1)},
    "transformer": {"shape": (2, 6), "classes": 9, "model": workloads.Transformer(8, 2, 1)},
}


def train(workload, ctx):
    side = gradloom_side.Training(workload, ctx)
    side.load_weights()
    losses = np.array([side.step() for _ in range(3)], np.float32)
    return {"losses": losses} | {name: param.numpy() for name, param in side.model.named_parameters()}


def uncaptured():
    ctx = gl.Context("cuda")
    ctx._device.captures = False
    return ctx


@pytest.mark.parametrize("name", SMALL)
def test_three_steps_match_the_reference_and_an_uncaptured_run(gpu, name):
    workload = replace(WORKLOADS[name], **SMALL[name])
    if name == "transformer":  # AdamW would blow up the rounding errors in the keys' bias, whose gradient is zero.
        workload = replace(workload, recipe=workloads.Recipe("sgd", 0.1))
    captured, plain = train(workload, gl.Context("cuda")), train(workload, uncaptured())
    for key, wanted in train(workload, gl.Context("reference")).items():
        assert_close(captured[key], wanted, label=key)
        np.testing.assert_array_equal(captured[key], plain[key], key)


@pytest.mark.parametrize("name", ["mnist-fc", "mnist-cnn", "cifar-simple", "cifar-vgg", "char-lstm", "resnet18-train"])
def test_full_size_steps_are_the_same_captured_and_uncaptured(real_gpu, name):
    captured, plain = train(WORKLOADS[name], gl.Context("cuda")), train(WORKLOADS[name], uncaptured())
    for key, wanted in plain.items():
        np.testing.assert_array_equal(captured[key], wanted, key)


def test_a_frozen_residual_unit_keeps_its_weights(gpu):
    from gradloom_examples.resnet50.model import Bottleneck

    images, results = np.random.default_rng(0).normal(size=(1, 8, 6, 6)), []
    for backend in ("cuda", "reference"):
        ctx = gl.Context(backend)
        unit, x = Bottleneck(ctx, 8, 4, 2, 1e-5).eval(), ctx.input(images.shape)
        gradloom_side.load_weights(unit)
        graph = ctx.graph(unit(x)).freeze()
        for _, param in unit.named_parameters():
            param.set(np.zeros(param.shape))
        results.append([graph.run({x: images * scale}) for scale in (1, 2, 3)])
    assert_close(*map(np.array, results))


def test_a_step_is_one_graph_and_the_optimizer_one_launch(emulated_gpu):
    from support.emulator.streams import Graph

    ctx = gl.Context("cuda")
    params = [ctx.param(np.ones(size)) for size in (3, 500, 70, 9)]
    loss = sum(gl.sum(gl.softmax(param) * np.arange(param.size, dtype="f")) for param in params)
    update = ctx.graph(loss).backward(loss).optimize(gl.optim.AdamW())
    update.run()
    launches, replays = emulated_gpu.launches, Graph.launches
    update.compute()
    update.compute()
    assert (emulated_gpu.launches, Graph.launches) == (launches, replays + 2), "compute() waited for the device"
    assert sum("sqrt" in kernel.body.replace("1 / sqrt", "") for kernel in emulated_gpu.kernels) == 1


def test_fit_matches_the_reference(gpu):
    rng, weights = np.random.default_rng(0), []
    dataset = gl.Dataset(rng.normal(size=(44, 6)).astype("f"), rng.integers(3, size=44))
    for backend in ("cuda", "reference"):
        ctx = gl.Context(backend)
        model = gl.nn.Linear(ctx, 6, 3)
        gl.fit(
            ctx, model, dataset, gl.optim.SGD(0.1, 0.9), epochs=2, batch_size=8, physical_batch_size=4, progress=False
        )
        weights.append(model.weight.numpy())
    assert_close(*weights)


def test_fit_does_not_wait_for_each_step(emulated_gpu):
    from gradloom._cuda.driver import Driver

    ctx = gl.Context("cuda")
    model, dataset = gl.nn.Linear(ctx, 2, 3), gl.Dataset(np.ones((400, 2), "f"), np.arange(400) % 3)
    with (
        mock.patch.object(Driver, "download", autospec=True, side_effect=Driver.download) as waits,
        mock.patch.object(Driver, "replay") as replays,
    ):
        gl.fit(ctx, model, dataset, gl.optim.SGD(0.1), batch_size=2, progress=False)
    assert replays.call_count >= 199 and waits.call_count <= 20


def test_a_model_moves_between_backends(gpu):
    there, here = (gl.nn.Conv2d(gl.Context(name, seed=seed), 2, 3, 3) for seed, name in enumerate(["cuda", "cpu"]))
    images = np.random.default_rng(0).normal(size=(1, 2, 5, 5))
    wanted = there(there.weight.context.constant(images)).numpy()
    here.load_state_dict(there.state_dict())
    assert_close(here(here.weight.context.constant(images)).numpy(), wanted)


def test_profile_times_each_step_and_changes_nothing(gpu):
    ctx = gl.Context("cuda")
    weight = ctx.param(np.ones((3, 4)))
    loss = gl.cross_entropy(weight, ctx.constant([0, 1, 2]))
    profile = ctx.graph(loss).backward(loss).optimize(gl.optim.SGD(1)).profile()
    assert len(profile) > 1 and all(step.seconds > 0 for step in profile)
    assert (weight.numpy() == 1).all()


def test_a_memory_budget_takes_the_place_of_the_arenas_slack(gpu):
    def gradients(backend, room):
        ctx = gl.Context(backend)
        x, weight = ctx.input((32, 8)), gl.init.normal(ctx.param(np.zeros((8, 8))), 0, 0.5)
        x.set(np.linspace(-1, 1, x.size).reshape(x.shape))
        for _ in range(6):
            x = gl.dropout(gl.tanh(x @ weight), 0.1) + x
        build = functools.partial(ctx.graph().backward, x.mean(), False)
        graph = build(None) if room is None else within_budget(build, room)
        graph.run()
        return graph.arena_bytes, weight.grad.numpy()

    (whole, _), (least, got) = gradients("cuda", None), gradients("cuda", 0)
    assert least <= gradients("cpu", 0)[0] < gradients("cpu", None)[0] < whole  # The CPU asks for no slack.
    np.testing.assert_allclose(got, gradients("reference", None)[1], atol=1e-5)

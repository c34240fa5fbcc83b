"""Whole models train as PyTorch's do, and the benchmarks' sides compute the same thing."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import ROOT

from benchmarks import gradloom_side, report, run, torch_side, worker, workloads
from benchmarks.workloads import WORKLOADS

SMALL_RESNET = workloads.BasicResNet((8, 16, 24), 1)
SMALL_MOBILENET = workloads.MobileNet(((24, 1), (40, 2)))
MODELS = [
    *(WORKLOADS[name] for name in ("cifar-simple", "cifar-vgg", "char-lstm")),
    replace(WORKLOADS["resnet18-train"], name="resnet", model=SMALL_RESNET, shape=(8, 3, 32, 32), classes=10),
    replace(
        WORKLOADS["mobilenet-train"],
        recipe=WORKLOADS["resnet18-train"].recipe,
        name="depthwise",
        model=SMALL_MOBILENET,
        shape=(4, 3, 18, 18),
        classes=10,
    ),
    replace(WORKLOADS["transformer"], model=workloads.Transformer(32, 4, 2), shape=(4, 12), classes=20),
]


@pytest.mark.parametrize("workload", MODELS, ids=lambda workload: workload.name)
def test_twenty_steps_follow_pytorch(workload):
    ours, theirs = gradloom_side.build(workload), torch_side.build(workload)
    ours.load_weights()
    theirs.load_weights()
    losses = []
    for step in range(20):
        inputs, labels = workloads.batch(workload, seed=step)
        batch = inputs, labels % 3  # Something to learn.
        ours.feeds = dict(zip(ours.feeds, batch, strict=True))
        theirs.inputs, theirs.labels = (torch_side.placed(data, "cpu") for data in batch)
        losses.append((ours.step(), theirs.step()))
    actual, expected = np.transpose(losses)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3)
    assert expected[-1] < expected[0] - 0.1, "the weights must move for the comparison to mean something"
    for name, value in theirs.model.state_dict().items():
        if "running" in name:
            np.testing.assert_allclose(dict(ours.model.named_buffers())[name], value, atol=1e-3)


def test_jax_computes_the_same_losses():
    small = [
        replace(WORKLOADS["mnist-cnn"], shape=(6, 1, 12, 12)),
        replace(WORKLOADS["char-lstm"], model=workloads.CharLSTM(8), shape=(3, 5)),
    ]
    # In a process of its own, as JAX's threads would outlive this test.
    imports = "from benchmarks.workloads import *; from benchmarks import worker"
    program = f"{imports}; print([worker.start(workload, 'jax', 1)[2] for workload in {small}])"
    theirs = json.loads(subprocess.check_output([sys.executable, "-c", program], cwd=ROOT))
    np.testing.assert_allclose([worker.start(each, "gradloom", 1)[2] for each in small], theirs, rtol=0, atol=1e-5)


def test_frozen_depthwise_network_gives_pytorchs_logits():
    workload = replace(WORKLOADS["mobilenet"], shape=(2, 3, 64, 64))
    ours, theirs = (worker.start(workload, side, torch.get_num_threads())[2] for side in ("gradloom", "torch"))
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("theirs", [[2.3, 2.21], [2.3, np.nan], [2.3]])
def test_a_peer_that_disagrees_is_not_timed(theirs):
    with pytest.raises(run.Failure, match="jax differs"):
        run.check_agreement(WORKLOADS["mnist-fc"], [2.3, 2.2], "jax", theirs)


def test_the_ratio_is_to_the_fastest_peer(tmp_path):
    timings = {side: report.Timing(ms, 90, 1) for side, ms in {"gradloom": 10, "torch": 30, "jax": 12}.items()}
    result = report.Result(WORKLOADS["mnist-fc"], timings, 0)
    assert (result.fastest_peer, result.ratio, result.verdict) == ("jax", 1.2, "SLOW, LARGE")
    assert result.share_of(320) == pytest.approx(0.5)
    report.chart([result], "title", tmp_path / "chart.svg")
    assert "1.20x" in (tmp_path / "chart.svg").read_text()


def test_the_runner_compares_two_processes(tmp_path):
    options = ["cifar-simple", "--peers", "torch", "--rounds=1", "--seconds=0", "--json", tmp_path / "figures.json"]
    subprocess.run([sys.executable, "-m", "benchmarks.run", *options], cwd=ROOT, check=True)
    figures = json.loads((tmp_path / "figures.json").read_text())["workloads"]["cifar-simple"]
    assert figures["difference"] < 1e-4
    assert figures["sides"]["gradloom"]["peak_mb"] < 80 < figures["sides"]["torch"]["peak_mb"]

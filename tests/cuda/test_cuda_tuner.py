"""The tuner on CUDA. The emulator's clock means nothing, so winners are rigged."""

import json

import gradloom as gl
import numpy as np
from gradloom._cuda import driver
from gradloom._tuner import search
from support.op_cases.harness import assert_close
from support.tuning import choices_of, prefer_changes, with_every_candidate


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def test_every_candidate_gives_the_reference_result(gpu, is_real):
    def results(ctx):
        x, w = ctx.state(normal(2, 6, 7, 7)), ctx.state(normal(10, 3, 3, 3))
        convolved = gl.relu(gl.conv2d(x, w, groups=2, stride=2))
        return ctx.graph(ctx.state(normal(70, 300)) @ ctx.state(normal(13, 300)).T, convolved).run()

    def some_choices(trial, mixtures):
        """The emulator takes a while to build each kernel, and test_every_tile_shape has run all the shapes."""
        shapes = dict(trial.knobs({"kernel": "tiles"}))["tile"][: None if is_real else 2]
        return [choice for choice in choices_of(trial, 0) if choice.get("tile", shapes[0]) in shapes]

    def check():
        for got, ran in with_every_candidate(lambda: results(gl.Context("cuda", tune="rapid")), 0, some_choices):
            seen.update(ran.values())
            outcomes.append((got, str(ran)))

    expected, seen, outcomes = results(gl.Context("reference")), set(), []
    gpu.rehearse(check)
    outcomes.clear()
    check()
    for got, label in outcomes:
        for pair in zip(got, expected, strict=True):
            assert_close(*pair, 1e-5, label=label)
    assert {"cublas", "direct"} < seen and any("splits=2" in text for text in seen)


def test_a_training_step_is_tuned_and_repeats_from_the_file(gpu, tmp_path, monkeypatch):
    def trained(backend, **tuning):
        ctx = gl.Context(backend, **tuning)
        w = ctx.param(normal(40, 70) / 8)
        loss = gl.mean(gl.tanh(gl.linear(ctx.state(normal(30, 70)), w)))
        ctx.graph(loss).backward(loss).optimize(gl.optim.SGD(1, momentum=0.5)).run()
        return w.numpy()

    path = tmp_path / "tuner.json"
    prefer_changes(monkeypatch)
    monkeypatch.setitem(search.MODES, "rapid", search.Effort(1, 1, 1))
    gpu.rehearse(lambda: trained("cuda", tune="rapid"))
    tuned = trained("cuda", tune="rapid", tuner_file=path)
    assert_close(tuned, trained("reference"), 1e-5)
    [(device, entries)] = json.loads(path.read_text())["devices"].items()
    assert "sm_" in device and len(entries) == 2 and all(entry["choice"] for entry in entries.values())
    monkeypatch.setattr(driver.Driver, "time_graphs", None)
    assert np.array_equal(trained("cuda", tuner_file=path), tuned)

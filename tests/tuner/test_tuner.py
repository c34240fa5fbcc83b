"""The tuner as users meet it: its arguments, its file, its progress, and what it leaves alone."""

import json
import os
import signal
import warnings

import gradloom as gl
import numpy as np
import pytest
from gradloom._tuner import search
from gradloom_examples.char_rnn import train as char_rnn
from gradloom_examples.cifar10 import train as cifar10
from gradloom_examples.mnist import evaluate, train
from gradloom_examples.resnet50 import classify
from support.example_commands import refusal
from support.tuning import prefer_changes

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tuner.json"


@pytest.fixture
def rigged(monkeypatch):
    prefer_changes(monkeypatch)


def entries(path):
    [found] = json.loads(path.read_text())["devices"].values()
    return found


def trained(threads=1, **tuning):
    """The losses and weights of a few steps with dropout and batch norm."""
    ctx, nn = gl.Context(threads=threads, seed=3, **tuning), gl.nn
    layers = nn.Conv2d(ctx, 24, 40, 3), nn.BatchNorm2d(ctx, 40), nn.Dropout(0.3), nn.Flatten(), nn.Linear(ctx, 1440, 30)
    model, x = nn.Sequential(*layers), ctx.input((4, 24, 8, 8))
    loss = gl.mean(gl.tanh(model(x)) ** 2)
    step = ctx.graph(loss).backward(loss).optimize(gl.optim.SGD(0.1, momentum=0.9))
    losses = [step.run({x: np.random.default_rng(0).random(x.shape, "f")}) for _ in range(3)]
    return np.concatenate([np.ravel(part) for part in (losses, *model.state_dict().values(), ctx.random(5).numpy())])


@pytest.mark.parametrize("threads", [1, 2])
def test_a_file_repeats_the_tuned_bits_and_times_nothing(rigged, path, capsys, monkeypatch, threads):
    plain, tuned = trained(threads), trained(threads, tune="rapid", tuner_file=path)
    np.testing.assert_allclose(tuned, plain, atol=1e-5)
    assert not np.array_equal(tuned, plain)
    lines, saved = capsys.readouterr().err.splitlines(), path.read_bytes()
    assert len(lines) == len(entries(path)) >= 4
    assert all(key in line and "candidates" in line for key, line in zip(entries(path), lines, strict=True))

    monkeypatch.setattr(search.Search, "__init__", None)
    for mode in (None, "rapid", "exhaustive"):
        assert np.array_equal(trained(threads, tune=mode, tuner_file=str(path)), tuned)
    assert capsys.readouterr() == ("", "")
    assert path.read_bytes() == saved and os.listdir(path.parent) == [path.name]


def test_timing_changes_no_parameter_and_no_random_state(monkeypatch, path):
    monkeypatch.setattr(search, "LEAST_GAIN", np.inf)
    monkeypatch.setattr(search, "MOST_REPEATS", 2)
    assert np.array_equal(trained(tune="rapid", tuner_file=path), trained())
    assert all(entry["default microseconds"] > 0 for entry in entries(path).values())


def test_a_file_alone_leaves_new_problems_at_their_defaults(path):
    path.write_text('{"format": "gradloom tuner 1", "devices": {}}')
    assert np.array_equal(trained(tuner_file=path), trained())
    assert json.loads(path.read_text())["devices"] == {}


def test_another_devices_entries_are_ignored_and_kept(rigged, path):
    trained(tune="rapid", tuner_file=path)
    foreign = {"A processor of 1997": entries(path)}
    path.write_text(json.dumps({"format": "gradloom tuner 1", "devices": foreign}))
    with pytest.warns(RuntimeWarning, match="another device, 'A processor of 1997'"):
        assert np.array_equal(trained(tuner_file=path), trained())
    with pytest.warns(RuntimeWarning, match="another device"):
        tuned = trained(tune="rapid", tuner_file=path)
    devices = json.loads(path.read_text())["devices"]
    assert len(devices) == 2 and foreign.items() <= devices.items()
    assert np.array_equal(trained(tuner_file=path), tuned)
    for other in ({"threads": 2}, {"threads": 1, "fast_math": True}):
        with pytest.warns(RuntimeWarning, match="another device"):
            gl.Context(tuner_file=path, **other)


HEAD = b'{"format": "gradloom tuner 1", "devices": '
DAMAGED = [
    b"",
    b"GGUF\x03\0\0\0",
    b"{\xff\xfe\x00",
    b"[{}]",
    b'{"a":' * 100_000,
    HEAD + b'{"cpu": {"matmul',
    HEAD + b"[]}",
    HEAD + b'{"cpu": {"matmul": 3}}}',
    HEAD + b'{"cpu": {"matmul": {"choice": {"kc": [1]}}}}}',
    b'{"format": "gradloom tuner 2", "devices": {}}',
]


def product(**tuning):
    ctx = gl.Context(threads=1, **tuning)
    a, b = (ctx.input(shape) for shape in [(40, 300), (300, 50)])
    return ctx.graph(a @ b).run({x: np.random.default_rng(0).random(x.shape, "f") for x in (a, b)})


@pytest.mark.parametrize("content", DAMAGED, ids=range(len(DAMAGED)))
def test_a_damaged_file_is_ignored_and_never_lost(rigged, path, content):
    path.write_bytes(content)
    with pytest.warns(RuntimeWarning, match="tuner.json: it is ignored"):
        assert np.array_equal(product(tuner_file=path), product())
    assert path.read_bytes() == content
    with pytest.warns(RuntimeWarning, match="it is ignored"):
        tuned = product(tune="rapid", tuner_file=path)
    assert np.array_equal(product(tuner_file=path), tuned)
    assert not content or path.with_name("tuner.json.damaged").read_bytes() == content


@pytest.mark.parametrize("choice", [{"kc": 0}, {"kc": 257}, {"kc": "deep"}, {"colour": 1}, {"nr": 4000, "kc": 64}])
def test_an_entry_that_is_no_candidate_is_ignored(rigged, path, choice):
    product(tune="rapid", tuner_file=path)
    content = json.loads(path.read_text())
    [entry] = next(iter(content["devices"].values())).values()
    entry["choice"] = choice
    path.write_text(json.dumps(content))
    with pytest.warns(RuntimeWarning, match="not among the candidates"):
        assert np.array_equal(product(tuner_file=path), product())
    with pytest.warns(RuntimeWarning, match="not among the candidates"):
        product(tune="rapid", tuner_file=path)
    product(tuner_file=path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_still_applies(rigged, path, encoding):
    tuned = product(tune="rapid", tuner_file=path)
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert np.array_equal(product(tuner_file=path), tuned)


def test_ctrl_c_keeps_the_winners_and_the_graph(rigged, path, monkeypatch):
    ctx = gl.Context(threads=1, tune="rapid", tuner_file=path)
    arrays = [np.random.default_rng(size).random((size, size), "f") for size in (48, 56, 64)]
    inputs = [ctx.input(array.shape) for array in arrays]
    graph, feeds, real = (
        ctx.graph(*(x @ x for x in inputs)),
        dict(zip(inputs, arrays, strict=True)),
        search.Search._round,
    )

    def interrupted(*arguments):
        if path.exists() and len(entries(path)) == 2:
            signal.raise_signal(signal.SIGINT)
        return real(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(search.Search, "_round", interrupted)
        graph.run(feeds)
    before = entries(path)
    for result, array in zip(graph.run(feeds), arrays, strict=True):
        np.testing.assert_allclose(result, array @ array, rtol=1e-5)
    assert len(before) == 2 and len(entries(path)) == 3 and before.items() < entries(path).items()


def test_a_failed_write_leaves_the_old_file(rigged, path, monkeypatch):
    product(tune="rapid", tuner_file=path)
    saved = path.read_bytes()

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.warns(RuntimeWarning, match="cannot be saved: No space") as caught:
        trained(tune="rapid", tuner_file=path)
    assert len(caught) == 1 and path.read_bytes() == saved and os.listdir(path.parent) == [path.name]


def test_contexts_that_share_a_file_keep_each_others_entries(rigged, path):
    contexts = [gl.Context(threads=1, tune="rapid", tuner_file=path) for _ in range(2)]
    for ctx, size in zip(contexts, (48, 64), strict=True):
        x = ctx.input((size, size))
        ctx.graph(x @ x).run({x: np.ones(x.shape)})
    assert len(entries(path)) == 2


def test_tiny_and_empty_products_are_not_timed(path):
    ctx = gl.Context(tune="normal", tuner_file=path)
    for m, k, n in [(3, 4, 5), (0, 4, 5), (3, 0, 5), (3, 4, 0)]:
        x = ctx.input((m, k))
        assert np.array_equal(ctx.graph(x @ ctx.param(np.ones((k, n)))).run({x: np.ones((m, k))}), np.full((m, n), k))
    assert not path.exists()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_bad_arguments(backend, path):
    for mode in ("fast", True, "", ["rapid"]):
        with pytest.raises(ValueError, match="tune must be 'rapid', 'normal', 'exhaustive' or None"):
            gl.Context(backend, tune=mode)
    with pytest.raises(TypeError, match="tuner_file must be a path"):
        gl.Context(backend, tuner_file=3)
    with pytest.raises(IsADirectoryError):
        gl.Context(backend, tune="rapid", tuner_file=path.parent)
    with pytest.raises(FileNotFoundError, match="folder"):
        gl.Context(backend, tune="rapid", tuner_file=path / "inside")
    with warnings.catch_warnings(record=True, action="always") as caught:
        gl.Context(backend, tuner_file=path)
    assert len(caught) == (backend == "cpu")


@pytest.mark.parametrize(
    ("flags", "mode"),
    [
        ([], None),
        (["--enable-tuner"], "normal"),
        (["--enable-tuner", "--tuner-mode=Rapid"], "rapid"),
        (["--tuner-mode", "rapid"], None),
    ],
)
def test_the_examples_flags_mean_what_arms_do(flags, mode, path, monkeypatch):
    def opened(*arguments):
        assert arguments[4:] == (mode, path)
        raise LookupError

    monkeypatch.setattr(gl, "Context", opened)
    with pytest.raises(LookupError):
        classify.main(["--random-weights", "--tuner-file", str(path), *flags])


def test_every_example_takes_the_flags_and_protects_its_other_files(capsys, path):
    for example in (train, evaluate, cifar10, char_rnn, classify):
        with pytest.raises(SystemExit):
            example.main(["--help"])
        assert {"--enable-tuner", "--tuner-mode", "--tuner-file"} <= set(capsys.readouterr().out.split())
    arguments = "--random-weights", "--labels", path, "--enable-tuner", "--tuner-file", path
    assert "two different things" in refusal(capsys, classify.main, *arguments)

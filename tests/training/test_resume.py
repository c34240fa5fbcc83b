import json
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import gradloom as gl
import numpy as np
import pytest
from gradloom.training import _fit
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support import FIXTURES, training_runs
from support.training_runs import STEPS_PER_EPOCH, After, Lazy, assert_same_bits, samples, train

# `train(checkpoint=..., steps=7)` as format version 1 wrote it. It must stay readable, so never write it again.
VERSION_1 = FIXTURES / "checkpoint-v1.safetensors"


@pytest.fixture(scope="module")
def unbroken():
    return train()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.ckpt"


@pytest.fixture
def ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda *ignored: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, before)


def place(path):
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["place"])


def timeless(history):
    return [replace(epoch, seconds=0) for epoch in history]


@pytest.mark.parametrize("step", [1, 4, STEPS_PER_EPOCH, 7, 15])
def test_ctrl_c_saves_and_the_run_resumes_to_the_same_bits(unbroken, path, ctrl_c, step):
    with pytest.raises(KeyboardInterrupt):
        train(checkpoint=path, callbacks=[After(step, ctrl_c)])
    assert place(path)["step"] == step and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    state, history = train(checkpoint=path, resume=True)
    assert_same_bits(state, unbroken[0])
    assert timeless(history) == timeless(unbroken[1])


def test_a_checkpoint_with_another_identity_is_refused(unbroken, path):
    train(checkpoint=path, steps=7, identity={"sizes": (1, 2)})
    for other in ({"sizes": (1, 3)}, None):
        with pytest.raises(ValueError, match=r"another run: its sizes is \[1, 2\], not"):
            train(checkpoint=path, resume=True, identity=other)
    assert_same_bits(train(checkpoint=path, resume=True, identity={"sizes": (1, 2)})[0], unbroken[0])


def test_ctrl_c_without_a_checkpoint_stops_at_once(ctrl_c):
    with pytest.raises(KeyboardInterrupt):
        train(callbacks=[After(2, ctrl_c), After(3, lambda progress: pytest.fail("another step ran"))])


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize("physical", [8, 16])
def test_a_run_in_instalments_is_the_same(path, resident, physical):
    def run(**options):
        return train(resident=resident, physical_batch_size=physical, optimizer=gl.optim.SGD(1, 0.9), **options)

    for steps in (3, 3, 5, 11, None, None):
        state, history = run(checkpoint=path, resume=True, steps=steps)
        assert history[-1].step == (steps or 15)
    assert_same_bits(state, run()[0])
    assert len(history) == 3


@pytest.mark.parametrize(
    ("fault", "status", "saved_step"),
    [
        ("SIGKILL", -signal.SIGKILL, 6),
        ("kill while saving", -signal.SIGKILL, 6),
        ("no space", 1, 6),
        ("SIGTERM", -signal.SIGTERM, 7),
    ],
)
def test_a_process_that_dies_resumes_to_the_same_bits(unbroken, path, fault, status, saved_step):
    options = json.dumps({"checkpoint": str(path), "checkpoint_every": 2, "fault": [fault, 7, 0]})
    command = [sys.executable, training_runs.__file__, path.parent, options]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == status, result.stderr
    assert place(path)["step"] == saved_step
    assert (f"saved step 7 to {path}" in result.stderr) == (fault == "SIGTERM")
    if fault == "no space":
        assert "cannot save the checkpoint" in result.stderr and list(path.parent.iterdir()) == [path]
    assert_same_bits(train(checkpoint=path, resume=True)[0], unbroken[0])


@pytest.mark.parametrize("kind", ["map-style", "iterable"])
def test_loaded_and_augmented_data_resumes_to_the_same_bits(path, ctrl_c, kind):
    options = {"kind": kind, "metrics": {"top": lambda output, y: output.max(1)}}
    for step in (1, 5, 7):
        with pytest.raises(KeyboardInterrupt):
            train(checkpoint=path, resume=True, callbacks=[After(step, ctrl_c)], **options)
    state, history = train(checkpoint=path, resume=True, **options)
    expected, expected_history = train(workers=0, **options)
    assert_same_bits(state, expected)
    assert timeless(history) == timeless(expected_history)


def test_other_samples_are_refused_and_random_ones_are_not(path):
    class Noisy(Lazy):
        def __getitem__(self, index):
            return np.random.rand(6), 0

    options = {"checkpoint": path, "resume": True, "steps": 1}
    train(kind="map-style", **options)
    with pytest.raises(ValueError, match="not those of this data set"):
        train(dataset=Lazy([(np.ones(6), 0)] * 90), **options)
    with pytest.raises(ValueError, match="kind of data"):
        train(kind="iterable", **options)
    assert train(dataset=Noisy(range(90)), **options)[1][-1].step == 1


def test_a_loader_that_dies_of_ctrl_c_does_not_prevent_the_save(path, ctrl_c):
    def batches():
        yield from [(np.ones((4, 6)), np.zeros(4, int))] * 2
        ctrl_c()
        raise RuntimeError("a worker has ended")

    with pytest.raises(KeyboardInterrupt):
        train(dataset=batches, validation=None, workers=0, checkpoint=path)
    assert place(path)["step"] == 2


def test_a_long_epoch_is_saved_by_the_clock(path, monkeypatch):
    monkeypatch.setattr(_fit, "SECONDS_PER_CHECKPOINT", -1)
    seen = []
    train(checkpoint=path, callbacks=[After(4, lambda progress: seen.append(place(path)["step"]))])
    assert seen == [3]


def test_a_version_1_checkpoint_still_resumes(unbroken, path):
    shutil.copy(VERSION_1, path)
    state, history = train(checkpoint=path, resume=True, callbacks=[After(7, lambda _: pytest.fail("it began anew"))])
    assert [epoch.step for epoch in history] == [5, 10, 15]
    for name, expected in unbroken[0].items():
        np.testing.assert_allclose(state[name], expected, atol=1e-4)


def test_a_rate_from_a_callback_is_kept_unless_the_caller_gives_another(path):
    optimizer = gl.optim.AdamW(0.1)
    options = {"checkpoint": path, "resume": True, "schedule": None, "epochs": 1}
    train(optimizer=optimizer, callbacks=[lambda progress: setattr(optimizer, "lr", 0.05)], **options)
    for given, expected in ((0.1, 0.05), (0.3, 0.3)):
        resumed = gl.optim.AdamW(given)
        train(optimizer=resumed, **options)
        assert resumed.lr == expected


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_unnamed_half_precision_parameters_resume(path, dtype):
    def run(**options):
        ctx = gl.Context()
        params = [ctx.param(np.zeros(shape), dtype) for shape in ((3, 6), (3,))]
        gl.fit(ctx, lambda x: gl.linear(x.astype(dtype), *params), samples(), gl.optim.AdamW(0.1), **options)
        return dict(enumerate(map(np.asarray, params)))

    run(checkpoint=path, steps=2)
    assert_same_bits(run(checkpoint=path, resume=True, steps=4), run(steps=4))


def test_nan_weights_never_replace_a_checkpoint(path):
    ctx = gl.Context()
    w = ctx.param(1.0)
    options = {"batch_size": 1, "shuffle": False, "checkpoint": path, "checkpoint_every": 1, "loss": gl.mean}
    with pytest.raises(FloatingPointError, match="holds NaN after step 2"):
        gl.fit(ctx, lambda x: (x - 1) ** w, gl.Dataset([1.0, 0.0, 1.0]), gl.optim.SGD(0.1), **options)
    assert place(path)["step"] == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"hidden": 9}, "has the shape"),
        ({"batch_size": 8}, "batch size is 16, not 8"),
        ({"seed": 2}, "seed is 1, not 2"),
        ({"validation": 0.4}, "number of samples"),
        ({"optimizer": gl.optim.SGD(0.1)}, "optimizer is AdamW, not SGD"),
    ],
)
def test_another_runs_checkpoint_is_refused(path, options, cause):
    shutil.copy(VERSION_1, path)
    with pytest.raises(ValueError, match=f"run.ckpt: .*{cause}"):
        train(checkpoint=path, resume=True, **options)
    assert path.read_bytes() == VERSION_1.read_bytes()


def test_a_bad_checkpoint_is_refused(path):
    whole, tensors = VERSION_1.read_bytes(), load_file(VERSION_1)
    for write, cause in [
        (lambda: path.write_bytes(whole[:-10]), "damaged"),
        (lambda: path.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1])), "checksum"),
        (lambda: path.write_bytes(b""), "not a checkpoint"),
        (lambda: save_file(tensors, path), "no training state"),
        (lambda: save_file(tensors, path, {"format": "gradloom-checkpoint", "format_version": "3"}), "version 3"),
    ]:
        write()
        with pytest.raises(ValueError, match=f"run.ckpt: .*{cause}"):
            train(checkpoint=path, resume=True)


def test_an_unwritable_checkpoint_is_found_before_training(path):
    with pytest.raises(FileNotFoundError, match="cannot save the checkpoint"):
        train(checkpoint=path / "below", callbacks=[After(1, lambda progress: pytest.fail("a step ran"))])


def test_a_checkpoint_gives_its_weights_without_resuming(tmp_path):
    ctx = gl.Context()
    trained, fresh = (
        gl.nn.Sequential(gl.nn.Linear(ctx, 3, 4), gl.nn.BatchNorm1d(ctx, 4), gl.nn.Linear(ctx, 4, 2)) for _ in range(2)
    )
    data = gl.Dataset(np.random.default_rng(0).normal(size=(64, 3)), np.arange(64) % 2)
    gl.fit(ctx, trained, data, gl.optim.AdamW(), checkpoint=tmp_path / "run.ckpt")
    fresh.load_state_dict(gl.training.load_weights(tmp_path / "run.ckpt"))
    np.testing.assert_equal(fresh.state_dict(), trained.state_dict())
    with pytest.raises(ValueError, match="load_weights"):
        fresh.load_state_dict(gl.load((tmp_path / "run.ckpt").rename(tmp_path / "run.safetensors")))


class Irregular(gl.nn.Module):
    """Has every kind of tensor whose name is not its path."""

    def __init__(self, ctx):
        old = gl.nn.Sequential(gl.nn.Linear(ctx, 6, 6), gl.nn.Linear(ctx, 6, 6))
        self.swapped, self.appended = gl.nn.Sequential(old[1], old[0]), gl.nn.ModuleList()
        for layer in (gl.nn.BatchNorm1d(ctx, 6), gl.nn.Linear(ctx, 6, 6).freeze(), gl.nn.Linear(ctx, 6, 6)):
            self.appended.append(layer)
        self.appended[2].weight = old[0].weight
        self.named, self.unused = ctx.param(np.eye(3, 6), name="output"), gl.nn.Linear(ctx, 6, 2)

    def forward(self, x):
        x = self.swapped(x)
        for layer in self.appended:
            x = gl.tanh(layer(x))
        return gl.linear(x, self.named)


WRAPPINGS = {
    "module": lambda model: model,
    "method": lambda model: model.forward,
    "function": lambda model: lambda x: model(x),
}


def train_irregular(wrapping="module", change=lambda model: None, has_temperature=True, **options):
    ctx = gl.Context("reference")
    model, temperature = Irregular(ctx), ctx.param(1.0, name="named")
    options["loss"] = (lambda output, y: gl.cross_entropy(output * temperature, y)) if has_temperature else None
    options["callbacks"] = [After(1, lambda _: change(model))]
    gl.fit(ctx, WRAPPINGS[wrapping](model), samples(), gl.optim.AdamW(0.1), batch_size=41, **options)
    return model.state_dict() | ({"temperature": temperature.numpy()} if has_temperature else {})


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_a_checkpoint_is_keyed_by_path(path, wrapping):
    has_temperature = wrapping == "module"
    state = train_irregular(wrapping, has_temperature=has_temperature, checkpoint=path, steps=2)
    fresh = Irregular(gl.Context(seed=5))
    fresh.load_state_dict(gl.training.load_weights(path))
    assert_same_bits(fresh.state_dict(), {name: state[name] for name in state if name != "temperature"})
    assert ("extra/named" in load_file(path)) == has_temperature


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_what_a_callback_froze_stays_frozen_after_a_resume(path, wrapping):
    def change(model):
        model.swapped[0].freeze()
        model.appended[1].unfreeze()
        model.appended[0].eval()

    train_irregular(wrapping, change, checkpoint=path, steps=2)
    train_irregular(wrapping, change, checkpoint=path, resume=True, steps=3)
    resumed = train_irregular(wrapping, change, checkpoint=path, resume=True, steps=5)
    assert_same_bits(resumed, train_irregular(wrapping, change, steps=5))


def test_a_version_1_checkpoint_of_an_irregular_model_resumes_to_the_same_bits(path):
    # `train_irregular(checkpoint=..., steps=2)`, as release 0.1.0 wrote it.
    shutil.copy(VERSION_1.with_name("checkpoint-v1-irregular.safetensors"), path)
    assert_same_bits(train_irregular(checkpoint=path, resume=True, steps=5), train_irregular(steps=5))


def test_untied_weights_do_not_resume_as_tied_ones(path):
    ctx = gl.Context()
    model = gl.nn.Sequential(gl.nn.Linear(ctx, 6, 6), gl.nn.Linear(ctx, 6, 6))
    gl.fit(ctx, model, samples(), gl.optim.SGD(0.1), checkpoint=path)
    model[1].weight = model[0].weight
    with pytest.raises(ValueError, match="the model ties them"):
        gl.fit(ctx, model, samples(), gl.optim.SGD(0.1), checkpoint=path, resume=True)

import json
import os
from pathlib import Path

import gradloom as gl
import numpy as np
import pytest
from gradloom import _launch
from gradloom.training import _accumulation
from gradloom.training._world import World
from gradloom_examples.mnist import digits
from gradloom_examples.mnist.train import main as mnist_train
from support import training_runs
from support.mpi import mpiexec
from support.training_runs import assert_same_bits


def small_run(folder, ranks, **options):
    result = mpiexec(ranks, training_runs.__file__, folder, json.dumps(options))
    return result, [dict(np.load(path)) for path in sorted(folder.glob("rank*.npz"))]


@pytest.mark.parametrize("architecture", ["mnist-fc", "mnist-cnn"])
def test_two_and_three_ranks_give_one_processs_weights(tmp_path, capsys, architecture):
    # The 101 training images make batches of 50, 50 and 1: shares are uneven, and some are empty.
    for name, array in digits.sample("train")._asdict().items():
        header = bytes([0, 0, 8, array.ndim]) + np.array([111, *array.shape[1:]], ">u4").tobytes()
        (tmp_path / name).write_bytes(header + array[:111].tobytes())

    def arguments(ranks):
        files = [str(tmp_path / name) for name in (f"{ranks}.gguf", "images", "labels")]
        return [architecture, *files, "--epochs=1", "--batch-size=50", "--physical-batch-size=12", "--val-split=0.1"]

    def numbers(output):
        [line] = [line for line in output.splitlines() if line.startswith("epoch")]
        return [float(field.split("=")[1].split("+-")[0]) for field in line.split() if "=" in field]

    mnist_train(arguments(1))
    alone, expected = capsys.readouterr().out, gl.load(tmp_path / "1.gguf")
    for ranks in (2, 3):
        result = mpiexec(ranks, "-m", "gradloom_examples.mnist.train", *arguments(ranks))
        assert result.returncode == 0, result.stderr
        assert len(result.stdout.splitlines()) == len(alone.splitlines())
        assert numbers(result.stdout) == pytest.approx(numbers(alone), abs=1e-4)
        # AdamW divides by a gradient's size, so it magnifies rounding in the few that are near zero. A step is 1e-3.
        for name, weights in gl.load(tmp_path / f"{ranks}.gguf").items():
            errors = np.abs(weights - expected[name])
            assert errors.mean() < 1e-7 and errors.max() < 1e-4, name


def test_ranks_keep_the_same_average_of_the_weights(tmp_path):
    result, states = small_run(tmp_path, 2, averaged=True, epochs=1)
    assert result.returncode == 0, result.stderr
    assert_same_bits(*states)
    assert not np.allclose(states[0]["0.weight"], training_runs.train(averaged=True, steps=0)[0]["0.weight"])


@pytest.mark.parametrize("resident", [False, True])
def test_a_signal_to_one_rank_saves_and_all_resume_to_the_same_bits(tmp_path, resident):
    options = {"checkpoint": str(tmp_path / "run.ckpt"), "resume": True, "resident": resident, "epochs": 2}
    result, states = small_run(tmp_path, 2, fault=["SIGTERM", 2, 1], **options)
    assert result.returncode != 0 and not states and (tmp_path / "run.ckpt").exists()
    result, resumed = small_run(tmp_path, 2, **options)
    assert result.returncode == 0, result.stderr
    _, unbroken = small_run(tmp_path, 2, resident=resident, epochs=2)
    for state in (*resumed, unbroken[1]):
        assert_same_bits(state, unbroken[0])


@pytest.mark.parametrize("fault", ["raise", "SIGKILL"])
def test_a_failing_rank_ends_the_job(tmp_path, fault):
    result, states = small_run(tmp_path, 2, fault=[fault, 3, 1])
    assert result.returncode != 0 and not states
    assert fault == "SIGKILL" or "this rank failed" in result.stderr


def test_a_command_reports_bad_input_once(tmp_path):
    missing = tmp_path / "missing"
    result = mpiexec(2, "-m", "gradloom_examples.mnist.train", "mnist-fc", tmp_path / "m.gguf", missing, tmp_path / "y")
    assert result.returncode != 0 and "Traceback" not in result.stderr
    assert f"{missing}: No such file" in result.stderr


def test_ranks_start_from_one_model_with_their_own_dropout_and_cores():
    program = """if True:
        import numpy as np, gradloom as gl
        ctx = gl.Context(seed=gl.training.rank())
        w = ctx.param(np.full(64, 100.0 * gl.training.rank()))
        gl.fit(ctx, lambda x: gl.dropout(x * w).sum(1), gl.Dataset(np.ones((2, 64))), gl.optim.SGD(1), loss=gl.mean)
        assert set(w.numpy()) == {0, -1, -2}, w.numpy()
        print(ctx.threads)
    """
    result = mpiexec(2, "-c", program)
    assert result.returncode == 0, result.stderr
    assert "".join(result.stdout.split()) == 2 * str(max(gl.Context().threads // 2, 1))


@pytest.mark.parametrize(("own", "launchers", "expected"), [(16, 16, 4), (4, 16, 4), (8, 16, 4), (1, 16, 1), (2, 2, 1)])
def test_four_ranks_divide_their_hosts_cores(monkeypatch, own, launchers, expected):
    monkeypatch.setenv("MPI_LOCALNRANKS", "4")
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(launchers if process else own))
    assert _launch.share_of_cores(own) == expected


def test_open_mpis_binding_to_one_core_is_reported(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_LOCAL_SIZE", "2")
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(16 if process else 1))
    with pytest.warns(RuntimeWarning, match="1 of the 8 CPUs.*--bind-to none"):
        assert _launch.share_of_cores(1) == 1


def test_ranks_share_weighted_losses_and_follow_a_freeze():
    program = """if True:
        import numpy as np, gradloom as gl
        x, y = np.random.default_rng(0).normal(size=(13, 4)), np.arange(13) ** 2 % 3

        def loss(output, target):
            return gl.cross_entropy(output, target, [1.0, 5.0, 0.5], ignore_index=2) + (output**2).sum() / 50

        def run(**options):
            ctx = gl.Context(threads=1)
            model = gl.nn.Sequential(gl.nn.Linear(ctx, 4, 4), gl.nn.Linear(ctx, 4, 3))
            options |= {"epochs": 2, "batch_size": 6, "loss": loss, "callbacks": [lambda _: model[0].freeze()]}
            last = gl.fit(ctx, model, gl.Dataset(x, y), gl.optim.SGD(0.3), **options).train
            return np.concatenate([[last.loss, last.accuracy], *(p.numpy().ravel() for p in model.parameters())])

        for resident in (False, True):
            np.testing.assert_allclose(run(resident=resident, physical_batch_size=2), run(distributed=False), atol=1e-5)
    """
    result = mpiexec(2, "-c", program)
    assert result.returncode == 0, result.stderr


def test_ranks_read_only_their_share_join_their_iterables_and_resume(tmp_path):
    program = """if True:
        import sys, numpy as np, gradloom as gl
        sys.path.insert(0, sys.argv[1])
        from training_runs import Lazy, assert_same_bits, train
        rank, rng = gl.training.rank(), np.random.default_rng(0)
        samples = [(rng.normal(size=(size, 4)), rng.integers(3, size=size)) for size in rng.integers(1, 9, 13)]
        collate = gl.data.pad_to_buckets([2, 4, 8], {0: 0, 1: -100})

        def run(data, **options):
            ctx = gl.Context(threads=1)
            model, metrics = gl.nn.Linear(ctx, 4, 3), {"count": gl.training.Metric(lambda _, y: (y >= 0).sum(), float)}
            last = gl.fit(ctx, model, data, gl.optim.SGD(0.3), epochs=2, batch_size=4, metrics=metrics, **options).train
            return [last.loss, last.accuracy, last.samples, last.custom["count"], *model.weight.numpy().ravel()]

        options = {"collate": collate, "augment": lambda sample, rng: (sample[0] + rng.random(), sample[1])}
        shared, alone = run(data := Lazy(samples), **options), run(Lazy(samples), **options, distributed=False)
        np.testing.assert_allclose(shared, alone, atol=1e-5)
        assert len(data.reads) == [14, 12][rank], data.reads

        own = [collate(samples[start:stop]) for start, stop in [[(0, 1), (4, 7), (8, 12)], [(1, 4), (7, 8)]][rank]]
        joined = [collate(samples[start : start + 4]) for start in (0, 4, 8)]
        np.testing.assert_allclose(run(own), run(joined, distributed=False), atol=1e-5)

        for kind in ("map-style", "iterable"):
            options = {"kind": kind, "epochs": 2, "checkpoint": sys.argv[2] + kind, "resume": True}
            train(steps=4, **options)
            assert_same_bits(train(**options)[0], train(kind=kind, epochs=2)[0])
    """
    result = mpiexec(2, "-c", program, Path(training_runs.__file__).parent, tmp_path / "run")
    assert result.returncode == 0, result.stderr


def test_tensors_travel_in_flat_buckets(monkeypatch):
    class Twins(World):
        def sum_in_place(self, array):
            messages.append(array.shape)
            return 2 * array

    messages = []
    monkeypatch.setattr(_accumulation, "BUCKET_ELEMENTS", 10)
    ctx, random = gl.Context(), np.random.default_rng(0)
    arrays = [random.random(shape, np.float32) for shape in [(2, 3), (), (3,), (5, 5), (2,), (4,)]]
    params, statistic, twins = [ctx.param(0 * array) for array in arrays[:-1]], ctx.state(arrays[-1]), Twins()
    twins.size = 2
    accumulation = _accumulation.Accumulation(ctx, twins, gl.optim.SGD(1), params, [statistic])
    for param, array in zip(params, arrays, strict=False):
        param.grad.set(array)
    accumulation.step(0.5)
    assert messages == [(10,), (25,), (6,)]
    for leaf, array in zip([*params, statistic], arrays, strict=True):
        np.testing.assert_array_equal(leaf.numpy(), array if leaf is statistic else -2 * array)

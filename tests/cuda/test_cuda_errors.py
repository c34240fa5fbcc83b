"""What goes wrong, and what the user is told."""

import contextlib
import subprocess
import sys

import gradloom as gl
import numpy as np
import pytest
from support.op_cases.harness import assert_close


def test_a_bad_label_raises_at_the_next_read_and_stops_updates(gpu):
    ctx = gl.Context("cuda")
    weight, labels = ctx.param(np.zeros((2, 3))), ctx.input(2, "int64")
    loss = gl.cross_entropy(weight, labels)
    update = ctx.graph(loss).backward(loss).optimize(gl.optim.SGD(1))
    for _ in range(2):
        update.run({labels: [0, 1]})
    before = weight.numpy()
    update.compute({labels: [0, 3]})
    update.compute({labels: [0, 1]})
    with pytest.raises(IndexError, match="cross_entropy: label 3 is out of range for 3 classes"):
        weight.numpy()
    np.testing.assert_array_equal(weight.numpy(), before)
    update.run({labels: [0, 1]})
    assert (weight.numpy() != before).all()


@pytest.mark.parametrize("index", [4, -5, 2**40])
@pytest.mark.parametrize("op", ["gather", "scatter_add"])
def test_a_bad_index_raises(gpu, op, index):
    ctx = gl.Context("cuda")
    x, indices = ctx.state(np.arange(4.0)), ctx.state([1, index])
    with pytest.raises(IndexError, match=f"{op}: index {index} is out of range for an axis of size 4"):
        (gl.take(x, indices, axis=0) if op == "gather" else gl.scatter_add(x, indices, x[:2], axis=0)).numpy()


def test_a_bad_constant_index_raises_on_every_run(gpu):
    ctx = gl.Context("cuda")
    graph = ctx.graph(gl.take(ctx.constant([1.0, 2.0]), ctx.constant([2]), axis=0) + ctx.random(1))
    for _ in range(2):
        with pytest.raises(IndexError):
            graph.run()


def test_a_numpy_op_is_refused(gpu):
    ctx = gl.Context("cuda")
    with pytest.raises(NotImplementedError, match="numpy_op"):
        gl.numpy_op(lambda x: np.cbrt(x))(ctx.state([8.0])).numpy()


def test_running_out_of_memory_leaves_the_context_usable(gpu):
    ctx = gl.Context("cuda")
    with pytest.raises(MemoryError, match=f"{2**42} bytes"):
        ctx.input((2**20, 2**20))
    assert (ctx.state([1.0]) + 1).item() == 2


def test_no_such_device(gpu):
    assert "cuda" in gl.backends()
    with pytest.raises(ValueError, match="there is no cuda:99"):
        gl.Context("cuda:99")


def test_large_transfers_wrap_around_the_staging_memory(gpu):
    data = np.arange(11_000_000, dtype=np.int32)
    np.testing.assert_array_equal(gl.Context("cuda").state(data).numpy(), data)


@pytest.mark.parametrize(
    ("setup", "advice"),
    [
        ("sys.modules['cupy'] = None", "pip install 'gradloom[cuda13]'"),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = ''", "nvidia-smi"),
    ],
    ids=["no CuPy", "no GPU"],
)
def test_a_machine_that_cannot_is_told_what_to_do(setup, advice):
    pytest.importorskip("cupy")
    program = f"import os, sys; {setup}; import gradloom as gl; print(gl.backends()); gl.Context('cuda')"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "['cpu', 'reference']\n"
    assert result.stderr.splitlines()[-1].startswith("RuntimeError") and advice in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(("major", "advice"), [(12, "a newer"), (6, "an older")])
def test_a_gpu_that_nvrtc_does_not_know(emulated_gpu, monkeypatch, major, advice):
    from gradloom._cuda.driver import CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
    from support.emulator import ATTRIBUTES

    monkeypatch.setitem(ATTRIBUTES, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, major)
    with pytest.raises(RuntimeError, match=f"sm_{major}0 GPU, which NVRTC 13.0 does not know: install {advice} NVRTC"):
        gl.Context("cuda")


def test_the_second_gpu_opens_nothing_on_the_first(emulated_gpu):
    emulated_gpu.count = 2
    x = gl.Context("cuda:1").state([1.0])
    assert (x + 1).item() == 2 and emulated_gpu.opened == {1}
    emulated_gpu.selection.device = 0  # As another library would.
    assert (x + 1).item() == 2 and emulated_gpu.selection.device == 0


def test_a_bad_label_among_queued_replays_changes_no_leaf(gpu):
    """The steps queued behind it are skipped too, so training goes on as if none of them had been asked for."""

    def train(backend, *rounds):
        ctx = gl.Context(backend)
        model, labels = gl.nn.Sequential(gl.nn.Linear(ctx, 2, 3), gl.nn.BatchNorm1d(ctx, 3)), ctx.input(4, "int64")
        loss = gl.cross_entropy(model(ctx.random((4, 2)) + np.eye(4, 2, dtype="f")), labels)
        update = ctx.graph().backward(loss).optimize(gl.optim.SGD(0.1, 0.9))
        for first_labels in rounds:
            for first in first_labels:
                update.compute({labels: [first, 1, 2, 0]})
            with pytest.raises(IndexError) if 3 in first_labels else contextlib.nullcontext():
                model[0].weight.numpy()
        return np.concatenate([np.ravel(leaf) for leaf in model.state_dict().values()], dtype="f")

    assert_close(train("cuda", [0, 1], [2, 3, 0], [1]), train("reference", [0, 1, 2, 1]))

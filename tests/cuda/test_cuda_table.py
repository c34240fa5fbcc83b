"""The table of kernels: adding to it, and what happens to an op that it lacks."""

from types import SimpleNamespace

import gradloom as gl
import numpy as np
import pytest
import torch
from gradloom._core import Operand
from gradloom._cuda import lower
from gradloom._cuda.jobs import Lowering
from gradloom._cuda.schedule import Launch
from support.op_cases.harness import assert_close

DECOMPOSED = ("softmax", "log_softmax", "standardize", "rms_norm", "label_loss")


def test_an_op_without_a_kernel_runs_as_its_decomposition(gpu, is_real, monkeypatch):
    for op in DECOMPOSED:
        monkeypatch.delitem(lower.KERNELS, op)
    data, labels = np.random.default_rng(0).normal(size=(3, 5)).astype("f"), np.array([4, -100, 0])

    def results(library, x, labels, **axis):
        normed = library.layer_norm(x, (5,))
        return [library.softmax(x, **axis), library.log_softmax(x, **axis), normed, library.cross_entropy(x, labels)]

    ctx = gl.Context("cuda")
    fed = ctx.input(3, "int64")
    graph = ctx.graph(*results(gl, ctx.state(data), fed, axis=1))
    wanted = results(torch.nn.functional, torch.tensor(data), torch.tensor(labels), dim=1)
    for ours, theirs in zip(graph.run({fed: labels}), wanted, strict=True):
        assert_close(ours, theirs.numpy())
    with pytest.raises(IndexError, match="5 is out of range"):
        graph.run({fed: [0, 5, 0]})
    assert is_real or not any(op in kernel.name for kernel in gpu.kernels for op in DECOMPOSED)


def test_an_op_with_neither_is_named(gpu, monkeypatch):
    monkeypatch.delitem(lower.KERNELS, "argsort")
    with pytest.raises(NotImplementedError, match="argsort has neither a kernel nor a decomposition on the cuda"):
        gl.argsort(gl.Context("cuda").state([2.0, 1.0])).numpy()


def test_a_kernel_can_be_one_entry(gpu, monkeypatch):
    source = """
        double total = 0;
        for (Index i = at / columns * columns; i <= at; ++i) total += in0[i];
        out0[at] = total;
    """
    kernel = lower.per_element(source, lambda step: {"columns": step.inputs[0].shape[-1]})
    monkeypatch.setitem(lower.KERNELS, "cumulative_sum", kernel)
    data = np.arange(600, dtype="f").reshape(20, 30)
    np.testing.assert_array_equal(gl.cumulative_sum(gl.Context("cuda").state(data), axis=1).numpy(), data.cumsum(1))


def test_a_kernel_gets_every_output_and_every_type_of_attribute(gpu):
    device = gl.Context("cuda")._device
    step = SimpleNamespace(
        op="test",
        inputs=[],
        outputs=[Operand(0, 0, "float32", [2]), Operand(1, 0, "int64", [2])],
        attrs={"flag": True, "large": -(2**40), "real": -np.inf, "sizes": [3, 7], "none": [], "Narrow": "uint8"},
    )
    source = "out0[at] = at ? real() : flag; out1[at] = large + sizes(at) + Narrow(257);"
    jobs = lower.per_element(source)(step, Lowering(device.driver.hardware, False))
    arrays = np.zeros(2, "float32"), np.zeros(2, "int64")
    buffers = [device.allocate(array.nbytes) for array in arrays]
    device.driver.launch([Launch(jobs)], [buffer.address for buffer in buffers])
    for array, buffer in zip(arrays, buffers, strict=True):
        buffer.read(0, array.ctypes.data, array.nbytes)
    assert [array.tolist() for array in arrays] == [[1, -np.inf], [4 - 2**40, 8 - 2**40]]

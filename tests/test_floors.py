"""What sets the lowest versions of the dependencies. `make test-floors` runs it on those versions."""

import gradloom as gl
import numpy as np
import pytest


def test_numpy_writes_to_a_parameter_through_dlpack():
    weight = gl.Context().param([1.0, 2.0])
    np.from_dlpack(weight)[0] = 5
    assert weight.numpy().tolist() == [5, 2]


def test_a_leaf_over_numpys_memory_trains():
    ctx, array = gl.Context(), np.float32([1, 2])
    loss = gl.sum(gl.from_dlpack(ctx, array, trainable=True, copy=False))
    ctx.graph(loss).backward(loss).optimize(gl.optim.SGD(1)).run()
    assert array.tolist() == [0, 1]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_goes_through_onnx(tmp_path, dtype):
    ctx = gl.Context()
    x = ctx.input((2,), dtype, "x")
    gl.onnx.save(tmp_path / "model.onnx", ctx.graph(x * ctx.param([1.5, -2], dtype, "w")), any_batch=False)
    result = gl.onnx.load(ctx, tmp_path / "model.onnx")(ctx.constant([2, 3], dtype))
    assert (result.dtype.name, result.numpy().tolist()) == (dtype, [3, -6])


def test_the_progress_bar_is_drawn(capsys):
    ctx = gl.Context()
    data = gl.Dataset(np.ones((4, 2), "float32"), np.arange(4) % 2)
    gl.fit(ctx, gl.nn.Linear(ctx, 2, 2), data, gl.optim.SGD(0.1), epochs=1, progress=True)
    assert "epoch" in capsys.readouterr().err

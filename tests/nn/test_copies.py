"""copy.deepcopy and pickle of modules."""

import copy
import pickle
import subprocess
import sys

import gradloom as gl
import numpy as np
import pytest
from support import FIXTURES

X = np.random.default_rng(0).normal(size=(4, 32)).astype(np.float32)
COPIES = [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module, 0)), lambda m: pickle.loads(pickle.dumps(m))]


class Network(gl.nn.Module):
    def __init__(self, ctx):
        self.ctx, self.mask = ctx, gl.tril(ctx.ones((4, 32)))
        self.table = ctx.constant(gl.quantize(np.eye(32, dtype=np.float32), "q8_0"))
        self.scale = ctx.param(np.full(32, 2), "bfloat16")
        self.layers = gl.nn.Sequential(
            gl.nn.Linear(ctx, 32, 32),
            gl.relu,
            gl.nn.BatchNorm1d(ctx, 32).freeze(),
            gl.nn.Linear(ctx, 32, 32),
            gl.nn.GELU(),
        )
        self.layers[3].weight = self.layers[0].weight

    def forward(self, x):
        return self.layers(gl.linear(x * self.mask, self.table)) * self.scale


@pytest.mark.parametrize("duplicate", COPIES)
def test_a_copy_computes_the_same_and_trains_apart(duplicate):
    ctx, _newer = gl.Context(threads=1), gl.Context(threads=1)
    model = Network(ctx)
    twin, before = duplicate(model), model.state_dict()
    assert twin.ctx is ctx and twin.layers[3].weight is twin.layers[0].weight
    assert twin.table._handle.op == "dequantize" and twin.scale.dtype == "bfloat16"
    assert [p.requires_grad for p in twin.parameters()] == [p.requires_grad for p in model.parameters()]
    np.testing.assert_array_equal(twin(ctx.constant(X)).numpy(), model(ctx.constant(X)).numpy())
    gl.fit(ctx, twin, gl.Dataset(X, np.arange(4)), gl.optim.SGD(1), batch_size=4)
    np.testing.assert_equal(model.state_dict(), before)
    for name in ("layers.0.weight", "layers.2.running_mean"):
        assert not np.array_equal(twin.state_dict()[name], before[name])


@pytest.mark.parametrize("duplicate", COPIES[::2])
def test_adapted_recurrent_and_imported_modules(duplicate):
    ctx = gl.Context(threads=1)
    adapted = gl.nn.Sequential(gl.nn.Linear(ctx, 32, 8))
    gl.nn.lora(adapted, rank=2)
    gl.init.normal(adapted[0].lora_B.weight)
    imported = gl.onnx.load(ctx, FIXTURES / "0.1.0" / "network.onnx"), np.load(FIXTURES / "0.1.0" / "inputs.npy")
    for model, x in [(adapted, X), (gl.nn.GRU(ctx, 32, 3), X[None]), imported]:
        twin = duplicate(model)
        assert not set(twin.parameters()) & set(model.parameters())
        np.testing.assert_array_equal(twin(ctx.constant(x))[0].numpy(), model(ctx.constant(x))[0].numpy())


def test_a_pickle_opens_in_another_process():
    layer = gl.nn.Linear(gl.Context("reference"), 2, 3)
    code = """import pickle, sys, gradloom as gl
data = sys.stdin.buffer.read()
alone, ctx = pickle.loads(data), gl.Context()
assert alone.bias.context.backend == "reference" and pickle.loads(data).bias.context is ctx
print(alone.bias.numpy().tolist())"""
    done = subprocess.run([sys.executable, "-c", code], input=pickle.dumps(layer), capture_output=True)
    assert done.stdout.decode().strip() == str(layer.bias.numpy().tolist()), done.stderr


@pytest.mark.parametrize("duplicate", COPIES)
def test_a_tensor_that_follows_a_parameter_is_refused(duplicate):
    layer = gl.nn.Linear(gl.Context(threads=1), 2, 3)
    layer.transposed = layer.weight.T
    with pytest.raises(TypeError, match="state_dict"):
        duplicate(layer)


@pytest.mark.parametrize("duplicate", COPIES)
def test_a_compiled_method_goes_with_the_copy(duplicate):
    layer = gl.nn.Linear(gl.Context(threads=1), 32, 3)
    layer.predict = gl.compile(layer.forward)
    before, twin = layer.predict(X), duplicate(layer)
    twin.bias.set(twin.bias.numpy() + 1)
    np.testing.assert_allclose(twin.predict(X), before + 1, atol=1e-6)
    np.testing.assert_array_equal(layer.predict(X), before)

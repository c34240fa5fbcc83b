"""What ONNX Runtime's quantizer writes, and the dtypes that tensors carry in wider ones."""

import gradloom as gl
import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from support.onnx_models import check_run, run_model, runtime_session, write_model
from torch import nn
from torch.nn import functional as F

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.depthwise = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 16, 3, padding=1, groups=16)
        self.gate, self.last, self.head = nn.Conv2d(16, 16, 1), nn.Conv2d(32, 40, 3), nn.Linear(40, 10)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.stem(x)), 2)
        y = F.leaky_relu(self.depthwise(x), 0.1) + x
        y = y * self.gate(F.adaptive_avg_pool2d(y, 1)).sigmoid()
        y = torch.cat([F.interpolate(F.avg_pool2d(y, 2), scale_factor=2), x], 1)
        y = F.relu6(self.last(F.pad(y, (1, 0, 0, 1))))
        return self.head(F.adaptive_avg_pool2d(y, 1).flatten(1))

    @staticmethod
    def example(rng):
        return (rng.normal(size=(4, 3, 8, 8)) + rng.normal(size=(4, 3, 1, 1))).astype(np.float32)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(80, 16), nn.Linear(16, 10)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)

    def forward(self, tokens):
        x = self.layer(self.embed(tokens))
        return self.head(torch.where((tokens > 9)[..., None], x, -x))

    @staticmethod
    def example(rng):
        return rng.integers(80, size=(4, 6))


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, batches):
        self._batches = iter(batches)

    def get_next(self):
        return next(self._batches, None)


@pytest.fixture(scope="module", params=[Convolutional, Transformer])
def exported(request, tmp_path_factory):
    torch.manual_seed(0)
    path, rng = tmp_path_factory.mktemp("float") / "m.onnx", np.random.default_rng(0)
    batches = [{"x": request.param.example(rng)} for _ in range(6)]
    torch.onnx.export(request.param().eval(), (torch.tensor(batches[0]["x"]),), path, input_names=["x"], dynamo=False)
    return path, batches


# With unsigned activations, ONNX Runtime's kernels for AVX2 saturate unless the weights have a reduced range.
OPERATORS = {"quant_format": QuantFormat.QOperator}
UNSIGNED = {"activation_type": QuantType.QUInt8}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per_channel": True},
        {"activation_type": QuantType.QInt16, "weight_type": QuantType.QInt4},
        OPERATORS,
        OPERATORS
        | UNSIGNED
        | {"per_channel": True, "reduce_range": True, "extra_options": {"ForceQuantizeNoInputCheck": True}},
    ],
    ids=["default", "per-channel", "int16-int4", "operators", "unsigned-operators"],
)
def test_static_quantization(exported, options, tmp_path):
    (source, batches), path = exported, tmp_path / "q.onnx"
    quantization.quantize_static(source, path, Calibration(batches), **options)
    graph = onnx.load(path).graph
    assert any(node.domain == "com.microsoft" for node in graph.node) or "quant_format" not in options
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    _, scale, zero = next(node for node in graph.node if node.output == [graph.output[0].name]).input
    step = stored[scale] * 256 ** (stored[zero].itemsize - 1)  # A 256th of the output's range.
    # ONNX Runtime's optimizer would replace the file's float ops with integer ones that round differently.
    ctx, session = gl.Context(threads=1), runtime_session(path, optimized=False)
    model = gl.onnx.load(ctx, path)
    wanted = np.array([session.run(None, feeds)[0] for feeds in batches])
    assert wanted.std() > 20 * step
    for got in ([run_model(ctx, model, feeds)[0] for feeds in batches], [model.run(feeds) for feeds in batches]):
        # Rounding may tip a value to the next level, and the outputs that follow from it by a little.
        levels = np.abs(np.round((np.array(got) - wanted) / step))
        assert levels.max() <= 1 and (levels > 0).mean() < 0.01


def test_int8_inputs_and_outputs(tmp_path):
    text = "g (int8[3] a, int8[3] b) => (int8[3] y, float[3] z) { y = Add(a, b) z = Cast<to = 1>(y) }"
    ctx, path = gl.Context(), write_model(tmp_path / "m.onnx", text)
    model, feeds = gl.onnx.load(ctx, path), {"a": np.int8([100, -128, 5]), "b": np.int8([100, -1, -7])}
    check_run(model, runtime_session(path), feeds)
    a = ctx.input(3, "int32")
    y, z = ctx.graph(*model(a, feeds["b"])).run({a: feeds["a"]})
    assert (y.dtype, y.tolist(), z.tolist()) == (np.int32, [-56, 127, -2], [-56, 127, -2])
    with pytest.raises(TypeError, match="'a' must be int32, which holds its int8 values, not uint8"):
        model(ctx.input(3, "uint8"), a)
    with pytest.raises(ValueError, match="'a' is int8 and cannot hold values from 0 to 128"):
        model.run([0, 1, 128], feeds["b"])


@pytest.mark.parametrize(
    ("body", "data", "wanted"),
    [
        ("e = Slice(x, zero, zero) y = ReduceMax(e)", [1], [-128]),
        ("y = MaxPool<kernel_shape = [2], pads = [1, 0]>(x)", [[[-128, -9, -20]]], [[[-128, -9, -9]]]),
        ('y = Resize<mode = "cubic">(x, , , four)', [-128, 127], [-128, -70, 69, 127]),
        ("y = EyeLike(x)", [[5, 6]], [[1, 0]]),
        ("y = Abs(x)", [-128, -127], [-128, 127]),
        ("s = SplitToSequence(x) c = ConcatFromSequence<axis = 0>(s) y = Mul(c, c)", [11, 12], [121, -112]),
    ],
)
def test_int8_keeps_to_its_range(body, data, wanted, tmp_path):
    path = write_model(tmp_path / "m.onnx", f"g (x) => (y) {{ {body} }}", zero=np.array([0]), four=np.array([4]))
    np.testing.assert_array_equal(gl.onnx.load(gl.Context(), path).run(np.int8(data)), np.int8(wanted), strict=True)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"])
def test_rounding_to_small_floats(name, tmp_path):
    dtype = np.dtype(getattr(ml_dtypes, name))
    cast = f"Cast<to = {onnx.helper.np_dtype_to_tensor_dtype(dtype)}, saturate = 0>"
    model = gl.onnx.load(gl.Context(), write_model(tmp_path / "m.onnx", f"g (x) => (y) {{ y = {cast}(x) }}", 21))
    every_half = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(model.run(every_half).astype("f"), every_half.astype(dtype).astype("f"))


def test_large_int8_weights_are_stored_once_in_bytes(tmp_path):
    weights = np.random.default_rng(0).integers(-128, 128, (64, 64), np.int8)
    text = "g (float[n, 64] x) => (y) { w = DequantizeLinear(q, scale) y = MatMul(x, w) }"
    ctx = gl.Context()
    model = gl.onnx.load(ctx, write_model(tmp_path / "m.onnx", text, q=weights, scale=np.float32(0.5)))
    nodes = ctx.graph(model(ctx.input((1, 64))), model(ctx.input((2, 64)))).nodes
    assert [(x.dtype, x.size) for x in nodes if x._handle.op == "constant"] == [(np.uint8, weights.size)]
    np.testing.assert_array_equal(model.run(np.eye(64)), weights * 0.5)


def runtime_model(path, body, **initializers):
    model = onnx.load(write_model(path, f"g (int8[2, 3] x) => (y) {{ {body} }}", **initializers))
    model.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(model, path)
    return path


@pytest.mark.parametrize(
    "call",
    [
        "QLinearAdd(x, s, nil, x, t, z, t, nil)",
        "QLinearSigmoid(x, s, z, t, nil)",
        "QGemm<transB = 1, alpha = 0.5>(x, s, z, x, t, z, bias)",
        "QGemm<transA = 1>(x, s, z, x, s, z, , t, z)",
    ],
)
def test_runtime_ops_without_their_optional_inputs(call, tmp_path):
    stored = {"s": np.float32(0.031), "t": np.float32(0.07), "z": np.int8(3), "bias": np.int32([500, -900])}
    # ONNX Runtime aborts without some zero points that its schemas call optional, so it gets them as zeros.
    full = runtime_model(tmp_path / "full.onnx", f"y = com.microsoft.{call}", nil=np.int8(0), **stored)
    path = runtime_model(
        tmp_path / "m.onnx", f"y = com.microsoft.{call.replace(', nil)', ')').replace('nil', '')}", **stored
    )
    check_run(gl.onnx.load(gl.Context(), path), runtime_session(full), {"x": np.int8([[-70, 9, 33], [50, -2, 17]])})


def test_sums_round_their_ties_as_in_onnx_runtime(tmp_path):
    """These are the scales that the quantizer gives to `erf(x) + 1`."""
    stored = {"s": np.float32(2 / 255), "t": np.float32(1 / 255), "one": np.int8(127), "low": np.int8(-128)}
    path = runtime_model(
        tmp_path / "m.onnx", "y = com.microsoft.QLinearAdd(x, s, z, one, t, low, s, low)", z=np.int8(0), **stored
    )
    model, session = gl.onnx.load(gl.Context(), path), runtime_session(path)
    for x in np.arange(-126, 126, dtype=np.int8).reshape(-1, 2, 3):
        check_run(model, session, {"x": x})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("QLinearAdd(x, s)", "cannot have 2 inputs"),
        ("QLinearSigmoid<slope = 1>(x, s, , s)", "attribute slope"),
        ("QLinearGlobalAveragePool<channels_last = 1>(x, s, , s)", "op com.microsoft.QLinearGlobalAveragePool"),
    ],
)
def test_runtime_ops_that_are_refused(call, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        gl.onnx.load(gl.Context(), runtime_model(tmp_path / "m.onnx", f"y = com.microsoft.{call}", s=np.float32(1)))

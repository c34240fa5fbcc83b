"""Imported and exported ops at zeros, ties, infinities and the ends of a dtype's range."""

import math
from fractions import Fraction

import gradloom as gl
import numpy as np
import pytest
import torch
from support.onnx_models import runtime_session, write_model
from torch.nn import functional as F

INF = math.inf


@pytest.fixture
def build(tmp_path):
    """The output of `body` for a parameter x that holds `data`, and x."""

    def build(body, data, dtype="float32", opset=22, **initializers):
        ctx = gl.Context(threads=1)
        model = gl.onnx.load(ctx, write_model(tmp_path / "m.onnx", f"g (x) => (y) {{ {body} }}", opset, **initializers))
        x = (ctx.param if "float" in dtype else ctx.constant)(np.array(data), dtype)
        return model(x), x

    return build


@pytest.mark.parametrize(
    ("body", "data", "gradient"),
    [
        ("y = ReduceL2<axes = [1]>(x)", [[0, 0], [3, 4]], [[0, 0], [0.6, 0.8]]),
        ("y = ReduceL2(x)", [3e-30, 4e-30], [0.6, 0.8]),
        ("y = ReduceL2(x)", [3e30, 4e30], [0.6, 0.8]),
        ("y = GlobalLpPool<p = 3>(x)", [[[0, 0]]], [[[0, 0]]]),
        ("y = LpPool<kernel_shape = [2]>(x)", [[[0, 0, 3, 4]]], [[[0, 0, 1.6, 0.8]]]),
        ("y = LpNormalization(x)", [0, 0], [1, 1]),
        ("y = MeanVarianceNormalization<axes = [0]>(x)", [3, 3], [0, 0]),
        ("y = ReduceLogSumExp(x)", [-INF, 0, 0], [0, 0.5, 0.5]),
        ("y = ReduceProd(x)", [0, 2, 3], [6, 0, 0]),
        ("y = Softsign(x)", [-INF, 0, INF], [0, 1, 0]),
        ("y = Softplus(x)", [-INF, 0, INF], [0, 0.5, 1]),
        ("y = Celu(x)", [-INF, 0, 200, INF], [0, 1, 1, 1]),
        ("y = Sinh(x)", [-INF, -200, 0, 1, 30], [INF, INF, 1, math.cosh(1), math.cosh(30)]),
        ("y = Cosh(x)", [-200, 0, 1, 50, INF], [-INF, 0, math.sinh(1), math.sinh(50), INF]),
        ("y = Asinh(x)", [-INF, -1e30, 0, 1], [0, 1e-30, 1, 0.5**0.5]),
        ("y = Mish(x)", [-INF, 0, 200], [0, 0.6, 1]),
        ("y = HardSwish(x)", [-INF, 0, 200], [0, 0.5, 1]),
        ("two = Constant<value = float {2}>() y = Mod<fmod = 1>(x, two)", [-3, 0, 3], [1, 1, 1]),
    ],
)
def test_gradients_at_singular_points(build, body, data, gradient):
    y, x = build(body, data, opset=17 if "ReduceL2" in body else 22)
    np.testing.assert_allclose(gl.grad(y.sum(), [x])[0].numpy(), gradient, 1e-5, 1e-7)


@pytest.mark.parametrize(
    ("body", "dtype", "data", "wanted"),
    [
        ("y = ReduceL2(x)", "float32", [3e19, 4e19], [5e19]),
        ("y = ReduceL2(x)", "int32", [50000, 120000], [130000]),
        ("y = ReduceMean(x)", "float32", [3e38, 3e38], [3e38]),
        ("y = ReduceLogSum(x)", "float32", [3e38, 3e38], [math.log(6e38)]),
        ("y = LpNormalization(x)", "float32", [[3e38, 3e38], [3e-30, 4e-30]], [[0.5**0.5] * 2, [0.6, 0.8]]),
        ("y = LpPool<kernel_shape = [2], strides = [2]>(x)", "float32", [[[3e30, 4e30, 3, 4]]], [[[5e30, 5]]]),
        ("y = Mean(x, x)", "float32", [3e38], [3e38]),
        ("n = Neg(x) y = Sum(x, x, n)", "float16", [60000], [60000]),
        ("y = Cosh(x)", "float32", [-89, 0], [math.cosh(89), 1]),
        ("y = Sinh(x)", "float32", [-89, 1e-9], [-math.sinh(89), 1e-9]),
        ("y = Gemm<alpha = 0.0009765625>(x, x)", "float16", [[1024]], [[1024]]),
        ('s = Reciprocal(x) y = Einsum<equation = "i,i,i->i">(x, x, s)', "float16", [1024], [1024]),
        ("y = CumProd(x, zero)", "float32", [1e-30, 1e30, 1e30, 0, 1e30, 1e30], [1e-30, 1, 1e30, 0, 0, 0]),
        ("y = Attention(x, x, x)", "float16", [[[[500, 500], [400, 400]]]], [[[[500, 500], [500, 500]]]]),
        ("y = LayerNormalization(x, ones)", "float32", [-3e19, 3e19], [-1, 1]),
        ("y = RMSNormalization(x, ones)", "float32", [-3e19, 3e19], [-1, 1]),
        ("y = MeanVarianceNormalization<axes = [1]>(x)", "float32", [[0.1] * 7], [[0] * 7]),
        ("two = Constant<value = float {2}>() y = Pow(x, two)", "int64", [4097], [4097**2]),
        ("v, y = MaxPool<kernel_shape = [2], pads = [1, 0]>(x)", "float32", [[[-INF, 1]]], [[[0, 1]]]),
    ],
)
def test_an_answer_that_fits_is_reached(build, body, dtype, data, wanted):
    y = build(body, data, dtype, 26, zero=np.array(0), ones=np.ones(2, "f"))[0].numpy()
    np.testing.assert_allclose(y, wanted, 1e-5 if y.dtype.kind == "f" else 0)


@pytest.mark.parametrize(("size", "count"), [(2, 41), (5000, 4999), (4999, 7001), (30000, 10000)])
@pytest.mark.parametrize("mode", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
def test_nearest_pixels_are_exact(build, size, count, mode):
    half, positions = Fraction(1, 2), [Fraction((2 * i + 1) * size - count, 2 * count) for i in range(count)]
    rules = {"round_prefer_floor": lambda p: math.ceil(p - half), "round_prefer_ceil": lambda p: math.floor(p + half)}
    wanted = np.clip([*map(rules.get(mode) or getattr(math, mode), positions)], 0, size - 1)
    for inputs, setting in ((", , s", np.array([count])), (", s", np.float32([count / size]))):
        y = build(f'y = Resize<nearest_mode = "{mode}">(x, {inputs})', np.arange(size), s=setting)[0].numpy()
        np.testing.assert_array_equal(y, wanted)


def test_reflection_does_not_round_a_position_inside_the_image(build):
    image, grid = np.arange(1000.0).reshape(1, 1, 1, -1), np.float32([[[[-0.998 + 6e-8, 0]]]])
    y = build('y = GridSample<mode = "nearest", padding_mode = "reflection">(x, grid)', image, grid=grid)[0]
    assert y.numpy().item() == round((float(grid.flat[0]) + 1) * 500 - 0.5) == 1


@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
@pytest.mark.parametrize("size", [(1, 3, 4, 5), (2, 1, 1, 5), (1, 1, 1, 1), (1, 2, 3, 1, 2)])
@pytest.mark.parametrize("align", [0, 1])
def test_affine_grid_with_axes_of_one(build, size, align):
    theta = torch.randn(size[0], len(size) - 2, len(size) - 1)
    y, _ = build(f"y = AffineGrid<align_corners = {align}>(x, size)", theta.numpy(), size=np.array(size))
    np.testing.assert_allclose(y.numpy(), F.affine_grid(theta, size, bool(align)), 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize("opset", [9, 11, 12, 13, 18])
def test_mean_variance_normalization_in_each_opset(build, opset):
    data = np.random.default_rng(0).normal(size=(2, 3, 2, 1))
    wanted = (data - data.mean((0, 2, 3), keepdims=True)) / data.std((0, 2, 3), keepdims=True)
    np.testing.assert_allclose(build("y = MeanVarianceNormalization(x)", data, opset=opset)[0].numpy(), wanted, 0, 1e-5)


@pytest.mark.parametrize(
    ("a", "b"),
    [(np.float32([-3e38, -1, 1, -7]), np.float32([2e38, INF, INF, 2])), (np.array([1 - 2**63, -7]), np.array([10, 2]))],
)
def test_exported_floor_division(a, b, tmp_path):
    ctx = gl.Context()
    gl.onnx.save(tmp_path / "m.onnx", ctx.graph(ctx.input(a.shape, a.dtype, "a") // ctx.input(b.shape, b.dtype, "b")))
    np.testing.assert_array_equal(runtime_session(tmp_path / "m.onnx").run(None, {"a": a, "b": b})[0], a // b)

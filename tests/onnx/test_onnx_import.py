"""Calling an imported model, what becomes a parameter, and what the onnx package's cases leave out."""

import dis
import inspect
import itertools
import types
from typing import Literal, get_origin

import gradloom as gl
import numpy as np
import onnx
import pytest
from gradloom.onnx._converters import CONVERTERS
from support.onnx_models import run_both, write_model

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


@pytest.fixture
def load(tmp_path):
    return lambda text, *, outputs=None, **more: gl.onnx.load(
        gl.Context(), write_model(tmp_path / "m.onnx", text, **more), outputs
    )


@pytest.fixture
def compare(tmp_path):
    """Runs `body` on the feeds in gradloom and in ONNX Runtime."""

    def compare(body, feeds, outputs="y", opset=18, functions="", **initializers):
        types = {"float32": "float", "int64": "int64", "int32": "int32", "bool": "bool", "uint8": "uint8"}
        inputs = ", ".join(f"{types[array.dtype.name]}[] {name}" for name, array in feeds.items())
        text = f"g ({inputs}) => ({outputs}) {{ {body} }} {functions}"
        for got, wanted in zip(
            *run_both(write_model(tmp_path / "m.onnx", text, opset, **initializers), feeds), strict=True
        ):
            tolerance = 1e-5 if wanted.dtype.kind == "f" else 0
            np.testing.assert_allclose(got, wanted, tolerance, tolerance, strict=True, err_msg=body)

    return compare


DIFFERENCE = "g (float[n, 2] a, float[n, ?] b) => (float[n, 2] y, float[n, 2] z) { y = Sub(a, b) z = Neg(y) }"


def test_inputs_by_position_or_name(load):
    model, a, b = load(DIFFERENCE), normal(3, 2), normal(3, 1)
    assert model.inputs == (("a", ("n", 2), np.float32), ("b", ("n", None), np.float32))
    for y, z in (model(a, b), model(b=b, a=a), model(a, b=b.astype(float))):
        np.testing.assert_array_equal([y.numpy(), z.numpy()], [a - b, b - a])


def test_inputs_that_do_not_fit(load):
    model, a = load(DIFFERENCE), normal(3, 2)
    for positional, named in [((a,), {}), ((a, a, a), {}), ((a,), {"a": a}), ((a,), {"c": a})]:
        with pytest.raises(TypeError, match=r"takes the inputs \['a', 'b'\]"):
            model(*positional, **named)
    with pytest.raises(ValueError, match=r"'a' must have shape \('n', 2\), not \(2, 3\)"):
        model(a.T, a)
    with pytest.raises(ValueError, match="'n' is already 3"):
        model(a, a[:1])
    with pytest.raises(TypeError, match="'b' must be float32, not int64"):
        model(a, model(a, a)[0].astype("int64"))
    with pytest.raises(ValueError, match="another context"):
        model(a, gl.Context().constant(a))
    with pytest.raises(ValueError, match=r"Sub node 'y'.*do not broadcast"):
        model(a, normal(3, 5))


def test_a_gap_among_any_number_of_inputs(load):
    with pytest.raises(ValueError, match=r"Concat.*lacks its input 1"):
        load("g (float[2] x) => (y) { y = Concat<axis = 0>(x, , x) }")([1, 2])


def test_shape_arithmetic_leaves_no_nodes(load):
    body = "s = Shape(x) n = Gather(s, zero) d = Cast<to=11>(n) h = Mul(d, half) k = Cast<to=7>(h)"
    model = load(
        f"g (float[n, 3] x) => (y) {{ {body} to = Concat<axis=0>(k, rest) y = Reshape(x, to) }}",
        zero=np.array([0]),
        half=np.array(0.5),
        rest=np.array([-1]),
    )
    ctx = model(normal(2, 3)).context
    y = model(ctx.input((8, 3)))
    assert y.shape == (4, 6)
    assert [node._handle.op for node in ctx.graph(y).nodes] == ["input", "reshape"]


def test_an_input_that_decides_a_shape_must_be_an_array(load):
    model = load("g (float[6] x, int64[2] to) => (y) { y = Reshape(x, to) }")
    y = model(normal(6), [2, 3])
    assert y.shape == (2, 3)
    with pytest.raises(gl.onnx.UnsupportedError, match=r"Reshape.*\bto\b.*NumPy array"):
        model(normal(6), y.context.input(2, "int64", "to"))


def test_only_weights_become_parameters(load):
    stored = {
        "weight": normal(2, 2),
        "bias": normal(1),
        "half": np.float32(0.5),
        "infinite": np.float32([-np.inf]),
        "lowest": np.float32([np.finfo("f").min]),
        "mask": np.float32([[0, -1e4], [0, 0]]),
        "scales": np.float32([1, 2]),
        "unused": normal(3),
    }
    model = load(
        """g (float[2, 2] x) => (y) {
            a = Gemm(x, weight, bias) b = Mul(a, half) c = Max(b, infinite, lowest) d = Add(c, mask)
            fixed = Constant<value = float[2] {1, 2}>() e = Mul(d, fixed)
            same = Abs(scales) y = Resize(e, , same)
        }""",
        **stored,
    )
    assert list(model.state_dict()) == [name for name, _ in model.named_parameters()] == ["weight", "bias"]
    model.load_state_dict({"weight": np.eye(2), "bias": [2]})
    np.testing.assert_array_equal(model(np.zeros((2, 2))).numpy(), [[1, 1, -19998, -19998], [1, 1, 2, 2]])


def test_an_inner_value_as_the_output(load):
    text = "g (float[2] x, float[2] other) => (y) { features = Mul(x, w) s = Sum(features, v, other) y = Det(s) }"
    model = load(text, outputs="features", w=np.float32([2, 3]), v=normal(2))
    assert [value.name for value in model.inputs + model.outputs] == ["x", "features"]
    assert model.value_names == ("x", "other", "features", "s", "y")
    assert list(model.state_dict()) == ["w"]
    assert model([1, 1]).numpy().tolist() == [2, 3]
    with pytest.raises(ValueError, match=r"no value 'feature'.*'features'"):
        load(text, outputs=["feature"], w=normal(2), v=normal(2))


def test_everything_unsupported_is_listed_at_load(load):
    text = """g (float[2, 2] x, double[1] d, bool c) => (y, e) {
        a = Det(x) b = Neg(a) f = local.Secret(b) g = Relu<slope = 1.0>(f) h = Pad<mode = "mirror">(g, b)
        i = RandomUniformLike<seed = 1.0>(h) e = Identity(d)
        y = If(c) <then_branch = t () => (u) { u = StringNormalizer(i) }, else_branch = e () => (v) { v = Identity(i) }>
    }"""
    with pytest.raises(gl.onnx.UnsupportedError) as refusal:
        load(text)
    assert str(refusal.value).partition("m.onnx: not supported: ")[2].split("; ") == [
        "Pad attribute mode='mirror'",
        "RandomUniformLike attribute seed",
        "Relu attribute slope",
        "op Det",
        "op StringNormalizer",
        "op local.Secret",
        "dtype float64 ('d')",
    ]


@pytest.mark.parametrize(("opset", "message"), [(9, "version_converter"), (999, "newer than the installed")])
def test_opsets_out_of_range(load, opset, message):
    with pytest.raises(gl.onnx.UnsupportedError, match=message):
        load("g (float[2] x) => (y) { y = Softmax(x) }", opset=opset)


def names_read(code):
    names = {
        name for step in dis.get_instructions(code) if "LOAD" in step.opname for name in np.ravel(str(step.argval))
    }
    names |= {name for step in dis.get_instructions(code) if isinstance(step.argval, tuple) for name in step.argval}
    return names.union(*(names_read(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))


def test_no_converter_ignores_a_setting_that_it_names():
    """With the refusal of those that it does not name, no attribute can be ignored. A Literal states the values
    for which the converter is right as it stands."""
    for op, converter in CONVERTERS.items():
        for name, parameter in inspect.signature(converter.function).parameters.items():
            if parameter.kind != parameter.VAR_POSITIONAL and get_origin(parameter.annotation) is not Literal:
                assert name in names_read(converter.function.__code__), f"{op} ignores {name}"


def test_local_functions(compare):
    functions = """
        <domain: "local", opset_import: ["": 18]>
        Leak <slope: float = 0.5> (x) => (y) { t = LeakyRelu<alpha: float = @slope>(x) y = Add(t, t) }
        <domain: "local", opset_import: ["": 18, "local": 1]>
        Twice <k> (x) => (y) { t = local.Leak<slope: float = @k>(x) y = local.Leak(t) }"""
    compare("t = local.Twice<k = 0.1>(x) y = local.Twice<k = 3.0>(t)", {"x": normal(9)}, functions=functions)


@pytest.mark.parametrize("condition", [False, True])
def test_a_branch_on_an_input(compare, condition):
    body = "y = If(c) <then_branch = a () => (t) { t = Neg(x) }, else_branch = b () => (t) { t = Exp(x) }>"
    compare(body, {"x": normal(3), "c": np.array(condition)})


def test_a_loop_that_stops_early(compare):
    body = """y, all = Loop(limit, yes, x) <body = b (int64 i, bool go, float[3] v) => (more, w, u) {
        more = Less(i, two) w = Add(v, x) u = Neg(v) }>"""
    for limit in (9, 2**63 - 1):
        compare(body, {"x": normal(3)}, "y, all", limit=np.array(limit), yes=np.array(True), two=np.array(2))


@pytest.mark.parametrize(
    ("op", "gates", "settings"),
    [
        ("LSTM", 4, ""),
        ("LSTM", 4, ", input_forget = 1"),
        ("LSTM", 4, ", clip = 0.7"),
        ("GRU", 3, ", clip = 0.7"),
        ("GRU", 3, ", linear_before_reset = 1"),
        ("RNN", 1, ', activations = ["LeakyRelu", "Elu"], activation_alpha = [0.3, 0.6], activation_beta = [0.0, 0.0]'),
    ],
)
def test_recurrences_with_lengths(compare, op, gates, settings):
    weights = {"w": normal(2, 3 * gates, 2), "r": normal(2, 3 * gates, 3), "b": normal(2, 6 * gates), "p": normal(2, 9)}
    feeds = {"x": normal(5, 4, 2), "n": np.int32([5, 1, 3, 0]), "h": normal(2, 4, 3)}
    outputs, more = ("y, last, cell", ", h, p") if op == "LSTM" else ("y, last", "")
    body = f'{outputs} = {op}<hidden_size = 3, direction = "bidirectional"{settings}>(x, w, r, b, n, h{more})'
    compare(body, feeds, outputs, **weights)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize(compare, mode):
    transforms = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    for transform, scales in itertools.product(transforms, [(2, 3), (0.7, 1.7), (0.25, 1)]):
        body = f'y = Resize<mode = "{mode}", coordinate_transformation_mode = "{transform}">(x, , s)'
        compare(body, {"x": normal(1, 2, 6, 7)}, s=np.float32([1, 1, *scales]))


@pytest.mark.parametrize(
    ("body", "shapes"),
    [
        (
            "Conv<group = 2, strides = [2, 1, 1], dilations = [2, 1, 1], pads = [1, 0, 1, 2, 1, 0]>",
            [(2, 4, 6, 4, 3), (6, 2, 2, 3, 2), (6,)],
        ),
        ('Conv<auto_pad = "SAME_LOWER", strides = [2]>', [(2, 3, 7), (2, 3, 4)]),
        (
            "ConvTranspose<strides = [3, 2], pads = [1, 0, 2, 0], output_padding = [1, 1], group = 2>",
            [(2, 4, 3, 3), (4, 3, 3, 2), (6,)],
        ),
        (
            "ConvTranspose<strides = [2, 1, 2], dilations = [2, 1, 1], pads = [1, 0, 0, 2, 1, 0], group = 2>",
            [(2, 4, 3, 2, 2), (4, 3, 2, 2, 3)],
        ),
        ("AveragePool<kernel_shape = [3, 2], strides = [2, 2], ceil_mode = 1, count_include_pad = 1>", [(1, 2, 6, 5)]),
        ("LpPool<kernel_shape = [3], strides = [2], pads = [1, 0], ceil_mode = 1, p = 3>", [(1, 2, 7)]),
        ('Einsum<equation = "bij,bjk,kl->lbi">', [(2, 3, 4), (2, 4, 5), (5, 2)]),
        ('Einsum<equation = "...ij,...j">', [(2, 1, 3, 4), (1, 5, 4)]),
        ('Einsum<equation = "iji,k->kj">', [(3, 2, 3), (4,)]),
    ],
)
def test_settings_that_onnx_has_no_case_for(compare, body, shapes):
    feeds = {f"x{place}": normal(*shape) for place, shape in enumerate(shapes)}
    compare(f"y = {body}({', '.join(feeds)})", feeds)


def test_forms_of_opset_11(compare):
    body = """a = Softmax<axis = 1>(x) b = Unsqueeze<axes = [0, -1]>(a) c = Squeeze<axes = [0]>(b)
        d, e = Split<axis = 1, split = [1, 2]>(c) f = Dropout<ratio = 0.9>(e) y = ReduceSum<axes = [0]>(f)"""
    compare(body, {"x": normal(2, 3, 4)}, "y, d", opset=11)


@pytest.mark.parametrize(("axes", "keepdims"), [("-1", 1), ("0, 2", 1), ("0", 0)])
@pytest.mark.parametrize("spread_axes", [None, "1"])
def test_a_spelled_out_layer_norm_and_its_near_misses(compare, axes, keepdims, spread_axes):
    body = f"""m = ReduceMean<axes = [{axes}], keepdims = {keepdims}>(x) c = Sub(x, m) q = Mul(c, c)
        v = ReduceMean<axes = [{spread_axes or axes}], keepdims = {keepdims}>(q)
        e = Add(v, eps) s = Sqrt(e) y = Div(c, s)"""
    compare(body, {"x": normal(3, 3, 3)}, "y, c", opset=13, eps=np.float32(0.1))


def test_integer_division_and_repeated_scatter_indices(compare):
    a, b = np.array([7, -7, 7, -7, 0, -6]), np.array([2, 2, -2, -2, 3, 3])
    compare("y = Div(a, b) z = Mod<fmod = 1>(a, b)", {"a": a, "b": b}, "y, z")
    compare("y = ScatterElements(x, i, u)", {"x": normal(4), "i": np.array([1, -3, 3, 1]), "u": normal(4)})


def test_integer_products_are_exact_past_float32(compare):
    def levels(*shape):
        return RNG.integers(200, 256, shape, np.uint8)

    feeds = {"a": levels(2, 3, 900), "b": levels(900, 2), "x": levels(1, 140, 4, 4), "w": levels(4, 70, 3, 3)}
    compare("y = MatMulInteger(a, b, o, o) z = ConvInteger<group = 2>(x, w, o)", feeds, "y, z", o=np.uint8(3))


def test_a_loop_over_a_sequence(compare):
    body = """s = SplitToSequence<axis = 1>(x)
        t = SequenceMap(s, k)
            <body = b (float[2, 1] item, float[2, 1] factor) => (float[2, 1] out) { out = Mul(item, factor) }>
        u = SequenceErase(t) y = ConcatFromSequence<axis = 0, new_axis = 1>(u)"""
    compare(body, {"x": normal(2, 3), "k": normal(2, 1)})


def test_random_normal(load):
    y = load("g () => (y) { y = RandomNormal<shape = [20000], mean = 1.0, scale = 2.0>() }")().numpy()
    np.testing.assert_allclose(np.quantile(y, [0.1587, 0.5, 0.9772]), [-1, 1, 5], atol=0.1)


def test_external_data_is_copied_in(tmp_path):
    weight, path = normal(40, 30), tmp_path / "m.onnx"
    write_model(path, "g (float[40] x) => (y) { p = MatMul(x, w) y = Gather(p, i) }", w=weight, i=np.array([3, 1]))
    (tmp_path / "weights").mkdir()
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights/all", size_threshold=0)
    model = gl.onnx.load(gl.Context(), path)
    (tmp_path / "weights" / "all").write_bytes(b"")
    np.testing.assert_array_equal(model(np.eye(40)[2]).numpy(), weight[2, [3, 1]])

"""Files with dynamic axes run in ONNX Runtime at other sizes, against the model built for those sizes."""

import math
import time

import gradloom as gl
import numpy as np
import onnx
import pytest
from gradloom import nn
from support.onnx_models import run_both, runtime_session
from support.op_cases import assert_close

pytestmark = pytest.mark.filterwarnings("error")

RNG = np.random.default_rng(0)
BOTH = {0: "batch", 1: "sequence"}


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


@pytest.fixture
def ctx():
    return gl.Context(threads=1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.onnx"


def check(ctx, model, path, samples, tolerance=1e-5):
    onnx.checker.check_model(path, full_check=True)
    session = runtime_session(path)
    for sample in samples:
        arrays = sample if isinstance(sample, tuple) else (sample,)
        wanted = model(*map(ctx.constant, arrays))
        got = session.run(None, {value.name: x for value, x in zip(session.get_inputs(), arrays, strict=True)})
        for result, tensor in zip(got, wanted if isinstance(wanted, tuple) else [wanted], strict=True):
            assert_close(result, tensor.numpy(), tolerance, label=str(arrays[0].shape))


def shapes(path):
    session = runtime_session(path)
    return {value.name: value.shape for value in session.get_inputs() + session.get_outputs()}


class Decoder(nn.Module):
    def __init__(self, ctx, longest):
        self.tokens, self.positions = nn.Embedding(ctx, 50, 16), ctx.param(normal(longest, 16))
        self.project, self.norm, self.head = nn.Linear(ctx, 16, 32), nn.LayerNorm(ctx, 16), nn.Linear(ctx, 16, 5)

    def forward(self, ids):
        ctx, (batch, length) = ids.context, ids.shape
        x = self.tokens(ids) + self.positions[:length]
        rows = self.project(self.norm(x).reshape(batch * length, 16))
        q, k, v = (part.reshape(batch, length, -1, 4).transpose(0, 2, 1, 3) for part in gl.split(rows, [16, 24], 1))
        angles = ctx.arange(length)[:, None] * ctx.constant([1.0, 0.01])
        q, k = (gl.rotary_embedding(part, gl.cos(angles), gl.sin(angles)) for part in (q, k))
        grouped = gl.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        plain = gl.scaled_dot_product_attention(q, q, q, is_causal=True)  # Fused only beyond 128 positions.
        x = x + (grouped + plain).transpose(0, 2, 1, 3).reshape(batch, length, 16)
        return self.head(x), x.mean(1)


@pytest.mark.parametrize("example", [(1, 1), (4, 4), (2, 300)])  # 4 is also the size of other axes.
def test_a_transformer(example, ctx, path):
    model = Decoder(ctx, 300)
    gl.onnx.export(model, {"ids": RNG.integers(50, size=example)}, path, dynamic_axes={"ids": BOTH})
    assert shapes(path) == {"ids": ["batch", "sequence"], "output": ["batch", "sequence", 5], "output_1": ["batch", 16]}
    check(ctx, model, path, [RNG.integers(50, size=size) for size in [(1, 1), (5, 1), (1, 7), (3, 64), (2, 300)]])
    with pytest.raises(Exception, match="sequence of ids must be from 1 to 300"):
        runtime_session(path).run(None, {"ids": np.zeros((1, 301), np.int64)})


def in_numpy(x, array):
    return x.context.constant(array, "float32" if np.asarray(array).dtype.kind == "f" else None)


def scores(x):
    return x @ x.mT


FUNCTIONS = {
    "mean of all": lambda x: x.mean(),
    "loss": lambda x: gl.l1_loss(x, gl.tanh(x)),
    "variance": lambda x: gl.var(x, axis=1, correction=0) + gl.std(x, axis=(1, 2), correction=1)[:, None],
    "scaled by sizes": lambda x: x / math.sqrt(x.shape[1]) + math.log(x.shape[1]) + x * len(x) / x.shape[1],
    "last and reversed": lambda x: x[:, -1:] + x[:, ::-1] + x[::-1],
    "shifted": lambda x: gl.concat([x[:, :1] * 0, x[:, :-1]], 1) + gl.roll(x, 1, 1),
    "every third": lambda x: x[:, ::3],
    "joined": lambda x: gl.concat([x, x[:, :1], x], 1).reshape(-1, 3),
    "padded": lambda x: gl.pad(x, [(0, 0), (2, 1), (0, 0)], mode="edge"),
    "in blocks": lambda x: gl.pad(x, [(0, 0), (0, -x.shape[1] % 8), (0, 0)]).reshape(len(x), -1, 8, 3).sum(2),
    "along the sequence": lambda x: gl.softmax(x, 1) + gl.cumulative_sum(x, 1) + gl.sort(x, axis=1),
    "norm of the sequence": lambda x: gl.layer_norm(x.mT, x.shape[1]),
    "window": lambda x: gl.scaled_dot_product_attention(x, x, x, is_causal=True, window=20),
    "triangle": lambda x: gl.tril(scores(x), -1),
    "positions in NumPy": lambda x: x[..., 0] * in_numpy(x, np.tile(np.arange(x.shape[1])[::-1], (len(x), 1))),
    "ramp in NumPy": lambda x: x[..., 0] + in_numpy(x, 0.1 * np.arange(x.shape[1]) + 3),
    "shape in NumPy": lambda x: x * in_numpy(x, np.array(x.shape)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_what_depends_on_the_sizes_follows_them(name, ctx, path):
    gl.onnx.export(FUNCTIONS[name], ctx.input((2, 6, 3), name="x"), path, dynamic_axes={"x": BOTH})
    check(
        ctx, FUNCTIONS[name], path, [normal(*size, 3) for size in [(1, 1), (3, 1), (1, 2), (3, 3), (7, 50), (2, 257)]]
    )


@pytest.mark.parametrize("width", [math.inf, 40])
def test_a_mask_from_numpy_needs_no_table(width, ctx, path):
    def model(x):
        behind = np.subtract.outer(np.arange(x.shape[1]), np.arange(x.shape[1]))
        return gl.softmax(scores(x) + in_numpy(x, np.where((behind >= 0) & (behind < width), 0, -np.inf))) @ x

    ranges = {"sequence": (None, 500)}
    gl.onnx.export(model, ctx.input((2, 6, 3), name="x"), path, dynamic_axes={"x": BOTH}, size_ranges=ranges)
    assert path.stat().st_size < 10_000
    check(ctx, model, path, [normal(2, length, 3) for length in (1, 2, 39, 41, 500)])


def test_a_table_from_numpy_limits_the_axis_with_a_warning(ctx, path):
    def model(x):
        return x + in_numpy(x, np.sin(np.arange(x.shape[1])[:, None] / np.arange(1, 2049)))

    example = ctx.input((1, 4, 2048), name="x")
    with pytest.warns(UserWarning, match=r"'sequence' of up to \d+.*size_ranges"):
        gl.onnx.export(model, example, path, dynamic_axes={"x": {1: "sequence"}})
    gl.onnx.export(model, example, path, dynamic_axes={"x": {1: "sequence"}}, size_ranges={"sequence": (2, 40)})
    check(ctx, model, path, [normal(1, length, 2048) for length in (2, 40)])
    for length in (1, 41):
        with pytest.raises(Exception, match="must be from 2 to 40"):
            runtime_session(path).run(None, {"x": normal(1, length, 2048)})


def test_the_search_ends_where_builds_get_slow(ctx, path, monkeypatch):
    spent = []
    monkeypatch.setattr(time, "thread_time", lambda: sum(spent))

    def model(x):
        spent.append(len(x) / 100)
        return x * 2

    with pytest.warns(UserWarning, match=r"'batch' of up to \d{3},"):
        gl.onnx.export(model, ctx.input(2, name="x"), path)
    assert max(spent) < 10
    check(ctx, model, path, [normal(300)])


IMAGES = {"x": {0: "batch", 2: "height", 3: "width"}}


def test_a_convolutional_network_takes_other_images(ctx, path):
    norm = nn.BatchNorm2d(ctx, 4)
    norm.running_mean.set(normal(4))
    pools = [
        lambda x: gl.max_pool2d(x, 2, ceil_mode=True),
        lambda x: gl.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    ]
    head = [nn.Conv2d(ctx, 4, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(ctx, 4, 3)]
    model = nn.Sequential(nn.Conv2d(ctx, 2, 4, 3, stride=2, padding=1), norm, nn.ReLU(), *pools, *head).eval()
    gl.onnx.export(model, ctx.input((2, 2, 32, 32), name="x"), path, dynamic_axes=IMAGES)
    assert shapes(path) == {"x": ["batch", 2, "height", "width"], "output": ["batch", 3]}
    check(ctx, model, path, [normal(*size) for size in [(1, 2, 17, 17), (3, 2, 45, 22), (2, 2, 64, 99)]])


def test_sizes_that_must_be_multiples(ctx, path):
    down, up = nn.Conv2d(ctx, 1, 2, 4, stride=4), nn.ConvTranspose2d(ctx, 2, 1, 4, stride=4)

    def model(x):
        return x + up(down(x)) + gl.interpolate(down(x), scale_factor=4, mode="bilinear")

    gl.onnx.export(model, ctx.input((2, 1, 8, 8), name="x"), path, dynamic_axes=IMAGES)
    check(ctx, model, path, [normal(1, 1, 4, 4), normal(3, 1, 20, 12)])
    with pytest.raises(Exception, match="width of x must be at least 4 and a multiple of 4"):
        runtime_session(path).run(None, {"x": normal(1, 1, 8, 9)})


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_takes_any_length(layer, ctx, path):
    recurrent = layer(ctx, 3, 4, num_layers=2, bidirectional=True)

    def model(x):
        outputs, state = recurrent(x)
        return outputs, *(state if isinstance(state, tuple) else [state])

    gl.onnx.export(model, ctx.input((2, 5, 3), name="x"), path, dynamic_axes={"x": BOTH})
    check(ctx, model, path, [normal(1, 1, 3), normal(3, 2, 3), normal(2, 40, 3)])


def test_two_lengths_and_a_cache(ctx, path):
    def model(x, past):
        keys = gl.concat([past, x], 1)
        mask = gl.tril(ctx.ones((x.shape[1], keys.shape[1]), "bool"), past.shape[1])
        return gl.scaled_dot_product_attention(x, keys, keys, mask), keys

    axes = {"x": {0: "batch", 1: "new"}, "past": {0: "batch", -2: "old"}, "keys": {1: "total"}}
    examples = normal(2, 3, 4), normal(2, 3, 4)
    gl.onnx.export(model, examples, path, input_names=["x", "past"], output_names=["y", "keys"], dynamic_axes=axes)
    assert shapes(path)["keys"] == ["batch", "total", 4]
    check(ctx, model, path, [(normal(b, new, 4), normal(b, old, 4)) for b, new, old in [(1, 1, 9), (3, 20, 1)]])


def test_the_batch_is_the_default_even_where_samples_mix(ctx, path):
    def model(x, gain):
        return {"centered": (x - x.mean(0)) * gain / len(x)}

    gl.onnx.export(model, (ctx.input((1, 3), name="x"), normal(3)), path, metadata={"task": "none"})
    assert shapes(path) == {"x": ["batch", 3], "input_1": [3], "centered": ["batch", 3]}
    x, gain = normal(5, 3), normal(3)
    for (result,) in run_both(path, {"x": x, "input_1": gain}):
        assert_close(result, (x - x.mean(0)) * gain / 5)
    assert gl.onnx.load(ctx, path).metadata == {"task": "none"}
    gl.onnx.export(model, (normal(1, 3), normal(3)), path, dynamic_axes={})
    assert shapes(path)["input"] == [1, 3]


def test_dropout_stays_random(ctx, path):
    gl.onnx.export(lambda x: gl.dropout(x, 0.25), ctx.input((2, 3), name="x"), path, dynamic_axes={"x": BOTH})
    (y,) = runtime_session(path).run(None, {"x": np.full((20, 500), 3, np.float32)})
    assert set(y.round(4).flat) == {0, 4}
    assert 0.2 < (y == 0).mean() < 0.3


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: gl.linear(gl.flatten(x, 1), x.context.ones((2, 18))), "sequence=7, linear"),
        (lambda x: gl.linear(gl.flatten(gl.max_pool1d(x.mT, 2), 1), x.context.ones((2, 9))), "sequence=8, linear"),
        (lambda x: sum(x[:, i] for i in range(x.shape[1])), r"(add|slice) ops.*gl\.scan"),
        (lambda x: gl.tanh(x) if x.shape[1] > 1000 else x, "tanh"),
        (lambda x: gl.tanh(x) if x.shape[1] % 2 else x, "tanh"),
        (lambda x: gl.tanh(x) if x.shape[1] == 1 else x, "sequence=1 .*tanh"),
        (lambda x: x * (2 if x.shape[1] > 3000 else 3), "literal .* multiply"),
        (lambda x: -gl.negative(scores(x)) if x.shape[1] > 30000 else scores(x), "too large to check.*negative"),
        (lambda x: x * math.sin(x.shape[1]), "literal .* multiply"),
        (lambda x: x[:, :100].mean(1), "slice"),
        (lambda x: x[..., 0] + in_numpy(x, np.hanning(x.shape[1])), "constant .* add"),
        (lambda x: gl.adaptive_avg_pool1d(x.mT, 3), "sum_pool|gather|slice"),
        (lambda x: x * x.context.param([2.0]), "param"),
    ],
)
def test_an_axis_that_cannot_be_dynamic_is_an_error_that_names_the_op(function, message, ctx, path):
    with pytest.raises(gl.onnx.UnsupportedError, match=f"'sequence' cannot be dynamic: .*({message})"):
        gl.onnx.export(function, ctx.input((2, 6, 3), name="x"), path, dynamic_axes={"x": {1: "sequence"}})
    assert not path.exists()


@pytest.mark.parametrize(("change", "op"), [(gl.tanh, "tanh"), (lambda x: x * 3, "multiply")])
def test_a_branch_that_needs_both_axes_large_is_found(change, op, ctx, path):
    def model(x):
        return change(x) if min(x.shape) > 40 else x * 2

    with pytest.raises(ValueError, match=f"cannot be dynamic: .*{op}"):
        gl.onnx.export(model, ctx.input((2, 6), name="x"), path, dynamic_axes={"x": BOTH})


def test_a_range_leaves_out_the_sizes_where_the_model_differs(ctx, path):
    def model(x):
        return gl.squeeze(x.sum(2))

    example = ctx.input((2, 6, 3), name="x")
    with pytest.raises(ValueError, match="size_ranges"):
        gl.onnx.export(model, example, path)
    gl.onnx.export(model, example, path, size_ranges={"batch": (2, None)})
    check(ctx, model, path, [normal(2, 6, 3), normal(9, 6, 3)])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dynamic_axes": {"z": {0: "batch"}}}, ValueError, r"names \['z'\]"),
        ({"dynamic_axes": {"x": {2: "batch"}}}, ValueError, "axis 2 of 'x'"),
        ({"dynamic_axes": {"x": {0: "n", 1: "n"}}}, ValueError, "'n' has size 3"),
        ({"dynamic_axes": {"x": {0: "batch"}}}, ValueError, "'batch' cannot be dynamic.*concat"),
        ({"dynamic_axes": {"x": {"batch": 0}}}, TypeError, "must map axes to names"),
        ({"dynamic_axes": {"x": "batch"}}, TypeError, "must map axes to names"),
        ({"dynamic_axes": [0]}, TypeError, "must be a dict"),
        ({"size_ranges": {"length": (1, 5)}}, ValueError, "names 'length'"),
        ({"size_ranges": {"batch": 5}}, TypeError, "pair"),
        ({"size_ranges": {"batch": (3, 5)}}, ValueError, "hold the example's 2"),
        ({"input_names": ["y", "y"]}, ValueError, "different names"),
        ({"output_names": ["a", "b"]}, ValueError, "at most 1"),
        ({"metadata": {"a": 1}}, TypeError, "strings"),
    ],
)
def test_mistakes(options, error, message, ctx, path):
    examples = ctx.input((2, 3), name="x"), ctx.input((2, 1), name="y")
    with pytest.raises(error, match=message):
        gl.onnx.export(lambda x, y: gl.concat([x, y], 1), examples, path, **options)

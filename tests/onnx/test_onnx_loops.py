"""Loop and Scan, as PyTorch's two exporters write them and in the forms that those leave out."""

import gradloom as gl
import numpy as np
import pytest
import torch
from support.onnx_models import check_run, run_model, runtime_session, write_model
from torch import nn
from torch._higher_order_ops import scan, while_loop

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(4, 4)


class Appending(Layer):
    def forward(self, x):
        state, states = torch.zeros(1, 4), []
        for step in range(x.size(0)):
            state = torch.tanh(self.linear(state) + x[step])
            states.append(state)
        return torch.cat(states)


class Summing(Layer):
    def forward(self, x):
        state = torch.zeros(1, 4)
        for step in range(x.size(0)):
            state = torch.tanh(self.linear(state) + x[step])
        return state


class Scanning(Layer):
    def forward(self, x):
        def step(state, row):
            state = torch.tanh(self.linear(state) + row)
            return state, state[0].clone()

        return scan(step, torch.zeros(1, 4), x)[1]


class Breaking(Layer):
    def forward(self, x):
        total = torch.zeros(1, 4)
        for step in range(x.size(0)):
            total = total + self.linear(x[step]).abs()
            if bool(total.sum() > 9):
                break
        return total


class Growing(Layer):
    def forward(self, x):
        while bool(x.abs().sum() < 30):
            x = torch.cat([x, self.linear(x[-1:]) + x[:1]])
        return x


class Repeating(Layer):
    def forward(self, x):
        for step in range(int((x[0, 0].abs() * 5).long())):
            x = self.linear(x) + x[: step + 1].mean()
        return x


class Settling(Layer):
    def forward(self, x):
        start = (torch.tensor(0), x)
        return while_loop(lambda _, y: y.abs().sum() < 100, lambda n, y: (n + 1, self.linear(y) + 2 * y), start)


def exported(kind, folder):
    module, path, example = kind().eval(), folder / "m.onnx", (torch.ones(3, 4),)
    if kind in (Scanning, Settling):
        torch.onnx.export(module, example, path, dynamic_shapes={"x": {0: "steps"}}, verbose=False)
    else:
        names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "steps"}}}
        torch.onnx.export(torch.jit.script(module), example, path, dynamo=False, **names)
    return path


def check_gradients(model, module, data):
    ctx = model.parameters()[0].context
    x, wanted_x = ctx.input(data.shape), torch.tensor(data, requires_grad=True)
    y, wanted = model(x), module(wanted_x)
    wanted.square().sum().backward()
    got = ctx.graph(y, *gl.grad((y * y).sum(), [x, dict(model.named_parameters())["linear.bias"]])).run({x: data})
    for ours, theirs in zip(got, (wanted.detach(), wanted_x.grad, module.linear.bias.grad), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5)


@pytest.mark.parametrize("kind", [Appending, Scanning])
def test_recurrences_of_any_length(kind, tmp_path):
    ctx, path = gl.Context(threads=1), exported(kind, tmp_path)
    model, session = gl.onnx.load(ctx, path), runtime_session(path)
    for steps in (2, 40, 10_500 if kind is Scanning else 2000):
        check_run(model, session, {"x": normal(steps, steps, 4)})
    for steps in (3, 40):
        check_gradients(model, Appending(), normal(0, steps, 4))
    ops = [node._handle.op for node in ctx.graph(model(ctx.input((500, 4)))).nodes]
    assert ops.count("scan") == 1 and "tanh" not in ops


def test_an_imported_loop_is_exported_for_any_length(tmp_path):
    model = gl.onnx.load(gl.Context(threads=1), exported(Summing, tmp_path))
    gl.onnx.export(model, normal(0, 5, 4), tmp_path / "again.onnx")
    for steps in (1, 50):
        (got,) = runtime_session(tmp_path / "again.onnx").run(None, {"x": (x := normal(steps, steps, 4))})
        np.testing.assert_allclose(got, Summing()(torch.tensor(x)).detach(), 1e-4, 1e-5)


def test_a_break_that_depends_on_data_fits_in_one_graph(tmp_path):
    model = gl.onnx.load(gl.Context(threads=1), path := exported(Breaking, tmp_path))
    for seed, steps in enumerate((2, 12, 40)):
        x = normal(seed, steps, 4)
        x[10:] = 1e30  # The loop ends before these, so they reach neither its result nor a gradient.
        check_gradients(model, Breaking(), x)
        check_run(model, runtime_session(path), {"x": x})


@pytest.mark.parametrize("kind", [Growing, Repeating, Settling])
def test_loops_whose_length_depends_on_data(kind, tmp_path):
    ctx, path = gl.Context(threads=1), exported(kind, tmp_path)
    model, session = gl.onnx.load(ctx, path), runtime_session(path)
    for seed, scale in enumerate((1, 0.01, 3, 1) + (50,) * (kind is not Repeating)):
        check_run(model, session, feeds := {"x": normal(seed, 3, 4) * np.float32(scale)}, 1e-4)
        results = model(**feeds)
        last = results[-1] if isinstance(results, tuple) else results
        np.testing.assert_allclose(last.numpy(), session.run(None, feeds)[-1], 1e-4, 1e-4, strict=True)
    with pytest.raises(gl.onnx.UnsupportedError, match=r"Loop.*model\.run"):
        model(ctx.input((3, 4)))


def load(folder, text, **initializers):
    path = write_model(folder / "m.onnx", text, **initializers)
    return gl.onnx.load(gl.Context(threads=1), path), runtime_session(path)


COUNTING = """g (int64 n, bool go, float[2] x) => (y, all) {
    y, all = Loop(n, go, x) <body = b (int64 i, bool c, float[2] v) => (bool more, float[2] w, float[2] u) {
        f = Cast<to = 1>(i) u = Sub(x, f) w = Add(v, step) s = ReduceSum<keepdims = 0>(w) more = Less(s, end) }> }"""


@pytest.mark.parametrize(("limit", "go"), [(0, True), (-1, True), (5, False), (3, True), (2**63 - 1, True)])
def test_limits_and_conditions_that_are_inputs(limit, go, tmp_path):
    model, session = load(tmp_path, COUNTING, step=np.float32(1), end=np.float32(21_000))
    check_run(model, session, {"n": np.array(limit), "go": np.array(go), "x": np.float32([1, 2])})
    assert len(model._stage_cache._stages) <= 2


def test_a_long_loop_that_counts_in_its_state(tmp_path):
    """Converters from TensorFlow write a counter and a comparison in place of a trip count."""
    text = """g (float[n, 2] x) => (count, total, all) { shape = Shape(x) n = Gather(shape, zero)
        count, total, all = Loop(most, yes, zero, start) <body = b (int64 i, bool c, int64 k, float[2] v) => (
            bool more, int64 next, float[2] w, float[2] u) {
                row = Gather(x, k) w = Add(v, row) u = Neg(w) next = Add(k, one) more = Less(next, n) }> }"""
    stored = {"zero": np.array(0), "one": np.array(1), "most": np.array(2**31 - 1), "yes": np.array(True)}
    model, session = load(tmp_path, text, start=np.zeros(2, "f"), **stored)
    for steps in (3, 150):
        check_run(model, session, feeds := {"x": normal(steps, steps, 2)})
        got = run_model(model.parameters()[0].context, model, feeds)
        np.testing.assert_allclose(got[2], -feeds["x"].cumsum(0), 1e-5, 1e-5)


@pytest.mark.parametrize("steps", [1, 4, 30])
@pytest.mark.parametrize(
    "product",
    ["p = Mul(a, b)", "m = Greater(a, b) k = Compress(a, m) r = ReduceSum(k) p = Mul(b, r)"],
    ids=["fixed", "selecting"],
)
def test_scan_along_other_axes_and_backwards(steps, product, tmp_path):
    text = f"""g (float[2] s, float[2, n] x, float[n, 2] z) => (last, p_all, t_all) {{
        last, p_all, t_all = Scan(s, x, z) <num_scan_inputs = 2, scan_input_axes = [1, 0],
            scan_input_directions = [1, 0], scan_output_axes = [0, -1], scan_output_directions = [1, 0],
            body = b (float[2] v, float[2] a, float[2] b) => (float[2] w, float[2] p, float[2] t) {{
                {product} w = Add(v, p) t = Neg(w) }}> }}"""
    check_run(*load(tmp_path, text), {"s": normal(0, 2), "x": normal(1, 2, steps), "z": normal(2, steps, 2)})


def test_nested_loops_over_int8(tmp_path):
    text = """g (int8[2] x, int64 n) => (y) {
        y = Loop(n, , x) <body = outer (int64 i, bool c, int8[2] v) => (bool d, int8[2] w) { d = Identity(c)
            w = Loop(twenty, , v) <body = inner (int64 j, bool e, int8[2] a) => (bool f, int8[2] b) {
                f = Identity(e) b = Add(a, x) }> }> }"""
    model, x = gl.onnx.load(gl.Context(), write_model(tmp_path / "m.onnx", text, twenty=np.array(20))), np.int8([3, -7])
    for n in (2, 30):
        wanted = (x.astype(int) * (20 * n + 1)).astype(np.int8)
        np.testing.assert_array_equal(model.run(x, n), wanted, strict=True)
        np.testing.assert_array_equal(model(x, n).numpy(), wanted)


def test_a_bad_index_in_a_loop_raises(tmp_path):
    text = """g (float[3] x, int64 n) => (y) {
        y = Loop(n, "") <body = b (int64 i, bool c) => (bool d, float u) { d = Identity(c) u = Gather(x, i) }> }"""
    model = gl.onnx.load(gl.Context(), write_model(tmp_path / "m.onnx", text))
    with pytest.raises(IndexError, match="Loop"):
        model.run([1, 2, 3], 4)
    assert model.run([1, 2, 3], 2).tolist() == [1, 2]

"""Sizes that depend on data: masks that fit in one graph, `model.run`, and results that must not go stale."""

import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import gradloom as gl
import numpy as np
import pytest
import torch
from gradloom.onnx import _stages
from support.onnx_models import check_run, runtime_session, write_model
from torch import nn

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning", "ignore::torch.jit.TracerWarning"
)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


class Assigning(nn.Module):
    def __init__(self, masks_rows):
        super().__init__()
        self.linear, self.gain, self.masks_rows = nn.Linear(4, 4), nn.Parameter(torch.tensor([1.5])), masks_rows

    def forward(self, x):
        y = self.linear(x)
        root, rows = y.clone(), y.clone()
        y[y < 0] = 0
        is_positive = root > 0
        root[is_positive] = root[is_positive].sqrt() * self.gain + x[is_positive]
        rows[x[:, 0] > 0 if self.masks_rows else x > 0] = 1
        return y + root * rows


@pytest.mark.parametrize("dynamo", [True, False])
def test_assignments_through_masks_train_in_one_graph(dynamo, tmp_path):
    torch.manual_seed(0)
    module, ctx = (
        Assigning(masks_rows=dynamo).eval(),
        gl.Context(),
    )  # The older exporter writes an invalid file for rows.
    torch.onnx.export(module, (torch.randn(5, 4),), tmp_path / "m.onnx", dynamo=dynamo, verbose=False)
    model, x = gl.onnx.load(ctx, tmp_path / "m.onnx"), ctx.input((5, 4))
    y = model(x)
    graph = ctx.graph(y).backward(y.sum())
    for data in (normal(0, 5, 4), normal(1, 5, 4)):
        module.zero_grad()
        (wanted := module(torch.tensor(data))).sum().backward()
        np.testing.assert_allclose(graph.run({x: data}), wanted.detach(), 1e-5, 1e-6)
        for name, parameter in module.named_parameters():
            np.testing.assert_allclose(dict(model.named_parameters())[name].grad.numpy(), parameter.grad, 1e-4, 1e-5)


class Selecting(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        y = self.linear(x)
        rows, filled = y[x[:, 0] > 0], y.clone()
        filled[y > 0] = y[y > 0].cumsum(0)
        values, inverse, counts = torch.unique((x * 2).long(), return_inverse=True, return_counts=True)
        repeated = torch.repeat_interleave(y, (x[:, 1].abs() * 3).long(), 0)
        return self.linear(rows).softmax(1), filled, values, inverse, counts, repeated, torch.nonzero(x > 1)


def test_selections_from_pytorch_on_new_data(tmp_path):
    torch.manual_seed(0)
    module, path, rows = Selecting().eval(), tmp_path / "m.onnx", {"x": {0: "rows"}}
    torch.onnx.export(module, (torch.randn(5, 4),), path, dynamic_shapes=rows, verbose=False)
    model = gl.onnx.load(gl.Context(), path)
    assert list(model.state_dict()) == ["linear.weight", "linear.bias"]
    for x in [*(normal(seed, 5 + seed % 2, 4) for seed in range(6)), np.zeros((5, 4), "f"), normal(0, 5, 4)]:
        for got, called, wanted in zip(model.run(x), model(x), module(torch.tensor(x)), strict=True):
            np.testing.assert_allclose(got, wanted.detach().numpy(), 1e-5, 1e-6, strict=True)
            np.testing.assert_allclose(called.numpy(), wanted.detach().numpy(), 1e-5, 1e-6, strict=True)


POSITIVES = """g (float[n, 3] x) => (y) {
    p = MatMul(x, w) m = Greater(p, zero) i = NonZero(m) t = Transpose(i) s = GatherND(p, t) y = Add(s, s) }"""


@pytest.fixture
def positives(tmp_path):
    """Twice the positive elements of `x @ w`, where `w` starts as the identity."""
    path = write_model(tmp_path / "m.onnx", POSITIVES, w=np.eye(3, dtype="f"), zero=np.float32(0))
    return gl.onnx.load(gl.Context(threads=1), path)


@pytest.fixture
def builds(monkeypatch):
    """Gets an item for each stage that is built."""
    built, build = [], _stages._build
    monkeypatch.setattr(_stages, "_build", lambda *arguments: built.append(1) or build(*arguments))
    return built


def test_new_values_of_old_sizes_build_nothing(positives, builds):
    x = np.float32([[1, -2, 3], [-4, 5, -6]])
    assert positives.run(x).tolist() == [2, 6, 10]
    count = len(builds)
    x *= -1
    assert positives.run(x=x).tolist() == [4, 8, 12]
    assert positives.run({"x": x[::-1]}).tolist() == [8, 12, 4]
    assert len(builds) == count == 2
    assert positives.run(abs(x)).tolist() == [2, 4, 6, 8, 10, 12]
    assert len(builds) == 3


@pytest.mark.parametrize(("limit", "value"), [("_MOST_STAGES", 8), ("_MOST_BYTES", 20_000)])
def test_the_stages_that_are_kept_are_bounded(positives, monkeypatch, limit, value):
    monkeypatch.setattr(_stages, limit, value)
    for rows in range(1, 60):
        x = normal(rows, rows, 3)
        np.testing.assert_array_equal(positives.run(x), 2 * x[x > 0])
    gc.collect()
    context = positives.parameters()[0].context
    assert 2 <= sum(type(item) is gl.Graph and item.context is context for item in gc.get_objects()) <= 8


def test_runs_follow_weights_adapters_and_copies(positives):
    x = np.float32([[1, -2, 3]])
    assert positives.run(x).tolist() == [2, 6]
    twins = [copy.deepcopy(positives), pickle.loads(pickle.dumps(positives))]
    positives.load_state_dict({"w": -np.eye(3)})
    assert positives.run(x).tolist() == [4]
    assert [twin.run(x).tolist() for twin in twins] == [[2, 6]] * 2
    gl.nn.lora(positives, rank=1, alpha=1)
    positives.load_state_dict({"w.lora_A.weight": [[1, 0, 0]], "w.lora_B.weight": [[5], [0], [0]]}, strict=False)
    assert positives.run(x).tolist() == [8, 4]


def test_runs_from_several_threads(positives):
    batches = [normal(seed, 4, 3) for seed in range(200)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(batches, pool.map(positives.run, batches), strict=True):
            np.testing.assert_array_equal(y, 2 * x[x > 0])


def test_a_graph_refuses_sizes_that_it_cannot_know(positives):
    with pytest.raises(gl.onnx.UnsupportedError, match=r"NonZero.*depends on the values in .images.*model\.run"):
        positives(positives.parameters()[0].context.input((2, 3), name="images"))


def test_a_graph_with_sizes_from_arrays_has_gradients_and_never_goes_stale(positives):
    (w,), y = positives.parameters(), positives(np.float32([[1, -2, 3]]))
    graph = y.context.graph(y).backward(y.sum())
    assert graph.run().tolist() == [2, 6]
    assert w.grad.numpy().tolist() == [[2, 0, 2], [-4, 0, -4], [6, 0, 6]]
    w.set(2 * np.eye(3))
    assert graph.run().tolist() == [4, 12]
    w.set(-np.eye(3))
    for compute in (graph.run, y.numpy):
        with pytest.raises(ValueError, match="no longer those that this graph was built with"):
            compute()


def test_an_empty_result_that_could_go_stale_warns(positives):
    with pytest.warns(UserWarning, match="keeps it empty"):
        assert positives(np.float32([[-1, -2, -3]])).shape == (0,)


def test_a_size_from_random_numbers(tmp_path):
    text = """g (float[200] x) => (y, u) {
        u = RandomUniformLike(x) m = Less(u, x) y = Compress(u, m) }"""
    model, halves = gl.onnx.load(gl.Context(), write_model(tmp_path / "m.onnx", text)), np.full(200, 0.5)
    runs = [model.run(halves) for _ in range(5)]
    assert len({len(y) for y, _ in runs}) > 1
    for y, draws in runs:
        np.testing.assert_array_equal(y, draws[draws < 0.5])
    y, draws = model(halves)
    np.testing.assert_array_equal(y.numpy(), draws.numpy()[draws.numpy() < 0.5])
    graph = y.context.graph(y)
    with pytest.raises(ValueError, match="random numbers"):
        graph.run(), graph.run()


@pytest.mark.parametrize(
    "body",
    [
        "y = Slice(x, zero, k)",
        "y, places = TopK(x, k)",
        "y = CenterCropPad(x, k)",
        "d = Cast<to = 11>(k) h = Add(d, d) n = Cast<to = 7>(h) y = Tile(x, n)",
        "s = Squeeze(k) y = Range(s, nine, s)",
        """c = Greater(k, one) y = If(c) <then_branch = a () => (t) { t = Tile(x, k) },
            else_branch = b () => (e) { i = Mul(k, nine) j = Sub(i, nine) e = Gather(x, j) }>""",
    ],
)
def test_an_input_that_decides_a_size(body, tmp_path):
    stored = {"zero": np.array([0]), "one": np.array([1]), "nine": np.array(9)}
    path = write_model(tmp_path / "m.onnx", f"g (float[5] x, int64[1] k) => (y) {{ {body} }}", **stored)
    model, session = gl.onnx.load(gl.Context(), path), runtime_session(path)
    for seed, k in enumerate((2, 3, 1, 2)):
        check_run(model, session, {"x": normal(seed, 5), "k": np.array([k])})


def test_a_detectors_last_steps(tmp_path):
    text = """g (float[2, 300, 4] boxes, float[2, 3, 300] logits) => (kept, chosen) { scores = Sigmoid(logits)
        kept = NonMaxSuppression<center_point_box = 1>(boxes, scores, most, overlap, least)
        places = Gather<axis = 1>(kept, columns) chosen = GatherND(boxes, places) }"""
    stored = {"most": np.array([40]), "overlap": np.float32([0.3]), "least": np.float32([0.7])}
    path = write_model(tmp_path / "m.onnx", text, columns=np.array([0, 2]), **stored)
    model, session = gl.onnx.load(gl.Context(), path), runtime_session(path)
    for seed, shift in enumerate((0, 1, -9)):
        check_run(model, session, {"boxes": abs(normal(seed, 2, 300, 4)), "logits": normal(9, 2, 3, 300) + shift})


def test_the_caller_owns_what_a_run_returns(tmp_path):
    text = "g (float[2] x) => (same, shape, w) { same = Identity(x) shape = Shape(x) }"
    model, x = gl.onnx.load(gl.Context(), write_model(tmp_path / "m.onnx", text, w=np.array([7]))), np.float32([1, 2])
    for _ in range(2):
        results = model.run(x)
        assert [result.tolist() for result in results] == [[1, 2], [2], [7]]
        for result in results:
            result[:] = 0


def test_a_run_checks_its_arguments(positives):
    with pytest.raises(TypeError, match=r"takes the inputs \['x'\]"):
        positives.run({"z": normal(0, 1, 3)})
    with pytest.raises(ValueError, match=r"'x' must have shape \('n', 3\), not \(3,\)"):
        positives.run(normal(0, 3))
    for bad in ([["a", "b", "c"]], None):
        with pytest.raises(TypeError, match="'x' must be float32"):
            positives.run(bad)

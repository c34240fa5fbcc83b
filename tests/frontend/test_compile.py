"""gl.compile, and ops that users add."""

import collections
import concurrent.futures

import gradloom as gl
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal


@pytest.fixture(params=["reference", "cpu"])
def ctx(request):
    return gl.Context(request.param, threads=2)


def test_one_graph_per_shape_and_dtype(ctx):
    w, traced = ctx.param([1, 2]), []

    @gl.compile
    def scaled(x):
        traced.append((x.shape, x.dtype.name))
        return x * w

    for rows in (3, 1, 3, 0, 1):
        assert_array_equal(scaled(np.full((rows, 2), rows / 2)), np.tile([rows / 2, rows], (rows, 1)))
    assert_array_equal(scaled([[5, 5]]), [[5, 10]])
    assert traced == [((3, 2), "float32"), ((1, 2), "float32"), ((0, 2), "float32"), ((1, 2), "int64")]
    w.set([0, 1])
    assert_array_equal(scaled([[5, 5]]), [[0, 5]])
    assert scaled.__name__ == "scaled"


def test_the_context_is_that_of_the_tensors_which_the_function_uses():
    older, newer = gl.Context("reference"), gl.Context()
    w = older.param([2.0])
    product = gl.compile(lambda x: x * w)
    assert product([3.0]) == 6
    assert product.graphs[0].context is older
    with pytest.raises(ValueError, match="different contexts"):
        gl.compile(lambda x: x * w, ctx=newer)([3.0])
    older.close()
    with pytest.raises(ValueError, match=r"closed|different contexts"):
        product([3.0])


def test_a_function_without_tensors_of_its_own_outlives_any_context():
    double = gl.compile(lambda x: x * 2)
    with gl.Context():
        assert double(1.5) == 3
    assert double(2.5) == 5


def test_floats_are_inputs_and_other_settings_select_a_graph(ctx):
    total = gl.compile(lambda x, scale, axis=None: gl.sum(x, axis) * scale, ctx=ctx)
    x = np.float32([[1, 2], [3, 4]])
    assert [total(x, 0.5), total(x, 2.0)] == [5, 20]
    assert len(total.graphs) == 1
    assert_array_equal([total(x, 1.0, axis=0), total(x, 1.0, axis=1)], [[4, 6], [3, 7]])


def test_nested_arguments_and_results(ctx):
    State = collections.namedtuple("State", "h c")

    @gl.compile(ctx=ctx)
    def step(batch, state):
        return {"y": batch["x"] + batch["more"][1], "state": State(state.c, state.h), "note": None}

    result = step({"x": np.ones(2), "more": [np.zeros(1), np.full(2, 4)]}, State(1.0, 2.0))
    assert (result["y"].tolist(), result["state"].h, result["state"].c, result["note"]) == ([5, 5], 2, 1, None)


def test_training_steps_share_one_model_across_batch_sizes(ctx):
    w = ctx.param(0.0)
    step = gl.compile(lambda x: (gl.mean(w * x), w + 0), optimizer=gl.optim.SGD(0.5, momentum=0.5))
    assert step([1.0, 3.0]) == (0, 0)
    assert step([4.0]) == (-4, -1)
    assert step(ctx.constant([0.0]))[1] == -3.5
    assert w.item() == -4.75


def test_a_function_may_return_its_own_graph(ctx):
    total = ctx.state(0.0)
    add = gl.compile(lambda x: ctx.graph(total).assign({total: total + gl.sum(x)}))
    assert [add([1.0, 2.0]), add([4.0]), total.item()] == [0, 3, 7]


def test_tensors_pass_through_so_compiled_functions_compose(ctx):
    square, x = gl.compile(lambda x: x * x), ctx.param(3.0)
    assert gl.grad(square(x), x)[0].item() == 6
    assert gl.compile(lambda y: square(y) + x)(2.0) == 7


def test_modules_follow_their_mode_and_methods_their_instance(ctx):
    dropout = gl.nn.Dropout(0.5)
    run = gl.compile(lambda x: dropout(x) + 1, ctx=ctx)
    for training in (False, True, False, True):
        dropout.train(training)
        assert set(run(np.ones(99))) == ({1, 3} if training else {2})
    assert len(run.graphs) == 2

    class Scale:
        def __init__(self, factor):
            self.factor = ctx.param(factor)

        @gl.compile
        def apply(self, x):
            return x * self.factor

    assert [Scale(factor).apply(2.0) for factor in (3, 4)] == [6, 8]


def test_the_cache_drops_the_graph_that_was_used_longest_ago(ctx):
    identity = gl.compile(lambda x: x, ctx=ctx, max_graphs=2)
    for size in (1, 2, 1, 3):
        identity(np.zeros(size))
    assert [graph.outputs[0].shape for graph in identity.graphs] == [(1,), (3,)]
    identity.clear()
    assert not identity.graphs


def test_threads_share_a_compiled_function(ctx):
    total = gl.compile(gl.sum, ctx=ctx, max_graphs=3)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: total(np.full(n % 5, n)), range(200)))
    assert results == [n % 5 * n for n in range(200)]


def test_mistakes_with_compile(ctx):
    with pytest.raises(TypeError, match="must be callable"):
        gl.compile(ctx)
    with pytest.raises(TypeError, match="must return tensors"):
        gl.compile(lambda x: None)([1.0])
    with pytest.raises(TypeError, match="hashable"):
        gl.compile(lambda x: x)({1, 2})


def test_a_custom_gradient_replaces_the_true_one(ctx):
    @gl.custom_op(gradient=lambda incoming, output, x, step: incoming * step)
    def quantize(x, step):
        return gl.round(x / step) * step

    x = ctx.param([0.3, 1.4])
    y = quantize(x, step=0.5)
    loss = gl.sum(y * y)
    assert_array_equal(ctx.graph(y).backward(loss).run(), [0.5, 1.5])
    assert_array_equal(x.grad.numpy(), [0.5, 1.5])


def test_custom_gradients_are_unbroadcast_may_be_none_and_differentiate_again(ctx):
    op = gl.custom_op(lambda a, b, c: a * a * b + c, lambda g, y, a, b, c: (2 * g * a * b, g * a * a, None))
    a, b, c = ctx.param([1, 2]), ctx.param(3), ctx.param(5)
    by_a, by_b, by_c = gl.grad(gl.sum(op(a, b, c)), [a, b, c])
    assert [t.numpy().tolist() for t in (by_a, by_b, by_c, *gl.grad(gl.sum(by_a), a))] == [[6, 12], 5, 0, [6, 6]]


def test_a_parameter_that_a_custom_op_hides_is_refused(ctx):
    w = ctx.param([1.0], name="w")
    with pytest.raises(ValueError, match=r'scaled: it uses the parameter "w"'):
        gl.custom_op(lambda x: x * w, lambda g, y, x: g * w, name="scaled")(ctx.input((1,)))


def test_a_numpy_op_runs_on_every_run_with_its_gradient(ctx):
    @gl.numpy_op(
        gradient=lambda g, y, a, b: (np.linalg.solve(a.T, g)[:, None] * -y, np.linalg.solve(a.T, g)),
        shape=lambda a, b: b,
    )
    def solve(a, b):
        return np.linalg.solve(a, b)

    a, b = ctx.param([[2, 0], [1, 4]]), ctx.input((2,))
    y = solve(a.T, b * 2)
    graph = ctx.graph(y + 1, *gl.grad(gl.sum(y), [a, b]))
    for scale in (1, 3):
        value, by_a, by_b = graph.run({b: [2 * scale, 4 * scale]})
        assert_allclose(value, [scale + 1, 2 * scale + 1], 1e-6)
        assert_allclose(by_a, -scale * np.outer([1, 2], [0.5, 0.125]), 1e-6)
        assert_allclose(by_b, [1, 0.25], 1e-6)


def test_a_numpy_op_sees_the_whole_batch_between_layers(ctx):
    shapes = []
    center = gl.numpy_op(lambda x: shapes.append(x.shape) or x - x.mean(0), lambda g, y, x: g - g.mean(0))
    x, w = ctx.state(np.random.default_rng(0).normal(size=(70, 3, 12, 12))), ctx.param(np.ones((8, 3, 3, 3)))
    hidden = gl.relu(gl.conv2d(x, w))
    losses = [gl.mean(gl.tanh(y)) for y in (center(hidden), hidden - hidden.mean(0))]
    ours, wanted = ctx.graph(*(gl.grad(loss, w)[0] for loss in losses)).run()
    assert_allclose(ours, wanted, atol=1e-6)
    assert shapes == [(70, 8, 10, 10)]


def test_a_numpy_op_may_change_the_shape_and_dtype(ctx):
    count = gl.numpy_op(lambda x, bins: np.bincount(x, minlength=bins), shape=lambda _, bins: bins, dtype="int32")
    assert_array_equal(count(ctx.state([0, 2, 2]), bins=4).numpy(), np.int32([1, 0, 2, 0]), strict=True)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x[:1], ValueError, r"mine gave shape \(1,\) where \(2,\) was declared"),
        (lambda x: None, TypeError, "mine gave object"),
        (lambda x: {}["missing"], KeyError, "missing"),
    ],
)
def test_a_failing_numpy_op_raises_and_leaves_the_context_usable(ctx, function, error, message):
    x = ctx.param([1, 2])
    with pytest.raises(error, match=message):
        gl.numpy_op(function, name="mine")(x).numpy()
    assert gl.sum(x).item() == 3


@pytest.mark.parametrize("make", [gl.custom_op, gl.numpy_op])
def test_missing_and_misshapen_gradients_name_the_op(ctx, make):
    x = ctx.param([1, 2])
    for gradient, message in [
        (None, "the op mine has no gradient"),
        (lambda g, y, x: (g, g), "mine: its gradient gave 2 values for 1 arguments"),
        (lambda g, y, x: np.ones(3), "mine: its gradient gave"),
    ]:
        with pytest.raises(ValueError, match=message):
            gl.grad(gl.sum(make(lambda x: x * 2, gradient, name="mine")(x)), x)[0].numpy()

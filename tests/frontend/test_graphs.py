"""Contexts, leaves and graphs."""

import copy
import gc
import re

import gradloom as gl
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose, assert_array_equal
from support.op_cases import assert_close
from support.op_cases.case import DTYPES


@pytest.fixture(params=["reference", "cpu"])
def ctx(request):
    return gl.Context(request.param, threads=2)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def test_feeds_by_tensor_or_name_and_results_that_the_caller_owns(ctx):
    x, y = ctx.input((2,), name="x"), ctx.input((), "int64", name="y")
    graph = ctx.graph(x * y, x)
    first = graph.run({"x": [1, 2], y: 3})
    second = graph.run({"x": np.array([[5.0, 0], [6, 0]])[:, 0]})
    assert_array_equal(first, [[3, 6], [1, 2]])
    assert_array_equal(second, [[15, 18], [5, 6]])
    assert first[0].flags.owndata and first[0].flags.writeable
    assert isinstance(ctx.graph(x).run(), np.ndarray)


def test_data_takes_the_nearest_dtype(ctx):
    assert ctx.param([1, 2]).dtype == ctx.constant([0.5]).dtype == ctx.input(()).dtype == np.float32
    assert ctx.constant(np.int8([1])).dtype == np.int32
    assert_array_equal(ctx.constant(np.array([1, 2], ">f4")).numpy(), [1, 2])
    for dtype in DTYPES:
        data = np.arange(24).reshape(1, 2, 1, 3, 2, 2).astype(dtype)
        assert_close(np.asarray(ctx.state(data)), data, 0)


def test_a_leaf_is_a_copy_of_its_data(ctx):
    data = np.ones(3, np.float32)
    leaves = [ctx.param(data), ctx.constant(data), ctx.state(data)]
    data[:] = 0
    assert_array_equal([leaf.numpy() for leaf in leaves], np.ones((3, 3)))


def test_names_find_live_tensors(ctx):
    w = ctx.param([1.0], name="w")
    assert ctx["w"] is w
    w.name = "größe"
    assert "w" not in ctx and ctx["größe"] is w
    del w
    with pytest.raises(KeyError):
        ctx["größe"]


def test_a_graph_keeps_alive_what_it_needs():
    graph = (ctx := gl.Context()).graph(ctx.input((2,), name="x") * ctx.param([2, 3]))
    del ctx
    gc.collect()
    assert_array_equal(graph.run({"x": [1, 2]}), [2, 6])


def test_offsets_count_in_row_major_order_however_a_filter_lies_in_memory(ctx):
    wanted = normal(8, 3, 3, 3)
    w = ctx.param(wanted)
    graph = ctx.graph(gl.conv2d(ctx.state(np.ones((1, 3, 3, 3))), w))
    graph.run()
    w.set([7, 8, 9], offset=26)
    wanted.flat[26:29] = [7, 8, 9]
    assert_array_equal(w.get(20, 30), wanted.flat[20:50])
    assert_array_equal(w.numpy(), wanted)
    assert_close(graph.run().ravel(), wanted.sum((1, 2, 3)))
    for offset, count in [(-1, 1), (215, 2), (0, -1), (2**62, 2**62)]:
        with pytest.raises(IndexError, match="do not fit"):
            w.get(offset, count)
    with pytest.raises(IndexError, match="do not fit"):
        w.set([1, 2], offset=215)


def test_copy_between_backends():
    source, target = gl.Context("cpu").param(normal(3, 4)), gl.Context("reference").input((4, 3))
    target.set(source.T)
    assert_array_equal(target.numpy(), normal(3, 4).T)


def test_derived_graphs_leave_their_source_alone(ctx):
    w = ctx.param([1, 2])
    loss = gl.sum(w * w)
    forward = ctx.graph(loss)
    extended, backward = forward.extend(w + 1), forward.backward(loss)
    update = backward.optimize(gl.optim.SGD(0.25))
    assert forward.run() == forward.copy().run() == copy.copy(forward).run() == 5
    assert_array_equal(extended.run()[1], [2, 3])
    assert_array_equal(w.grad.numpy(), [0, 0])
    for _ in range(2):
        backward.run()
        assert_array_equal([w.numpy(), w.grad.numpy()], [[1, 2], [2, 4]])
    assert [update.run(), update.run()] == [5, 1.25]
    assert_array_equal([w.numpy(), w.grad.numpy()], [[0.25, 0.5], [2, 4]])


def test_only_trainable_parameters_that_the_loss_depends_on_take_part(ctx):
    used, fixed, unused = (ctx.param([1.0]) for _ in range(3))
    fixed.requires_grad = False
    loss = gl.sum(used * fixed)
    update = ctx.graph(loss, unused * 2).backward(loss).optimize(gl.optim.SGD(0.5, weight_decay=1))
    update.compute()
    assert [used.item(), fixed.item(), unused.item()] == [0, 1, 1]
    assert [p is used for p in update.parameters] == [True]


def test_zero_grad(ctx):
    w = ctx.param([3.0])
    loss = gl.sum(w * w)
    backward = ctx.graph(loss).backward(loss, accumulate=True)
    backward.run()
    backward.run()
    assert w.grad.item() == 12
    backward.zero_grad()
    backward.run()
    assert w.grad.item() == 6


def test_grad_of_values_in_between_and_of_gradients(ctx):
    x, other = ctx.state(2.0), ctx.state([1.0, 1.0])
    square = x * x
    y = square * square
    by_square, first, unrelated = gl.grad(y, [square, x, other])
    (second,) = gl.grad(first, x)
    assert [t.item() for t in (by_square, first, second, gl.grad(second, x)[0])] == [8, 32, 48, 48]
    assert_array_equal(unrelated.numpy(), [0, 0])


def test_assign_reads_all_values_before_it_writes(ctx):
    a, b, count = ctx.state([1.0, 2]), ctx.state([3.0, 4]), ctx.state(np.int32([5, 5]))
    assert_array_equal(ctx.graph(a).assign({a: b[::-1], b: a, count: 0}).run(), [1, 2])
    assert_array_equal([a.numpy(), b.numpy(), count.numpy()], [[4, 3], [1, 2], [0, 0]])


def small_update(ctx, batch=16):
    x, y = ctx.input((batch, 3, 10, 10), name="images"), ctx.input((batch,), "int64", name="labels")
    filters = gl.init.normal(ctx.param(np.zeros((8, 3, 3, 3)), name="filters"), std=0.2)
    dense = gl.init.uniform(ctx.param(np.zeros((10, 128)), name="dense"), -0.1, 0.1)
    features = gl.flatten(gl.max_pool2d(gl.relu(gl.conv2d(x, filters)), 2), 1)
    loss = gl.cross_entropy(gl.linear(gl.dropout(features, 0.2), dense), y)
    feeds = {"images": normal(*x.shape), "labels": np.arange(batch) % 10}
    return ctx.graph(loss).backward(loss).optimize(gl.optim.AdamW()), feeds


def test_print_lists_nodes_shapes_and_the_arena(ctx):
    update, _ = small_update(ctx)
    for part in ('"images" float32(16, 3, 10, 10)', "conv", "(16, 8, 8, 8)", f"arena: {update.arena_bytes} bytes"):
        assert part in str(update)
    assert update.arena_bytes > 0


def test_the_arena_is_reused_along_a_chain(ctx):
    x, w = ctx.input((64, 64)), ctx.param(np.eye(64))
    for _ in range(50):
        x = gl.tanh(x @ w)
    assert ctx.graph(x).arena_bytes <= 6 * 64 * 64 * 4


def test_names_stay_text_in_dot(ctx):
    x = ctx.input((2,), name='a"]; b -> c [label="\\N &lt; <b>\nnext\\')
    dot = ctx.graph(x + x).to_dot()
    quoted = r'"(?:[^"\\]|\\.)*"'
    assert re.findall(quoted, dot)[0] == r'"a\"]; b -> c [label=\"\\N &amp;lt; <b>\nnext\\\ninput\nfloat32(2,)"'
    statements = re.sub(quoted, "", dot).splitlines()[1:-1]
    assert [line.strip() for line in statements if "->" in line] == ["n0 -> n1;"] * 2
    assert all(re.fullmatch(r"\s*n\d( -> n\d| \[[\w=, ]+\]);", line) for line in statements)


def test_profile_times_each_step_and_trains_nothing(ctx):
    (profiled, feeds), (plain, _) = small_update(ctx), small_update(gl.Context(ctx.backend, ctx.threads))
    profile = profiled.profile(feeds, repeats=2)
    assert any("conv" in step.name for step in profile) and "conv" in str(profile)
    assert profile.seconds > 0
    assert [profiled.run(feeds) for _ in range(3)] == [plain.run(feeds) for _ in range(3)]


def test_find_nan_names_the_first_node(ctx):
    x = ctx.input((2,))
    logarithm = gl.log(x)
    graph = ctx.graph(gl.sum(logarithm * 2))
    assert graph.find_nan({x: [1, 2]}) is None
    assert graph.find_nan({x: [1, -2]}) is logarithm


def test_a_frozen_graph_keeps_its_weights_and_folds_batch_norm(ctx):
    arrays = [normal(20, 3, 3, 3), normal(20), normal(20) ** 2 + 1, normal(20) + 2, normal(20) - 1]
    w, *vectors = leaves = [ctx.param(array) for array in arrays]
    x = ctx.input((2, 3, 9, 9))
    live = ctx.graph(gl.relu(gl.batch_norm(gl.conv2d(x, w), *vectors)))
    frozen = live.freeze()
    for leaf in leaves:
        leaf.set(np.zeros(leaf.shape))
    images, filters, *statistics = (torch.tensor(array).double() for array in [normal(*x.shape), *arrays])
    assert_close(frozen.run({x: normal(*x.shape)}), F.batch_norm(F.conv2d(images, filters), *statistics).relu().numpy())
    assert not live.run().any()
    if ctx.backend == "cpu":
        assert not re.search("multiply|rsqrt", " ".join(step.name for step in frozen.profile()))


def test_running_statistics_follow_pytorch_and_a_look_leaves_them_alone(ctx):
    x, mean, variance = ctx.state(normal(6, 4, 5)), ctx.state(np.zeros(4)), ctx.state(np.ones(4))
    y = gl.batch_norm(x, mean, variance, training=True, momentum=0.3)
    y.numpy()
    graph, theirs = ctx.graph(y), [torch.zeros(4), torch.ones(4)]
    for _ in range(2):
        graph.run()
        F.batch_norm(torch.tensor(normal(6, 4, 5)), *theirs, training=True, momentum=0.3)
    assert_allclose([mean.numpy(), variance.numpy()], torch.stack(theirs), atol=1e-6)


def test_initializers_have_their_distributions_and_follow_the_seed():
    def draws(backend, seed):
        ctx = gl.Context(backend, seed=seed)
        leaves = [ctx.param(np.zeros(100_000)) for _ in range(3)]
        filled = [gl.init.uniform(leaves[0], -1, 3), gl.init.normal(leaves[1], 5, 2), gl.init.normal(leaves[2], 5, 2)]
        return np.array([leaf.numpy() for leaf in filled])

    flat, bell, another = values = draws("cpu", 1)
    assert_allclose(np.quantile(flat, [0, 0.25, 0.5, 1]), [-1, 0, 1, 3], atol=0.03)
    assert_allclose(np.quantile(bell, [0.02275, 0.15866, 0.5, 0.97725]), [1, 3, 5, 9], atol=0.06)
    assert abs(np.corrcoef(bell, another)[0, 1]) < 0.02
    assert_array_equal(values, draws("reference", 1))
    assert (values != draws("cpu", 2)).mean() > 0.99


def test_dropout_draws_a_mask_per_run_and_per_call_which_its_gradient_shares(ctx):
    x = ctx.param(np.ones(20_000))
    first, second = gl.dropout(x, 0.75), gl.dropout(x, 0.75)
    graph = ctx.graph(first, second, *gl.grad(gl.sum(first), x))
    (a, b, gradient), (later, _, _) = graph.run(), graph.run()
    assert set(a) == {0, 4}
    assert_array_equal(gradient, a)
    assert_allclose([a.mean(), (a * b).mean(), (a * later).mean()], 1, atol=0.1)


def test_random_numbers_are_the_same_on_every_backend():
    backends = [("reference", 1), ("cpu", 1), ("cpu", 3)]
    draws = [gl.Context(backend, threads, seed=3).random((301, 67)).numpy() for backend, threads in backends]
    assert_array_equal(draws[1:], draws[:-1])


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_the_same_seed_and_thread_count_give_the_same_bits(threads):
    def trained(seed):
        update, feeds = small_update(gl.Context(threads=threads, seed=seed), batch=203)
        for _ in range(4):
            update.run(feeds)
        return b"".join(p.numpy().tobytes() for p in update.parameters)

    assert trained(7) == trained(7) == trained(7) != trained(8)


def test_the_package_exports_what_the_op_families_define_and_nothing_that_they_import():
    assert {"relu", "topk", "conv2d", "Context", "fit"} <= set(gl.__all__) <= set(dir(gl))
    assert not any(hasattr(gl, name) for name in ("call", "np", "Axes", "TensorLike", "Padding", "variant"))

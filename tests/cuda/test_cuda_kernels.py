"""The paths that only large or oddly laid out operands take, against NumPy or `reference`."""

import itertools

import gradloom as gl
import numpy as np
import pytest
from gradloom._cuda import jobs, lower, maps, products, tiling
from support.op_cases.harness import assert_close

TF32_TOLERANCE = 4 * 2.0**-11


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def results_of(ctx, build, arrays):
    outputs = build(*map(ctx.state, arrays))
    results = ctx.graph(*outputs).run()
    return results if len(outputs) > 1 else [results]


def check(build, *arrays, fast_math=False):
    """`build` gives a list of tensors."""
    got = results_of(gl.Context("cuda", fast_math=fast_math), build, arrays)
    wanted = results_of(gl.Context("reference"), build, arrays)
    for place, pair in enumerate(zip(got, wanted, strict=True)):
        assert_close(*pair, TF32_TOLERANCE if fast_math else 1e-5, label=f"result {place}")


def with_gradients(function):
    def build(*tensors):
        output = function(*tensors)
        return [output, *gl.grad(gl.sum(output * normal(*output.shape)), tensors)]

    return build


@pytest.mark.parametrize("tf32", [False, True], ids=["float32", "tf32"])
def test_every_tile_shape(gpu, is_real, monkeypatch, tf32):
    """Each with ragged edges, and with the operands' four orientations and the splits taking turns."""
    ctx, graphs = gl.Context("cuda", fast_math=tf32), []
    shapes = tiling.WARP_SHAPES if tf32 else tiling.THREAD_SHAPES
    for turn, shape in enumerate(shapes * (4 if is_real else 1)):
        variant = turn + turn // len(shapes) * (1 + len(shapes) % 2 * 2)
        splits, rounds = (2, 2) if turn % 3 == 0 else (1, 4)
        chosen = tiling.Tiling(*shape, splits, rounds, 2)
        monkeypatch.setattr(tiling, "choose", lambda *_, chosen=chosen: chosen)
        ragged = 4 if turn % 5 else 3
        m, n, k = chosen.tile_m + ragged, chosen.tile_n + ragged, 4 * chosen.tile_k - ragged
        a, b, bias = normal(m, k), normal(k, n), normal(n)
        lhs = ctx.state(a.T).T if variant % 2 else ctx.state(a)
        rhs = ctx.state(b.T).T if variant // 2 % 2 else ctx.state(b)
        graphs.append((chosen, ctx.graph(lhs @ rhs + ctx.state(bias)), a.astype(float) @ b + bias))
        graphs[-1][1].compute()
    for chosen, graph, wanted in graphs:
        assert_close(graph.run(), wanted, TF32_TOLERANCE if tf32 else 1e-5, label=str(chosen))


@pytest.mark.parametrize("fast_math", [False, True])
def test_convolution_with_packed_channels(gpu, fast_math):
    def convolve(x, w):
        return gl.conv2d(x, w, stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2)

    check(with_gradients(convolve), normal(3, 16, 9, 11), normal(24, 8, 3, 2), fast_math=fast_math)


def test_input_gradients_by_phase(gpu):
    def build(x, w):
        options = [{"stride": 2, "padding": 1}, {"stride": (3, 2), "padding": (2, 0)}, {"stride": (1, 4)}]
        return [with_gradients(lambda x, it=it: gl.conv2d(x, w, groups=2, **it))(x)[1] for it in options]

    check(build, normal(2, 8, 6, 8), normal(8, 4, 5, 3))


def test_depthwise_convolution_with_a_split_filter_gradient(gpu):
    check(with_gradients(lambda x, w: gl.conv2d(x, w, padding=1, groups=5)), normal(3, 5, 7, 9), normal(10, 1, 3, 3))


def test_cublas_gets_each_orientation_gap_and_batch(gpu, is_real, monkeypatch):
    monkeypatch.setattr(products, "CUBLAS_LEAST_PRODUCTS", 1)
    monkeypatch.setattr(products, "CUBLAS_LEAST_SIDE", 1)

    def build(x):
        def views(rows, columns):
            return [x[0, 1 : 1 + rows, :columns], x[1, :columns, 2 : 2 + rows].T, x[2:, :rows, :columns].mT.mT]

        sizes = [(5, 7, 3), (1, 7, 3), (5, 1, 3), (5, 7, 1)]
        pairs = [pair for m, k, n in sizes for pair in itertools.product(views(m, k), views(k, n))]
        return [a @ b for a, b in pairs] + [x[::2].mT @ x[1::2], x[:2] @ x[2:].mT]

    check(build, normal(4, 9, 10))
    assert is_real or gpu.cublas.products >= 38


def test_float32_is_float32_unless_fast_math_is_on(gpu, is_real):
    side = 1024 if is_real else 64
    x, identity = np.full((side, side), 2049, np.float32), np.eye(side, dtype=np.float32)

    def build(x, identity):
        return [x @ identity, gl.conv2d(x.reshape(1, side, side, 1), identity.reshape(side, side, 1, 1))]

    assert all((result == 2049).all() for result in results_of(gl.Context("cuda"), build, (x, identity)))
    for result in results_of(gl.Context("cuda", fast_math=True), build, (x, identity)):
        assert set(np.unique(result)) <= {2048, 2050}


def test_packed_maps_and_split_reductions(gpu, monkeypatch):
    monkeypatch.setattr(maps, "PACKED_FROM", 1)
    monkeypatch.setattr(maps, "UNSPLIT_ROUNDS", 2)

    def build(x, row):
        y = gl.tanh(x + row)
        halves = x[:, :, 1:9].astype("float16") * x[:, :, ::-2].astype("bfloat16")
        whole = (x * 9).astype("int32")
        return [y, y.sum((0, 1)), y.max((0, 1)), halves, x.sum(), x.sum((0, 2)), whole.min(1), x.reshape(2, -1).sum(1)]

    check(build, normal(30, 40, 16), normal(16))


def test_long_rows(gpu, monkeypatch):
    monkeypatch.setattr(lower, "SORTED_RUN", 64)
    x = normal(3, 2500)
    ties = np.round(x[:, :300] * 3)
    ties[1, ::17] = np.nan

    def build(x, ties):
        rows = [gl.softmax(x), gl.layer_norm(x + 1000, (2500,)), gl.cumulative_sum(x, axis=1), gl.argmax(x, axis=1)]
        return [*rows, gl.argsort(ties), gl.argsort(ties, descending=True), gl.topk(ties, 5)[1]]

    check(build, x, ties)


def test_scatter_with_atomics(gpu, monkeypatch):
    monkeypatch.setattr(lower, "SEARCHED_PICKS", 0)
    picks = np.random.default_rng(0).integers(-7, 7, 300)
    check(with_gradients(lambda table: gl.take(table, picks, axis=0)), normal(7, 12))


def test_64_bit_indices(gpu, monkeypatch):
    monkeypatch.setattr(jobs, "NARROW_INDEX_LIMIT", 0)

    def network(x, w):
        return gl.log_softmax(gl.max_pool2d(gl.conv2d(x, w, padding=1), 2).reshape(2, -1))[:, [3, 0, 3]].sum(0)

    check(with_gradients(network), normal(2, 3, 6, 6), normal(4, 3, 3, 3))


def test_random_numbers_are_those_of_the_other_backends(gpu):
    graphs = [(ctx := gl.Context(backend, seed=7)).graph(ctx.random((3, 200))) for backend in ("cuda", "reference")]
    for _ in range(3):
        np.testing.assert_array_equal(*(graph.run() for graph in graphs))


def test_subnormal_numbers_survive(gpu):
    tiny = np.array([1e-40, -3e-42], np.float32)
    np.testing.assert_array_equal((gl.Context("cuda").state(tiny) * 2).numpy(), tiny * 2)

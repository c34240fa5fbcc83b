"""What the graphs of a context share: the arena, scratch memory and the results of setup steps."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import gradloom as gl
import numpy as np
import pytest
from gradloom._cuda import device, lower, products
from support.isolation import CHECKS


def counter(ctx, size):
    """A state, and a graph of several launches that adds 1 to it by way of the arena."""
    total = ctx.state(np.zeros((size, 4), "f"))
    return total, ctx.graph().assign({total: total + gl.softmax(gl.softmax(total)) * 4})


def test_graphs_take_turns_while_the_arena_grows_and_shrinks(gpu):
    ctx = gl.Context("cuda")
    total, small = counter(ctx, 2)
    with mock.patch.object(device.Executable, "rebind", autospec=True, side_effect=device.Executable.rebind) as rebind:
        for _ in range(3):
            small.compute()  # Nothing waits, so these are still queued when their arena is dropped.
        for size in (20, 70):
            other, large = counter(ctx, size)
            for _ in range(3):
                large.compute()
                small.compute()
        del large
        small.compute()
    assert (total.numpy() == 10).all() and (other.numpy() == 3).all()
    assert rebind.call_count <= 6, "each of three executables is bound when it is made, and the first after each move"


def test_a_move_lowers_and_loads_nothing(emulated_gpu, monkeypatch):
    monkeypatch.setattr(products, "CUBLAS_LEAST_PRODUCTS", 1)
    ctx = gl.Context("cuda")
    x = ctx.input((32, 32))
    graph, wanted = ctx.graph(gl.softmax(x) @ x), np.ones((32, 32))
    for _ in range(3):
        graph.run({x: wanted})
    _, large = counter(ctx, 2000)
    large.compute()
    loaded = len(emulated_gpu.kernels)
    monkeypatch.setattr(device, "jobs_of", None)
    np.testing.assert_array_equal(graph.run({x: 2 * wanted}), 2 * wanted)
    assert len(emulated_gpu.kernels) == loaded and emulated_gpu.cublas.products == 4


def test_graphs_share_scratch_memory(emulated_gpu, monkeypatch):
    monkeypatch.setattr(lower, "SORTED_RUN", 64)
    ctx, data = gl.Context("cuda"), np.random.default_rng(0).normal(size=200).astype("f")
    x, live = ctx.input(200), []
    graphs = [ctx.graph(gl.argsort(x)) for _ in range(8)]
    for graph in graphs * 2:
        np.testing.assert_array_equal(graph.run({x: (data := np.roll(data, 1))}), np.argsort(data))
        live.append(sum(allocation.size for allocation in emulated_gpu.allocations if allocation.is_live))
    assert len(set(live)) == 1


def test_only_the_setup_behind_a_changed_leaf_runs_again(emulated_gpu):
    ctx = gl.Context("cuda")
    x, a, b = ctx.input(3), ctx.param([1.0, 2.0, 3.0]), ctx.param([3.0, 2.0, 1.0])
    graph = ctx.graph(x * gl.cumulative_sum(a, axis=0) + gl.argsort(b))

    def launches_for(wanted):
        before = emulated_gpu.launches
        assert graph.run({x: [1, 1, 1]}).tolist() == wanted
        return emulated_gpu.launches - before

    first, unchanged = launches_for([3, 4, 6]), launches_for([3, 4, 6])
    a.set([0, 0, 1])
    assert unchanged + 1 == launches_for([2, 1, 1]) < first


def test_frozen_and_live_graphs_keep_their_own_setup_results(gpu):
    ctx = gl.Context("cuda")
    x, weight = ctx.input(2), ctx.param([1.0, 2.0])
    y = x * gl.cumulative_sum(weight, axis=0)
    old, twin, live = ctx.graph(y).freeze(), ctx.graph(y).freeze(), ctx.graph(y)
    weight.set([10, 20])
    new = ctx.graph(y).freeze()
    results = [graph.run({x: [1, 1]}).tolist() for graph in (live, new, twin, old)]
    assert results == [[10, 30], [10, 30], [1, 3], [1, 3]]


@pytest.mark.parametrize("shared", [True, False], ids=["one context", "a context each"])
def test_two_threads(gpu, shared):
    common = gl.Context("cuda")

    def count(size):
        totals = []
        for grown in (size, 3 * size, 9 * size):
            total, graph = counter(common if shared else gl.Context("cuda"), grown)
            for _ in range(10):
                graph.compute()
            totals.append(total)
        return np.unique(np.concatenate([total.numpy() for total in totals])).tolist()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(count, (2, 6))) == [[10], [10]]


@pytest.mark.parametrize("check", CHECKS)
def test_isolation(gpu, check):
    check(gl.Context("cuda"))

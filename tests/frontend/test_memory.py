"""Memory follows the job. The figures here are the planner's own; benchmarks/memory.py measures whole processes."""

import concurrent.futures
import gc
import sys

import gradloom as gl
import numpy as np
import pytest
import torch
from support.scripts import run_script

VIEWS = {
    "rows": lambda p, t: p[t : t + 8],
    "strided": lambda p, t: p[t : t + 8 : 2],
    "blocks": lambda p, t: p[t : t + 8, t % 3 : t % 3 + 5],
    "transposed anew": lambda p, t: p.T[:, t : t + 8],
    "flattened anew": lambda p, t: p.reshape(-1)[16 * t : 16 * t + 100],
    "both axes": lambda p, t: p[t : t + 8] if t % 2 else p[:, t % 16][t : t + 8] if t < 20 else p[t],
    "scaled anew": lambda p, t: (p * 0.5)[t : t + 8],
}


def window_gradient(view, steps):
    ctx = gl.Context(threads=1)
    data = np.random.default_rng(0).normal(size=(steps + 8, 16)).astype(np.float32)
    p = ctx.param(data)
    loss = gl.sum(gl.stack([gl.sum(gl.sin(view(p, t))) for t in range(steps)]))
    return data, ctx.graph(*gl.grad(loss, [p]))


@pytest.mark.parametrize("name", VIEWS)
def test_gradient_of_overlapping_slices_is_right_and_linear(name):
    data, short = window_gradient(VIEWS[name], 40)
    p = torch.tensor(data, requires_grad=True)
    sum(VIEWS[name](p, t).sin().sum() for t in range(40)).backward()
    np.testing.assert_allclose(short.run(), p.grad, atol=1e-5)
    assert window_gradient(VIEWS[name], 400)[1].arena_bytes < 13 * short.arena_bytes


def test_slices_nested_deeply_are_merged_without_recursion():
    ctx = gl.Context("reference")
    a = b = p = ctx.param(np.ones(20_001))
    for _ in range(20_000):
        a, b = a[1:], b[1:]
    assert gl.grad(gl.sum(a + b), [p])[0].shape == p.shape


LOOKUPS = {
    "embedding": lambda table, ids: gl.embedding(ids, table),
    "padded": lambda table, ids: gl.embedding(ids, table, padding_idx=0),
    "index": lambda table, ids: table[ids],
    "along axis": lambda table, ids: gl.take_along_axis(table, gl.broadcast_to(ids[:, None], (4, 64)), axis=0),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", LOOKUPS)
def test_lookups_in_one_table_share_one_gradient(name, dtype):
    ctx = gl.Context(threads=1)
    ids = np.random.default_rng(0).integers(1, 30, (50, 4))
    table, fed = ctx.param(np.zeros((2000, 64)), dtype), ctx.input(ids.shape, "int64")
    loss = sum(gl.sum(LOOKUPS[name](table, fed[t]).astype("float32")) for t in range(50))
    graph = ctx.graph(loss).backward(loss)
    graph.run({fed: ids})
    np.testing.assert_array_equal(
        table.grad.numpy(), np.bincount(ids.ravel(), minlength=2000).repeat(64).reshape(-1, 64)
    )
    assert graph.arena_bytes < 1.5 * table.size * 4
    assert sum(node._handle.op == "scatter_add" for node in graph.nodes) == 1


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("rows", [1, 12])
def test_narrow_weights_are_never_held_as_float32(dtype, rows):
    ctx = gl.Context()
    weight = ctx.constant(np.ones((1024, 512)), dtype)
    graph = ctx.graph(gl.linear(ctx.input((rows, 512)), weight))
    assert graph.arena_bytes + graph._handle.persistent_bytes() < weight.size // 4


def test_a_lookup_converts_only_the_rows_that_it_picks():
    ctx = gl.Context()
    data, ids = np.random.default_rng(0).normal(size=(2000, 64)).astype(np.float16), ctx.input(3, "int64")
    graph = ctx.graph(gl.embedding(ids, ctx.constant(data).astype("float32")))
    np.testing.assert_array_equal(graph.run({ids: [5, 1999, 5]}), data[[5, 1999, 5]])
    assert graph.arena_bytes + graph._handle.persistent_bytes() < data.size // 4


def test_a_large_lookup_at_fixed_positions_is_not_kept():
    ctx = gl.Context()
    table, x = ctx.param(np.arange(600 * 512).reshape(600, 512)), ctx.input((500, 512))
    graph = ctx.graph(x + gl.embedding(ctx.arange(500), table) * 2)
    np.testing.assert_array_equal(graph.run({x: np.zeros(x.shape)}), table.numpy()[:500] * 2)
    assert graph._handle.persistent_bytes() < x.size // 10


def test_a_large_mask_is_not_kept_although_the_setup_reads_it():
    ctx, length = gl.Context(), 520
    data = np.random.default_rng(0).normal(size=(1, length, 4)).astype(np.float32)
    x, mask = ctx.input(data.shape), gl.tril(ctx.ones((length, length), "bool"))
    graph = ctx.graph(gl.scaled_dot_product_attention(x, x, x, attn_mask=mask))
    expected = torch.nn.functional.scaled_dot_product_attention(*[torch.tensor(data)] * 3, is_causal=True)
    for _ in range(2):
        np.testing.assert_allclose(graph.run({x: data}), expected, atol=1e-5)
    assert graph._handle.persistent_bytes() < 10 * length


def test_weights_that_are_folded_and_then_packed_pass_through_the_arena_one_by_one():
    ctx = gl.Context()
    x = ctx.input((1, 64, 4, 4))
    for _ in range(20):
        x = gl.conv2d(x, ctx.param(np.ones((64, 64, 3, 3))) * 0.5, padding=1)
    assert ctx.graph(x).arena_bytes < 3 * 64 * 64 * 9 * 4


@pytest.mark.parametrize("has_own_divisor", [False, True])
def test_a_loss_does_not_part_the_forward_pass_from_the_backward(has_own_divisor):
    ctx = gl.Context(threads=1)
    layers = [layer for _ in range(4) for layer in (gl.nn.Linear(ctx, 32, 32), gl.nn.Tanh())]
    x = ctx.input((50_000, 32))
    logits, labels = gl.nn.Sequential(*layers)(x), ctx.input(50_000, "int64")
    loss = gl.cross_entropy(logits, labels, reduction="sum" if has_own_divisor else "mean")
    if has_own_divisor:
        loss = loss / gl.maximum(gl.sum(labels >= 0), 1)
    # Slices of the batch go all the way through, so no activation is ever held whole.
    assert ctx.graph(loss).backward(loss).optimize(gl.optim.SGD(1, max_grad_norm=1)).arena_bytes < x.size * 4


def test_a_chain_of_reads_computes_each_link_a_bounded_number_of_times():
    ctx = gl.Context()
    start = ctx.param(np.zeros(3))
    h, expected = start, np.zeros(3, np.float32)
    # Computing the whole chain on every read would take minutes.
    for _ in range(5000):
        h, expected = gl.tanh(h + 1), np.tanh(expected + 1)
        np.testing.assert_allclose(h.numpy(), expected, rtol=1e-5)


@pytest.mark.parametrize("change", ["set", "graph", "dlpack"])
def test_a_remembered_read_follows_its_leaves(change):
    ctx = gl.Context()
    start = ctx.param([0.0])
    links = [start]
    for _ in range(100):
        links.append(links[-1] + 1)
        assert links[-1].item() == len(links) - 1
    if change == "set":
        start.set([5.0])
    elif change == "graph":
        ctx.graph().assign({start: start + 5}).run()
    else:
        torch.from_dlpack(start).fill_(5)
    assert [link.item() for link in links[::-10]] == list(range(105, 4, -10))


def test_two_threads_run_two_graphs_over_one_arena():
    ctx = gl.Context(threads=2)
    weights = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32) / 8
    w = ctx.param(weights)

    def work(first_rows):
        # Graphs come and go, so the arena grows, shrinks and moves under the other thread.
        for rows in range(first_rows, 600, 37):
            x, data = ctx.input((rows, 64)), np.full((rows, 64), rows / 600, np.float32)
            graph = ctx.graph(gl.tanh(x @ w) @ w)
            for _ in range(5):
                np.testing.assert_allclose(graph.run({x: data}), np.tanh(data @ weights) @ weights, atol=1e-4)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(work, [1, 20]))


def test_compile_frees_the_inputs_of_idle_graphs_and_runs_them_again():
    total = gl.compile(gl.sum, ctx=gl.Context())
    sizes = [2**20 + extra for extra in range(5)]
    for size in sizes * 2:
        assert total(np.ones(size, np.float32)) == size
    with pytest.raises(ValueError, match="no value"):
        total.graphs[0].run()
    assert total.graphs[-2].run() == sizes[-2]


def test_a_graph_that_has_rested_trains_on_to_the_same_bits():
    def weights_after_training(rests):
        ctx = gl.Context(threads=2)
        conv, x = gl.nn.Conv2d(ctx, 32, 32, 3), ctx.input((16, 32, 48, 48))
        loss = gl.mean(gl.dropout(conv(x), 0.5) ** 2)
        step = ctx.graph(loss).backward(loss).optimize(gl.optim.AdamW())
        frozen = ctx.graph(conv(x)).freeze()
        before = frozen.run({x: np.ones(x.shape)})
        for _ in range(3):
            step.run()
            for graph in (step, frozen) if rests else ():
                graph._handle.rest()
        np.testing.assert_array_equal(frozen.run(), before)
        return conv.weight.numpy()

    np.testing.assert_array_equal(weights_after_training(True), weights_after_training(False))


def test_an_optimizer_lets_go_of_dropped_parameters():
    ctx, optimizer = gl.Context(), gl.optim.AdamW()
    w = ctx.param(np.ones(3), name="w")
    loss = gl.sum(w * w)
    ctx.graph(loss).backward(loss).optimize(optimizer).run()
    assert "w.exp_avg" in ctx
    del w, loss
    gc.collect()
    assert "w" not in ctx and "w.exp_avg" not in ctx


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("room", [37, 50, 64])
def test_running_out_of_memory_while_building_is_an_exception(room):
    script = f"""
import resource
ctx = gl.Context(threads=1)
lstm = gl.nn.LSTM(ctx, 4, 4)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + {room} * 2**20,) * 2)
for steps in (700, 60_000):
    try:
        loss = gl.sum(lstm(ctx.input((1, steps, 4)))[0])
        ctx.graph(loss).backward(loss).arena_bytes
    except MemoryError:
        outcome = steps
    loss = None
print(outcome, gl.sum(ctx.ones(3)).item())
"""
    assert run_script(script) == ["60000", "3.0"]

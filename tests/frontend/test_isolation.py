"""A graph does what was written, and touches nothing else."""

import gradloom as gl
import numpy as np
import pytest
from support.isolation import CHECKS
from support.scripts import run_script


@pytest.fixture(params=["reference", "cpu"])
def ctx(request):
    return gl.Context(request.param, threads=2)


@pytest.mark.parametrize("check", CHECKS)
def test_isolation(ctx, check):
    check(ctx)


@pytest.mark.parametrize("shift", [0, 1, 700])
def test_assign_between_leaves_over_one_array(ctx, shift):
    memory = np.arange(5000, dtype=np.float32)
    expected = memory.copy()
    source, target = (gl.from_dlpack(ctx, part) for part in (memory[:4000], memory[shift : 4000 + shift]))
    graph = ctx.graph(source * 1).assign({target: source[::-1] + 1})
    for _ in range(2):
        np.testing.assert_array_equal(graph.run(), expected[:4000])
        expected[shift : 4000 + shift] = expected[:4000][::-1] + 1
        np.testing.assert_array_equal(memory, expected)
    with pytest.raises(ValueError, match="share memory"):
        ctx.graph().assign({target: source, source: target + 1}).run()


def test_a_frozen_graph_keeps_a_read_only_view_as_it_was(ctx):
    memory, x = np.ones(4, np.float32), ctx.input(4)
    view = gl.from_dlpack(ctx, np.broadcast_to(memory, 4), copy=False)
    graph = ctx.graph(x * view + view * 2)
    frozen = graph.freeze()
    memory[:] = 5
    assert [each.run({x: np.ones(4)})[0] for each in (frozen, graph)] == [3, 15]


def test_a_float_arange_waits_for_another_threads_numpy_op_without_the_gil():
    script = """
import faulthandler, threading, time
faulthandler.dump_traceback_later(30, exit=True)
ctx, started = gl.Context(threads=1), threading.Event()
def slow(x):
    started.set()
    time.sleep(0.05)
    return x
threading.Thread(target=gl.numpy_op(slow)(ctx.ones(1)).numpy).start()
started.wait()
print(ctx.arange(0.0, 1.0, 0.25).shape[0])
"""
    assert run_script(script) == ["4"]

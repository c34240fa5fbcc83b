"""Nothing that Python code does may crash the interpreter, and memory stays flat."""

import concurrent.futures
import copy
import os
import pickle
import sys
import threading

import gradloom as gl
import numpy as np
import pytest
from support.scripts import run_script

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(params=["reference", "cpu"])
def ctx(request):
    return gl.Context(request.param, threads=2)


def test_tensors_of_two_contexts_do_not_mix(ctx):
    x, foreign = ctx.param(np.ones((1, 1, 1))), gl.Context().param(np.ones((1, 1, 1)))
    graph, optimizer = ctx.graph(x), gl.optim.SGD(1)
    graph.backward(x).optimize(optimizer)
    for mix in [
        lambda: x + foreign,
        lambda: x @ foreign,
        lambda: gl.concat([x, foreign]),
        lambda: gl.conv1d(x, x, foreign[0, 0]),
        lambda: x[foreign.astype("int64")],
        lambda: gl.grad(x, foreign),
        lambda: gl.numpy_op(np.add)(x, foreign),
        lambda: ctx.graph(foreign),
        lambda: graph.extend(foreign),
        lambda: graph.backward(foreign),
        lambda: graph.assign({x: foreign}),
        lambda: graph.run({foreign: [[[1]]]}),
        lambda: foreign.context.graph().backward(foreign).optimize(optimizer),
        lambda: gl.optim.SGD(1).step_graph([x, foreign]),
    ]:
        with pytest.raises(ValueError, match="context"):
            mix()


def test_use_after_close(ctx):
    with ctx:
        w = ctx.param(np.ones((3, 3)))
        loss, optimizer = gl.sum(w @ w), gl.optim.AdamW()
        forward, never_run = ctx.graph(loss), ctx.graph(w * 2)
        update = forward.backward(loss, accumulate=True).optimize(optimizer)
        result = update.run()
    ctx.close()
    uses = [w.numpy, loss.numpy, forward.freeze, never_run.run, update.run, update.compute, update.profile]
    uses += [update.zero_grad, update.reset_optimizer, update.find_nan, optimizer.reset, update.__str__]
    uses += [lambda: w + 1, lambda: w.grad, lambda: w.set(np.ones((3, 3))), lambda: w.get(0, 1), lambda: ctx.input(())]
    uses += [lambda: gl.init.normal(w), lambda: forward.backward(loss), lambda: ctx.graph(w), lambda: ctx.random(2)]
    for use in uses:
        with pytest.raises(ValueError, match="closed"):
            use()
    assert result == 27 and w.shape == (3, 3)


def test_sizes_that_overflow(ctx):
    huge = ctx.zeros((2**24, 2**24))
    for build in [
        lambda: ctx.input((2**32, 2**32)),
        lambda: ctx.input((0, 2**62, 2**62)),
        lambda: ctx.input((2**64,)),
        lambda: ctx.input((-1,)),
        lambda: ctx.input((1,) * 17),
        lambda: ctx.arange(-(2**63), 2**63 - 1),
        lambda: ctx.arange(0, 1, 1e-300),
        lambda: huge[:, :, None] + huge,
        lambda: gl.tile(huge, 2**40),
        lambda: gl.concat([huge, huge]),
        lambda: gl.pad(huge, 2**62),
        lambda: gl.reshape(huge, (2**62, 4, -1)),
        lambda: gl.take(huge, huge.astype("int64"), 0),
        lambda: huge.reshape(-1, 1) @ huge.reshape(1, -1),
    ]:
        with pytest.raises(ValueError):
            build()


def test_an_allocation_past_memory(ctx):
    x = ctx.state(np.ones(2**20))
    square = x[:, None] * x
    for allocate in [lambda: ctx.input((2**40,)), square.numpy, ctx.graph(square).compute, ctx.graph(square).run]:
        with pytest.raises(MemoryError, match=r"allocate 439804\d{7} bytes"):
            allocate()
    assert gl.sum(x).item() == 2**20


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_pickling_graphs_and_optimizers_is_refused(protocol):
    x = gl.Context().param([1.0])
    for thing in (x.context.graph(x), gl.optim.SGD(1)):
        with pytest.raises(TypeError):
            pickle.dumps(thing, protocol)
        with pytest.raises(TypeError):
            copy.deepcopy(thing)


def test_an_op_cannot_use_the_context_that_is_running_it(ctx):
    x, misuses = ctx.param([1.0]), [ctx.close]
    graph = ctx.graph(gl.numpy_op(lambda _: misuses.pop()())(x))
    misuses += [x.numpy, graph.run]
    while misuses:
        with pytest.raises(ValueError, match="cannot use the context that is running it"):
            graph.run()
    other = gl.Context(threads=2).param([5.0])
    assert gl.numpy_op(lambda array: (other + array).numpy())(x).item() == 6


def test_a_chain_of_100000_nodes_is_differentiated_run_and_dropped_on_a_small_stack():
    script = """
import threading
def chain():
    ctx = gl.Context(threads=1)
    y = x = ctx.param([0.0, 1.0])
    one = ctx.state(1.0)
    for _ in range(50_000):
        y = (y + one)[::-1]
    print(*np.concatenate(ctx.graph(y, *gl.grad(gl.sum(y), x)).run()))
threading.stack_size(256 << 10)
threading.Thread(target=chain).start()
"""
    assert run_script(script) == ["50000.0", "50001.0", "1.0", "1.0"]


def test_threads_that_share_a_graph_get_their_own_results(ctx):
    x, count = ctx.input((40, 40)), ctx.state(0)
    graph = ctx.graph(gl.numpy_op(np.abs)(x @ ctx.param(np.eye(40)))).assign({count: count + 1})

    def work(value):
        (x + value).name = f"thread {value % 3}"
        return (graph.run({x: np.full((40, 40), -value)}) == value).all()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(300)))
    assert count.item() == 300


def test_closing_a_context_that_other_threads_are_running(ctx):
    x = ctx.param(np.ones((60, 60)))
    graph, started = ctx.graph(x @ x), threading.Barrier(4)

    def work():
        started.wait()
        with pytest.raises(ValueError, match="closed"):
            while True:
                assert (graph.run() == 60).all()

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(work) for _ in range(3)]
        started.wait()
        graph.run()
        ctx.close()
    for future in futures:
        future.result()


@pytest.mark.parametrize(
    "work",
    [
        "ctx.graph(x @ x).run()",
        "ctx.graph(gl.numpy_op(napping(np.abs))(x @ x)).run()",
        "ctx.graph(y).run({y: SlowData()})",
        "gl.grad(gl.sum(gl.custom_op(lambda x: x * 2, napping(lambda g, y, x: g))(x)), x)",
    ],
)
def test_exit_while_a_daemon_thread_is_at_work(work):
    script = f"""
import threading, time
ctx, running = gl.Context(threads=2), threading.Event()
x, y = ctx.param(np.ones((50, 50))), ctx.input(3)
def napping(function):
    return lambda *arguments, **_: running.set() or time.sleep(0.002) or function(*arguments)
class SlowData:
    __array__ = napping(lambda *_: np.ones(3))
def work():
    while True:
        {work}
        running.set()
threading.Thread(target=work, daemon=True).start()
print(running.wait(60))
"""
    assert run_script(script) == ["True"]


@pytest.mark.skipif(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") < 8 << 30, reason="needs 8 GB of memory")
def test_a_tensor_of_more_than_2_to_the_31_elements():
    with gl.Context() as ctx:
        x = ctx.input((2**15 + 1, 2**16), "uint8")
        x.set([7, 9], offset=x.size - 2)
        assert x.get(x.size - 3, 3).tolist() == [0, 7, 9]
        assert x[-1, -2:].numpy().tolist() == gl.take(x, [x.size - 2, -1]).numpy().tolist() == [7, 9]
        assert gl.sum(x[:, -1]).item() == 9
        ctx.graph().assign({x: x + 1}).run()
        assert x.get(0, 1).tolist() + x.get(x.size - 3, 3).tolist() == [1, 1, 8, 10]


GROWTH = """
import gc
def resident():
    gc.collect()
    return int(open("/proc/self/statm").read().split()[1]) * 4096
ctx = gl.Context(threads=1)
w, optimizer = ctx.param(np.ones((8, 4))), gl.optim.SGD(1e-3, momentum=0.5)
def build(number):
    x = ctx.input((2, 8), name=f"x{{number}}")
    loss = gl.sum(x @ w)
    return x, ctx.graph(loss).backward(loss).optimize(optimizer)
(x, update), data = build(-1), np.ones((2, 8), np.float32)
for number in range(500 + {count}):
    if number == 500:
        before = resident()
    {first}
    update.run({{x: data}})
print(resident() - before)
"""


@linux_only
@pytest.mark.parametrize(
    ("count", "first"), [(100_000, "optimizer.lr *= 0.9999"), (10_000, "x, update = build(number)")]
)
def test_memory_stays_flat_over_steps_and_over_graphs(count, first):
    (growth,) = run_script(GROWTH.format(count=count, first=first))
    assert int(growth) < 300_000


def test_a_graph_outlives_larger_ones_that_share_its_working_memory():
    rng = np.random.default_rng(0)
    ctx = gl.Context(threads=2)

    def squaring(size):
        a, x = rng.standard_normal((size, size), "f"), ctx.input((size, size))
        graph = ctx.graph(x @ x)
        return lambda: np.testing.assert_allclose(graph.run({x: a}), a.astype(float) @ a, atol=1e-3)

    check_small = squaring(90)
    for size in (500, 300, 600):
        check_small()
        check_large = squaring(size)
        check_large()
        check_small()
        del check_large
    check_small()

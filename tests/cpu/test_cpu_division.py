"""Plans for many threads: their tasks are counted, never timed."""

import gradloom as gl
import numpy as np
import pytest
from gradloom import _core

from benchmarks.division import finish_time

THREADS = 16


def test_the_replay_hands_tasks_out_as_the_pool_does():
    assert finish_time([1] * 32, 16) == 2
    assert finish_time([1] * 17, 16) == 2
    assert finish_time([3, 1], 16) == 3
    assert finish_time([5, 1, 1, 1, 1, 1], 2) == 5  # The second thread takes what is left of the first's share.


@pytest.mark.parametrize(("m", "k", "n"), [(32, 1024, 256), (32, 256, 1024), (500, 500, 784), (1024, 1568, 128)])
def test_a_product_keeps_all_threads_busy(m, k, n):
    rng, ctx = np.random.default_rng(0), gl.Context(threads=THREADS)
    a, b = rng.standard_normal((k, m), "f"), rng.standard_normal((n, k), "f")
    left, right = ctx.input(a.shape), ctx.input(b.shape)
    graph = ctx.graph(gl.relu(left.T @ right.T))
    expected = (a.T.astype(float) @ b.T).clip(0)
    np.testing.assert_allclose(graph.run({left: a, right: b}), expected, atol=5e-4)
    [phases] = [phases for label, _, phases in _core.log_tasks(graph.compute) if label.startswith("matmul")]
    tasks = len(phases[-1])
    assert tasks >= 0.85 * THREADS * -(-tasks // THREADS)

"""Plans for many threads: their tasks are counted, never timed."""

import gradloom as gl
import numpy as np
import pytest
from gradloom import _core, nn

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


@pytest.mark.parametrize("source", ["arrays", "samples", "batches"])
def test_fit_carries_a_slice_through_both_passes_wherever_the_data_comes_from(source):
    """Labels that are not known ahead are counted on each step, and the backward pass divides by that count."""
    ctx, rng = gl.Context(threads=2), np.random.default_rng(0)
    images, labels = rng.random((16, 3, 8, 8), "f"), rng.integers(2, size=16)
    model = nn.Sequential(
        nn.Conv2d(ctx, 3, 8, 3), nn.Tanh(), nn.Conv2d(ctx, 8, 8, 3), nn.Flatten(), nn.Linear(ctx, 128, 2)
    )
    data = {
        "arrays": gl.Dataset(images, labels),
        "samples": list(zip(images, labels, strict=True)),
        "batches": iter([(images, labels)]),
    }[source]
    log = _core.log_tasks(lambda: gl.fit(ctx, model, data, gl.optim.SGD(0.1), batch_size=16, progress=False))
    steps = [label for label, _, _ in log if label.startswith(("a region", "conv", "matmul"))]
    assert len(steps) == 1
    assert steps[0].startswith("a region")

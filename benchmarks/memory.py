"""Whether memory and time follow the size of the job. Each figure comes from a fresh process. Linux only."""

from __future__ import annotations

import multiprocessing
import resource
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

import gradloom as gl
import ml_dtypes
import numpy as np

from . import measure
from .measure import Row


def _alone(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _growth_mb(work: Callable[[], object]) -> float:
    """How far the peak of resident memory rises above what is resident now."""
    Path("/proc/self/clear_refs").write_text("5")
    before = measure.peak_mb()
    work()
    return measure.peak_mb() - before


def _mlp(sizes: Iterable[int]) -> float:
    ctx, nn = gl.Context(), gl.nn
    model = gl.compile(nn.Sequential(nn.Linear(ctx, 1024, 1024), nn.ReLU(), nn.Linear(ctx, 1024, 1024)))
    data = np.ones((max(sizes), 1024), np.float32)
    return _growth_mb(lambda: [model(data[:size]).shape for size in sizes])


def _cnn(sizes: Iterable[int]) -> float:
    ctx, nn = gl.Context(), gl.nn
    first, second = nn.Conv2d(ctx, 3, 32, 3, padding=1), nn.Conv2d(ctx, 32, 64, 3, padding=1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(ctx, 64, 10)
    model = nn.Sequential(first, nn.BatchNorm2d(ctx, 32), nn.ReLU(), second, nn.ReLU(), *head)
    step = gl.compile(lambda x, y: gl.cross_entropy(model(x), y), optimizer=gl.optim.AdamW())
    images, labels = np.ones((max(sizes), 3, 32, 32), np.float32), np.zeros(max(sizes), np.int64)
    return _growth_mb(lambda: [step(images[:size], labels[:size]) for size in sizes])


def shapes() -> Iterator[Row]:
    for title, case, sizes in [("8 MB MLP", _mlp, range(8, 513, 8)), ("CNN training step", _cnn, range(65, 129))]:
        every, largest = _alone(case, sizes), _alone(case, sizes[-1:])
        yield f"{title}, compiled for 64 batch sizes", f"+{every:.0f} MB", f"under {largest + 30:.0f} MB"


def _narrow_linear(row_counts: list[int]) -> float:
    ctx, weights = gl.Context(), np.ones((8192, 4096), ml_dtypes.bfloat16)

    def work() -> None:
        weight = ctx.constant(weights)
        linear = gl.compile(lambda x: gl.linear(x, weight), ctx=ctx)
        for rows in row_counts:
            linear(np.ones((rows, 4096), np.float32))

    return _growth_mb(work)


def narrow() -> Iterator[Row]:
    for rows in ([1], [12], [1, 12]):
        yield (
            f"linear with a 64 MB bfloat16 constant, rows {rows}",
            f"+{_alone(_narrow_linear, rows):.0f} MB",
            "under 80 MB",
        )


def _gradient_arena_mb(ctx: gl.Context, pieces: Iterable[gl.Tensor]) -> float:
    loss = gl.sum(gl.stack([gl.sum(gl.tanh(piece)) for piece in pieces]))
    return ctx.graph(loss).backward(loss).arena_bytes / 2**20


def gradients() -> Iterator[Row]:
    ctx = gl.Context()
    for steps in (100, 1000):
        p = ctx.param(np.zeros((steps + 8, 256)))
        arena = _gradient_arena_mb(ctx, [p[t : t + 8] for t in range(steps)])
        yield f"Arena for the gradient of {steps:,} slices p[t:t+8]", f"{arena:.1f} MB", "linear"
    table, ids = ctx.param(np.zeros((20_000, 64))), ctx.input((100, 16), "int64")
    arena = _gradient_arena_mb(ctx, [gl.embedding(ids[t], table) for t in range(100)])
    yield "Arena for 100 lookups in a 4.9 MB table", f"{arena:.1f} MB", "one table"


def _read_chain(length: int) -> float:
    h, start = gl.Context().param(np.zeros(16)), time.perf_counter()
    for _ in range(length):
        h = gl.tanh(h + 1)
        h.numpy()
    return time.perf_counter() - start


def reads() -> Iterator[Row]:
    for length in (200, 2000):
        yield f"h = tanh(h + 1) and h.numpy(), {length:,} times", f"{_alone(_read_chain, length):.2f} s", "linear"


def _build_under_cap(cap: int) -> bool:
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    try:
        ctx = gl.Context()
        loss = gl.sum(gl.nn.LSTM(ctx, 8, 8)(ctx.input((1, 60_000, 8)))[0])
        return not ctx.graph(loss).backward(loss).arena_bytes
    except MemoryError:
        return True


def cap() -> Iterator[Row]:
    def raises(attempt: int) -> bool:
        try:
            return bool(_alone(_build_under_cap, 2**30 - attempt * 30_000_001))
        except BrokenProcessPool:
            return False

    yield "MemoryError from a 60,000-step LSTM under up to 1 GB", f"{sum(map(raises, range(12)))} of 12", "12 of 12"


def main() -> None:
    measure.run_parts("benchmarks.memory", __doc__, [shapes, narrow, gradients, reads, cap])


if __name__ == "__main__":
    main()

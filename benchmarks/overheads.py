"""What gradloom costs besides arithmetic: starting, calling, planning, sharing work among threads, and idling."""

from __future__ import annotations

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import gradloom as gl
import numpy as np

from . import gradloom_side, measure
from .measure import Row
from .workloads import WORKLOADS

_FIRST_STEP = """
import time
start = time.perf_counter()
from benchmarks import gradloom_side, workloads
gradloom_side.build(workloads.WORKLOADS["mnist-cnn"]).step()
print(time.perf_counter() - start)
"""


def startup() -> Iterator[Row]:
    command = [sys.executable, "-c", _FIRST_STEP]
    seconds = statistics.median(
        float(subprocess.check_output(command, cwd=Path(__file__).parents[1])) for _ in range(5)
    )
    yield "Import, with NumPy, to the first mnist-cnn step", f"{seconds:.3f} s", "under 0.4 s"


def calls() -> Iterator[Row]:
    ctx = gl.Context()
    x = ctx.input(4)
    graph, feeds = ctx.graph(gl.relu(x)), {x: np.ones(4, np.float32)}

    def thousand_runs() -> None:
        for _ in range(1000):
            graph.run(feeds)

    microseconds = 1e3 * statistics.median(measure.times(thousand_runs, 0.3))
    yield "run() of a one-node graph, with a feed", f"{microseconds:.2f} µs", "under 5 µs"


def _build_and_plan(steps: int) -> float:
    start = time.perf_counter()
    with gl.Context() as ctx:
        model = gradloom_side.CharLSTM(ctx, 32, 64)
        loss = gl.cross_entropy(model(ctx.input((4, steps, 32))), ctx.input(4 * steps, "int64"))
        graph = ctx.graph(loss).backward(loss).optimize(gl.optim.SGD(0.1, momentum=0.9))
        assert graph.arena_bytes  # Asking for it plans the graph.
        return time.perf_counter() - start


def planning() -> Iterator[Row]:
    # In turns of equal length, so that a quiet moment on a shared machine cannot favour the short one.
    turns = [(statistics.mean(_build_and_plan(100) for _ in range(10)), _build_and_plan(1000)) for _ in range(7)]
    short, long = map(statistics.median, zip(*turns, strict=True))
    yield "Build and plan a training LSTM of 100 steps", f"{1e3 * short:.0f} ms", ""
    yield "The same of 1,000 steps", f"{1e3 * long:.0f} ms, {long / short:.1f}x", "near 10x"


def _step_times(name: str, *thread_counts: int, rounds: int = 6) -> list[float]:
    steps = {str(count): gradloom_side.build(WORKLOADS[name], threads=count).step for count in thread_counts}
    return list(measure.interleaved(steps, rounds, seconds=0.05, settle=0.002).values())


def scaling() -> Iterator[Row]:
    if measure.cores() > 1:
        for name in ("mnist-fc", "mnist-cnn", "cifar-vgg", "char-lstm", "resnet50"):
            one, two = _step_times(name, 1, 2, rounds=25)
            yield f"{name}: speed of 2 threads over 1", f"{one / two:.2f}x", "at least 1.85x"


def crowding() -> Iterator[Row]:
    cores = measure.cores()
    for name in ("mnist-cnn", "cifar-simple", "char-lstm", "resnet50"):
        right, crowded = _step_times(name, cores, 4 * cores)
        yield (
            f"{name}: time of {4 * cores} threads over {cores}, on {cores} cores",
            f"{crowded / right:.2f}x",
            "at most 2x",
        )


def decay() -> Iterator[Row]:
    """Most of the hidden units are dead after the first step, so their moments decay from then on."""

    def after(steps: int) -> Callable[[], object]:
        ctx = gl.Context()
        x, alive = ctx.input((8, 256)), ctx.input(512)
        layer = gl.nn.Linear(ctx, 256, 512)
        loss = gl.mean(gl.square(layer(x) * alive))
        graph = ctx.graph(loss).backward(loss).optimize(gl.optim.AdamW())
        graph.run({x: np.ones(x.shape), alive: np.ones(512)})
        alive.set(np.arange(512) < 16)
        for _ in range(steps):
            graph.compute()
        return graph.compute

    turns = [measure.interleaved({"early": after(50), "late": after(5000)}, 1, 0.005, 0) for _ in range(5)]
    ratio = statistics.median(turn["late"] / turn["early"] for turn in turns)
    yield "Time of step 5,000 over step 50, with dead units", f"{ratio:.2f}x", "near 1x"


def idling() -> Iterator[Row]:
    side = gradloom_side.build(WORKLOADS["mnist-cnn"])
    side.step()
    start = time.process_time()
    time.sleep(1)
    yield "CPU time in the idle second after a step", f"{1e3 * (time.process_time() - start):.1f} ms", "near 0"


def main() -> None:
    measure.run_parts("benchmarks.overheads", __doc__, [startup, calls, planning, scaling, crowding, decay, idling])


if __name__ == "__main__":
    main()

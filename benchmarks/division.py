"""Shows how well each workload's plan divides among many threads, on a machine of any size.

The plan is made for that many threads. One thread runs it and times each task, and the pool's way of handing the tasks
out is then replayed. The bound leaves out memory bandwidth and the traffic between caches, which only real cores show.
"""

from __future__ import annotations

import argparse
import collections
import heapq
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gradloom import _core

from . import gradloom_side, measure
from .workloads import WORKLOADS, Workload

SIX = ("mnist-fc", "mnist-cnn", "cifar-simple", "cifar-vgg", "char-lstm", "resnet50")


class Step(NamedTuple):
    label: str
    serial: float
    phases: Sequence[Sequence[float]]  # The seconds of each task. The threads meet at a barrier after each phase.


def finish_time(tasks: Sequence[float], threads: int) -> float:
    """As in the pool, each thread works through its own share, and then takes from the ends of the others'."""
    edges = [-(-len(tasks) * thread // threads) for thread in range(threads + 1)]
    shares = [collections.deque(tasks[edges[thread] : edges[thread + 1]]) for thread in range(threads)]
    clocks = [(0.0, not share, thread) for thread, share in enumerate(shares)]
    heapq.heapify(clocks)
    for _ in tasks:
        now, _, thread = clocks[0]
        share = next(share for turn in range(threads) if (share := shares[(thread + turn) % threads]))
        heapq.heapreplace(clocks, (now + (share.popleft() if share is shares[thread] else share.pop()), False, thread))
    return max(clocks)[0]


def least_of(runs: Sequence[Step]) -> Step:
    """The least of each time over several runs of one step, as other work on the machine only adds to it."""
    cuts = [tuple(map(len, run.phases)) for run in runs]  # A product may skip zeros in some runs only.
    runs = [run for run, cut in zip(runs, cuts, strict=True) if cut == max(cuts, key=cuts.count)]
    phases = [list(map(min, zip(*tries, strict=True))) for tries in zip(*(run.phases for run in runs), strict=True)]
    return Step(runs[0].label, min(run.serial for run in runs), phases)


def record(workload: Workload, threads: int, repeats: int) -> tuple[float, list[Step]]:
    """The time of the plan for one thread, and the steps of the plan for `threads`."""
    alone, divided = (gradloom_side.build(workload, threads=count) for count in (1, threads))
    times, logs = [], []
    for side in alone, divided:
        side.load_weights()
    for _ in range(1 + repeats):
        for _ in range(2):  # The first run fills the caches.
            start = time.thread_time()
            alone.step()
        times.append(time.thread_time() - start)
        logs.append([[Step(*row) for row in _core.log_tasks(divided.step)] for _ in range(2)][-1])
    return min(times), [least_of(runs) for runs in zip(*logs[1:], strict=True)]


def report(name: str, arguments: argparse.Namespace) -> tuple[list[str], list[str]]:
    """A row of the table, and lines on the steps that lose the most time."""
    threads, barrier = arguments.threads, 1e-6 * arguments.barrier
    workload = WORKLOADS[name]
    workload = replace(workload, shape=(arguments.batch or workload.shape[0], *workload.shape[1:]))
    alone, steps = record(workload, threads, arguments.repeats)
    phases = [(sum(tasks), finish_time(tasks, threads)) for step in steps for tasks in step.phases]
    serial = sum(step.serial for step in steps)
    work, span = serial + sum(work for work, _ in phases), serial + sum(span for _, span in phases)
    worst = max((taken * threads / total for total, taken in phases if taken >= span / 100), default=1)
    bounds = (f"{min(alone, work) / (span + cost * len(phases)):.1f}x" for cost in (0, barrier))
    row = [
        name,
        f"{1e3 * alone:.2f}",
        f"{work / alone:.2f}x",
        f"{serial / work:.2%}",
        str(len(phases)),
        f"{worst:.2f}x",
    ]
    kinds: dict[Any, list[float]] = collections.defaultdict(lambda: [0, 0, 0, 0])
    for label, own, its_phases in steps:
        taken = own + sum(finish_time(tasks, threads) + barrier for tasks in its_phases)
        all_work, totals = own + sum(map(sum, its_phases)), kinds[label, tuple(map(len, its_phases))]
        totals[:] = map(sum, zip(totals, (taken - all_work / threads, taken, own, 1), strict=True))
    lines = [
        f"  {1e6 * lost:7.1f} us lost of {1e6 * taken:7.1f}, {1e6 * own:6.1f} serial: {count:.0f} x {label} in {tasks}"
        for (label, tasks), (lost, taken, own, count) in sorted(kinds.items(), key=lambda kind: -kind[1][0])
    ]
    return [*row, *bounds], lines[: arguments.steps]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.division", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"(default: {' '.join(SIX)})")
    add("--threads", type=int, default=16, help="(default: %(default)s)")
    add("--barrier", type=float, default=2, help="microseconds to start and end a phase (default: %(default)s)")
    add("--batch", type=int, help="(default: each workload's own)")
    add("--repeats", type=int, default=20, help="(default: %(default)s)")
    add("--steps", type=int, default=0, metavar="N", help="list the N kinds of step that lose the most time")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {unknown.pop()!r}: choose from {', '.join(WORKLOADS)}")
    print(f"{measure.processor()}, plans for {arguments.threads} threads\n")
    columns = ("One thread ms", "Work", "Serial share", "Barriers", "Worst imbalance", "Bound", "With barriers")
    table, details = measure.Table({"Workload": 16} | dict.fromkeys(columns, 6)), {}
    for name in arguments.workloads or SIX:
        row, details[name] = report(name, arguments)
        table.row(row)
    for name, lines in details.items():
        if lines:
            print("", name, *lines, sep="\n")


if __name__ == "__main__":
    main()

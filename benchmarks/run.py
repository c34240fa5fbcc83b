"""Runs gradloom and its peers in turn, each in its own process, after checking that they compute the same thing."""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from . import measure, report, workloads
from .report import Result, Timing
from .worker import SIDES
from .workloads import WORKLOADS, Workload


class Failure(Exception):
    """A side crashed, or disagrees with gradloom."""


class Worker:
    """A process that has taken its first steps, and is idle until it is asked for more."""

    def __init__(self, stack: contextlib.ExitStack, workload: Workload, side: str, threads: int) -> None:
        self.side = side
        command = [sys.executable, "-m", "benchmarks.worker", workload.name, side, f"--threads={threads}", "--serve"]
        self._process = stack.enter_context(
            subprocess.Popen(
                command, cwd=Path(__file__).parents[1], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
        )
        stack.callback(self._process.kill)
        first = self._receive()
        self.results: list[float] = first["results"]
        self._first_step: float = first["first_step_s"]
        self._times: list[float] = []
        self._peak_mb = 0.0

    def take_turn(self, seconds: float) -> None:
        time.sleep(measure.SETTLE_SECONDS)
        print(seconds, file=self._process.stdin, flush=True)
        reply = self._receive()
        self._times += reply["times"]
        self._peak_mb = reply["peak_mb"]

    def timing(self) -> Timing:
        return Timing(1e3 * statistics.median(self._times), self._peak_mb, self._first_step)

    def _receive(self) -> Any:
        assert self._process.stdout
        if line := self._process.stdout.readline():
            return json.loads(line)
        raise Failure(f"{self.side} stopped with status {self._process.wait()}")


def check_agreement(workload: Workload, ours: Sequence[float], peer: str, theirs: Sequence[float]) -> float:
    """The largest difference between two sides' losses or outputs, if it is within the tolerance."""
    difference = float(np.abs(np.subtract(ours, theirs)).max()) if len(ours) == len(theirs) else np.inf
    if not difference <= workload.tolerance:
        raise Failure(f"{peer} differs by {difference:.2g}: it gives {theirs[:4]}, and gradloom {ours[:4]}")
    return difference


def peers_of(workload: Workload, wanted: Sequence[str] | None) -> list[str]:
    if wanted is None:
        return list(workload.peers)
    able = set(workload.peers)
    if not isinstance(workload.model, workloads.HubModel):
        able |= {"torch", "torch-compile"}
    if not workload.recipe:
        able |= {"onnxruntime", "openvino"}
    return [peer for peer in dict.fromkeys(wanted) if peer in able]


def compare(workload: Workload, peers: Sequence[str], threads: int, rounds: int, seconds: float) -> Result:
    with contextlib.ExitStack() as stack:
        ours, *others = workers = [Worker(stack, workload, side, threads) for side in ("gradloom", *peers)]
        differences = [check_agreement(workload, ours.results, other.side, other.results) for other in others]
        for _ in range(rounds):
            for worker in workers:
                worker.take_turn(seconds)
        return Result(workload, {worker.side: worker.timing() for worker in workers}, max(differences, default=0.0))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--peers", nargs="*", choices=SIDES[1:], help="default: each workload's own, no torch-compile")
    parser.add_argument("--threads", type=int, default=measure.cores(), help="cores for each side (default: all)")
    parser.add_argument("--rounds", type=int, default=12, help="turns for each side (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=0.15, help="the length of a turn (default: %(default)s)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write all figures")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the ratios; the suffix picks the format")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {unknown.pop()!r}: choose from {', '.join(WORKLOADS)}")
    if arguments.rounds < 1 or not 1 <= arguments.threads <= measure.cores():
        parser.error(f"--rounds must be at least 1, and --threads from 1 to {measure.cores()}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    threads = arguments.threads
    if hasattr(os, "sched_setaffinity"):  # JAX has no setting for its thread count, but follows this.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    chosen = {WORKLOADS[name]: peers_of(WORKLOADS[name], arguments.peers) for name in arguments.workloads or WORKLOADS}
    peers = [side for side in SIDES if any(side in sides for sides in chosen.values())]
    versions = {name: importlib.metadata.version(name) for name in (peer.partition("-")[0] for peer in peers)}
    peak = measure.fma_peak(threads)
    print(f"{measure.processor()}, {threads} threads, FMA peak {peak:.0f} GFLOP/s. Times are medians in ms.")
    print(", ".join(f"{name} {version}" for name, version in versions.items()), end="\n\n")

    table = report.table(peers)
    results, failures = [], []
    for workload, sides in chosen.items():
        try:
            results.append(compare(workload, sides, threads, arguments.rounds, arguments.seconds))
            table.row(report.row(results[-1], peers, peak))
        except Failure as failure:
            failures.append(f"{workload.name}: {failure}")
    if arguments.json:
        machine = {"processor": measure.processor(), "threads": threads, "peak_gflops": peak, "versions": versions}
        figures = {result.workload.name: report.figures(result, peak) for result in results}
        arguments.json.write_text(json.dumps({**machine, "workloads": figures}, indent=2) + "\n")
    if arguments.chart:
        report.chart(results, f"{measure.processor()}, {threads} threads, float32", arguments.chart)
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()

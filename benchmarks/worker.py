"""Times one side of one workload in this process."""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import time
from typing import Any

import numpy as np

from . import measure, onnx_side
from .workloads import WORKLOADS, Side, Workload

SIDES = ("gradloom", "torch", "torch-compile", "jax", "onnxruntime", "openvino")
CHECKED_STEPS = 4


def build(workload: Workload, side: str, threads: int) -> Side:
    """Imports only the framework that it needs."""
    if side == "gradloom":
        from . import gradloom_side

        return gradloom_side.build(workload, "cpu", threads)
    if side in ("torch", "torch-compile"):
        from . import torch_side

        return torch_side.build(workload, "cpu", threads, compiled=side == "torch-compile")
    if side == "jax":
        from . import jax_side

        return jax_side.Training(workload)
    return (onnx_side.OnnxRuntime if side == "onnxruntime" else onnx_side.OpenVino)(workload, threads)


def start(workload: Workload, name: str, threads: int) -> tuple[Side, float, list[float]]:
    """The side, the seconds from its import to the end of its first step, and its first losses or its output."""
    if workload.imported or name in ("onnxruntime", "openvino"):
        onnx_side.model_file(workload)
    began = time.perf_counter()
    side = build(workload, name, threads)
    built = time.perf_counter()
    side.load_weights()  # Only the comparison needs these weights, so they are not timed.
    loaded = time.perf_counter()
    results = [side.step()]
    first_step = built - began + time.perf_counter() - loaded
    if workload.recipe:
        results += [side.step() for _ in range(CHECKED_STEPS - 1)]
    return side, first_step, np.ravel(results).tolist()


def _send(**message: Any) -> None:
    print(json.dumps(message), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.worker", description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("side", choices=SIDES)
    parser.add_argument("--threads", type=int, default=measure.cores())
    parser.add_argument("--seconds", type=float, default=1.0, help="how long to time it (default: %(default)s)")
    parser.add_argument("--profile", action="store_true", help="print the time of each step of gradloom's graphs")
    parser.add_argument("--serve", action="store_true", help="time it for each number of seconds on standard input")
    arguments = parser.parse_args()
    if arguments.profile and arguments.side != "gradloom":
        parser.error("--profile needs the side gradloom")

    workload = WORKLOADS[arguments.workload]
    side, first_step, results = start(workload, arguments.side, arguments.threads)
    if arguments.serve:
        _send(first_step_s=first_step, results=results)
        for line in sys.stdin:
            _send(times=measure.times(side.step, float(line)), peak_mb=measure.peak_mb())
        return
    seconds = statistics.median(measure.times(side.step, arguments.seconds))
    peak = measure.peak_mb()
    if arguments.profile:
        for graph in dict.fromkeys(vars(side)["graphs"]):
            print(f"{graph.profile()}\narena: {graph.arena_bytes / 2**20:.1f} MB\n")
    _send(
        workload=workload.name,
        side=arguments.side,
        ms=round(1e3 * seconds, 3),
        gflops=round(workload.gflop / seconds, 1),
        peak_mb=round(peak),
        first_step_s=round(first_step, 3),
        results=[round(value, 5) for value in results[:CHECKED_STEPS]],
    )


if __name__ == "__main__":
    main()

"""Times the ways to tile each product of some workloads, to check and refit the CUDA backend's cost model.

Prints a line of JSON per product, with microseconds for each tiling, and at the end how much the model's choices lose.
"""

from __future__ import annotations

import argparse
import json
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

from gradloom._cuda import executable, products, tiling
from gradloom._cuda.driver import Call, Node
from gradloom._cuda.jobs import Lowering
from gradloom._cuda.steps import Step

from . import gradloom_side
from .workloads import WORKLOADS

REPEATS = 20


def microseconds(device: Any, calls: Sequence[Call]) -> float:
    graph, times = device.driver.capture([Node(call, 0, ()) for call in calls] * REPEATS), []
    for _ in range(4):
        start = time.perf_counter()
        device.driver.replay(graph)
        device.driver.replay(graph)
        device.synchronize()
        times.append(time.perf_counter() - start)
    return round(1e6 * min(times) / REPEATS / 2, 2)


def shortlist(device: Any, problem: tiling.Problem, count: int) -> list[tiling.Tiling]:
    """The most promising, but for at most three of any one shape."""
    hardware, chosen = device.driver.hardware, list[tiling.Tiling]()
    for tiles in sorted(
        tiling.candidates(problem, hardware, device.tf32), key=lambda it: tiling.estimated_time(problem, it, hardware)
    ):
        if sum(other[:5] == tiles[:5] for other in chosen) < 3:
            chosen.append(tiles)
    return chosen[:count]


def sweep(device: Any, step: Step, count: int) -> dict[str, Any]:
    problem, lowering = products.implicit_product(step).problem, Lowering(device.driver.hardware, False, device.fault)
    tilings = shortlist(device, problem, count)
    jobs = [products.implicit_jobs(step, lowering, tiles) for tiles in tilings]
    scratch = device.driver.allocate(lowering.scratch_bytes)
    calls = iter(executable.calls_for([[job] for some in jobs for job in some], device.driver, scratch))
    times = [microseconds(device, [next(calls) for _ in some]) for some in jobs]
    result = {"kernel": step.kernel, "problem": problem, "times": list(zip(tilings, times, strict=True))}
    if products.suits_cublas(step):
        result["cublas"] = microseconds(device, [products.cublas_call(step, device.tf32)])
    return result


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_tiles", description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS, metavar="WORKLOAD")
    parser.add_argument("--tf32", action="store_true")
    parser.add_argument("--count", type=int, default=24, help="tilings per product (default: %(default)s)")
    arguments = parser.parse_args()
    losses: dict[tiling.Problem, float] = {}
    for name in arguments.workloads:
        side = gradloom_side.build(replace(WORKLOADS[name], fast_math=arguments.tf32), "cuda")
        device = next(iter(side.feeds)).context._device
        side.load_weights()
        with mock.patch.object(executable, "jobs_of", wraps=executable.jobs_of) as spy:  # type: ignore[attr-defined]
            side.step()
        for step in (call.args[0] for call in spy.call_args_list):
            is_product = step.kernel == "matmul" or step.kernel.startswith("conv")
            if is_product and (problem := products.implicit_product(step).problem) not in losses:
                result = sweep(device, step, arguments.count)
                print(json.dumps({"workload": name, **result}), flush=True)
                losses[problem] = result["times"][0][1] / min(taken for _, taken in result["times"])
    print(json.dumps({"chosen over best": statistics.geometric_mean(losses.values())}))


if __name__ == "__main__":
    main()

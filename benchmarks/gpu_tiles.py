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

from gradloom._core import KernelStep
from gradloom._cuda import lower, products, tiling
from gradloom._cuda.jobs import Job, Lowering
from gradloom._cuda.schedule import Launch

from . import gradloom_side
from .workloads import WORKLOADS

REPEATS = 20


def microseconds(device: Any, jobs: Sequence[Job], addresses: Sequence[int]) -> float:
    launches = [Launch([job]) for job in jobs]
    device.driver.launch(launches, addresses)
    graph, times = device.driver.capture(launches * REPEATS, addresses), []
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


def sweep(device: Any, step: KernelStep, buffers: Sequence[int], count: int) -> dict[str, Any]:
    problem, lowering = products.implicit_gemm(step)[1], Lowering(device.driver.hardware, False)
    tilings = shortlist(device, problem, count)
    jobs = [products.product_jobs(step, lowering, tiles) for tiles in tilings]
    scratch = device.scratch(lowering.scratch_bytes)
    addresses = [*buffers, scratch.address, device.fault.ptr]
    times = [microseconds(device, some, addresses) for some in jobs]
    result: dict[str, Any] = {"kernel": step.op, "problem": problem, "times": list(zip(tilings, times, strict=True))}
    if products.suits_cublas(step):
        result["cublas"] = microseconds(device, [products.cublas_job(step, device.tf32)], addresses)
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
        with mock.patch.object(device, "prepare", wraps=device.prepare) as spy:
            side.step()
        _, steps, buffers = spy.call_args.args
        for step in steps:
            is_product = isinstance(step, KernelStep) and lower.KERNELS[step.op] is products.product_jobs
            if is_product and (problem := products.implicit_gemm(step)[1]) not in losses:
                result = sweep(device, step, buffers, arguments.count)
                print(json.dumps({"workload": name, **result}), flush=True)
                losses[problem] = result["times"][0][1] / min(taken for _, taken in result["times"])
    print(json.dumps({"chosen over best": statistics.geometric_mean(losses.values())}))


if __name__ == "__main__":
    main()

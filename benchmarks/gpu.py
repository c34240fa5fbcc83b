"""Times the workloads on a GPU against PyTorch, eager and with CUDA graphs, at equal precision.

On every side the batch is already on the device, and steps are queued without waiting for their results.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from . import gradloom_side, measure, torch_side
from .workloads import WORKLOADS, Workload

# The least ratios of the time of PyTorch eager, and with CUDA graphs, to ours.
TARGETS = {
    **dict.fromkeys(("mnist-fc", "mnist-cnn", "cifar-simple"), (3.0, 1.0)),
    **dict.fromkeys(("cifar-vgg", "char-lstm", "resnet50"), (1.0, 0.0)),
}
CHECKED_STEPS, ROUNDS, ROUND_SECONDS = 4, 5, 0.1
TF32_TOLERANCE = 1e-2

Step = Callable[[], object]


def first_results(side: Any, workload: Workload) -> Any:
    side.load_weights()
    return np.ravel([side.step() for _ in range(CHECKED_STEPS if workload.recipe else 1)])


def gradloom_step(side: Any) -> Step:
    def step() -> None:
        for graph in side.graphs:
            graph.compute()

    return step


def eager_step(side: Any) -> Step:
    def infer() -> None:
        with torch.inference_mode():
            side.model(side.inputs)

    def train() -> None:
        side.optimizer.zero_grad()
        for _ in range(side.batches):
            side.loss(side.inputs, side.labels).backward()
        side.optimizer.step()

    return train if isinstance(side, torch_side.Training) else infer


def graphed_step(side: Any) -> Step:
    for group in side.optimizer.param_groups if isinstance(side, torch_side.Training) else ():
        group["capturable"] = True
    step, graph, stream = eager_step(side), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def seconds_per_step(step: Step, count: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def interleaved(steps: list[Step]) -> list[float]:
    """Each step's median time, when they take turns."""
    for step in steps:
        seconds_per_step(step, 5)
    counts = [max(5, round(ROUND_SECONDS / seconds_per_step(step, 10))) for step in steps]
    rounds = [[seconds_per_step(*pair) for pair in zip(steps, counts, strict=True)] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def print_kernels(step: Step) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        seconds_per_step(step, 3)
    events = [event for event in profiler.events() if event.device_type.name == "CUDA"]
    events = sorted(events, key=lambda event: event.time_range.start)[-(len(events) // 3) :]
    print(f"{'start, us':>10} {'us':>8}  kernel")
    for event in events:
        start = event.time_range.start - events[0].time_range.start
        print(f"{start:10.1f} {event.time_range.elapsed_us():8.1f}  {event.name[:90]}")


def compare(workload: Workload, shows_kernels: bool) -> list[str]:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = workload.fast_math
    ours = gradloom_side.build(workload, "cuda")
    eager, graphed = (torch_side.build(workload, "cuda") for _ in range(2))
    got, wanted, _ = (first_results(side, workload) for side in (ours, eager, graphed))
    difference = np.abs(got - wanted).max() / np.abs(wanted).max()
    steps = [gradloom_step(ours), eager_step(eager), graphed_step(graphed)]
    times = interleaved(steps)
    if shows_kernels:
        print_kernels(steps[0])
    ratios = [theirs / times[0] for theirs in times[1:]]
    verdict = ""
    if not difference <= (TF32_TOLERANCE if workload.fast_math else workload.tolerance):
        verdict = "WRONG"
    elif workload.name in TARGETS:
        verdict = "met" if all(np.greater_equal(ratios, TARGETS[workload.name])) else "SLOW"
    figures = [*(f"{1e3 * seconds:.3f}" for seconds in times), *(f"{ratio:.2f}x" for ratio in ratios)]
    return [workload.name, *figures, f"{difference:.0e}", verdict]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(TARGETS), metavar="WORKLOAD")
    parser.add_argument("--precision", choices=["float32", "tf32"], help="only this one")
    parser.add_argument("--kernels", action="store_true", help="print when each of gradloom's kernels ran")
    arguments = parser.parse_args()
    known = [name for name, workload in WORKLOADS.items() if "torch" in workload.peers]
    if unknown := set(arguments.workloads) - set(known):
        parser.error(f"unknown workload {unknown.pop()}: choose from {', '.join(known)}")
    if not torch.cuda.is_available():
        parser.error("this needs a GPU, and a build of PyTorch for CUDA")
    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
    verdicts = []
    for precision in [arguments.precision] if arguments.precision else ["float32", "tf32"]:
        print(f"\nMilliseconds per step, in {precision}:\n")
        columns = ("gradloom", "Eager", "CUDA graphs", "Over eager", "Over graphs", "Difference", "Verdict")
        table = measure.Table({"Workload": 15, **dict.fromkeys(columns, 7)})
        for name in arguments.workloads:
            table.row(row := compare(replace(WORKLOADS[name], fast_math=precision == "tf32"), arguments.kernels))
            verdicts.append(row[-1])
    sys.exit("WRONG" in verdicts)


if __name__ == "__main__":
    main()

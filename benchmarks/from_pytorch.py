"""PyTorch's models in gradloom: loaded against written in gradloom, and compiled against eager and against Inductor."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import gradloom as gl
import torch

from . import gradloom_side, measure, torch_side, workloads
from .measure import Row
from .run import check_agreement
from .worker import CHECKED_STEPS
from .workloads import WORKLOADS, Side, Workload

TRAINING = [WORKLOADS[name] for name in ("mnist-fc", "mnist-cnn", "cifar-simple", "cifar-vgg", "char-lstm")]
ROUNDS, SECONDS = 15, 0.2
# The seconds from `torch.compile` to the end of the first step, in a process that has yet to import the backend.
FIRST_STEP = """
import sys, time, torch
from benchmarks import torch_side, workloads
workload, backend, threads = sys.argv[1:]
side = torch_side.build(workloads.WORKLOADS[workload], threads=int(threads))
began = time.perf_counter()
side.forward = torch.compile(side.model, backend=backend)
side.step()
print(time.perf_counter() - began)
"""


def loaded(workload: Workload) -> Side:
    ctx, example = gl.Context(threads=measure.cores()), torch.from_numpy(workloads.batch(workload)[0])
    return gradloom_side.Training(workload, ctx, gl.torch.load(ctx, torch_side.build_model(workload), (example,)))


def in_pytorch(workload: Workload, backend: str | None) -> Side:
    """The same loop for every backend: only the module is compiled, and the loss and the optimizer are PyTorch's."""
    torch.set_num_threads(measure.cores())
    side = torch_side.Training(workload, "cpu", compiled=False)
    if backend:
        side.forward = torch.compile(side.model, backend=backend)
    return side


def step_times(workload: Workload, sides: Mapping[str, Side]) -> list[float]:
    """Milliseconds, after a check that both sides train alike."""
    for side in sides.values():
        side.load_weights()
    ours, theirs = ([side.step() for _ in range(CHECKED_STEPS)] for side in sides.values())
    check_agreement(workload, ours, list(sides)[1], theirs)
    medians = measure.interleaved({name: side.step for name, side in sides.items()}, ROUNDS, SECONDS)
    return [1e3 * median for median in medians.values()]


def load() -> Iterator[Row]:
    for workload in TRAINING:
        native = gradloom_side.build(workload, threads=measure.cores())
        ours, theirs = step_times(workload, {"loaded": loaded(workload), "native": native})
        yield f"{workload.name}: loaded {ours:.2f} ms, native {theirs:.2f}", f"{ours / theirs - 1:+.1%}", "under +10%"


def compile() -> Iterator[Row]:
    for workload in TRAINING:
        torch.compiler.reset()
        sides = {"compiled": in_pytorch(workload, "gradloom"), "eager": in_pytorch(workload, None)}
        ours, theirs = step_times(workload, sides)
        target = "1.5x" if getattr(workload.model, "widths", None) else "1x"
        yield f"{workload.name}: compiled {ours:.2f} ms, eager {theirs:.2f}", f"{theirs / ours:.2f}x", target


def _first_step(workload: Workload, backend: str) -> tuple[float, bool]:
    """Its seconds, and whether it has built any library."""
    command = [sys.executable, "-c", FIRST_STEP, workload.name, backend, str(measure.cores())]
    with tempfile.TemporaryDirectory() as cache:  # Inductor would find what an earlier run has compiled.
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}
        seconds = float(subprocess.check_output(command, cwd=Path(__file__).parents[1], env=environment))
        return seconds, any(Path(cache).rglob("*.so"))


def first_step() -> Iterator[Row]:
    for workload in TRAINING:
        (ours, _), (theirs, has_built) = (_first_step(workload, backend) for backend in ("gradloom", "inductor"))
        note = "" if has_built else ", all eager"  # By default, Dynamo keeps a module with an LSTM from Inductor.
        yield f"{workload.name}: first step {ours:.2f} s, Inductor's {theirs:.2f}{note}", f"{theirs / ours:.1f}x", "3x"


if __name__ == "__main__":
    measure.run_parts("benchmarks.from_pytorch", __doc__, [load, compile, first_step])

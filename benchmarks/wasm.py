"""The MNIST networks' training steps in WebAssembly under Node, against native AVX2. Both have one thread."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import gradloom as gl
import numpy as np

from . import gradloom_side, measure
from .workloads import WORKLOADS

NAMES = ("mnist-fc", "mnist-cnn", "mnist-fc-sparse")
TARGET = 0.4
CHECKED_STEPS = 4


def compare(name: str, node: list[str], folder: Path, rounds: int, seconds: float) -> tuple[float, float]:
    """The median CPU seconds of a step, natively and in Node. Each step copies its batch in and its loss out."""
    workload = WORKLOADS[name]
    assert workload.recipe
    one_graph = replace(workload, recipe=replace(workload.recipe, batches=1))
    side = gradloom_side.Training(one_graph, gl.Context(threads=1))
    side.load_weights()
    for (tensor, array), input_name in zip(side.feeds.items(), ("images", "labels"), strict=True):
        tensor.name = input_name
        array.tofile(folder / input_name)
    side.graphs[0].save(folder / "step.gguf")

    def natively(steps: int) -> tuple[float, float]:
        began = time.process_time()
        losses = [side.step() for _ in range(steps)]
        return (time.process_time() - began) / steps, losses[-1]

    with subprocess.Popen(node, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def in_node(steps: int) -> tuple[float, float]:
            assert process.stdout
            print(steps, file=process.stdin, flush=True)
            step_seconds, loss = json.loads(process.stdout.readline())
            return step_seconds, loss

        np.testing.assert_allclose(in_node(CHECKED_STEPS)[1], natively(CHECKED_STEPS)[1], rtol=workload.tolerance)
        in_node(40), natively(40)  # V8 optimizes a function once it is hot.
        steps = max(1, round(seconds / in_node(5)[0]))
        natively(5)  # Both stay at the same step, as the share of zeros changes with training.
        turns = [(natively(steps)[0], in_node(steps)[0]) for _ in range(rounds)]
    native, wasm = map(statistics.median, zip(*turns, strict=True))
    return native, wasm


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.wasm", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=f"default: {', '.join(NAMES)}")
    parser.add_argument("--rounds", type=int, default=9, help="turns for each side (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=0.3, help="the length of a turn (default: %(default)s)")
    arguments = parser.parse_args()
    os.environ["GRADLOOM_ISA"] = "avx2"
    program = str(Path(os.environ.get("NODE_BIN", ""), "node"))
    module = Path(os.environ.get("GRADLOOM_WASM", "build/wasm"), "gradloom.mjs").resolve(strict=True)
    node = [program, str(Path(__file__).with_name("wasm_side.mjs")), module.as_uri()]
    version = subprocess.check_output([program, "--version"], text=True).strip()
    print(f"{measure.processor()}, Node {version}. One step on a batch of 500.\n")
    table = measure.Table({"Workload": 15, **dict.fromkeys(("AVX2, ms", "WebAssembly, ms", "Ratio", "Target"), 0)})
    for name in arguments.names or NAMES:
        with tempfile.TemporaryDirectory() as folder:
            native, wasm = compare(name, node, Path(folder), arguments.rounds, arguments.seconds)
        table.row([name, f"{1e3 * native:.2f}", f"{1e3 * wasm:.2f}", f"{native / wasm:.0%}", f"{TARGET:.0%}"])


if __name__ == "__main__":
    main()

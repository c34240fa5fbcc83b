"""Matrix products against NumPy, PyTorch and the machine's FMA peak. Both operands may change between runs."""

from __future__ import annotations

import argparse
import functools
import statistics
from collections.abc import Callable

import gradloom as gl
import numpy as np
import torch

from . import measure

# Rows, depth and columns, and for each operand "N", or "T" if it is stored transposed.
CASES = [
    *((1024, 1024, 1024, layout) for layout in ("NN", "NT", "TN", "TT")),
    *((rows, 1024, 1024, layout) for rows in (1, 4, 13, 32) for layout in ("NN", "NT")),
    (1, 4096, 4096, "NT"),
    (1024, 1024, 8, "NN"),
    (1024, 16, 1024, "TN"),
    (64, 8192, 64, "TN"),
    (128, 128, 128, "NN"),
    (127, 255, 63, "NN"),
    (333, 517, 771, "NT"),
    (1001, 999, 1003, "NN"),
]


def products(ctx: gl.Context, rows: int, depth: int, columns: int, layout: str) -> dict[str, Callable[[], object]]:
    """Each library's product, checked against NumPy's. None of them allocates its result."""
    rng = np.random.default_rng(0)
    arrays, tensors = [], []
    for shape, storage in zip(((rows, depth), (depth, columns)), layout, strict=True):
        stored = rng.standard_normal(shape[::-1] if storage == "T" else shape, np.float32)
        leaf = ctx.input(stored.shape)
        leaf.set(stored)
        arrays.append(stored.T if storage == "T" else stored)
        tensors.append(leaf.T if storage == "T" else leaf)
    graph, result = ctx.graph(tensors[0] @ tensors[1]), arrays[0] @ arrays[1]
    np.testing.assert_allclose(graph.run(), result, atol=1e-4 * depth**0.5, rtol=1e-4)
    return {
        "gradloom": graph.compute,
        "numpy": functools.partial(np.matmul, *arrays, out=result),
        "torch": functools.partial(torch.mm, *map(torch.from_numpy, arrays), out=torch.empty(rows, columns)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gemm", description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="turns for each library (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=0.08, help="the length of a turn (default: %(default)s)")
    arguments = parser.parse_args()
    ctx = gl.Context()
    torch.set_num_threads(ctx.threads)
    peak = measure.fma_peak(ctx.threads)
    print(f"{measure.processor()}, {ctx.threads} threads, FMA peak {peak:.0f} GFLOP/s. Rates are in GFLOP/s.\n")
    # The peak is the best of many tries, so on a shared machine only the fastest run is its like.
    shares = ("Of peak", "Fastest run")
    table = measure.Table({"M x K x N": 21, **dict.fromkeys(("gradloom", "numpy", "torch", "Ratio", *shares), 0)})
    for rows, depth, columns, layout in CASES:
        seconds = measure.in_turns(products(ctx, rows, depth, columns, layout), arguments.rounds, arguments.seconds)
        gflop = 2e-9 * rows * depth * columns
        rates = {name: gflop / statistics.median(values) for name, values in seconds.items()}
        table.row(
            [
                f"{rows} x {depth} x {columns} {layout}",
                *(f"{rate:.1f}" for rate in rates.values()),
                f"{rates['gradloom'] / max(rates['numpy'], rates['torch']):.2f}x",
                f"{rates['gradloom'] / peak:.0%}",
                f"{gflop / min(seconds['gradloom']) / peak:.0%}",
            ]
        )


if __name__ == "__main__":
    main()

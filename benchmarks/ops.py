"""Times each op alone against PyTorch, on the same row-major operands, after checking that the results agree."""

from __future__ import annotations

import argparse
import functools
import sys
from collections.abc import Callable
from typing import Any

import gradloom as gl
import numpy as np
import torch
from numpy.typing import NDArray

from . import measure
from .op_cases import CASES, Case, Indices, Normal

LIMIT = 1.5  # The most that an op may take, as a multiple of PyTorch's time.


def draw(rng: np.random.Generator, operand: Indices | Normal | tuple[int, ...]) -> NDArray[Any]:
    if isinstance(operand, Indices):
        return rng.integers(operand.bound, size=operand.shape)
    if isinstance(operand, Normal):
        return rng.standard_normal(operand.shape, np.float32)
    return rng.uniform(0.1, 0.9, operand).astype(np.float32)


def sides(ctx: gl.Context, case: Case) -> dict[str, Callable[[], object]]:
    rng = np.random.default_rng(0)
    arrays = [draw(rng, operand) for operand in case.operands]
    # Inputs, because a graph does not repeat work on parameters or constants that have not changed.
    feeds = {ctx.input(array.shape, array.dtype): array for array in arrays}
    graph = ctx.graph(case.ours(*feeds))
    theirs = functools.partial(case.theirs, *map(torch.from_numpy, arrays))
    result, expected = graph.run(feeds).astype(np.float64), theirs().double().numpy()
    if case.name.startswith("dropout"):  # The masks differ.
        result, expected = result.mean(), expected.mean()
    np.testing.assert_allclose(result, expected, rtol=2e-3, atol=1e-4)
    return {"gradloom": graph.compute, "torch": theirs}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ops", description=__doc__)
    parser.add_argument("words", nargs="*", metavar="WORD", help="only the ops whose names contain one of these")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=2, help="turns for each side (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=0.03, help="the length of a turn (default: %(default)s)")
    arguments = parser.parse_args()
    ctx = gl.Context(threads=arguments.threads)
    torch.set_num_threads(ctx.threads)
    cases = [case for case in CASES if any(word in case.name for word in arguments.words or [""])]
    print(f"{measure.processor()}, {ctx.threads} threads, torch {torch.__version__}. Times are medians in µs.\n")
    table = measure.Table({"Op": 60, "gradloom": 0, "torch": 8, "Ours / theirs": 0})
    slow, wrong = [], []
    for case in cases:
        try:
            functions = sides(ctx, case)
        except AssertionError as error:
            wrong.append(f"{case.name} differs from PyTorch: {error}")
            continue
        ours, theirs = measure.interleaved(functions, arguments.rounds, arguments.seconds, settle=0.02).values()
        if is_slow := ours > LIMIT * theirs:
            slow.append(case.name)
        table.row([case.name, f"{1e6 * ours:.0f}", f"{1e6 * theirs:.0f}", f"{ours / theirs:.2f}" + " SLOW" * is_slow])
    print(f"\n{len(slow)} of {len(cases)} ops take over {LIMIT} times PyTorch's time", *slow, sep="\n  ")
    if wrong:
        sys.exit("\n".join(wrong))


if __name__ == "__main__":
    main()

"""Chooses how a product is cut into blocks. The choice follows from the sizes alone, so results repeat exactly."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

from .jobs import THREADS, Hardware
from .steps import ceil_div, power_of_two_from


class Problem(NamedTuple):
    """`batches` products of (m, k) by (k, n). Each operand runs along k or not, and is copied in packs of 1 or 4."""

    batches: int
    m: int
    n: int
    k: int
    a_along_k: bool
    a_width: int
    b_along_k: bool
    b_width: int
    epilogue_streams: int = 1  # The operands as large as the result that its epilogue loads or stores.


class Tiling(NamedTuple):
    """See tiled_product in products.cuh."""

    tile_m: int
    tile_n: int
    tile_k: int
    part_m: int
    part_n: int
    splits: int
    rounds: int
    stages: int

    @property
    def uses_tensor_cores(self) -> bool:
        return self.part_m >= 16

    @property
    def teams(self) -> int:
        owners = THREADS // 32 if self.uses_tensor_cores else THREADS
        return owners * self.part_m * self.part_n // (self.tile_m * self.tile_n)

    def blocks(self, problem: Problem) -> int:
        return problem.batches * ceil_div(problem.m, self.tile_m) * ceil_div(problem.n, self.tile_n) * self.splits

    def shared_bytes(self, problem: Problem) -> int:
        sides = (self.tile_m, problem.a_along_k), (self.tile_n, problem.b_along_k)
        stage = sum(size * (self.tile_k + 4) if along_k else (size + 8) * self.tile_k for size, along_k in sides)
        return 4 * max(self.stages * stage, self.teams * self.tile_m * (self.tile_n + 4))


# (tile_m, tile_n, tile_k, part_m, part_n)
THREAD_SHAPES = (
    (128, 128, 16, 8, 8),
    (128, 64, 32, 8, 8),
    (64, 64, 32, 8, 8),
    (64, 64, 32, 8, 4),
    (64, 64, 32, 4, 4),
    (64, 32, 64, 8, 4),
    (32, 64, 64, 8, 4),
    (32, 32, 64, 4, 4),
    (128, 32, 16, 4, 4),
    (256, 16, 16, 4, 4),
    (256, 8, 16, 4, 4),
    (64, 16, 64, 4, 4),
    (16, 64, 64, 4, 4),
    (8, 64, 64, 4, 4),
    (32, 16, 128, 4, 4),
    (16, 16, 128, 4, 4),
    (8, 32, 128, 4, 4),
    (16, 8, 128, 4, 4),
    (8, 8, 256, 4, 4),
)
WARP_SHAPES = (
    (128, 128, 16, 64, 32),
    (128, 64, 32, 32, 32),
    (64, 64, 32, 32, 32),
    (64, 32, 64, 32, 32),
    (32, 64, 64, 32, 32),
    (32, 32, 64, 32, 16),
    (128, 16, 32, 16, 16),
    (64, 16, 64, 32, 16),
    (32, 16, 128, 32, 16),
    (16, 16, 128, 16, 16),
)


def candidates(problem: Problem, hardware: Hardware, tf32: bool) -> Iterator[Tiling]:
    for tile_m, tile_n, deepest, part_m, part_n in THREAD_SHAPES + (WARP_SHAPES if tf32 else ()):
        whole = Tiling(tile_m, tile_n, deepest, part_m, part_n, 1, 1, 1)
        least = whole.teams * (8 if whole.uses_tensor_cores else 4)
        tile_k = max(least, min(deepest, power_of_two_from(problem.k)))
        all_rounds, tiles = ceil_div(problem.k, tile_k), whole.blocks(problem)
        filling = (hardware.multiprocessors * halves // 2 // tiles for halves in (1, 2, 4, 8))
        for rounds in sorted({all_rounds, *(ceil_div(all_rounds, splits) for splits in filling if splits)}):
            splits = ceil_div(all_rounds, rounds)
            tiling = Tiling(tile_m, tile_n, tile_k, part_m, part_n, splits, rounds, min(rounds, 3))
            if tiling.shared_bytes(problem) <= hardware.shared_bytes:
                yield tiling


# Rough nanoseconds for one of each thing that `amounts` counts. benchmarks/gpu_tiles.py shows how well they choose.
COSTS: dict[object, float] = {
    (4, 4): 9.0e-3,
    (8, 4): 7.0e-3,
    (8, 8): 6.0e-3,
    "tensor core products": 1.0e-3,
    "tensor core loads": 0.05,
    "packed copies": 0.25,
    "single copies": 0.15,
    "rounds": 30.0,
    "blocks": 100.0,
    "handed over": 0.04,
    "epilogue elements": 0.15,
    "waves": 1000.0,
    "waits for panels": 100.0,
    "waits for the epilogue": 400.0,
    "second kernel": 2000.0,
    "partial sums": 2.0e-3,
    "depth of their sum": 20.0,
    "elements after it": 1.0e-3,
    "teams": 5.0,
}


def amounts(problem: Problem, tiling: Tiling, hardware: Hardware) -> dict[object, float]:
    """What the busiest multiprocessor does. Its blocks share its units, but those resident together wait together."""
    turns = ceil_div(tiling.blocks(problem), hardware.multiprocessors)
    sums_per_thread = tiling.part_m * tiling.part_n // (32 if tiling.uses_tensor_cores else 1)
    by_registers = 1 if sums_per_thread > 32 else 2 if sums_per_thread > 16 else 3
    waves = ceil_div(turns, min(by_registers, hardware.shared_bytes // tiling.shared_bytes(problem)))
    rounds, area, is_split = turns * tiling.rounds, tiling.tile_m * tiling.tile_n, tiling.splits > 1
    products, results = rounds * area * tiling.tile_k, problem.batches * problem.m * problem.n
    sides = (tiling.tile_m, problem.a_width), (tiling.tile_n, problem.b_width)
    copies = {width: rounds * tiling.tile_k * sum(size for size, its in sides if its == width) for width in (1, 4)}
    streams = 1 if is_split else problem.epilogue_streams
    arithmetic: dict[object, float] = {(tiling.part_m, tiling.part_n): products}
    if tiling.uses_tensor_cores:
        loads = products / tiling.part_m + products / tiling.part_n
        arithmetic = {"tensor core products": products, "tensor core loads": loads}
    return arithmetic | {
        "packed copies": copies[4] / 4,
        "single copies": copies[1],
        "rounds": rounds,
        "blocks": turns,
        "handed over": turns * tiling.teams * area,
        "epilogue elements": turns * streams * area,
        "waves": waves,
        "waits for panels": waves * tiling.rounds,
        "waits for the epilogue": waves * (streams > 1) * ceil_div(area, 16 * THREADS),
        "second kernel": is_split,
        "partial sums": is_split * results * tiling.splits,
        "depth of their sum": is_split * tiling.splits**0.5,
        "elements after it": is_split * results * problem.epilogue_streams,
        "teams": waves * tiling.teams,
    }


def estimated_time(problem: Problem, tiling: Tiling, hardware: Hardware) -> float:
    return sum(COSTS[name] * amount for name, amount in amounts(problem, tiling, hardware).items())


@functools.cache
def choose(problem: Problem, hardware: Hardware, tf32: bool) -> Tiling:
    return min(candidates(problem, hardware, tf32), key=lambda tiling: estimated_time(problem, tiling, hardware))

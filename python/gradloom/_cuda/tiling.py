"""Chooses how a product is cut into blocks. The choice follows from the sizes alone, unless the tuner overrules it."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from .jobs import THREADS, Hardware, ceil_div, power_of_two_from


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
    epilogue_operands: int = 1  # Those as large as the result that its epilogue loads or stores.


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

    @property
    def shape_name(self) -> str:
        return f"{self.tile_m}x{self.tile_n} in parts of {self.part_m}x{self.part_n}"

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


def estimated_time(problem: Problem, tiling: Tiling, hardware: Hardware) -> float:
    """Rough nanoseconds on the busiest multiprocessor, whose blocks share its units and, if resident together, wait
    together. benchmarks/gpu_tiles.py shows how well these weights choose."""
    turns = ceil_div(tiling.blocks(problem), hardware.multiprocessors)
    sums_per_thread = tiling.part_m * tiling.part_n // (32 if tiling.uses_tensor_cores else 1)
    by_registers = 1 if sums_per_thread > 32 else 2 if sums_per_thread > 16 else 3
    waves = ceil_div(turns, min(by_registers, hardware.shared_bytes // tiling.shared_bytes(problem)))
    rounds, area, is_split = turns * tiling.rounds, tiling.tile_m * tiling.tile_n, tiling.splits > 1
    products, results = rounds * area * tiling.tile_k, problem.batches * problem.m * problem.n
    sides = (tiling.tile_m, problem.a_width), (tiling.tile_n, problem.b_width)
    operands = 1 if is_split else problem.epilogue_operands
    if tiling.uses_tensor_cores:
        arithmetic = products * (1.0e-3 + 0.05 / tiling.part_m + 0.05 / tiling.part_n)
    else:
        arithmetic = products * {16: 9.0e-3, 32: 7.0e-3, 64: 6.0e-3}[sums_per_thread]
    copies = rounds * tiling.tile_k * sum(size * (0.25 / 4 if width == 4 else 0.15) for size, width in sides)
    per_block = 30 * tiling.rounds + 100 + area * (0.04 * tiling.teams + 0.15 * operands)
    latency = 1000 + 100 * tiling.rounds + 400 * (operands > 1) * ceil_div(area, 16 * THREADS) + 5 * tiling.teams
    second_pass = (
        2000 + 20 * math.sqrt(tiling.splits) + results * (2 * tiling.splits + problem.epilogue_operands) / 1000
    )
    return arithmetic + copies + turns * per_block + waves * latency + is_split * second_pass


@functools.cache
def ranked(problem: Problem, hardware: Hardware, tf32: bool) -> list[Tiling]:
    return sorted(candidates(problem, hardware, tf32), key=lambda tiling: estimated_time(problem, tiling, hardware))


def choose(problem: Problem, hardware: Hardware, tf32: bool) -> Tiling:
    return ranked(problem, hardware, tf32)[0]

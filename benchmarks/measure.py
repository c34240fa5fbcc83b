"""Timing and printing that all benchmarks share."""

from __future__ import annotations

import argparse
import os
import platform
import re
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

# Long enough for a library's idle threads to stop spinning, so that they do not slow the next one.
SETTLE_SECONDS = 0.15

Row = tuple[str, str, str]  # What is measured, its value and its target.


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def processor() -> str:
    info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return match[1] if match else platform.machine()


def peak_mb() -> float:
    """This process's peak resident memory."""
    # On Linux, getrusage would include the peak of the parent that this process was forked from.
    status = Path("/proc/self/status")
    if status.exists() and (match := re.search(r"VmHWM:\s*(\d+)", status.read_text())):
        return int(match[1]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 1024)


def fma_peak(threads: int) -> float:
    """The best of a few measurements of this machine's float32 arithmetic, in GFLOP/s."""
    from gradloom import _core

    return max(_core.measure_fma_peak(threads) for _ in range(3))


def times(function: Callable[[], object], seconds: float, at_least: int = 3) -> list[float]:
    """The seconds that each call takes, after one that warms the caches and wakes the threads."""
    function()
    durations: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(durations) < at_least:
        function()
        durations.append(time.perf_counter() - start)
    return durations


def in_turns(
    functions: Mapping[str, Callable[[], object]], rounds: int, seconds: float, settle: float = SETTLE_SECONDS
) -> dict[str, list[float]]:
    """Each function's times, when they take turns in this process."""
    durations: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            time.sleep(settle)
            durations[name] += times(function, seconds)
    return durations


def interleaved(
    functions: Mapping[str, Callable[[], object]], rounds: int, seconds: float, settle: float = SETTLE_SECONDS
) -> dict[str, float]:
    """The medians of `in_turns`."""
    return {name: statistics.median(values) for name, values in in_turns(functions, rounds, seconds, settle).items()}


class Table:
    """A Markdown table that prints each row as soon as it is known."""

    def __init__(self, columns: Mapping[str, int]) -> None:
        self._widths = [max(width, len(title)) for title, width in columns.items()]
        self.row(list(columns))
        self.row(["-" * width for width in self._widths])

    def row(self, cells: Sequence[str]) -> None:
        padded = (cell.ljust(width) for cell, width in zip(cells, self._widths, strict=True))
        print(f"| {' | '.join(padded)} |", flush=True)


def run_parts(module: str, description: str, functions: Sequence[Callable[[], Iterable[Row]]]) -> None:
    """The command line of a benchmark whose parts each give rows of one table."""
    parts = {part.__name__: part for part in functions}
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=description)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)} (default: all)")
    chosen = parser.parse_args().parts or parts
    if unknown := set(chosen) - set(parts):
        parser.error(f"unknown part {unknown.pop()!r}: choose from {', '.join(parts)}")
    print(f"{processor()}, {cores()} cores\n")
    table = Table({"Measure": 54, "Value": 15, "Target": 13})
    for name in chosen:
        for row in parts[name]():
            table.row(row)

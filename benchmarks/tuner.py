"""Tunes each workload, times it with and without the winners, and lists them, so that the defaults can learn."""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

from . import gradloom_side, measure
from .workloads import WORKLOADS, Workload


def started(workload: Workload, arguments: argparse.Namespace, **tuning: Any) -> Any:
    side = gradloom_side.build(workload, arguments.backend, arguments.threads, **tuning)
    side.load_weights()
    side.step()
    return side


def entries_in(path: Path) -> dict[str, Any]:
    devices = json.loads(path.read_text())["devices"] if path.exists() else {}
    return {key: entry for entries in devices.values() for key, entry in entries.items()}


def compare(workload: Workload, arguments: argparse.Namespace, path: Path) -> tuple[list[str], dict[str, Any]]:
    """A row of the table, and the entries that this workload added."""
    known, start = entries_in(path), time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
        tuned = started(workload, arguments, tune=arguments.mode, tuner_file=path)
    tuning = time.perf_counter() - start
    sides = started(workload, arguments), tuned
    rounds = [
        [statistics.median(measure.times(side.step, arguments.seconds, at_least=1)) for side in sides]
        for _ in range(arguments.rounds)
    ]
    low, gain, high = statistics.quantiles([before / after for before, after in rounds], n=4)
    new = {key: entry for key, entry in entries_in(path).items() if key not in known}
    times = (f"{1e3 * statistics.median(column):.2f}" for column in zip(*rounds, strict=True))
    wins = f"{sum(bool(entry['choice']) for entry in new.values())} of {len(new)}"
    return [workload.name, *times, f"{gain:.3f}x", f"{low:.2f} to {high:.2f}", wins, f"{tuning:.1f}"], new


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuner", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help="(default: all)")
    add("--mode", choices=("rapid", "normal", "exhaustive"), default="normal", help="(default: %(default)s)")
    add("--backend", default="cpu")
    add("--threads", type=int)
    add("--file", type=Path, help="keep the winners here, and use those that it has")
    add("--rounds", type=int, default=9, help="turns of each side (default: %(default)s)")
    add("--seconds", type=float, default=0.05, help="of each turn (default: %(default)s)")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {unknown.pop()!r}: choose from {', '.join(WORKLOADS)}")
    print(f"{measure.processor()}, {measure.cores()} cores, tune={arguments.mode!r}\n")
    columns = ("Default ms", "Tuned ms", "Gain", "Middle half", "New wins", "Tuning s")
    table, found = measure.Table({"Workload": 16} | dict.fromkeys(columns, 12)), {}
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.workloads or WORKLOADS:
            row, found[name] = compare(WORKLOADS[name], arguments, arguments.file or Path(folder) / "tuner.json")
            table.row(row)
    for name, entries in found.items():
        print(f"\n{name}")
        for key, entry in sorted(
            entries.items(), key=lambda it: (1 / it[1]["gain"] - 1) * it[1]["default microseconds"]
        ):
            if entry["choice"]:
                picks = " ".join(f"{knob}={value}" for knob, value in entry["choice"].items())
                print(f"  {entry['gain']:.2f}x on {entry['default microseconds']:.0f} us: {picks}")
                print(f"      {key}\n      default: {entry['default']}")


if __name__ == "__main__":
    main()

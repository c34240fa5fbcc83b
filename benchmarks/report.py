"""The results of a comparison as a table, as JSON and as a chart."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .measure import Table
from .workloads import Workload


class Timing(NamedTuple):
    ms: float
    peak_mb: float
    first_step_s: float


class Result(NamedTuple):
    """`difference` is the largest between gradloom's losses or outputs and a peer's."""

    workload: Workload
    timings: dict[str, Timing]
    difference: float

    @property
    def ours(self) -> Timing:
        return self.timings["gradloom"]

    @property
    def fastest_peer(self) -> str | None:
        peers = (side for side in self.timings if side != "gradloom")
        return min(peers, key=lambda side: self.timings[side].ms, default=None)

    @property
    def ratio(self) -> float | None:
        return self.timings[self.fastest_peer].ms / self.ours.ms if self.fastest_peer else None

    def share_of(self, peak_gflops: float) -> float:
        return 1e3 * self.workload.gflop / self.ours.ms / peak_gflops

    @property
    def verdict(self) -> str:
        target, ratio = self.workload.target, self.ratio
        notes = []
        if ratio and target.must:
            notes.append("SLOW" if ratio < target.must else "aim met" if target.aim and ratio >= target.aim else "met")
        if target.peak_mb and self.ours.peak_mb > target.peak_mb:
            notes.append("LARGE")
        return ", ".join(notes)


def table(peers: Sequence[str]) -> Table:
    rest = ("Ratio", "Must / aim", "Of peak", "MB / limit", "First step, s")
    return Table({"Workload": 15, **dict.fromkeys(("gradloom", *peers, *rest), 7), "Verdict": 14})


def row(result: Result, peers: Sequence[str], peak_gflops: float) -> list[str]:
    target, timings = result.workload.target, result.timings
    return [
        result.workload.name,
        *(f"{timings[side].ms:.2f}" if side in timings else "" for side in ("gradloom", *peers)),
        f"{result.ratio:.2f}x" if result.ratio else "",
        " / ".join(f"{ratio:g}" for ratio in (target.must, target.aim) if ratio),
        f"{result.share_of(peak_gflops):.0%}",
        " / ".join(f"{size:.0f}" for size in (result.ours.peak_mb, target.peak_mb) if size),
        f"{result.ours.first_step_s:.2f}",
        result.verdict,
    ]


def figures(result: Result, peak_gflops: float) -> dict[str, Any]:
    return {
        "sides": {side: timing._asdict() for side, timing in result.timings.items()},
        "ratio": result.ratio,
        "share_of_peak": result.share_of(peak_gflops),
        "difference": result.difference,
        "target": vars(result.workload.target),
    }


def chart(results: Sequence[Result], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    ratios = {f"{result.workload.name} ({result.fastest_peer})": result.ratio for result in results if result.ratio}
    figure = Figure(figsize=(8, 1.2 + 0.3 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(ratios), list(ratios.values()), color="#2f6f9f"), fmt="{:.2f}x", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(title=title, xlabel="The fastest peer's time over gradloom's")
    figure.savefig(path, dpi=120)

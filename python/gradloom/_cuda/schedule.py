"""Packs jobs into launches, and spreads the launches over streams so that independent ones run at once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from .jobs import Gemm, Job

LANES = 4
# A kernel's argument has at most 4,096 bytes.
MAX_ADDRESSES = 512


@dataclass
class Launch:
    jobs: list[Job | Gemm]
    needs: set[int] = field(default_factory=set)  # Earlier launches.
    ancestors: int = 0  # All that it needs, directly or not, as bits.
    lane: int = 0
    waits: list[int] = field(default_factory=list)  # The launches on other lanes that its own lane has yet to wait for.

    def has_room_for(self, job: Job) -> bool:
        return sum(len(other.pointers) for other in (*self.jobs, job) if isinstance(other, Job)) <= MAX_ADDRESSES


def dependencies(jobs: Sequence[Job | Gemm]) -> list[set[int]]:
    """For each job, the earlier ones that write memory which it uses, or read memory which it writes."""
    edges = sorted({edge for job in jobs for span in (*job.reads, *job.writes) for edge in span})
    piece_at = {edge: piece for piece, edge in enumerate(edges)}
    writer = [-1] * len(edges)
    readers: list[list[int]] = [[] for _ in edges]
    result = []
    for index, job in enumerate(jobs):
        needs: set[int] = set()
        for start, end in job.reads:
            for piece in range(piece_at[start], piece_at[end]):
                needs.add(writer[piece])
                readers[piece].append(index)
        for start, end in job.writes:
            for piece in range(piece_at[start], piece_at[end]):
                needs.update((writer[piece], *readers[piece]))
                writer[piece], readers[piece] = index, []
        result.append(needs - {-1, index})
    return result


def _pack(jobs: Sequence[Job | Gemm]) -> list[Launch]:
    """Light jobs share a launch if they wait for the same work. Those that nothing waits for, such as the optimizer's
    updates, share the last one."""
    needs_of = dependencies(jobs)
    needed = set().union(*needs_of)
    launches: list[Launch] = []
    launch_of: dict[int, int] = {}
    open_launches: dict[int | None, int] = {}

    def is_light(index: int) -> bool:
        return isinstance(job := jobs[index], Job) and not job.runs_alone

    last = {index for index in range(len(jobs)) if is_light(index) and index not in needed}
    for index in sorted(range(len(jobs)), key=last.__contains__):
        job, needs = jobs[index], {launch_of[other] for other in needs_of[index]}
        ancestors = 0
        for other in needs:
            ancestors |= launches[other].ancestors | 1 << other
        home = len(launches)
        if isinstance(job, Job) and is_light(index):
            key = None if index in last else ancestors
            if key in open_launches and launches[open_launches[key]].has_room_for(job):
                home = open_launches[key]
            open_launches[key] = home
        if home == len(launches):
            launches.append(Launch([]))
        launches[home].jobs.append(job)
        launches[home].needs |= needs
        launches[home].ancestors |= ancestors
        launch_of[index] = home
    return launches


def _assign_lanes(launches: Sequence[Launch]) -> None:
    tails = [-1] * LANES  # Each lane's last launch.
    finished: list[int] = []  # For each launch, all that has finished once it has, as bits.
    for index, launch in enumerate(launches):
        # A lane whose last launch is needed anyway costs no wait. Failing that, the one that has rested longest.
        costless = [lane for lane, tail in enumerate(tails) if tail >= 0 and launch.ancestors >> tail & 1]
        launch.lane = max(costless, key=tails.__getitem__) if costless else tails.index(min(tails))
        done = finished[tails[launch.lane]] if tails[launch.lane] >= 0 else 0
        for other in sorted(launch.needs, reverse=True):
            if not done >> other & 1:
                launch.waits.append(other)
                done |= finished[other]
        finished.append(done | 1 << index)
        tails[launch.lane] = index


def schedule(jobs: Sequence[Job | Gemm]) -> list[Launch]:
    """The launches, in an order in which one stream could also run them."""
    launches = _pack(jobs)
    _assign_lanes(launches)
    return launches

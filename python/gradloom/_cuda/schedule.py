"""Packs jobs into launches, and spreads the launches over streams so that independent ones run at once."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from ctypes import c_void_p
from dataclasses import dataclass, field
from typing import Any

from .jobs import FAULT, Job

STREAMS = 4
# A kernel's argument has at most 4,096 bytes.
MAX_ADDRESSES = 512


@dataclass
class Launch:
    jobs: list[Job]
    needs: set[int] = field(default_factory=set)  # Earlier launches.
    ancestors: int = 0  # All that it needs, directly or not, as bits.
    stream: int = 0
    waits: list[int] = field(default_factory=list)  # The launches on other streams that its own has yet to wait for.
    function: int | None = None  # Its kernel, once the driver has loaded that.
    _bound: tuple[object, Any] = (None, None)

    def argument(self, addresses: Sequence[int]) -> Any:
        """Its jobs' pointers as a C array, given the address of each buffer."""
        if self._bound[0] is not addresses:
            pointers = [addresses[it.buffer] + it.offset for job in self.jobs for it, _ in job.pointers.values()]
            self._bound = addresses, (c_void_p * len(pointers))(*pointers)
        return self._bound[1]

    @functools.cached_property
    def may_fail(self) -> bool:
        return any((FAULT, True) in job.pointers.values() for job in self.jobs)

    def has_room_for(self, job: Job) -> bool:
        return sum(len(other.pointers) for other in (*self.jobs, job)) <= MAX_ADDRESSES


def _dependencies(jobs: Sequence[Job], addresses: Sequence[int]) -> list[set[int]]:
    """For each job, the earlier ones that write memory which it uses, or read memory which it writes."""
    uses = [
        sorted((writes, *(addresses[it.buffer] + edge for edge in it.span)) for it, writes in job.pointers.values())
        for job in jobs
    ]
    edges = sorted({edge for spans in uses for _, *span in spans for edge in span})
    piece_at = {edge: piece for piece, edge in enumerate(edges)}
    writer = [-1] * len(edges)
    readers: list[list[int]] = [[] for _ in edges]
    result = []
    for index, spans in enumerate(uses):
        needs: set[int] = set()
        for writes, start, end in spans:
            for piece in range(piece_at[start], piece_at[end]):
                needs.add(writer[piece])
                readers[piece].append(index)
                if writes:
                    needs.update(readers[piece])
                    writer[piece], readers[piece] = index, []
        result.append(needs - {-1, index})
    return result


def _pack(jobs: Sequence[Job], needs_of: Sequence[set[int]]) -> list[Launch]:
    """Light jobs share a launch if they wait for the same work. Those that nothing waits for, such as the optimizer's
    updates, share the last one."""
    needed = set().union(*needs_of)
    launches: list[Launch] = []
    launch_of: dict[int, int] = {}
    open_launches: dict[int | None, int] = {}
    last = {index for index, job in enumerate(jobs) if not job.runs_alone and index not in needed}
    for index in sorted(range(len(jobs)), key=last.__contains__):
        job, needs = jobs[index], {launch_of[other] for other in needs_of[index]}
        ancestors = 0
        for other in needs:
            ancestors |= launches[other].ancestors | 1 << other
        home = len(launches)
        if not job.runs_alone:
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


def _assign_streams(launches: Sequence[Launch]) -> None:
    tails = [-1] * STREAMS  # Each stream's last launch.
    finished: list[int] = []  # For each launch, all that has finished once it has, as bits.
    for index, launch in enumerate(launches):
        # A stream whose last launch is needed anyway costs no wait. Failing that, the one that has rested longest.
        costless = [stream for stream, tail in enumerate(tails) if tail >= 0 and launch.ancestors >> tail & 1]
        launch.stream = max(costless, key=tails.__getitem__) if costless else tails.index(min(tails))
        done = finished[tails[launch.stream]] if tails[launch.stream] >= 0 else 0
        for other in sorted(launch.needs, reverse=True):
            if not done >> other & 1:
                launch.waits.append(other)
                done |= finished[other]
        finished.append(done | 1 << index)
        tails[launch.stream] = index


def schedule(jobs: Sequence[Job], addresses: Sequence[int]) -> list[Launch]:
    """The launches, in an order in which one stream could also run them. They stay right when the arena moves."""
    launches = _pack(jobs, _dependencies(jobs, addresses))
    _assign_streams(launches)
    return launches

"""The processes of an MPI job. Outside one, mpi4py is never imported."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from .._arrays import Array
from .._launch import ranks_in_job

T = TypeVar("T")


class World:
    """Collective operations, which every rank must call in the same order. Without a communicator it is one process."""

    def __init__(self, communicator: Any = None, local_rank: int = 0) -> None:
        self._communicator = communicator
        self.rank: int = 0 if communicator is None else communicator.rank
        self.size: int = 1 if communicator is None else communicator.size
        self.local_rank = local_rank

    def share(self, count: int) -> slice:
        """This rank's part of `count` items. Rank 0's is never the smaller."""
        return slice(-(-count * self.rank // self.size), -(-count * (self.rank + 1) // self.size))

    def sum_in_place(self, array: Array) -> Array:
        if self.size > 1:
            self._communicator.Allreduce(_mpi().IN_PLACE, array)
        return array

    def reduce(self, value: T, combine: Callable[[T, T], T]) -> T:
        return self._communicator.allreduce(value, combine) if self.size > 1 else value

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        return self._communicator.bcast(value) if self.size > 1 else value

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return self._communicator.allgather(value) if self.size > 1 else [value]

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self.size > 1:
                fail_job(130 if isinstance(error, KeyboardInterrupt) else 1)
            raise


@functools.cache
def _mpi() -> Any:
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise ImportError(f"running under MPI needs mpi4py: pip install 'gradloom[mpi]' ({error})") from error
    return MPI


@functools.cache
def _job() -> World:
    mpi = _mpi()
    if mpi.COMM_WORLD.size < ranks_in_job():
        raise RuntimeError("mpiexec and mpi4py belong to different MPI libraries, so each rank would train alone")
    report = sys.excepthook

    def report_and_fail(*exception: Any) -> None:
        report(*exception)
        fail_job()

    if mpi.COMM_WORLD.size > 1:
        sys.excepthook = report_and_fail
    from mpi4py.util.pkl5 import Intracomm  # Unlike the plain one, it sends objects of 2 GiB and more.

    return World(Intracomm(mpi.COMM_WORLD.Dup()), mpi.COMM_WORLD.Split_type(mpi.COMM_TYPE_SHARED).rank)


def world(distributed: bool = True) -> World:
    # Under launchers that set neither variable, a program joins the job by importing mpi4py itself.
    return _job() if distributed and (ranks_in_job() > 1 or "mpi4py.MPI" in sys.modules) else World()


def rank() -> int:
    """This process's number in the MPI job, or 0 outside one. Every rank must make the first call."""
    return world().rank


def world_size() -> int:
    """The number of processes in the MPI job, or 1 outside one."""
    return world().size


def local_rank() -> int:
    """This process's number among the ranks on its host."""
    return world().local_rank


def fail_job(status: int = 1) -> None:
    """Makes this process's exit end all ranks, which would otherwise wait for it. Uncaught exceptions do so already."""
    if "mpi4py.MPI" in sys.modules and _mpi().COMM_WORLD.size > 1:
        from mpi4py.run import set_abort_status

        set_abort_status(status)

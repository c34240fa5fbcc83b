"""What an MPI launcher tells a process through its environment, known without starting MPI."""

from __future__ import annotations

import os
import warnings


def _count(*variables: str) -> int:
    return int(next(filter(None, map(os.environ.get, variables)), 1))


def ranks_in_job() -> int:
    return _count("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def share_of_cores(usable: int) -> int:
    """This process's part of the cores that it may use, which the other ranks on its host may use too."""
    ranks = _count("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
    is_open_mpi = "OMPI_COMM_WORLD_LOCAL_SIZE" in os.environ
    if (ranks <= 1 and not is_open_mpi) or not hasattr(os, "sched_getaffinity"):
        return max(usable // ranks, 1)
    # A launcher that binds ranks has divided its own cores already, though a whole socket may go to several ranks.
    own, launchers = len(os.sched_getaffinity(0)), len(os.sched_getaffinity(os.getppid()))
    if is_open_mpi and own <= 2 and own < launchers // ranks:
        # It does so unasked, to a core of up to two threads. Nothing tells that from a binding that was meant.
        warnings.warn(
            f"Open MPI has bound this rank to {own} of the {launchers // ranks} CPUs that fall to it: "
            "start it with `mpiexec --bind-to none`, or pass `threads` to keep the binding",
            RuntimeWarning,
            stacklevel=1,
        )
    return max(min(usable, launchers // ranks) if launchers > own else usable // ranks, 1)

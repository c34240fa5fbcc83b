"""What an MPI launcher tells a process through its environment, known without starting MPI."""

from __future__ import annotations

import os


def _count(*variables: str) -> int:
    return int(next(filter(None, map(os.environ.get, variables)), 1))


def ranks_in_job() -> int:
    return _count("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def share_of_cores(usable: int) -> int:
    """This process's part of the cores that it may use, which the other ranks on its host may use too."""
    ranks = _count("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
    if ranks <= 1:
        return usable
    # A launcher that binds ranks has divided its own cores already, though a whole socket may go to several ranks.
    launchers_cores = len(os.sched_getaffinity(os.getppid())) if hasattr(os, "sched_getaffinity") else usable
    if hasattr(os, "sched_getaffinity") and launchers_cores > len(os.sched_getaffinity(0)):
        return max(min(usable, launchers_cores // ranks), 1)
    return max(usable // ranks, 1)

"""Starting ranks on this machine."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent)
LOOPBACK = {"UCX_TLS": "self,sm", "UCX_NET_DEVICES": "lo", "FI_PROVIDER": "shm"}


def mpiexec(ranks, *arguments):
    if not MPIEXEC:
        pytest.skip("needs the mpich and mpi4py packages")
    launcher = [MPIEXEC, "-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo", "-n", str(ranks)]
    command = [*launcher, sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=180)

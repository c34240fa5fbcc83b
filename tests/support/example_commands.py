"""Running the example commands from tests."""

import subprocess
import sys
from pathlib import Path

import pytest


def refusal(capsys, main, *arguments):
    """The one line with which a command refuses these arguments."""
    with pytest.raises(SystemExit) as exit:
        main([str(argument) for argument in arguments])
    assert exit.value.code not in (0, None)
    [line] = capsys.readouterr().err.splitlines()
    return line


def output(capsys, main, *arguments):
    main([str(argument) for argument in arguments])
    return capsys.readouterr().out


def output_of_two_ranks(main, *arguments):
    pytest.importorskip("mpi4py")
    launcher = Path(sys.executable).with_name("mpiexec")
    if not launcher.exists():
        pytest.skip("the mpich package is not installed")
    command = [launcher, "-n", "2", sys.executable, "-m", main.__module__, *map(str, arguments)]
    return subprocess.check_output(command, text=True, stdin=subprocess.DEVNULL, timeout=120)

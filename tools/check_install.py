"""Installs a wheel, or anything else that pip takes, in a new environment, and uses it away from the checkout."""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

MAX_WHEEL_BYTES = 5_000_000
TYPE_FILES = ("gradloom/py.typed", "gradloom/_core.pyi")
COMMANDS = ("gradloom", "mnist-train", "mnist-eval", "mnist-web", "cifar10-train", "char-rnn", "unet-train", "resnet50")


def check_wheel(wheel: Path) -> None:
    if (size := wheel.stat().st_size) >= MAX_WHEEL_BYTES:
        sys.exit(f"{wheel.name} has {size:,} bytes, and the limit is {MAX_WHEEL_BYTES:,}")
    with zipfile.ZipFile(wheel) as archive:
        if missing := set(TYPE_FILES) - set(archive.namelist()):
            sys.exit(f"{wheel.name} lacks {', '.join(sorted(missing))}")
    print(f"{wheel.name}: {size:,} bytes, with type information")


def check_commands(requirement: str, folder: Path) -> None:
    """With no extras installed, so that a dependency which is not declared shows."""
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    programs = folder / "venv" / "bin"

    def run(*command: str | Path) -> str:
        done = subprocess.run(command, cwd=folder, env=environment, text=True, capture_output=True)
        if done.returncode:
            sys.exit(f"{done.stdout}{done.stderr}{' '.join(map(str, command))} failed")
        return done.stdout

    venv.create(programs.parent, symlinks=True)
    run(sys.executable, "-m", "pip", "--python", programs / "python", "install", "--no-compile", requirement)
    for command in COMMANDS:
        run(programs / command, "--help")
    run(programs / "gradloom", "info")
    run(programs / "mnist-train")
    report = run(programs / "mnist-eval")
    accuracy = re.search(r"test_acc=([0-9.]+)", report)
    if not accuracy or float(accuracy[1]) < 85:
        sys.exit(f"{report}mnist-eval did not reach 85% on the bundled digits")
    print(f"mnist-train and mnist-eval run outside the checkout: {accuracy[0]}%")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requirement", help="a wheel's path, or such as git+file:///path/to/checkout")
    requirement = parser.parse_args().requirement
    if requirement.endswith(".whl"):
        requirement = os.path.abspath(requirement)
        check_wheel(Path(requirement))
    with tempfile.TemporaryDirectory() as folder:
        check_commands(requirement, Path(folder))


if __name__ == "__main__":
    main()

"""Prints each dependency that users install at the lowest version that pyproject.toml allows, for `pip install -r`."""

from __future__ import annotations

import sys
import tomllib
from pathlib import Path


def main() -> None:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = [project["optional-dependencies"][name] for name in sys.argv[1:]]
    for requirement in (line for group in (project["dependencies"], *extras) for line in group):
        if ">=" not in requirement:
            sys.exit(f"{requirement} declares no lowest version")
        print(requirement.replace(">=", "=="))


if __name__ == "__main__":
    main()

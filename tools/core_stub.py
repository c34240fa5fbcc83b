"""Writes python/gradloom/_core.pyi from the compiled module. With --check, fails if the file is out of date."""

from __future__ import annotations

import argparse
import difflib
import re
import subprocess
import sys
import tempfile
from pathlib import Path

STUB = Path(__file__).parents[1] / "python" / "gradloom" / "_core.pyi"
HEADER = "# Generated from the bindings by tools/core_stub.py.\n"

# pybind11's signatures, made shorter, and exact where the bindings return an untyped Python object.
REWRITES = [
    (r"typing\.SupportsInt \| typing\.SupportsIndex", "int"),
    (r"typing\.SupportsFloat \| typing\.SupportsIndex", "float"),
    (r"from __future__ import annotations\n|__all__.*\n", ""),
    (r"(def shape\(self\) -> tuple):", r"\1[int, ...]:"),
    (r"(def share\(self\) -> tuple):", r"\1[typing.Any, int, list[int]]:"),
    (r"(def refuse\(.*\) -> )None", r"\1typing.NoReturn"),
    (r"\btuple(?![\[\w])", "tuple[typing.Any, ...]"),
    (r"\bdict(?![\[\w])", "dict[typing.Any, typing.Any]"),
    (r"\blist(?![\[\w])", "list[typing.Any]"),
    (r"\bCallable(?![\[\w])", "Callable[..., typing.Any]"),
    (r"os\.PathLike(?!\[)", "os.PathLike[str]"),
    (r"numpy\.ndarray(?![\[\w])", "numpy.typing.NDArray[typing.Any]"),
    (r"(def .*\barg\d+: .*)\) ->", r"\1, /) ->"),
    (r"  # value = .*", ""),
]


def generate() -> str:
    with tempfile.TemporaryDirectory() as folder:
        stubgen = [sys.executable, "-m", "pybind11_stubgen", "gradloom._core", "--ignore-all-errors", "-o", folder]
        subprocess.run(stubgen, check=True)
        text = Path(folder, "gradloom", "_core.pyi").read_text()
    for pattern, replacement in REWRITES:
        text = re.sub(pattern, replacement, text)
    formatter = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(STUB)]
    return subprocess.run(formatter, input=HEADER + text, check=True, text=True, stdout=subprocess.PIPE).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check, text = parser.parse_args().check, generate()
    if not check:
        STUB.write_text(text)
    elif changes := "".join(difflib.unified_diff(STUB.read_text().splitlines(True), text.splitlines(True), n=0)):
        sys.exit(f"{changes}\n{STUB.name} differs from the bindings: run `make stub`")


if __name__ == "__main__":
    main()

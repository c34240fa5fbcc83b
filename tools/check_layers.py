"""Fails if a layer uses one that comes after it, or if an example uses a private part of the library."""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

LAYERS = ("core", "ops", "autodiff", "passes", "plan", "backends", "gradloom.h", "bindings")
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)')


def cpp_faults(library: Path) -> Iterator[str]:
    for file in sorted(path for path in library.rglob("*") if path.suffix in (".h", ".cpp", ".inc")):
        layer = file.relative_to(library).parts[0]
        if layer not in LAYERS:
            yield f"{file}: {layer} is not a known layer"
            continue
        allowed = LAYERS[: LAYERS.index(layer) + 1]
        for number, line in enumerate(file.read_text().splitlines(), 1):
            if not (match := INCLUDE.match(line)):
                continue
            parts = match[1].split("/")
            is_python = parts[0] in ("pybind11", "Python.h") and layer != "bindings"
            if is_python or ".." in parts or (parts[0] == "gradloom" and parts[1] not in allowed):
                yield f"{file}:{number}: {layer} may not include {match[1]}"


def imports_of(folder: Path) -> Iterator[tuple[str, list[str]]]:
    """Each absolute import's place and dotted name."""
    for file in sorted(folder.rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    yield f"{file}:{node.lineno}", (prefix + alias.name).split(".")


def faults(root: Path) -> Iterator[str]:
    yield from cpp_faults(root / "cpp" / "gradloom")
    for place, name in imports_of(root / "python"):
        if name[0] in ("gradloom_examples", "benchmarks"):
            yield f"{place}: the library may not import {name[0]}"
    for place, name in imports_of(root / "examples"):
        if name[0] == "gradloom" and any(part.startswith("_") and not part.endswith("__") for part in name):
            yield f"{place}: an example may not import {'.'.join(name)}, which is private"


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1])) or None)

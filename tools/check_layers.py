"""Fails if a layer uses one that comes after it, if Python modules import each other in a circle, if an example
uses a private part of the library, or if any C++ file but core/system.cpp includes the operating system's headers."""

from __future__ import annotations

import ast
import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

LAYERS = (
    *("core", "ops", "autodiff", "passes", "plan", "backends", "files"),
    *("gradloom.h", "gradloom_c.h", "c_api", "bindings"),
)
# The modules and folders of python/gradloom. "__init__" is the package itself.
PYTHON_LAYERS = (
    *("_version", "_core", "_arrays", "_mappings", "_quantized", "_launch", "_files", "_tuner", "_cuda"),
    *("_frontend", "_ops", "init", "optim", "_traces"),
    *("nn", "_samples", "data", "_compile", "training", "llm", "onnx", "torch", "__init__", "_cli", "__main__"),
)
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)')
# The C++ library's headers have no extension. Any other that is not listed here counts as the operating system's.
PORTABLE = re.compile(r"\w+|(gradloom|pybind11)/.*|(Python|immintrin|arm_neon|wasm_simd128|stdbool|stddef|stdint)\.h")

Name = tuple[str, ...]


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
            elif not PORTABLE.fullmatch(match[1]) and file != library / "core" / "system.cpp":
                yield f"{file}:{number}: only core/system.cpp may include {match[1]}"


def imports_of(file: Path, root: Path) -> Iterator[tuple[str, Name]]:
    """Each import's place and absolute name, also inside functions and under TYPE_CHECKING."""
    package = file.relative_to(root).parts[:-1]
    for node in ast.walk(ast.parse(file.read_bytes())):
        prefix: Name = ()
        if isinstance(node, ast.ImportFrom):
            prefix = package[: len(package) + 1 - node.level] if node.level else ()
            prefix += tuple(node.module.split(".") if node.module else ())
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                yield f"{file}:{node.lineno}", (*prefix, *alias.name.split("."))


def python_layer(module: Name) -> str:
    return module[1] if len(module) > 1 else "__init__"


def python_faults(folder: Path) -> Iterator[str]:
    files = {
        tuple(part for part in file.relative_to(folder).with_suffix("").parts if part != "__init__"): file
        for file in sorted([*folder.rglob("*.py"), *folder.rglob("*.pyi")])
    }
    needs: dict[Name, set[Name]] = {module: set() for module in files}
    for module, file in files.items():
        if (layer := python_layer(module)) not in PYTHON_LAYERS:
            yield f"{file}: {layer} is not a known layer"
            continue
        for place, name in imports_of(file, folder):
            if name[0] in ("gradloom_examples", "benchmarks"):
                yield f"{place}: the library may not import {name[0]}"
            if not (path := [name[:end] for end in range(1, len(name) + 1) if name[:end] in files]):
                continue
            if python_layer(path[-1]) not in PYTHON_LAYERS[: PYTHON_LAYERS.index(layer) + 1]:
                yield f"{place}: {layer} may not import {'.'.join(path[-1])}"
            # The packages on the way to a module run too, except those that the importer is inside.
            needs[module] |= {path[-1], *(step for step in path if step != module[: len(step)])} - {module}
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        yield "these import each other in a circle: " + " -> ".join(map(".".join, reversed(error.args[1])))


def faults(root: Path) -> Iterator[str]:
    yield from cpp_faults(root / "cpp" / "gradloom")
    yield from python_faults(root / "python")
    for file in sorted((root / "examples").rglob("*.py")):
        for place, name in imports_of(file, root):
            if name[0] == "gradloom" and any(part.startswith("_") and not part.endswith("__") for part in name):
                yield f"{place}: an example may not import {'.'.join(name)}, which is private"
    for file in sorted((root / "tests").rglob("*.py")):
        for place, name in imports_of(file, root):
            if any(part.startswith("test_") for part in name):
                yield f"{place}: a test may not be imported; shared code goes in tests/support"


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1])) or None)

"""The calls into CuPy and cuBLAS, against those libraries' own signatures and headers.

The emulator holds each call that it stands in for to CuPy's signature. These tests cover the rest.
"""

import ast
import ctypes
import functools
import os
import re
from pathlib import Path

import gradloom
import pytest

cupy = pytest.importorskip("cupy")

from gradloom._cuda import compiler, driver  # noqa: E402
from support.emulator.signatures import real_parameters  # noqa: E402

C_TYPES = {
    "cublasHandle_t*": ctypes.POINTER(ctypes.c_void_p),
    "cublasOperation_t": ctypes.c_int,
    "cublasMath_t": ctypes.c_int,
    "int": ctypes.c_int,
    "long long int": ctypes.c_longlong,
    "size_t": ctypes.c_size_t,
    **dict.fromkeys(["cublasHandle_t", "cudaStream_t", "void*", "float*", "const float*"], ctypes.c_void_p),
}


def header(name):
    nvidia = pytest.importorskip("nvidia")
    paths = [path for folder in nvidia.__path__ for path in Path(folder).glob(f"*/include/{name}")]
    return paths[0].read_text() if paths else pytest.skip(f"no installed package has {name}")


@pytest.mark.parametrize("name", driver.CUBLAS_SIGNATURES)
def test_cublas_signatures(name):
    declared = re.search(rf"cublasStatus_t\s+CUBLASWINAPI\s+{name}\(([^)]*)\)", header("cublas_api.h"))[1]
    parameters = [re.fullmatch(r"\s*(.*?)\s*(\w+)\s*", piece).groups() for piece in declared.split(",")]
    wanted = [ctypes.POINTER(ctypes.c_float) if it in ("alpha", "beta") else C_TYPES[kind] for kind, it in parameters]
    assert driver.CUBLAS_SIGNATURES[name] == wanted


@pytest.mark.parametrize(("prefix", "file"), [("CUBLAS_", "cublas_api.h"), ("CU_", "cuda.h")])
def test_enumerators(prefix, file):
    ours = {name: value for name, value in vars(driver).items() if name.startswith(prefix) and isinstance(value, int)}
    assert ours and ours == {name: int(re.search(rf"\b{name}\s*=\s*(\d+)", header(file))[1]) for name in ours}


def test_every_call_through_a_cupy_module_fits_its_signature():
    modules = {name: getattr(driver, name) for name in ("cupy", "runtime", "driver", "nvrtc", "pathfinder")}
    checked = 0
    for node in ast.walk(ast.parse(Path(driver.__file__).read_text())):
        if isinstance(node, ast.Call) and re.fullmatch(r"\w+(\.\w+)+", path := ast.unparse(node.func)):
            root, *attributes = path.split(".")
            if root in modules:
                parameters = real_parameters(functools.reduce(getattr, attributes, modules[root]))
                keywords, rest = {keyword.arg for keyword in node.keywords}, parameters[len(node.args) :]
                assert len(node.args) <= len(parameters), path
                assert {name for name, has_default in rest if not has_default} <= keywords <= dict(rest).keys(), path
                checked += 1
    assert checked > 25


def test_only_the_driver_imports_cupy():
    files = Path(gradloom.__file__).parent.rglob("*.py")
    importers = [path for path in files if re.search(r"^\s*(import|from) (cupy|cuda)\b", path.read_text(), re.M)]
    assert importers == [Path(driver.__file__)]


def test_the_cache_compiles_once_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compiled = []

    def images(version="1"):
        return compiler.compile_all(["a", "b"], version, lambda text: compiled.append(text) or text.upper().encode())

    assert images() == images() == [b"A", b"B"] and len(compiled) == 2
    damaged = next(compiler.cache_folder().iterdir())
    damaged.write_bytes(damaged.read_bytes()[:-1])
    assert images() == [b"A", b"B"] and len(compiled) == 3
    assert images("2") == [b"A", b"B"] and len(compiled) == 5


def test_the_cache_drops_what_has_gone_unused_for_longest(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compiler, "CACHE_BYTES", 2500)
    compiled = []
    for name in "abacab":
        compiler.compile_all([name], "1", lambda text: compiled.append(text) or bytes(1000))
        for path in compiler.cache_folder().iterdir():  # A minute passes.
            os.utime(path, (0, path.stat().st_mtime - 60))
    assert compiled == list("abcb") and len(list(compiler.cache_folder().iterdir())) == 2

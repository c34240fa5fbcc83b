"""Builds the real kernels with the host's compiler, and runs them."""

import ctypes
import functools
import os
import re
import subprocess
import tempfile
from pathlib import Path

from gradloom._cuda import jobs

HERE = Path(__file__).parent
HEADERS = ("common", "indexing", "maps", "pooling", "products", "rows", "sources")


class KernelError(AssertionError):
    pass


def _shared_library(source, options, mode=ctypes.RTLD_LOCAL):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "library.so")
        command = [os.environ.get("CXX", "g++"), "-std=c++17", "-shared", "-fPIC", "-pipe", *options]
        result = subprocess.run([*command, "-xc++", "-", "-o", path], input=source, capture_output=True, text=True)
        if result.returncode:
            raise KernelError(result.stderr[:4000])
        return ctypes.CDLL(path, mode)


@functools.cache
def threads():
    library = _shared_library((HERE / "threads.cpp").read_text(), ["-O1"], ctypes.RTLD_GLOBAL)
    library.add_allocation.argtypes = library.remove_allocation.argtypes = [ctypes.c_size_t] * 2
    library.run_grid.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_size_t]
    library.run_grid.restype = ctypes.c_char_p
    return library


class Kernel:
    def __init__(self, text, name):
        self.text, self.name = text, name
        self.body = text[text.index("struct Job0 {") :]
        self.addresses = int(re.search(rf"{name}\(Addresses<(\d+)>", self.body)[1])
        self.shared_limit = 48 << 10
        self.entry = None

    def run(self, argument, blocks, shared_bytes):
        if failure := threads().run_grid(self.entry, argument, blocks, shared_bytes):
            raise KernelError(f"{failure.decode()} in\n{self.body}")


def build(kernels):
    """All at once, since starting the compiler takes longer than most kernels do."""
    threads()
    parts = [(HERE / "hardware.h").read_text().replace("#pragma once", ""), *map(jobs.header_text, HEADERS)]
    for number, kernel in enumerate(kernels):
        call = f"{kernel.name}(*static_cast<const Addresses<{kernel.addresses}>*>(argument));"
        entry = f'extern "C" [[gnu::visibility("default")]] void entry{number}(const void* argument) {{ {call} }}'
        parts += [f"namespace kernel{number} {{", kernel.body.replace('extern "C"', ""), entry, "}"]
    options = ["-O0", "-fvisibility=hidden", "-fwrapv", "-fno-exceptions", "-fno-asynchronous-unwind-tables", "-w"]
    library = _shared_library("\n".join(parts), options)
    for number, kernel in enumerate(kernels):
        kernel.entry = getattr(library, f"entry{number}")

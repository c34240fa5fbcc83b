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
FOLDER = Path(jobs.__file__).with_name("kernels")
HEADERS = dict.fromkeys((*jobs.SHARED_HEADERS, *sorted(path.stem for path in FOLDER.glob("*.cuh"))))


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


def one_program(kernels):
    """Starting a compiler takes longer than most kernels do."""
    bodies = (kernel.body.replace('extern "C"', "") for kernel in kernels)
    namespaces = (f"namespace kernel{number} {{\n{body}\n}}" for number, body in enumerate(bodies))
    return "\n".join([*map(jobs.header_text, HEADERS), *namespaces])


def build(kernels):
    threads()
    host = (HERE / "hardware.h").read_text().replace("#pragma once", "")
    parts = [one_program(kernels).replace(jobs.header_text("hardware"), host)]
    for number, kernel in enumerate(kernels):
        call = f"kernel{number}::{kernel.name}(*static_cast<const Addresses<{kernel.addresses}>*>(argument));"
        parts.append(f'extern "C" [[gnu::visibility("default")]] void entry{number}(const void* argument) {{ {call} }}')
    options = ["-O0", "-fvisibility=hidden", "-fwrapv", "-fno-exceptions", "-fno-asynchronous-unwind-tables", "-w"]
    library = _shared_library("\n".join(parts), options)
    for number, kernel in enumerate(kernels):
        kernel.entry = getattr(library, f"entry{number}")

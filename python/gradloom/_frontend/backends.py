"""Choosing a backend by name."""

from __future__ import annotations

import os
import re
from typing import Any

from .. import _core
from .._launch import share_of_cores

MAX_THREADS = 1024

TunerFile = str | os.PathLike[str] | None


def canonical_name(name: str) -> str:
    """Such as "cuda:0" for "CUDA0"."""
    lowered = str(name).strip().lower()
    if lowered in ("cpu", "reference"):
        return lowered
    if match := re.fullmatch(r"cuda(?::?([0-9]+))?", lowered):
        return f"cuda:{int(match[1] or 0)}"
    raise ValueError(f"unknown backend {name!r}: use 'cpu', 'reference', 'cuda' or 'cuda:N'")


def thread_count(threads: int | None) -> int:
    if threads is None:
        return share_of_cores(_core.default_thread_count())
    if not 1 <= _core.integer(threads) <= MAX_THREADS:
        raise ValueError(f"threads must be from 1 to {MAX_THREADS}, not {threads}")
    return threads


def open_backend(
    name: str, threads: int, fast_math: bool, tune: str | None, tuner_file: TunerFile
) -> tuple[_core.Backend, Any]:
    """The backend, and the Python object behind it if it is not in the core."""
    if has_tuner := tune is not None or tuner_file is not None:
        from .._tuner import Tuner, cpu_name
    if name == "reference":
        if has_tuner:
            Tuner("", tune, tuner_file)  # It only checks the arguments.
        return _core.reference_backend(), None
    if name == "cpu" and has_tuner:
        return _core.tuned_cpu_backend(threads, fast_math, Tuner(cpu_name(threads, fast_math), tune, tuner_file)), None
    if name == "cpu":
        return _core.cpu_backend(threads, fast_math), None
    from .._cuda import device, driver

    gpu = device.Device(driver.open_driver(int(name.partition(":")[2])), fast_math)
    if has_tuner:
        gpu.tuner = Tuner(gpu.driver.model_name() + ", TF32" * gpu.tf32, tune, tuner_file)
    return _core.python_backend(gpu), gpu


def backends() -> list[str]:
    """The names of the backends that this machine can use. The first GPU is "cuda", the next "cuda:1"."""
    try:
        from .._cuda.driver import device_count

        gpus = device_count()
    except RuntimeError:
        gpus = 0
    return ["cpu", "reference", *(f"cuda:{index}" if index else "cuda" for index in range(gpus))]

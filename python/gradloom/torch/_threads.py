"""The context of compiled modules, which runs on PyTorch's own threads."""

from __future__ import annotations

import ctypes
import functools

import torch

from .. import _core
from .._frontend import Context


def _openmp_parallel() -> int | None:
    """The address of what starts a parallel region in PyTorch's OpenMP runtime, if that has GNU's interface."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value
    except (AttributeError, OSError):
        return None


@functools.cache
def _context(threads: int) -> Context:
    context = Context("cpu", threads)
    # OpenMP's idle threads spin for milliseconds without yielding, and would starve a second pool on the same cores.
    if parallel := _openmp_parallel():
        context._handle = _core.Context(_core.openmp_cpu_backend(threads, parallel), 0)
    return context


def shared_context() -> Context:
    """All compiled modules share it, and so one arena."""
    return _context(torch.get_num_threads())

"""An emulated GPU. It replaces CuPy and cuBLAS under the real backend, whose kernels the host's compiler builds.

It shows wrong indices, strides, launch shapes and alignment, and missing barriers, waits and dependencies. It cannot
show races between blocks, or mistakes in hardware.cuh.
"""

import contextlib
import ctypes
import functools
import re
import threading
import weakref
from unittest import mock

import cupy
import numpy as np
from cupy.cuda import driver as real_driver, nvrtc as real_nvrtc, runtime as real_runtime
from gradloom._cuda import driver

from . import kernels, streams
from .cublas import Cublas
from .kernels import KernelError
from .signatures import Module

GUARD = 512
MEMORY = 1 << 30
# Few multiprocessors, so that small problems get the tilings of large ones.
ATTRIBUTES = {
    driver.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: 9,
    driver.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: 0,
    real_runtime.cudaDevAttrMultiProcessorCount: 4,
    real_runtime.cudaDevAttrMaxSharedMemoryPerBlockOptin: 99 << 10,
}


_forms = set()


def _is_new_form(body):
    form = re.sub(r"\b\d\w*", "", body)
    is_new = form not in _forms
    _forms.add(form)
    return is_new


class Allocation:
    """It starts as NaN, and has guards of NaN on both sides."""

    def __init__(self, size):
        array = np.full(size + 3 * GUARD, 0xFF, np.uint8)
        start = GUARD + -array.ctypes.data % GUARD
        self.size, self.is_live = size, True
        self.ptr, self.guards = array.ctypes.data + start, (array[:start], array[start + size :])
        kernels.threads().add_allocation(self.ptr, size)

    def release(self, stream):
        """Like CuPy's pool, gives the memory at once to the next work on the stream that it was taken for."""
        self.is_live = False
        stream.queue.append(self._take_back) if stream else self._take_back()

    def _take_back(self):
        ctypes.memset(self.ptr, 0xFF, self.size)
        kernels.threads().remove_allocation(self.ptr, self.size)


class Pointer:
    def __init__(self, allocation):
        self.ptr = allocation.ptr
        weakref.finalize(self, allocation.release, streams.THREAD.stream).atexit = False


class Selection(threading.local):
    device = None  # Until a thread selects a GPU it has no CUDA context, and its default is GPU 0.


class EmulatedGpu:
    """Only the newest one may be used. It stands for `count` GPUs, of which `opened` have a CUDA context."""

    def __init__(self):
        self.kernels, self.allocations, self._pinned = [], [], []
        self.cublas = Cublas()
        self.launches = 0
        self.count, self.opened, self.selection = 1, set(), Selection()
        self._is_rehearsing = False
        streams.BY_HANDLE.clear()
        kernels.threads().forget_allocations()

    def install(self, monkeypatch):
        cuda = Module(
            cupy.cuda,
            Stream=streams.Stream,
            Event=streams.Event,
            alloc=self._alloc,
            get_elapsed_time=streams.get_elapsed_time,
            memory=Module(cupy.cuda.memory),
        )
        runtime = Module(
            real_runtime,
            getDeviceCount=lambda: self.count,
            getDevice=lambda: self.selection.device or 0,
            setDevice=self._set_device,
            deviceGetAttribute=lambda attrib, device: ATTRIBUTES[attrib],
            getDeviceProperties=lambda device: {"name": b"Emulated GPU"},
            memGetInfo=lambda: (MEMORY, MEMORY),
            hostAlloc=self._host_alloc,
            memcpyAsync=streams.memcpy_async,
            memsetAsync=streams.memset_async,
            streamWaitEvent=streams.stream_wait_event,
        )
        low_level = Module(
            real_driver,
            get_build_version=lambda: 13000,
            ctxGetCurrent=lambda: int(self.selection.device is not None),
            moduleLoadData=lambda image: image.decode(),
            moduleGetFunction=self._get_function,
            funcSetAttribute=lambda f, attribute, value: setattr(self.kernels[f], "shared_limit", value),
            launchKernel=self._launch,
        )
        replacements = {
            "cupy": Module(cupy, cuda=cuda),
            "runtime": runtime,
            "driver": low_level,
            "nvrtc": Module(real_nvrtc, getVersion=lambda: (13, 0), getSupportedArchs=lambda: (75, 80, 90)),
            "compile_all": lambda texts, *_: [text.encode() for text in texts],
            "_library": lambda name: name,
            "_cublas_library": lambda: self.cublas,
            "open_driver": functools.cache(driver.Driver),
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(driver, name, replacement)
        return self

    def rehearse(self, function):
        """Calls `function` with kernels skipped, to learn which it needs. They are then built in one go."""
        self._is_rehearsing = True
        try:
            with contextlib.suppress(AssertionError), np.errstate(all="ignore"):
                function()
        finally:
            self._is_rehearsing = False

    def check_guards(self):
        for stream in streams.BY_HANDLE.values():
            stream.synchronize()
        if any((guard != 0xFF).any() for allocation in self.allocations for guard in allocation.guards):
            raise KernelError("something wrote outside an allocation")

    def compile_with_nvrtc(self, capability, *options):
        """Every kernel so far."""
        with mock.patch.multiple(driver, nvrtc=real_nvrtc, NVRTC_OPTIONS=(*driver.NVRTC_OPTIONS, *options)):
            return driver.compile_kernel(kernels.one_program(self.kernels), capability)

    def check_syntax(self):
        """NVRTC's front end is 20 times quicker than all of it. A kernel that differs from an earlier one only in
        its numbers is passed over."""
        self.kernels = [kernel for kernel in self.kernels if _is_new_form(kernel.body)]
        if self.kernels:
            self.compile_with_nvrtc(90, "--fdevice-syntax-only")

    def _set_device(self, device):
        self.selection.device = device
        self.opened.add(device)

    def _alloc(self, size):
        assert not any(stream.graph for stream in streams.BY_HANDLE.values()), "an allocation during capture"
        if size > MEMORY:
            raise cupy.cuda.memory.OutOfMemoryError(size, MEMORY)
        self.allocations.append(Allocation(size))
        return Pointer(self.allocations[-1])

    def _host_alloc(self, size, flags):
        self._pinned.append(np.empty(size, np.uint8))
        return self._pinned[-1].ctypes.data

    def _get_function(self, module, funcname):
        self.kernels.append(kernels.Kernel(module, funcname))
        return len(self.kernels) - 1

    def _launch(
        self,
        f,
        grid_dim_x,
        grid_dim_y,
        grid_dim_z,
        block_dim_x,
        block_dim_y,
        block_dim_z,
        shared_mem_bytes,
        stream,
        kernel_params,
        extra,
    ):
        kernel = self.kernels[f]
        assert (grid_dim_y, grid_dim_z, block_dim_x, block_dim_y, block_dim_z, extra) == (1, 1, 256, 1, 1, 0)
        assert 0 < grid_dim_x < 2**31 and shared_mem_bytes <= kernel.shared_limit and kernel.addresses <= 512
        if self._is_rehearsing:
            return
        argument = ctypes.string_at(ctypes.c_void_p.from_address(kernel_params).value, 8 * kernel.addresses)

        def work():
            if kernel.entry is None:
                kernels.build([each for each in self.kernels if each.entry is None])
            self.launches += 1
            kernel.run(argument, grid_dim_x, shared_mem_bytes)

        streams.BY_HANDLE[stream].submit(work)

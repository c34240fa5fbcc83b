"""Every call into CuPy and cuBLAS."""

from __future__ import annotations

import ctypes
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_float, c_int, c_longlong, c_size_t, c_void_p
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from .compiler import compile_all
from .jobs import THREADS, Gemm, Hardware, Source
from .schedule import LANES

try:
    import cupy
    from cuda import pathfinder
    from cupy.cuda import driver, nvrtc, runtime
except ImportError as error:
    raise RuntimeError(
        "the cuda backend needs CuPy: run pip install 'gradloom[cuda13]', or 'gradloom[cuda12]' for a CUDA 12 driver "
        f"({str(error).strip().splitlines()[0]})"
    ) from error

STAGING_SLOTS, STAGING_BYTES = 16, 2 << 20
WORKSPACE_BYTES = 32 << 20
NVRTC_OPTIONS = ("--std=c++17", "--device-as-default-execution-space")
MISSING_LIBRARY = "the cuda backend cannot load {}: install the CUDA Toolkit, or run pip install 'cupy-cuda{}x[ctk]'"

CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 75, 76
CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
DLPACK_NO_STREAM, DLPACK_DEFAULT_STREAM = -1, 1
CUBLAS_OP_N, CUBLAS_OP_T = 0, 1
CUBLAS_DEFAULT_MATH, CUBLAS_TF32_TENSOR_OP_MATH = 0, 3
CUBLAS_STATUS_ALLOC_FAILED = 3
_SIZES, _SCALAR, _MATRIX = [c_void_p, *[c_int] * 5], [POINTER(c_float)], [c_void_p, c_int]
_MATRICES = [*_MATRIX, c_longlong]
CUBLAS_SIGNATURES: dict[str, list[Any]] = {
    "cublasCreate_v2": [POINTER(c_void_p)],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasSetMathMode": [c_void_p, c_int],
    "cublasSgemm_v2": [*_SIZES, *_SCALAR, *_MATRIX, *_MATRIX, *_SCALAR, *_MATRIX],
    "cublasSgemmStridedBatched": [*_SIZES, *_SCALAR, *_MATRICES, *_MATRICES, *_SCALAR, *_MATRICES, c_int],
}


class Memory(NamedTuple):
    address: int
    size: int
    pointer: Any  # What keeps the memory alive.


class Transfer(NamedTuple):
    host: int
    device: int
    size: int


class KernelCall:
    def __init__(self, function: int, blocks: int, shared_bytes: int, addresses: Sequence[int]) -> None:
        self.function, self.blocks, self.shared_bytes = function, blocks, shared_bytes
        self._argument = (c_void_p * len(addresses))(*addresses)
        self.arguments = c_void_p(ctypes.addressof(self._argument))


Call = KernelCall | Gemm


class Node(NamedTuple):
    """A call in a graph. It follows the earlier nodes of its lane, and the nodes that `waits` lists."""

    call: Call
    lane: int
    waits: Sequence[int]


def device_count() -> int:
    try:
        count = int(runtime.getDeviceCount())
    except runtime.CUDARuntimeError as error:
        raise RuntimeError(
            f"the cuda backend found no usable GPU ({error}): check that nvidia-smi lists one, and that the driver "
            f"supports CUDA {_cuda_major()}, or use the cpu backend"
        ) from None
    _library("nvrtc")
    return count


def _cuda_major() -> int:
    return int(driver.get_build_version()) // 1000


def _library(name: str) -> str:
    try:
        return str(pathfinder.load_nvidia_dynamic_lib(name).abs_path)
    except pathfinder.DynamicLibNotFoundError as error:
        raise RuntimeError(MISSING_LIBRARY.format(name, _cuda_major())) from error


def _cublas_library() -> Any:
    return ctypes.CDLL(_library("cublas"))


def compile_kernel(text: str, capability: int) -> bytes:
    """CuPy's own way to compile would flush subnormal numbers to zero."""
    program = nvrtc.createProgram(text, "gradloom.cu", (), ())
    try:
        nvrtc.compileProgram(program, (*NVRTC_OPTIONS, f"--gpu-architecture=sm_{capability}"))
        return bytes(nvrtc.getCUBIN(program))
    except nvrtc.NVRTCError:
        raise RuntimeError(f"NVRTC could not compile for sm_{capability}: {nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)


class Cublas:
    """Through ctypes, because CuPy's wrappers refuse to run during capture."""

    def __init__(self) -> None:
        self._library = _cublas_library()
        for name, arguments in CUBLAS_SIGNATURES.items():
            getattr(self._library, name).argtypes = arguments
        self._handle = c_void_p()
        self._call("cublasCreate_v2", ctypes.byref(self._handle))

    def _call(self, name: str, *arguments: object) -> None:
        status = getattr(self._library, name)(*arguments)
        if status == CUBLAS_STATUS_ALLOC_FAILED:
            raise MemoryError("the GPU has no memory left for cuBLAS: use a smaller batch or model")
        if status:
            raise RuntimeError(f"{name} failed with status {status}")

    def multiply(self, gemm: Gemm, stream: int, workspace: Memory) -> None:
        self._call("cublasSetStream_v2", self._handle, stream)  # This resets the workspace, so it comes first.
        self._call("cublasSetWorkspace_v2", self._handle, workspace.address, workspace.size)
        self._call("cublasSetMathMode", self._handle, CUBLAS_TF32_TENSOR_OP_MATH if gemm.tf32 else CUBLAS_DEFAULT_MATH)
        operations = (CUBLAS_OP_T if transposed else CUBLAS_OP_N for transposed in gemm.transposed)
        head, zero = (self._handle, *operations, gemm.m, gemm.n, gemm.k, c_float(1)), c_float(0)
        a, b, c = zip(gemm.addresses, gemm.leading, gemm.batch_strides, strict=True)
        if gemm.batches == 1:
            self._call("cublasSgemm_v2", *head, *a[:2], *b[:2], zero, *c[:2])
        else:
            self._call("cublasSgemmStridedBatched", *head, *a, *b, zero, *c, gemm.batches)


_P = ParamSpec("_P")
_R = TypeVar("_R")


def _on_device(method: Callable[Concatenate[Driver, _P], _R]) -> Callable[Concatenate[Driver, _P], _R]:
    """Runs the method alone, with its GPU as the thread's current one, and then restores the caller's."""

    @functools.wraps(method)
    def wrapper(self: Driver, /, *arguments: _P.args, **keywords: _P.kwargs) -> _R:
        with self._lock:
            previous = runtime.getDevice()
            runtime.setDevice(self.index)
            try:
                return method(self, *arguments, **keywords)
            finally:
                if previous != self.index:
                    runtime.setDevice(previous)

    return wrapper


class Driver:
    """One GPU. All work goes to one stream, in order, so memory can be reused as soon as it is dropped."""

    def __init__(self, index: int) -> None:
        if index >= (count := device_count()):
            raise ValueError(f"there is no cuda:{index}: this process sees {count} GPU(s), counted from cuda:0")
        self.index = index
        major, minor, multiprocessors, shared_bytes = (
            runtime.deviceGetAttribute(attribute, index)
            for attribute in (
                CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                runtime.cudaDevAttrMultiProcessorCount,
                runtime.cudaDevAttrMaxSharedMemoryPerBlockOptin,
            )
        )
        self.hardware = Hardware(10 * major + minor, multiprocessors, shared_bytes)
        self._lock = threading.RLock()
        self._functions: dict[Source, int] = {}
        self._cublas: Cublas | None = None
        self._workspaces: dict[int, Memory] = {}
        self._open()

    @_on_device
    def _open(self) -> None:
        # A blocking stream keeps in order with the default one, where PyTorch and CuPy use memory that we share.
        self._stream = cupy.cuda.Stream(non_blocking=False)
        self._lanes = [cupy.cuda.Stream(non_blocking=True) for _ in range(LANES)]
        self._staging = runtime.hostAlloc((STAGING_SLOTS + 1) * STAGING_BYTES, runtime.hostAllocPortable)
        events = [cupy.cuda.Event(disable_timing=True) for _ in range(STAGING_SLOTS)]
        self._slots = itertools.cycle(enumerate(events, 1))  # Slot 0 is for downloads.

    @_on_device
    def allocate(self, size: int) -> Memory:
        """Zeros, from CuPy's pool."""
        try:
            with self._stream:
                pointer = cupy.cuda.alloc(max(size, 1))
        except cupy.cuda.memory.OutOfMemoryError:
            free, total = runtime.memGetInfo()
            raise MemoryError(
                f"cuda:{self.index} cannot allocate {size} bytes, with {free} of {total} free: "
                "use a smaller batch or model, or close other contexts"
            ) from None
        memory = Memory(pointer.ptr, size, pointer)
        self.zero(memory)
        return memory

    @_on_device
    def zero(self, memory: Memory) -> None:
        if memory.size:
            runtime.memsetAsync(memory.address, 0, memory.size, self._stream.ptr)

    @_on_device
    def upload(self, transfer: Transfer) -> None:
        """Goes through pinned memory, so the host waits only when it is a whole ring of slots ahead."""
        for done in range(0, transfer.size, STAGING_BYTES):
            slot, emptied = next(self._slots)
            staged, size = self._staging + slot * STAGING_BYTES, min(STAGING_BYTES, transfer.size - done)
            emptied.synchronize()
            ctypes.memmove(staged, transfer.host + done, size)
            runtime.memcpyAsync(transfer.device + done, staged, size, runtime.memcpyHostToDevice, self._stream.ptr)
            emptied.record(self._stream)

    @_on_device
    def download(self, transfers: Sequence[Transfer]) -> None:
        """Also waits for all earlier work. Small transfers go through pinned memory, and share one wait."""
        staged, used = [], 0
        for host, device, size in transfers:
            if used + size <= STAGING_BYTES:
                staged.append((host, self._staging + used, size))
                host, used = self._staging + used, used + size
            if size:
                runtime.memcpyAsync(host, device, size, runtime.memcpyDeviceToHost, self._stream.ptr)
        self._stream.synchronize()
        for host, source, size in staged:
            ctypes.memmove(host, source, size)

    @_on_device
    def load(self, sources: Sequence[Source]) -> list[int]:
        missing = [source for source in dict.fromkeys(sources) if source not in self._functions]
        capability = self.hardware.capability
        compiler = f"{nvrtc.getVersion()} {NVRTC_OPTIONS} {capability}"
        images = compile_all([source.text() for source in missing], compiler, lambda x: compile_kernel(x, capability))
        for source, image in zip(missing, images, strict=True):
            function = driver.moduleGetFunction(driver.moduleLoadData(image), source.name)
            driver.funcSetAttribute(
                function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, self.hardware.shared_bytes
            )
            self._functions[source] = function
        return [self._functions[source] for source in sources]

    def _issue(self, call: Call, stream: int, lane: int = 0) -> None:
        if isinstance(call, Gemm):
            self._cublas_for(lane).multiply(call, stream, self._workspaces[lane])
        else:
            arguments = ctypes.addressof(call.arguments)
            driver.launchKernel(
                call.function, call.blocks, 1, 1, THREADS, 1, 1, call.shared_bytes, stream, arguments, 0
            )

    def _cublas_for(self, lane: int) -> Cublas:
        if lane not in self._workspaces:
            self._workspaces[lane] = self.allocate(WORKSPACE_BYTES)
        self._cublas = self._cublas or Cublas()
        return self._cublas

    @_on_device
    def launch(self, calls: Sequence[Call]) -> None:
        for call in calls:
            self._issue(call, self._stream.ptr)

    @_on_device
    def capture(self, nodes: Sequence[Node]) -> object:
        for call, lane, _ in nodes:
            if isinstance(call, Gemm):
                self._cublas_for(lane)  # Nothing may be allocated during capture.
        origin, *branches = (self._lanes[lane] for lane in sorted({0, *(node.lane for node in nodes)}))
        awaited = {index for node in nodes for index in node.waits}
        events: dict[int, Any] = {}
        origin.begin_capture()
        try:
            start = origin.record()
            for branch in branches:
                branch.wait_event(start)
            for index, (call, lane, waits) in enumerate(nodes):
                for other in waits:
                    self._lanes[lane].wait_event(events[other])
                self._issue(call, self._lanes[lane].ptr, lane)
                if index in awaited:
                    events[index] = self._lanes[lane].record()
        finally:
            for branch in branches:
                origin.wait_event(branch.record())
            graph = origin.end_capture()
        return graph

    @_on_device
    def replay(self, graph: Any) -> None:
        graph.launch(self._stream)

    @_on_device
    def time(self, groups: Sequence[Sequence[Call]]) -> list[float]:
        """The seconds that each group of calls takes."""
        events = [cupy.cuda.Event() for _ in range(len(groups) + 1)]
        events[0].record(self._stream)
        for calls, end in zip(groups, events[1:], strict=True):
            for call in calls:
                self._issue(call, self._stream.ptr)
            end.record(self._stream)
        self._stream.synchronize()
        return [cupy.cuda.get_elapsed_time(start, end) / 1000 for start, end in itertools.pairwise(events)]

    @_on_device
    def hand_over(self, stream: int | None) -> None:
        """Makes the stream that a DLPack consumer named wait for all work so far."""
        if stream != DLPACK_NO_STREAM:
            done = self._stream.record()
            runtime.streamWaitEvent(DLPACK_DEFAULT_STREAM if stream is None else stream, done.ptr)

    @_on_device
    def take_over(self, request: Callable[..., _R]) -> _R:
        """Asks a DLPack producer for its memory. It makes our stream wait for its own."""
        return request(stream=self._stream.ptr)

    def borrow(self, address: int, size: int, owner: object) -> Memory:
        """The producer may reuse the memory once `owner` is dropped, so our work on it must have ended by then."""
        loan = _Loan()
        weakref.finalize(loan, lambda stream, kept: stream.synchronize(), self._stream, owner).atexit = False
        return Memory(address, size, loan)

    @_on_device
    def communicator(self, rank: int, size: int, broadcast: Callable[[Any], Any]) -> object:
        from cupy.cuda import nccl

        if not nccl.available:
            raise RuntimeError(f"training on several GPUs needs NCCL: run pip install nvidia-nccl-cu{_cuda_major()}")
        return nccl.NcclCommunicator(size, broadcast(nccl.get_unique_id() if rank == 0 else None), rank)

    @_on_device
    def all_reduce(self, communicator: Any, address: int, count: int) -> None:
        from cupy.cuda import nccl

        communicator.allReduce(address, address, count, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, self._stream.ptr)


class _Loan:
    """Lives as long as borrowed memory is in use."""


@functools.cache
def open_driver(index: int) -> Driver:
    return Driver(index)

"""Every call into CuPy and cuBLAS."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from ctypes import POINTER, c_float, c_int, c_longlong, c_size_t, c_void_p
from typing import Any

from .compiler import compile_all
from .jobs import THREADS, Hardware, Source, kernel_source
from .schedule import STREAMS, Launch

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
Transfer = tuple[int, int, int]  # The host's address, the device's, and the bytes.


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

    def multiply(self, sizes: dict[str, int], addresses: Sequence[int], stream: int, workspace: int) -> None:
        """c = op(a) op(b). `sizes` has the names of cuBLAS's own parameters."""
        self._call("cublasSetStream_v2", self._handle, stream)  # This resets the workspace, so it comes first.
        self._call("cublasSetWorkspace_v2", self._handle, workspace, WORKSPACE_BYTES)
        self._call(
            "cublasSetMathMode", self._handle, CUBLAS_TF32_TENSOR_OP_MATH if sizes["tf32"] else CUBLAS_DEFAULT_MATH
        )
        operations = (CUBLAS_OP_T if sizes[name] else CUBLAS_OP_N for name in ("transa", "transb"))
        head, zero = (self._handle, *operations, sizes["m"], sizes["n"], sizes["k"], c_float(1)), c_float(0)
        a, b, c = ((at, sizes[f"ld{x}"], sizes[f"stride{x}"]) for x, at in zip("abc", addresses, strict=True))
        if sizes["batches"] == 1:
            self._call("cublasSgemm_v2", *head, *a[:2], *b[:2], zero, *c[:2])
        else:
            self._call("cublasSgemmStridedBatched", *head, *a, *b, zero, *c, sizes["batches"])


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
        if self.hardware.capability not in (known := nvrtc.getSupportedArchs()):
            age = "an older" if self.hardware.capability < min(known) else "a newer"
            raise RuntimeError(
                f"cuda:{index} is an sm_{major}{minor} GPU, which NVRTC {'.'.join(map(str, nvrtc.getVersion()))} does "
                f"not know: install {age} NVRTC and the CuPy for its version of CUDA, or use the cpu backend"
            )
        self._lock = threading.RLock()
        self._functions: dict[Source, int] = {}
        self._cublas = functools.cache(Cublas)
        self._workspace = functools.cache(lambda stream: self.allocate(WORKSPACE_BYTES))
        with self._current():
            # A blocking stream keeps in order with the default one, where PyTorch and CuPy use memory that we share.
            self._stream = cupy.cuda.Stream(non_blocking=False)
            self._capturing = [cupy.cuda.Stream(non_blocking=True) for _ in range(STREAMS)]
            self._staging = runtime.hostAlloc((STAGING_SLOTS + 1) * STAGING_BYTES, runtime.hostAllocPortable)
            events = [cupy.cuda.Event(disable_timing=True) for _ in range(STAGING_SLOTS)]
        self._slots = itertools.cycle(enumerate(events, 1))  # Slot 0 is for downloads.

    def model_name(self) -> str:
        name = runtime.getDeviceProperties(self.index)["name"].decode(errors="replace")
        return f"{name}, sm_{self.hardware.capability}, {self.hardware.multiprocessors} multiprocessors"

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        """Locks the driver and makes its GPU the thread's current one. Selecting a GPU opens a CUDA context on it, so
        a thread that had none does not go back to its default, GPU 0."""
        with self._lock:
            previous = runtime.getDevice() if driver.ctxGetCurrent() else self.index
            runtime.setDevice(self.index)
            try:
                yield
            finally:
                if previous != self.index:
                    runtime.setDevice(previous)

    def allocate(self, size: int) -> Any:
        """Zeros at the result's `ptr`. CuPy's pool gives dropped memory only to the stream that it was taken for."""
        with self._current(), self._stream:
            try:
                memory = cupy.cuda.alloc(max(size, 1))
            except cupy.cuda.memory.OutOfMemoryError:
                free, total = runtime.memGetInfo()
                raise MemoryError(
                    f"cuda:{self.index} cannot allocate {size} bytes, with {free} of {total} free: "
                    "use a smaller batch or model, or close other contexts"
                ) from None
        self.zero(memory.ptr, size)
        return memory

    def zero(self, address: int, size: int) -> None:
        with self._current():
            if size:
                runtime.memsetAsync(address, 0, size, self._stream.ptr)

    def upload(self, host: int, device: int, size: int) -> None:
        """Goes through pinned memory, so the host waits only when it is a whole ring of slots ahead."""
        with self._current():
            for done in range(0, size, STAGING_BYTES):
                slot, emptied = next(self._slots)
                staged, part = self._staging + slot * STAGING_BYTES, min(STAGING_BYTES, size - done)
                emptied.synchronize()
                ctypes.memmove(staged, host + done, part)
                runtime.memcpyAsync(device + done, staged, part, runtime.memcpyHostToDevice, self._stream.ptr)
                emptied.record(self._stream)

    def download(self, transfers: Sequence[Transfer]) -> None:
        """Also waits for all earlier work. Small transfers go through pinned memory, and share one wait."""
        staged, used = [], 0
        with self._current():
            for host, device, size in transfers:
                if used + size <= STAGING_BYTES:
                    staged.append((host, self._staging + used, size))
                    host, used = self._staging + used, used + size
                if size:
                    runtime.memcpyAsync(host, device, size, runtime.memcpyDeviceToHost, self._stream.ptr)
            self._stream.synchronize()
            for host, source, size in staged:
                ctypes.memmove(host, source, size)

    def wait(self) -> None:
        """For all work so far. It takes no lock, so that a finalizer may call it."""
        self._stream.synchronize()

    def load(self, launches: Sequence[Launch]) -> None:
        """Compiles the kernels that are new, side by side."""
        with self._current():
            self._load(launches)

    def _load(self, launches: Sequence[Launch]) -> None:
        waiting = [launch for launch in launches if launch.function is None and launch.jobs[0].function != "cublas"]
        sources, capability = [kernel_source(launch.jobs) for launch in waiting], self.hardware.capability
        if missing := [source for source in dict.fromkeys(sources) if source not in self._functions]:
            compiler = f"{nvrtc.getVersion()} {NVRTC_OPTIONS} {capability}"
            images = compile_all([it.text() for it in missing], compiler, lambda text: compile_kernel(text, capability))
            for source, image in zip(missing, images, strict=True):
                function = driver.moduleGetFunction(driver.moduleLoadData(image), source.name)
                limit = self.hardware.shared_bytes
                driver.funcSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, limit)
                self._functions[source] = function
        for launch, source in zip(waiting, sources, strict=True):
            launch.function = self._functions[source]

    def _issue(self, launch: Launch, addresses: Sequence[int], stream: int, workspace: int = 0) -> None:
        jobs, argument = launch.jobs, launch.argument(addresses)
        if launch.function is None:
            self._cublas().multiply(jobs[0].constants, argument, stream, self._workspace(workspace).ptr)
        else:
            blocks, shared = sum(job.blocks for job in jobs), max(job.shared_bytes for job in jobs)
            arguments = c_void_p(ctypes.addressof(argument))
            at = ctypes.addressof(arguments)
            driver.launchKernel(launch.function, blocks, 1, 1, THREADS, 1, 1, shared, stream, at, 0)

    def launch(self, launches: Sequence[Launch], addresses: Sequence[int]) -> None:
        with self._current():
            self._load(launches)
            for launch in launches:
                self._issue(launch, addresses, self._stream.ptr)

    def capture(self, launches: Sequence[Launch], addresses: Sequence[int]) -> object:
        """A CUDA graph of launches that have run before."""
        origin, *branches = (self._capturing[index] for index in sorted({0, *(it.stream for it in launches)}))
        events: dict[int, Any] = dict.fromkeys(index for launch in launches for index in launch.waits)
        with self._current():
            for launch in launches:
                if launch.function is None:
                    self._workspace(launch.stream)  # Nothing may be allocated during capture.
            origin.begin_capture()
            try:
                start = origin.record()
                for branch in branches:
                    branch.wait_event(start)
                for index, launch in enumerate(launches):
                    stream = self._capturing[launch.stream]
                    for other in launch.waits:
                        stream.wait_event(events[other])
                    self._issue(launch, addresses, stream.ptr, launch.stream)
                    if index in events:
                        events[index] = stream.record()
            finally:
                for branch in branches:
                    origin.wait_event(branch.record())
                graph = origin.end_capture()
        return graph

    def replay(self, graph: Any) -> None:
        with self._current():
            graph.launch(self._stream)

    def time(self, groups: Sequence[Sequence[Launch]], addresses: Sequence[int]) -> list[float]:
        """The seconds that each group of launches takes."""
        self.load([launch for launches in groups for launch in launches])

        def issue(launches: Sequence[Launch]) -> None:
            for launch in launches:
                self._issue(launch, addresses, self._stream.ptr)

        return self._time_each(groups, issue)

    def time_graphs(self, graphs: Sequence[Any]) -> list[float]:
        """One more goes first, so that the GPU is busy while the host submits the others."""
        return self._time_each([graphs[-1], *graphs], lambda graph: graph.launch(self._stream))[1:]

    def _time_each(self, works: Sequence[Any], submit: Callable[[Any], None]) -> list[float]:
        with self._current():
            events = [cupy.cuda.Event() for _ in range(len(works) + 1)]
            events[0].record(self._stream)
            for work, end in zip(works, events[1:], strict=True):
                submit(work)
                end.record(self._stream)
            self._stream.synchronize()
            return [cupy.cuda.get_elapsed_time(start, end) / 1000 for start, end in itertools.pairwise(events)]

    def hand_over(self, stream: int | None) -> None:
        """Makes the stream that a DLPack consumer named wait for all work so far."""
        with self._current():
            if stream != DLPACK_NO_STREAM:
                done = self._stream.record()
                runtime.streamWaitEvent(DLPACK_DEFAULT_STREAM if stream is None else stream, done.ptr)

    def take_over(self, request: Callable[..., Any]) -> Any:
        """Asks a DLPack producer for its memory. It makes our stream wait for its own."""
        with self._current():
            return request(stream=self._stream.ptr)

    def communicator(self, rank: int, size: int, broadcast: Callable[[Any], Any]) -> object:
        from cupy.cuda import nccl

        if not nccl.available:
            raise RuntimeError(f"training on several GPUs needs NCCL: run pip install nvidia-nccl-cu{_cuda_major()}")
        with self._current():
            return nccl.NcclCommunicator(size, broadcast(nccl.get_unique_id() if rank == 0 else None), rank)

    def all_reduce(self, communicator: Any, address: int, count: int) -> None:
        from cupy.cuda import nccl

        with self._current():
            communicator.allReduce(address, address, count, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, self._stream.ptr)


open_driver = functools.cache(Driver)

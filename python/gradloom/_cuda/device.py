"""What the core sees of the backend: a device for each context, with its buffers and executables."""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from .._core import KernelStep, MapStep
from .._tuner import Tuner
from .driver import Driver, Transfer
from .jobs import FAULT, Job, Lowering, power_of_two_from
from .lower import INDEX_FAULTS, KERNELS, jobs_of
from .products import product_jobs, suits_cublas
from .schedule import Launch, schedule
from .tuning import Trial

Steps = Sequence[MapStep | KernelStep]


class Buffer:
    """Device memory, which lasts as long as `owner`. `source` and `destination` are addresses on the host."""

    def __init__(self, device: Device, address: int, size: int, owner: object) -> None:
        self._device, self.address, self.size, self._owner = device, address, size, owner

    def write(self, offset: int, source: int, size: int) -> None:
        self._device.driver.upload(source, self.address + offset, size)

    def read(self, offset: int, destination: int, size: int) -> None:
        self._device.download(self.address + offset, destination, size)

    def clear(self) -> None:
        self._device.driver.zero(self.address, self.size)


class Device:
    # A dead buffer's memory rests until this many more bytes have died, or independent steps would wait for each other.
    arena_slack = 32 << 20
    captures = True
    may_have_fault = False
    tuner: Tuner | None = None

    def __init__(self, driver: Driver, fast_math: bool) -> None:
        self.driver, self.index, self.name = driver, driver.index, f"cuda:{driver.index}"
        self.tf32 = fast_math and driver.hardware.capability >= 80
        self.fault = driver.allocate(FAULT.span[1])
        self._scratches: weakref.WeakValueDictionary[int, Buffer] = weakref.WeakValueDictionary()

    def has_kernel(self, op: str) -> bool:
        return op in KERNELS

    def takes_epilogue(self, step: KernelStep) -> bool:
        return not suits_cublas(step)

    def prepare(self, setup: Steps, steps: Steps, addresses: list[int]) -> Executable:
        return Executable(self, setup, steps, addresses)

    def tuned_jobs(self, step: MapStep | KernelStep, lowering: Lowering) -> list[Job]:
        if not (self.tuner and isinstance(step, KernelStep) and KERNELS.get(step.op) is product_jobs):
            return jobs_of(step, lowering)
        trial = Trial(step, self.driver, self.tf32)
        lowering.begin_step()
        return product_jobs(step, lowering, trial.method(self.tuner(trial)))

    def allocate(self, size: int) -> Buffer:
        memory = self.driver.allocate(size)
        return Buffer(self, memory.ptr, size, memory)

    def scratch(self, size: int) -> Buffer:
        """Runs take turns, so executables share one block for each power of two. None of them ever has to move."""
        size = power_of_two_from(size)
        return self._scratches.get(size) or self._scratches.setdefault(size, self.allocate(size))

    def borrow(self, address: int, size: int, owner: object) -> Buffer:
        """The producer may reuse the memory once `owner` is dropped, so our work on it must have ended by then."""
        buffer = Buffer(self, address, size, owner)
        weakref.finalize(buffer, lambda wait, kept: wait(), self.driver.wait, owner).atexit = False
        return buffer

    def download(self, source: int, destination: int, size: int) -> None:
        self.synchronize((destination, source, size))

    def synchronize(self, *downloads: Transfer) -> None:
        """Waits for the device, and raises IndexError if it has met a bad index since the last wait."""
        report = (ctypes.c_int64 * FAULT.count)()
        if self.may_have_fault:
            downloads = ((ctypes.addressof(report), self.fault.ptr, ctypes.sizeof(report)), *downloads)
        self.driver.download(downloads)
        self.may_have_fault = False
        kind, index, size = report
        if kind:
            self.driver.zero(self.fault.ptr, ctypes.sizeof(report))
            raise IndexError(list(INDEX_FAULTS.values())[kind - 1].format(index, size))

    def all_reduce(self, rank: int, size: int, broadcast: Callable[[Any], Any]) -> Callable[[Any], None]:
        """A function that replaces a float32 leaf with its sum over all ranks, without waiting for the host.
        `broadcast` gives every rank the object that rank 0 passes it."""
        communicator = self.driver.communicator(rank, size, broadcast)
        return lambda leaf: self.driver.all_reduce(communicator, leaf._handle.share()[1], math.prod(leaf.shape))


class Executable:
    """The first run launches its kernels one by one, which warms cuBLAS up and is all that most graphs built for
    `numpy()` ever need. The second captures a CUDA graph, and every run from then on replays it."""

    def __init__(self, device: Device, setup: Steps, steps: Steps, addresses: list[int]) -> None:
        self._device, self._driver, self._has_run = device, device.driver, False
        lowering = Lowering(device.driver.hardware, device.tf32)
        # Any subset of the setup may have to run again, so its jobs share no launches.
        self._setup = [[Launch([job]) for job in jobs_of(step, lowering)] for step in setup]
        self._jobs = [device.tuned_jobs(step, lowering) for step in steps]
        self._scratch = device.scratch(lowering.scratch_bytes)
        self.rebind(addresses)
        self._launches = schedule([job for jobs in self._jobs for job in jobs], self._addresses)
        self._may_fail = any(launch.may_fail for launch in self._launches)

    def rebind(self, addresses: list[int]) -> None:
        """The kernels take addresses as arguments, so only a captured graph is out of date."""
        self._addresses = [*addresses, self._scratch.address, self._device.fault.ptr]  # See SCRATCH and FAULT.
        self._graph: object = None

    def run_setup(self, steps: list[int]) -> None:
        launches = [launch for step in steps for launch in self._setup[step]]
        self._driver.launch(launches, self._addresses)
        if any(launch.may_fail for launch in launches):  # Its results are kept, so it must not fail later and once.
            self._device.may_have_fault = True
            self._device.synchronize()

    def run(self) -> None:
        self._device.may_have_fault |= self._may_fail
        if self._has_run and self._device.captures and len(self._launches) > 1:
            self._graph = self._graph or self._driver.capture(self._launches, self._addresses)
            self._driver.replay(self._graph)
        else:
            self._driver.launch(self._launches, self._addresses)
        self._has_run = True

    def profile(self) -> list[float]:
        """Runs each step by itself."""
        self._device.may_have_fault |= self._may_fail
        seconds = self._driver.time([[Launch([job]) for job in jobs] for jobs in self._jobs], self._addresses)
        self._device.synchronize()
        return seconds

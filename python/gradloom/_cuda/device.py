"""The object that the core sees as a backend: one for each context."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable
from typing import Any

from .driver import Driver, Memory, Transfer
from .executable import Executable
from .lower import INDEX_FAULTS
from .products import suits_cublas
from .steps import Operand, parse_step


class Buffer:
    """Device memory. `source` and `destination` are addresses on the host."""

    def __init__(self, device: Device, memory: Memory) -> None:
        self._device = device
        self.memory = memory
        self.address = memory.address

    def write(self, offset: int, source: int, size: int) -> None:
        self._device.driver.upload(Transfer(source, self.address + offset, size))

    def read(self, offset: int, destination: int, size: int) -> None:
        self._device.synchronize(Transfer(destination, self.address + offset, size))

    def clear(self) -> None:
        self._device.driver.zero(self.memory)


class AllReduceGroup:
    def __init__(self, driver: Driver, communicator: object) -> None:
        self._driver = driver
        self._communicator = communicator

    def sum(self, tensor: Any) -> None:
        """Replaces a float32 leaf with its sum over all ranks, without waiting for the host."""
        if tensor.dtype != "float32":
            raise TypeError(f"only float32 tensors are summed over ranks, not {tensor!r}")
        self._driver.all_reduce(self._communicator, tensor._handle.share()[1], math.prod(tensor.shape))


class Device:
    # A dead buffer's memory rests until this many more bytes have died, or independent steps would wait for each other.
    arena_slack = 32 << 20

    def __init__(self, driver: Driver, fast_math: bool) -> None:
        self.driver = driver
        self.index = driver.index
        self.name = f"cuda:{driver.index}"
        self.tf32 = fast_math and driver.hardware.capability >= 80
        self.captures = True
        # Where kernels report a bad index, as (kind, index, size).
        self._fault_memory = driver.allocate(24)
        self.fault = Operand(self._fault_memory.address, "int64", (3,), (1,))
        self.may_have_fault = False

    def allocate(self, size: int) -> Buffer:
        return Buffer(self, self.driver.allocate(size))

    def takes_epilogue(self, step: dict[str, Any]) -> bool:
        return not suits_cublas(parse_step(step))

    def prepare(self, setup: list[dict[str, Any]], steps: list[dict[str, Any]]) -> Executable:
        return Executable(self, [parse_step(step) for step in setup], [parse_step(step) for step in steps])

    def synchronize(self, *downloads: Transfer) -> None:
        """Waits for the device, and raises IndexError if it has met a bad index since the last wait."""
        report = (ctypes.c_int64 * 3)()
        if self.may_have_fault:
            downloads = (Transfer(ctypes.addressof(report), self.fault.address, ctypes.sizeof(report)), *downloads)
        self.driver.download(downloads)
        self.may_have_fault = False
        kind, index, size = report
        if kind:
            self.driver.zero(self._fault_memory)
            raise IndexError(list(INDEX_FAULTS.values())[kind - 1].format(index, size))

    def borrow(self, address: int, size: int, owner: object) -> Buffer:
        return Buffer(self, self.driver.borrow(address, size, owner))

    def download(self, source: int, destination: int, size: int) -> None:
        self.synchronize(Transfer(destination, source, size))

    def all_reduce_group(self, rank: int, size: int, broadcast: Callable[[Any], Any]) -> AllReduceGroup:
        """`broadcast` gives every rank the object that rank 0 passes it."""
        return AllReduceGroup(self.driver, self.driver.communicator(rank, size, broadcast))

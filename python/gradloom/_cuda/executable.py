"""A plan made ready to run."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Protocol

from .driver import Call, Driver, KernelCall, Memory, Node
from .jobs import SCRATCH_BASE, Gemm, Job, Lowering, kernel_source
from .lower import jobs_of
from .schedule import Launch, schedule
from .steps import Operand, Step, parse_step


class Device(Protocol):
    """What an executable needs of the backend that prepared it."""

    driver: Driver
    tf32: bool
    captures: bool
    fault: Operand
    may_have_fault: bool

    def synchronize(self) -> None: ...


def calls_for(launches: Sequence[Sequence[Job | Gemm]], driver: Driver, scratch: Memory) -> list[Call]:
    """Each launch is one call to cuBLAS, or jobs that share a kernel."""
    kernels = [[job for job in jobs if isinstance(job, Job)] for jobs in launches]
    functions = iter(driver.load([kernel_source(jobs) for jobs in kernels if jobs]))
    calls: list[Call] = []
    for (first, *_), jobs in zip(launches, kernels, strict=True):
        if isinstance(first, Gemm):
            calls.append(first)
            continue
        addresses = [operand.address for job in jobs for _, operand in job.pointers.values()]
        addresses = [at - SCRATCH_BASE + scratch.address if at >= SCRATCH_BASE else at for at in addresses]
        blocks, shared_bytes = sum(job.blocks for job in jobs), max(job.shared_bytes for job in jobs)
        calls.append(KernelCall(next(functions), blocks, shared_bytes, addresses))
    return calls


class Executable:
    """The first run launches its kernels one by one, which warms cuBLAS up and is all that most graphs built for
    `numpy()` ever need. The second captures a CUDA graph, and every run from then on replays it."""

    def __init__(self, device: Device, setup: Sequence[Step], steps: Sequence[Step]) -> None:
        self._device = device
        self._driver: Driver = device.driver
        self._bind(setup, steps)

    def rebind(self, setup: list[dict[str, Any]], steps: list[dict[str, Any]]) -> None:
        """Takes the same steps at other addresses."""
        for cached in ("_graph", "_calls_by_step"):
            vars(self).pop(cached, None)
        self._bind([parse_step(step) for step in setup], [parse_step(step) for step in steps])

    def _bind(self, setup: Sequence[Step], steps: Sequence[Step]) -> None:
        device = self._device
        lowering = Lowering(self._driver.hardware, device.tf32, device.fault)
        setup_jobs = [job for step in setup for job in jobs_of(step, lowering)]
        self._jobs_by_step = [jobs_of(step, lowering) for step in steps]
        jobs = [job for step_jobs in self._jobs_by_step for job in step_jobs]
        self._scratch = self._driver.allocate(lowering.scratch_bytes)
        self._setup_checks_indices, self._checks_indices = (
            any(device.fault.span in job.writes for job in some) for some in (setup_jobs, jobs)
        )
        self.launches: list[Launch] = schedule(jobs)
        setup_launches = schedule(setup_jobs)
        calls = calls_for([launch.jobs for launch in (*setup_launches, *self.launches)], self._driver, self._scratch)
        self._setup_calls, self._run_calls = calls[: len(setup_launches)], calls[len(setup_launches) :]
        self._has_run = False

    def run_setup(self, steps: list[int]) -> None:
        self._driver.launch(self._setup_calls)
        if self._setup_checks_indices:  # The results of a setup are kept, so it must not fail later and only once.
            self._device.may_have_fault = True
            self._device.synchronize()

    def run(self) -> None:
        self._device.may_have_fault |= self._checks_indices
        if self._has_run and self._device.captures and len(self._run_calls) > 1:
            self._driver.replay(self._graph)
        else:
            self._driver.launch(self._run_calls)
        self._has_run = True

    def profile(self) -> list[float]:
        """Runs each step by itself."""
        self._device.may_have_fault |= self._checks_indices
        seconds = self._driver.time(self._calls_by_step)
        self._device.synchronize()
        return seconds

    @functools.cached_property
    def _graph(self) -> object:
        pairs = zip(self._run_calls, self.launches, strict=True)
        return self._driver.capture([Node(call, launch.lane, launch.waits) for call, launch in pairs])

    @functools.cached_property
    def _calls_by_step(self) -> list[list[Call]]:
        calls = iter(calls_for([[job] for jobs in self._jobs_by_step for job in jobs], self._driver, self._scratch))
        return [[next(calls) for _ in jobs] for jobs in self._jobs_by_step]

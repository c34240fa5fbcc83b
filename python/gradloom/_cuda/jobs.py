"""Jobs, each a range of a kernel's blocks, and the source of a kernel that runs several side by side."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from .._core import KernelStep, Operand

THREADS, WARP = 256, 32  # kThreads and kWarp in common.cuh.
SQUARE, SQUARE_BYTES = 64, 4 * 64 * 68  # The side and the shared memory of a tile in squares.cuh.
SHARED_HEADERS = ("hardware", "common", "squares")  # Of every kernel.
# Below this, sizes and offsets leave room for the padding of tiles within 32 bits.
NARROW_INDEX_LIMIT = 2**30
FOLD_BYTES = 16 * THREADS  # Shared memory for fold_threads, on values of up to 16 bytes.
# The backend's own two buffers, whose addresses follow the plan's. Kernels report a bad index as (kind, index, size).
SCRATCH, FAULT = -2, Operand(-1, 0, "int64", [3])
# Scratch memory is reused only after this many bytes, since a job must wait for those that used it before.
SCRATCH_RING_BYTES = 32 << 20

STORED_TYPES = {
    "bool": "unsigned char",
    "uint8": "unsigned char",
    "int32": "int",
    "int64": "int64",
    "float16": "unsigned short",
    "bfloat16": "unsigned short",
    "float32": "float",
}


class Hardware(NamedTuple):
    capability: int  # Such as 90.
    multiprocessors: int
    shared_bytes: int  # The most that a block can have.


class Lowering:
    """What the steps of one plan share while they become jobs."""

    def __init__(self, hardware: Hardware, tf32: bool) -> None:
        self.hardware, self.tf32 = hardware, tf32
        self.scratch_bytes = self._next = 0

    def begin_step(self) -> None:
        if self._next >= SCRATCH_RING_BYTES:
            self._next = 0

    def scratch(self, dtype: str, shape: Sequence[int]) -> Operand:
        """Memory that lasts for the current step."""
        operand = Operand(SCRATCH, self._next, dtype, shape)
        self._next = ceil_div(operand.span[1], 256) * 256
        self.scratch_bytes = max(self.scratch_bytes, self._next)
        return operand


@dataclass
class Job:
    """Blocks of THREADS threads that call `function`, from `header`, on a struct of constants and pointers.
    The function "cublas" is instead a call to that library."""

    function: str
    header: str
    blocks: int
    shared_bytes: int = 0
    runs_alone: bool = False  # It needs so many registers or so much shared memory that it would slow others.
    constants: dict[str, int] = field(default_factory=dict)  # Sizes and strides, of the type Index, and flags.
    members: list[str] = field(default_factory=list)
    pointers: dict[str, tuple[Operand, bool]] = field(default_factory=dict)  # With whether the job writes there.
    reach: int = 0  # The largest index that it computes, if the constants and operands do not show that.

    def read(self, name: str, operand: Operand) -> None:
        self.pointers[name] = operand, False

    def write(self, name: str, operand: Operand) -> None:
        self.pointers[name] = operand, True

    def add_attributes(self, attrs: dict[str, Any]) -> None:
        """Flags and integers become constants, dtypes types, and the others functions: `scale()`, `shape(0)`."""
        for name, value in attrs.items():
            if isinstance(value, bool):
                self.constants[name] = value
            elif isinstance(value, int):
                self.members.append(f"static constexpr int64 {name} = {literal(value, 'int64')};")
            elif isinstance(value, float):
                self.members.append(f"static DEVICE float {name}() {{ return {literal(value, 'float32')}; }}")
            elif isinstance(value, str):
                self.members.append(f"using {name} = {STORED_TYPES[value]};")
            else:
                cases = "".join(f"i == {i} ? {item} : " for i, item in enumerate(value))
                self.members.append(f"static DEVICE int64 {name}(int i) {{ return {cases}0; }}")

    def add_window(self, step: KernelStep, images: Operand, results: Operand) -> None:
        """The constants that describe the sliding window of a convolution or pooling."""
        self.constants |= {"images": images.shape[0], "channels": images.shape[1]}
        names = "kernel", "stride", "dilation", "before"
        for i, axis in enumerate("hw"):
            at = {name: step.attrs[name][i] for name in names} | {
                "in": images.shape[2 + i],
                "out": results.shape[2 + i],
            }
            self.constants |= {f"{name}_{axis}": value for name, value in at.items()}
            self.reach = max(self.reach, at["out"] * at["stride"] + at["kernel"] * at["dilation"] + at["before"])

    def pointer_types(self) -> list[str]:
        return [f"{'' if writes else 'const '}{STORED_TYPES[it.dtype]}*" for it, writes in self.pointers.values()]

    def struct(self) -> str:
        reach = max(self.reach, *(it.reach for it, _ in self.pointers.values()), *map(abs, self.constants.values()))
        lines = [f"using Index = {'int' if reach < NARROW_INDEX_LIMIT else 'int64'};"]
        for name, value in self.constants.items():
            lines.append(f"static constexpr {'bool' if isinstance(value, bool) else 'Index'} {name} = {int(value)};")
        lines += [f"{kind} {name};" for kind, name in zip(self.pointer_types(), self.pointers, strict=True)]
        return "\n".join([*lines, *self.members])


class Source(NamedTuple):
    """A kernel. It takes one argument, an array of addresses."""

    name: str
    headers: tuple[str, ...]
    body: str

    def text(self) -> str:
        return "\n".join([*map(header_text, (*SHARED_HEADERS, *self.headers)), self.body])


@functools.cache
def header_text(name: str) -> str:
    return (resources.files(__package__) / "kernels" / f"{name}.cuh").read_text(encoding="utf-8")


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two_from(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def blocks_for(threads: int) -> int:
    return ceil_div(threads, THREADS)


def literal(value: float, dtype: str) -> str:
    if "float" not in dtype:
        return f"int64({int(value) % 2**64:#x}ull)"
    with np.errstate(over="ignore"):
        return f"__uint_as_float({int(np.float32(value).view(np.uint32)):#x}u)"


def kernel_source(jobs: Sequence[Job]) -> Source:
    """Each job gets a range of the kernel's blocks."""
    structs: dict[str, str] = {}
    calls = []
    first_block = first_address = 0
    for job in jobs:
        struct = structs.setdefault(job.struct(), f"Job{len(structs)}")
        casts = (f"({kind})addresses.at[{first_address + i}]" for i, kind in enumerate(job.pointer_types()))
        call = f"{job.function}({struct}{{{', '.join(casts)}}}, block - {first_block});"
        first_block += job.blocks
        first_address += len(job.pointers)
        calls.append(call if job is jobs[-1] else f"if (block < {first_block}) return {call}")
    name = "run_" + "_".join(dict.fromkeys(job.function.partition("<")[0] for job in jobs))
    lines = [f"struct {struct} {{\n{members}\n}};" for members, struct in structs.items()]
    lines.append(
        f'extern "C" __global__ void __launch_bounds__(kThreads) {name}(Addresses<{first_address}> addresses) {{'
    )
    lines += ["const int block = blockIdx.x;", *calls, "}"]
    return Source(name, tuple(sorted({job.header for job in jobs})), "\n".join(lines))

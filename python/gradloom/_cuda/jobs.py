"""Jobs, the pieces of work that steps turn into, and the source of a kernel that runs several side by side."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import NamedTuple

import numpy as np

from .steps import ITEM_SIZES, Operand, Span, ceil_div, row_major

THREADS = 256  # kThreads in common.cuh.
# Below this, sizes and offsets leave room for the padding of tiles within 32 bits.
NARROW_INDEX_LIMIT = 2**30
FOLD_BYTES = 16 * THREADS  # Shared memory for fold_threads, on values of up to 16 bytes.
# Scratch memory is allocated once its size is known; until then its addresses start here.
SCRATCH_BASE = 1 << 62
# It is reused only after this many bytes, since a job must wait for those that used its memory before.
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

    def __init__(self, hardware: Hardware, tf32: bool, fault: Operand) -> None:
        self.hardware = hardware
        self.tf32 = tf32
        self.fault = fault
        self.scratch_bytes = 0
        self._next = 0

    def begin_step(self) -> None:
        if self._next >= SCRATCH_RING_BYTES:
            self._next = 0

    def scratch(self, dtype: str, shape: Sequence[int]) -> Operand:
        """Memory that lasts for the current step."""
        operand = Operand(SCRATCH_BASE + self._next, dtype, tuple(shape), row_major(shape))
        self._next += ceil_div(math.prod(shape) * ITEM_SIZES[dtype], 256) * 256
        self.scratch_bytes = max(self.scratch_bytes, self._next)
        return operand


@dataclass
class Job:
    """Blocks of THREADS threads that call `function`, from `header`, on a struct of constants and pointers."""

    function: str
    header: str
    blocks: int
    shared_bytes: int = 0
    runs_alone: bool = False  # It needs so many registers or so much shared memory that it would slow others.
    constants: dict[str, int] = field(default_factory=dict)  # Sizes and strides, of the type Index, and flags.
    members: list[str] = field(default_factory=list)
    pointers: dict[str, tuple[str, Operand]] = field(default_factory=dict)
    reads: list[Span] = field(default_factory=list)
    writes: list[Span] = field(default_factory=list)
    reach: int = 0  # The largest index that it computes, if the constants and operands do not show that.

    def read(self, name: str, operand: Operand) -> None:
        self.pointers[name] = f"const {STORED_TYPES[operand.dtype]}*", operand
        self.reads.append(operand.span)

    def write(self, name: str, operand: Operand) -> None:
        self.pointers[name] = f"{STORED_TYPES[operand.dtype]}*", operand
        self.writes.append(operand.span)

    def struct(self) -> str:
        operands = [operand for _, operand in self.pointers.values()]
        extents = [(operand.span[1] - operand.span[0]) // ITEM_SIZES[operand.dtype] for operand in operands]
        sizes = [self.reach, *extents, *(operand.count for operand in operands), *map(abs, self.constants.values())]
        lines = [f"using Index = {'int' if max(sizes) < NARROW_INDEX_LIMIT else 'int64'};"]
        for name, value in self.constants.items():
            lines.append(f"static constexpr {'bool' if isinstance(value, bool) else 'Index'} {name} = {int(value)};")
        lines += [f"{kind} {name};" for name, (kind, _) in self.pointers.items()]
        return "\n".join([*lines, *self.members])


@dataclass
class Gemm:
    """A call to cuBLAS, in its column-major terms: c = op(a) op(b). Each operand has one value in each triple."""

    transposed: tuple[bool, bool]
    m: int
    n: int
    k: int
    batches: int
    addresses: tuple[int, int, int]
    leading: tuple[int, int, int]
    batch_strides: tuple[int, int, int]
    tf32: bool
    reads: list[Span]
    writes: list[Span]


class Source(NamedTuple):
    """A kernel. It takes one argument, an array of addresses."""

    name: str
    headers: tuple[str, ...]
    body: str

    def text(self) -> str:
        return "\n".join([*map(header_text, ("hardware", "common", *self.headers)), self.body])


@functools.cache
def header_text(name: str) -> str:
    return (resources.files(__package__) / "kernels" / f"{name}.cuh").read_text(encoding="utf-8")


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
        casts = (f"({kind})addresses.at[{first_address + i}]" for i, (kind, _) in enumerate(job.pointers.values()))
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

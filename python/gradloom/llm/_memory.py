"""Turning a limit on the process's resident memory into a budget for a training step's arena."""

from __future__ import annotations

import contextlib
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .. import _core
from .._arrays import natural_dtype
from .._frontend import Tensor
from ..data import Dataset
from ..optim import Optimizer
from ._model import LanguageModel
from ._training_rows import TokenLosses, mean_loss

MB = 1 << 20
_UNITS = {"": 1, "K": 1 << 10, "M": MB, "G": 1 << 30, "T": 1 << 40}
# What cannot be measured before training, with room to spare.
_BYTES_PER_THREAD, _BYTES_PER_CLASS = 4 * MB, 220
_BYTES_OF_LATE_IMPORTS_AND_SAVING = 22 * MB
_BYTES_PER_PLANNED_NODE = 400
# The search for what to recompute takes more where a batch is cut into slices.
_BYTES_PER_NODE_WHILE_PLANNING, _BYTES_PER_SLICED_NODE_WHILE_PLANNING = 3500, 11_000
# From this size on, a tensor takes memory only once it is written.
_LAZY_BYTES = 128 << 10
# Any budget makes the planner give its own memory back.
_AMPLE_BUDGET = 1 << 60
# Two runs of one command differ a little in what they measure.
_VARIATION = 1.01


class Needs(NamedTuple):
    beside_arena: int
    least_room: int  # For what the arena's budget does not govern: validation and planning.


def parse_size(size: str | float) -> int:
    """Bytes, from a number or from such as "450M" or "1.5GB". The units are powers of 1,024."""
    if not (match := re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(?:([KMGT])I?)?B?", str(size).strip().upper())):
        raise ValueError(f"the memory is a size such as 800M or 2G, not {size!r}")
    return int(float(match[1]) * _UNITS[match[2] or ""])


@contextlib.contextmanager
def arena_budget(limit: int, needs: Needs) -> Iterator[int]:
    """What `limit` leaves for the arena. The planner's refusal of that is reworded for the whole process."""
    budget = limit - needs.beside_arena
    try:
        yield budget if budget >= needs.least_room else 0
    except _core.BudgetError as error:
        arena = max(int(re.findall(r"\d+", str(error))[0]), needs.least_room)
        least = math.ceil((needs.beside_arena + arena) / MB * _VARIATION)
        remedy = "a smaller context, batch size or rank needs less"
        raise MemoryError(f"the memory is limited to {limit // MB}M, and this run needs {least}M; {remedy}") from None


def needs_of(
    model: LanguageModel,
    rows: Dataset,
    held_out: Dataset | None,
    optimizer: Optimizer,
    batch_size: int,
    step_rows: int,
    ranks: int,
) -> Needs:
    """Plans a step as `fit` will, without running it, measures the process, and adds what running will take."""
    ctx, is_split = model.context, step_rows > batch_size or ranks > 1

    def loss_on(dataset: Dataset) -> Tensor:
        inputs = [ctx.input((batch_size, *array.shape[1:]), natural_dtype(array)) for array in dataset._arrays]
        return mean_loss(TokenLosses(model)(*inputs))

    validation = ctx.graph(loss_on(held_out)).arena_bytes if held_out else 0
    loss = loss_on(rows)
    backward = ctx.graph(loss).backward(loss, is_split, _AMPLE_BUDGET)
    update = backward.optimize(optimizer)
    stored = sum(model._source.tensor(name).nbytes for name, _ in model.config.shapes())
    weights = stored + (backward if is_split else update)._handle.persistent_bytes()
    sizes = [4 * param.size for param in model.parameters()]
    copies = 2 + is_split  # Two moments, and the sum of the gradients.
    if ctx.backend.startswith("cuda"):
        return Needs(weights + (1 + copies + (ranks > 1)) * sum(sizes), validation)

    state = copies * sum(size for size in sizes if size >= _LAZY_BYTES) + 3 * sum(sizes) * (ranks > 1)
    # A split step has a graph that updates and one that does not. Those for a smaller last batch, and the ranks'
    # update, are planned while the arena is in use.
    has_tail = len(rows) % step_rows % batch_size > 0 or (ranks > 1 and batch_size > 1)
    plans = (1 + is_split + (held_out is not None)) * (1 + has_tail)
    nodes, resident = len(update.nodes), _resident_bytes() + _BYTES_OF_LATE_IMPORTS_AND_SAVING
    if model._source.is_gguf:  # With huge pages, reading a few of its bytes has made much of the file resident.
        resident -= _resident_part_of(model._source.path)
        resident += model._source.path.stat().st_size - stored
    per_node = plans * _BYTES_PER_PLANNED_NODE + (ranks > 1 or has_tail) * _BYTES_PER_NODE_WHILE_PLANNING
    # The output layer's gradient rounds a chunk of the logits to 8 bits.
    workspace = ctx.threads * _BYTES_PER_THREAD + model.config.vocab_size * _BYTES_PER_CLASS
    running = weights + state + nodes * per_node + workspace
    planning = nodes * (_BYTES_PER_SLICED_NODE_WHILE_PLANNING if batch_size > 1 else _BYTES_PER_NODE_WHILE_PLANNING)
    return Needs(resident + running, max(validation, planning - running))


def _resident_part_of(file: Path) -> int:
    if not (mappings := Path("/proc/self/smaps")).exists():
        return 0
    pattern = rb" %s\n(?:.*\n)*?Rss: *(\d+)" % re.escape(bytes(file.resolve()))
    return 1024 * sum(map(int, re.findall(pattern, mappings.read_bytes())))


def _resident_bytes() -> int:
    """Where the system tells only the peak so far, that stands for it."""
    if (status := Path("/proc/self/status")).exists():
        return 1024 * int(re.findall(r"VmRSS:\s*(\d+)", status.read_text())[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

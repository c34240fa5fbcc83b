"""One pass over a data set, in logical batches that are split among ranks and into physical batches."""

from __future__ import annotations

import operator
from dataclasses import dataclass

import numpy as np

from .._arrays import Array
from .._frontend import Context, Graph, Tensor
from ..data import Dataset
from ._batches import Uploads, open_batches
from ._objective import Loss, Model, Objective
from ._reports import Metrics, Totals
from ._world import World

# How far the host may run ahead of a device before it reads the sums back.
RESIDENT_STEPS_PER_READ = 64


def at_least(minimum: int, name: str, value: int) -> int:
    if operator.index(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")
    return int(value)


@dataclass
class Setup:
    """What the training and validation sweeps of a run have in common."""

    context: Context
    model: Model
    loss: Loss | None
    batch_size: int
    physical_batch_size: int | None
    resident: bool | None
    world: World

    def __post_init__(self) -> None:
        if not isinstance(self.context, Context):
            raise TypeError(f"the first argument must be a Context, not {type(self.context).__name__}")
        if self.loss is not None and not callable(self.loss):
            raise TypeError(f"loss is a function of the output and the target, such as gl.mse_loss, not {self.loss!r}")
        self.batch_size = at_least(1, "batch_size", self.batch_size)
        physical = self.batch_size if self.physical_batch_size is None else self.physical_batch_size
        self.piece_size = min(at_least(1, "physical_batch_size", physical), self.batch_size)
        self.is_resident = self.context.backend.startswith("cuda") if self.resident is None else self.resident
        self.uploads: Uploads = {}


class Sweep:
    """`position` counts the samples that all ranks have done, and `totals` are theirs as of the last `exchange`."""

    def __init__(self, setup: Setup, dataset: Dataset, is_training: bool) -> None:
        if not isinstance(dataset, Dataset):
            raise TypeError(f"expected a gl.Dataset, not {type(dataset).__name__}")
        self.setup, self.dataset = setup, dataset
        self.objective = Objective(setup.model, setup.loss, dataset, is_training)
        self.batches = open_batches(setup.context, dataset, setup.is_resident, setup.uploads)
        self.position = 0
        self.totals = Totals()
        self._order: Array = np.empty(0, np.int64)
        self._forward: dict[int, tuple[Graph, Tensor]] = {}
        self._unread = Totals()
        self._unread_batches = 0
        # Even a rank that gets no samples has to know the model.
        self.usual_piece = min(setup.piece_size, -(-min(setup.batch_size, len(dataset)) // setup.world.size))
        self.forward(self.usual_piece)

    @property
    def is_done(self) -> bool:
        return self.position >= len(self.dataset)

    @property
    def is_exchange_due(self) -> bool:
        return self.is_done or self._unread_batches >= (RESIDENT_STEPS_PER_READ if self.setup.is_resident else 1)

    def batches_in(self, samples: int) -> int:
        return -(-samples // self.setup.batch_size)

    def metrics(self) -> Metrics:
        return self.totals.metrics(self.objective.has_accuracy)

    def forward(self, count: int) -> tuple[Graph, Tensor]:
        """The graph that measures `count` samples, and their summed loss."""
        if count not in self._forward:
            sums = self.objective.measure(self.batches.tensors(count))
            self._forward[count] = self.batches.graph(count, sums), sums.loss
        return self._forward[count]

    def rewind(self) -> None:
        self.position, self.totals = 0, Totals()

    def start(self, order: Array) -> None:
        """Goes on from `position` in `order`."""
        self._order = order
        rows, world, size = order[self.position :], self.setup.world, self.setup.batch_size
        if world.size > 1:
            whole, rest = np.split(rows, [len(rows) - len(rows) % size])
            rows = np.concatenate([whole.reshape(-1, size)[:, world.share(size)].ravel(), rest[world.share(len(rest))]])
        self.batches.start(rows)

    def next_batch(self) -> tuple[Array, list[Array]]:
        """The rows of a logical batch, and of this rank's physical batches, each of which must then be `run`."""
        rows, size = self._order[self.position : self.position + self.setup.batch_size], self.setup.piece_size
        self.position += len(rows)
        self._unread_batches += 1
        own = rows[self.setup.world.share(len(rows))]
        return rows, [own[start : start + size] for start in range(0, len(own), size)]

    def run(self, graph: Graph, rows: Array) -> None:
        self.batches.run(graph, rows)
        weight, groups = self.objective.weigh(rows)
        self._unread.weight += weight
        self._unread.groups += groups
        self._unread.samples += len(rows)

    def measure_next_batch(self) -> None:
        for rows in self.next_batch()[1]:
            self.run(self.forward(len(rows))[0], rows)

    def exchange(self, *flags: bool) -> list[bool]:
        """Brings `totals` up to date, and tells for each flag whether any rank has it set."""
        own = self._unread.plus([*self.batches.take_sums(), 0, 0, 0]).values()
        summed = self.setup.world.sum([*own, *flags])
        self.totals = self.totals.plus(summed[: len(own)])
        self._unread, self._unread_batches = Totals(), 0
        return [count > 0 for count in summed[len(own) :]]

"""Cutting a data set into batches, and bringing them to a graph: through the host, or all on the device."""

from __future__ import annotations

import contextlib
import itertools
import mmap
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._arrays import Array, natural_dtype
from .._frontend import Context, Graph, Tensor
from .._ops.shapes import take
from ..data import Dataset
from ._reports import Sums, added
from ._world import World

# A memory map is a sign that its data is large, so one past this size is streamed and not even tried on the device.
MAX_RESIDENT_MAPPED_BYTES = 1 << 30


class Batches:
    """Gathers each batch on the host, and reads its sums back. `position` counts the samples that all ranks took."""

    steps_per_read = 1

    def __init__(self, context: Context, dataset: Dataset, size: int, piece_size: int, world: World) -> None:
        self.context, self.dataset, self.size, self.piece_size, self.world = context, dataset, size, piece_size, world
        self.position = 0
        self.own_state: list[Tensor] = []
        self._sums: Sums = []
        # One more than are unread, as a bad sample may spoil only the weights, which shows in the next step.
        self._recent: deque[Array] = deque(maxlen=self.steps_per_read + 1)

    @property
    def is_done(self) -> bool:
        return self.position >= len(self.dataset)

    def count_in(self, samples: int) -> int:
        return -(-samples // self.size)

    def rest_of(self, order: Array) -> Iterator[Array]:
        while not self.is_done:
            rows = order[self.position : self.position + self.size]
            self._recent.append(rows)
            self.position += len(rows)
            yield rows

    def pieces(self, size: int) -> list[slice]:
        """This rank's physical batches within a logical one."""
        own, step = self.world.share(size), self.piece_size
        return [slice(start, min(start + step, own.stop)) for start in range(own.start, own.stop, step)]

    def flaw(self) -> str:
        """The end of a sentence that blames a recent sample or the transform for a NaN, or else nothing."""
        for rows, (name, array) in itertools.product(self._recent, self.dataset._named_arrays.items()):
            with np.errstate(over="ignore"):
                values = array[rows].astype(np.float32).reshape(len(rows), -1)
            for row, column in np.argwhere(~np.isfinite(values))[:1]:
                kind = "NaN" if np.isnan(values[row, column]) else "a value that is infinite as float32"
                return f"; the data holds {kind}, in sample {rows[row]} of {name}"
        if not (transform := self.dataset._transform):
            return ""
        for rows in (batch[part] for batch in self._recent for part in self.pieces(len(batch))):
            made = transform(*(self.context.constant(array[rows]) for array in self.dataset._inputs))
            tensors = [item for item in (made if isinstance(made, tuple) else [made]) if isinstance(item, Tensor)]
            if any(np.isnan(tensor.numpy()).any() for tensor in tensors):
                return "; the data set's transform gives NaN for finite data"
        return ""

    def tensors(self, count: int) -> list[Tensor]:
        return [self.context.input((count, *array.shape[1:]), natural_dtype(array)) for array in self.dataset._arrays]

    def graph(self, count: int, sums: Tensor) -> Graph:
        return self.context.graph(sums)

    def feeds(self, tensors: list[Tensor], rows: Array) -> dict[Tensor, Array]:
        return {tensor: array[rows] for tensor, array in zip(tensors, self.dataset._arrays, strict=True)}

    def run(self, graph: Graph, tensors: list[Tensor], rows: Array) -> None:
        self._sums = added(self._sums, graph.run(self.feeds(tensors, rows)).tolist())

    def preview(self, graph: Graph, tensors: list[Tensor], rows: Array, piece: int) -> Sums:
        """The output of a graph for a piece of the batch that is about to run."""
        return list(graph.run(self.feeds(tensors, rows)).tolist())

    def take_sums(self) -> Sums:
        """The sums over the runs since the last call."""
        sums, self._sums = self._sums, []
        return sums


class ResidentBatches(Batches):
    """Keeps the data, its order, the place in it and the sums on the device, so a run never waits for the host."""

    steps_per_read = 64

    def __init__(self, fed: Batches, uploads: dict[int, Tensor]) -> None:
        """`uploads` are constants by the id of their array, which the two sets of one split share."""
        super().__init__(fed.context, fed.dataset, fed.size, fed.piece_size, fed.world)
        arrays, context = self.dataset._arrays, self.context
        new = {id(array): context.constant(_stored(array)) for array in arrays if id(array) not in uploads}
        self._order, self._cursor = context.state(np.zeros(len(self.dataset), np.int64)), context.state(np.int64(0))
        uploads.update(new)
        self._data = [uploads[id(array)] for array in arrays]
        self._totals: dict[int, Tensor] = {}
        self.own_state = [self._order, self._cursor]

    def rest_of(self, order: Array) -> Iterator[Array]:
        rows, share = order[self.position :], self.world.share
        whole, rest = np.split(rows, [len(rows) - len(rows) % self.size])
        own = np.concatenate([whole.reshape(-1, self.size)[:, share(self.size)].ravel(), rest[share(len(rest))]])
        self._order.set(own, offset=0)
        self._cursor.set(0)
        return super().rest_of(order)

    def tensors(self, count: int) -> list[Tensor]:
        rows = take(self._order, self._cursor + self.context.arange(count), axis=0)
        batch = []
        for array, data in zip(self.dataset._arrays, self._data, strict=True):
            hop = _window_hop(array)
            picks = rows.reshape(count, 1) * hop + self.context.arange(array.shape[1]) if hop else rows
            batch.append(take(data, picks, axis=0))
        return batch

    def graph(self, count: int, sums: Tensor) -> Graph:
        total = self._totals.setdefault(sums.size, self.context.state(np.zeros(sums.size)))
        return self.context.graph().assign({total: total + sums, self._cursor: self._cursor + count})

    def feeds(self, tensors: list[Tensor], rows: Array) -> dict[Tensor, Array]:
        return {}

    def run(self, graph: Graph, tensors: list[Tensor], rows: Array) -> None:
        graph.compute()

    def preview(self, graph: Graph, tensors: list[Tensor], rows: Array, piece: int) -> Sums:
        self._cursor.set((cursor := int(self._cursor)) + piece * self.piece_size)
        output = super().preview(graph, tensors, rows, piece)
        self._cursor.set(cursor)
        return output

    def take_sums(self) -> Sums:
        sums: Sums = []
        for total in self._totals.values():
            sums = added(sums, total.numpy().tolist())
            total.set(np.zeros(total.size))
        return sums


def resident_if_it_fits(fed: Batches, uploads: dict[int, Tensor]) -> Batches:
    if sum(_stored(array).nbytes for array in fed.dataset._arrays if _is_mapped(array)) <= MAX_RESIDENT_MAPPED_BYTES:
        with contextlib.suppress(MemoryError):
            return ResidentBatches(fed, uploads)
    return fed


def _window_hop(array: Array) -> int:
    """How many elements apart the rows start if they are overlapping windows of one sequence, or else 0."""
    if array.ndim != 2 or array.strides[1] != array.itemsize:
        return 0
    hop, remainder = divmod(array.strides[0], array.itemsize)
    return hop if 0 < hop < array.shape[1] and not remainder else 0


def _stored(array: Array) -> Array:
    """Windows are stored as their sequence."""
    if hop := _window_hop(array):
        return np.lib.stride_tricks.as_strided(array, ((len(array) - 1) * hop + array.shape[1],), array.strides[1:])
    return array


def _is_mapped(array: Any) -> bool:
    while array is not None and not isinstance(array, mmap.mmap):
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    return array is not None

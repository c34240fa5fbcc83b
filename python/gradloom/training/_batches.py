"""Bringing a source's batches to a graph: through the host, or all on the device."""

from __future__ import annotations

import contextlib
import sys
from collections import deque
from collections.abc import Iterator

import numpy as np

from .._arrays import Array
from .._frontend import Context, Graph, Tensor
from .._ops.shapes import take
from ._reports import Sums, added
from ._sources import Batch, Forms, Rows, Source, is_mapped

# A memory map is a sign that its data is large, so one past this size is streamed and not even tried on the device.
MAX_RESIDENT_MAPPED_BYTES = 1 << 30


class Batches:
    """Feeds each batch from the host, and reads its sums back."""

    steps_per_read = 1

    def __init__(self, context: Context, source: Source) -> None:
        self.context, self.source, self.world = context, source, source.world
        self.piece_size = source.options.piece_size or sys.maxsize
        self.own_state: list[Tensor] = []
        self._sums: Sums = []
        # One more than are unread, as a bad sample may spoil only the weights, which shows in the next step.
        self._recent: deque[Batch] = deque(maxlen=self.steps_per_read + 1)

    def rest_of(self, epoch: int, limit: int | None) -> Iterator[Batch]:
        for batch in self.source.rest_of(epoch, limit):
            self._recent.append(batch)
            yield batch

    def pieces(self, batch: Batch) -> list[slice]:
        """This rank's physical batches within a logical one."""
        own, step = batch.own, self.piece_size
        return [slice(start, min(start + step, own.stop)) for start in range(own.start, own.stop, step)]

    def flaw(self) -> str:
        """The end of a sentence that blames a recent sample or the transform for a NaN, or else nothing."""
        roles = self.source.roles
        for batch in self._recent:
            for index, array in enumerate(batch.cut(slice(None))):
                with np.errstate(over="ignore"):
                    values = array.astype(np.float32)
                for place in np.argwhere(~np.isfinite(values))[:1]:
                    kind = "NaN" if np.isnan(values[tuple(place)]) else "a value that is infinite as float32"
                    sample = "a recent batch" if batch.rows is None else f"sample {batch.rows[place[0]]}"
                    return f"; the data holds {kind}, in {sample} of {roles.name(index)}"
        if not (transform := self.source.transform):
            return ""
        for arrays in (batch.cut(part) for batch in self._recent for part in self.pieces(batch)):
            made = roles.call(transform, list(map(self.context.constant, arrays)))
            tensors = [item for item in (made if isinstance(made, tuple) else [made]) if isinstance(item, Tensor)]
            if any(np.isnan(tensor.numpy()).any() for tensor in tensors):
                return "; the data set's transform gives NaN for finite data"
        return ""

    def tensors(self, count: int, forms: Forms) -> list[Tensor]:
        return [self.context.input((count, *shape), dtype) for shape, dtype in forms]

    def graph(self, count: int, sums: Tensor) -> Graph:
        return self.context.graph(sums)

    def feeds(self, tensors: list[Tensor], batch: Batch, part: slice) -> dict[Tensor, Array]:
        return dict(zip(tensors, batch.cut(part), strict=True))

    def run(self, graph: Graph, tensors: list[Tensor], batch: Batch, part: slice) -> None:
        self._sums = added(self._sums, graph.run(self.feeds(tensors, batch, part)).tolist())

    def preview(self, graph: Graph, tensors: list[Tensor], batch: Batch, part: slice) -> Sums:
        """The output of a graph for a piece of the batch that is about to run."""
        return list(graph.run(self.feeds(tensors, batch, part)).tolist())

    def take_sums(self) -> Sums:
        """The sums over the runs since the last call."""
        sums, self._sums = self._sums, []
        return sums


class ResidentBatches(Batches):
    """Keeps the data, its order, the place in it and the sums on the device, so a run never waits for the host."""

    steps_per_read = 64

    def __init__(self, context: Context, source: Rows, uploads: dict[int, Tensor]) -> None:
        """`uploads` are constants by the id of their array, which the two sets of one split share."""
        super().__init__(context, source)
        arrays, self._rows = source.example.arrays, source
        new = {id(array): context.constant(_stored(array)) for array in arrays if id(array) not in uploads}
        self._order, self._cursor = context.state(np.zeros(source.length, np.int64)), context.state(np.int64(0))
        uploads.update(new)
        self._data = [uploads[id(array)] for array in arrays]
        self._totals: dict[int, Tensor] = {}
        self.own_state = [self._order, self._cursor]
        source.loader.workers = 0

    def rest_of(self, epoch: int, limit: int | None) -> Iterator[Batch]:
        rows, size, share = self._rows.order(epoch)[self._rows.position :], self._rows.size, self.world.share
        whole, rest = np.split(rows, [len(rows) - len(rows) % size])
        own = np.concatenate([whole.reshape(-1, size)[:, share(size)].ravel(), rest[share(len(rest))]])
        self._order.set(own, offset=0)
        self._cursor.set(0)
        return super().rest_of(epoch, limit)

    def tensors(self, count: int, forms: Forms) -> list[Tensor]:
        rows = take(self._order, self._cursor + self.context.arange(count), axis=0)
        batch = []
        for array, data in zip(self.source.example.arrays, self._data, strict=True):
            hop = _window_hop(array)
            picks = rows.reshape(count, 1) * hop + self.context.arange(array.shape[1]) if hop else rows
            batch.append(take(data, picks, axis=0))
        return batch

    def graph(self, count: int, sums: Tensor) -> Graph:
        total = self._totals.setdefault(sums.size, self.context.state(np.zeros(sums.size)))
        return self.context.graph().assign({total: total + sums, self._cursor: self._cursor + count})

    def feeds(self, tensors: list[Tensor], batch: Batch, part: slice) -> dict[Tensor, Array]:
        return {}

    def run(self, graph: Graph, tensors: list[Tensor], batch: Batch, part: slice) -> None:
        graph.compute()

    def preview(self, graph: Graph, tensors: list[Tensor], batch: Batch, part: slice) -> Sums:
        self._cursor.set((cursor := int(self._cursor)) + part.start - batch.own.start)
        output = super().preview(graph, tensors, batch, part)
        self._cursor.set(cursor)
        return output

    def take_sums(self) -> Sums:
        sums: Sums = []
        for total in self._totals.values():
            sums = added(sums, total.numpy().tolist())
            total.set(np.zeros(total.size))
        return sums


def resident_if_it_fits(context: Context, source: Source, uploads: dict[int, Tensor]) -> Batches:
    if isinstance(source, Rows) and source.is_fixed:
        mapped = filter(is_mapped, source.example.arrays)
        if sum(_stored(array).nbytes for array in mapped) <= MAX_RESIDENT_MAPPED_BYTES:
            with contextlib.suppress(MemoryError):
                return ResidentBatches(context, source, uploads)
    return Batches(context, source)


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

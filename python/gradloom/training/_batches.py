"""Two ways to bring batches to a graph and their sums back: through the host, or all on the device."""

from __future__ import annotations

import mmap
from typing import Any

import numpy as np

from .._arrays import Array, natural_dtype
from .._frontend import Context, Graph, Tensor
from .._ops.shapes import take
from ..data import Dataset
from ._objective import Sums

# A memory map is a sign that its data is large, so one past this size is streamed and not even tried on the device.
MAX_RESIDENT_MAPPED_BYTES = 1 << 30

# Constants by the id of their array, so that the training and validation sets of one split share them.
Uploads = dict[int, Tensor]


class FedBatches:
    """Gathers each batch on the host, and reads its sums back."""

    def __init__(self, context: Context, dataset: Dataset) -> None:
        self._context, self._arrays = context, dataset._arrays
        self._inputs: dict[int, list[Tensor]] = {}
        self._sums = [0.0, 0.0, 0.0]
        self.own_state: list[Tensor] = []

    def tensors(self, count: int) -> list[Tensor]:
        self._inputs[count] = [
            self._context.input((count, *array.shape[1:]), natural_dtype(array)) for array in self._arrays
        ]
        return self._inputs[count]

    def graph(self, count: int, sums: Sums) -> Graph:
        return self._context.graph(*sums)

    def start(self, rows: Array) -> None:
        """`rows` are those of all batches to come, in order."""

    def feeds(self, rows: Array) -> dict[Tensor, Array]:
        return {tensor: array[rows] for tensor, array in zip(self._inputs[len(rows)], self._arrays, strict=True)}

    def run(self, graph: Graph, rows: Array) -> None:
        for index, value in enumerate(graph.run(self.feeds(rows))):
            self._sums[index] += float(value)

    def take_sums(self) -> list[float]:
        """The sums over the runs since the last call."""
        sums, self._sums = self._sums, [0.0, 0.0, 0.0]
        return sums


class ResidentBatches:
    """Keeps the data, its order, the place in it and the sums on the device, so a run never waits for the host."""

    def __init__(self, context: Context, dataset: Dataset, uploads: Uploads) -> None:
        self._context, self._arrays = context, dataset._arrays
        added = {id(array): context.constant(_stored(array)) for array in self._arrays if id(array) not in uploads}
        self._order = context.state(np.zeros(len(dataset), np.int64))
        uploads.update(added)
        self._data = [uploads[id(array)] for array in self._arrays]
        self._cursor = context.state(np.int64(0))
        self._sums = [context.state(np.float32(0)) for _ in Sums._fields]
        self.own_state = [self._order, self._cursor, *self._sums]

    def tensors(self, count: int) -> list[Tensor]:
        rows = take(self._order, self._cursor + self._context.arange(count), axis=0)
        batch = []
        for array, data in zip(self._arrays, self._data, strict=True):
            hop = _window_hop(array)
            picks = rows.reshape(count, 1) * hop + self._context.arange(array.shape[1]) if hop else rows
            batch.append(take(data, picks, axis=0))
        return batch

    def graph(self, count: int, sums: Sums) -> Graph:
        writes = {total: total + value for total, value in zip(self._sums, sums, strict=True)}
        return self._context.graph().assign({**writes, self._cursor: self._cursor + count})

    def start(self, rows: Array) -> None:
        self._order.set(rows, offset=0)
        self._cursor.set(0)

    def feeds(self, rows: Array) -> dict[Tensor, Array]:
        return {}

    def run(self, graph: Graph, rows: Array) -> None:
        graph.compute()

    def take_sums(self) -> list[float]:
        sums = [float(total) for total in self._sums]
        for total in self._sums:
            total.set(0)
        return sums


Batches = FedBatches | ResidentBatches


def open_batches(context: Context, dataset: Dataset, is_resident: bool, uploads: Uploads) -> Batches:
    mapped_bytes = sum(_stored(array).nbytes for array in dataset._arrays if _is_mapped(array))
    if is_resident and mapped_bytes <= MAX_RESIDENT_MAPPED_BYTES:
        try:
            return ResidentBatches(context, dataset, uploads)
        except MemoryError:
            pass
    return FedBatches(context, dataset)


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

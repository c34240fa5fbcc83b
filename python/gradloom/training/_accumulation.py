"""Adding up the gradients of a logical batch over its pieces, and over the ranks in a few large messages."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from .._frontend import Context, Graph, Tensor
from .._ops.shapes import concat
from ..optim import Optimizer
from ._world import World

# 16 MB: large enough to hide a message's latency, and small enough to stage on the host.
BUCKET_ELEMENTS = 1 << 22


class Accumulation:
    """The running statistics are averaged across ranks, so that all keep one model."""

    def __init__(
        self, context: Context, world: World, optimizer: Optimizer, params: list[Tensor], statistics: list[Tensor]
    ) -> None:
        self._world, self._optimizer, self._params, self._statistics = world, optimizer, params, statistics
        self._gradients = context.graph(*params)
        self._gradients.zero_grad()
        copies = {leaf: context.state(leaf.numpy()) for leaf in statistics}
        self._keep = context.graph().assign({copy: leaf for leaf, copy in copies.items()})
        self._undo = context.graph().assign(copies)
        if world.size > 1:
            self._plan_buckets(context)

    def _plan_buckets(self, context: Context) -> None:
        world, self._share, self._last_share = self._world, context.state(np.float32(0)), 0.0
        values = {param.grad: param.grad for param in self._params}
        values |= {statistic: statistic.astype("float32") * self._share for statistic in self._statistics}
        packing, unpacking = {}, {}
        for group in _grouped(list(values)):
            bucket, start = context.state(np.zeros(sum(leaf.size for leaf in group), np.float32)), 0
            packing[bucket] = concat([values[leaf] for leaf in group], axis=None)
            for leaf in group:
                unpacking[leaf] = bucket[start : start + leaf.size].reshape(leaf.shape).astype(leaf.dtype)
                start += leaf.size
        self._buckets = list(packing)
        self._pack, self._unpack = context.graph().assign(packing), context.graph().assign(unpacking)
        self._sum: Callable[[Tensor], object] = lambda bucket: bucket.set(world.sum_in_place(bucket.numpy()))
        if context.backend.startswith("cuda"):
            self._sum = context._device.all_reduce(world.rank, world.size, world.broadcast)

    def serves(self, params: list[Tensor], statistics: list[Tensor]) -> bool:
        return {*params, *statistics} == {*self._params, *self._statistics}

    def begin(self) -> None:
        if self._statistics:
            self._keep.compute()

    def undo(self) -> None:
        """A batch that fails leaves no trace of the pieces that ran."""
        self._gradients.zero_grad()
        self._undo.compute()

    def step(self, share: float) -> None:
        """`share` is the fraction of the logical batch that this rank ran."""
        if self._world.size > 1:
            if share != self._last_share:
                self._share.set(share)
                self._last_share = share
            self._pack.compute()
            for bucket in self._buckets:
                self._sum(bucket)
            self._unpack.compute()
        if self._params:
            self._update.compute()

    @functools.cached_property
    def _update(self) -> Graph:
        return self._optimizer.step_graph(self._params)


def _grouped(leaves: list[Tensor]) -> list[list[Tensor]]:
    groups: list[list[Tensor]] = []
    room = 0
    for leaf in leaves:
        if not groups or leaf.size > room:
            groups.append([])
            room = BUCKET_ELEMENTS
        groups[-1].append(leaf)
        room -= leaf.size
    return groups

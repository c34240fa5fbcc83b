"""Summing tensors across ranks, a few large messages at a time."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .._frontend import Context, Tensor
from .._ops.shapes import concat
from ._world import World

# 16 MB: large enough to hide a message's latency, and small enough to stage on the host.
BUCKET_ELEMENTS = 1 << 22


class Buckets:
    """Sums the gradients across ranks, and averages the running statistics so that all ranks keep one model."""

    def __init__(self, context: Context, world: World, gradients: list[Tensor], statistics: list[Tensor]) -> None:
        self._world = world
        self._share = context.state(np.float32(0))
        self._last_share = 0.0
        values = {gradient: gradient for gradient in gradients}
        values |= {statistic: statistic.astype("float32") * self._share for statistic in statistics}
        packing, unpacking = {}, {}
        for group in _grouped(list(values)):
            bucket = context.state(np.zeros(sum(leaf.size for leaf in group), np.float32))
            packing[bucket] = concat([values[leaf] for leaf in group], axis=None)
            start = 0
            for leaf in group:
                unpacking[leaf] = bucket[start : start + leaf.size].reshape(leaf.shape).astype(leaf.dtype)
                start += leaf.size
        self._buckets = list(packing)
        self._pack = context.graph().assign(packing)
        self._unpack = context.graph().assign(unpacking)
        self._sum: Callable[[Tensor], object] = self._sum_on_host
        if context.backend.startswith("cuda"):
            self._sum = context._device.all_reduce_group(world.rank, world.size, world.broadcast).sum

    def reduce(self, share: float) -> None:
        """`share` is the fraction of the logical batch that this rank ran."""
        if share != self._last_share:
            self._share.set(share)
            self._last_share = share
        self._pack.compute()
        for bucket in self._buckets:
            self._sum(bucket)
        self._unpack.compute()

    def _sum_on_host(self, bucket: Tensor) -> None:
        bucket.set(self._world.sum_in_place(bucket.numpy()))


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

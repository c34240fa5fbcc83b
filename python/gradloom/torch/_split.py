"""Parts a graph with gradients into a forward and a backward one, between which PyTorch runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .. import _core, _ops as ops
from .._core import Tensor as Node
from .._frontend import Tensor
from ._cut import worth_saving

_ON_IMAGES = frozenset({"conv", "conv_input_grad", "max_pool", "avg_pool"})
_KEEP_THE_ORDER = frozenset({*_core.elementwise_names(), "cast", "slice", "assemble"})
_CHANNELS_LAST, _FILTER_ORDER = (0, 2, 3, 1), (2, 3, 1, 0)
_LARGE_FILTER = 1 << 16


class Split(NamedTuple):
    outputs: list[Tensor]
    saved: dict[Tensor, Tensor]  # Leaves for the forward graph to write, and their values.
    gradients: list[Tensor]  # They read those leaves.


def nodes_of(tensors: Sequence[Tensor]) -> list[Node]:
    return _core.topological_order([tensor._handle for tensor in tensors])


def _memory_orders(nodes: Sequence[Node]) -> dict[int, tuple[int, ...]]:
    """How the compiler is likely to lay out each value, outermost axis first. A wrong guess costs a copy."""
    orders: dict[int, tuple[int, ...]] = {}
    for node in nodes:
        order = tuple(range(len(node.shape)))
        if node.op in _ON_IMAGES:
            order = _CHANNELS_LAST
        elif node.op == "permute":
            order = tuple(map(node.attrs["axes"].index, orders[node.inputs[0].id]))
        elif node.op in _KEEP_THE_ORDER:
            is_part = node.op in ("slice", "assemble")
            spanning = [orders[x.id] for x in node.inputs if (is_part or x.shape == node.shape) and x.op != "broadcast"]
            order = _CHANNELS_LAST if _CHANNELS_LAST in spanning else next(iter(spanning), order)
        orders[node.id] = order
    return orders


def split(outputs: Sequence[Tensor], incoming: Sequence[Tensor], gradients: Sequence[Tensor]) -> Split:
    """`gradients` are computed from the leaves `incoming`, and from whatever `outputs` are computed from."""
    context = outputs[0].context
    # With repeats merged, the cut sees which values both passes compute.
    plain = context.graph(*outputs, *gradients)._handle.simplified_outputs()
    ends, late = plain[len(outputs) :], {leaf._handle.id for leaf in incoming}
    early, needed = [], list(ends)
    for node in _core.topological_order(ends):
        if node.id in late or any(operand.id in late for operand in node.inputs):
            late.add(node.id)
            needed += node.inputs
        else:
            early.append(node)
    orders, saved, restored = _memory_orders(early), {}, []
    for node in worth_saving(early, [node for node in needed if node.id not in late]):
        value = ops.permute_dims(context._wrap(node), orders[node.id])
        saved[leaf := context.input(value.shape, value.dtype)] = value
        restored.append((node, ops.permute_dims(leaf, np.argsort(orders[node.id]))._handle))

    ends = context.graph(*map(context._wrap, ends))._handle.substituted_outputs(restored)
    return Split(list(map(context._wrap, plain[: len(outputs)])), saved, list(map(context._wrap, ends)))


def arrange_filters(
    candidates: Sequence[Tensor], groups: Sequence[list[Tensor]]
) -> tuple[dict[Tensor, Tensor], list[list[Tensor]]]:
    """Leaves for copies of large filters in the convolutions' own order, and the groups rewritten to read them.

    Each pass would otherwise make its own copy of a filter that lies in PyTorch's order.
    """
    tensors = [tensor for group in groups for tensor in group]
    context, copies, pairs = tensors[0].context, {}, []
    filters = {node.inputs[1].id for node in nodes_of(tensors) if node.op in ("conv", "conv_input_grad")}
    for weight in candidates:
        if weight._handle.id in filters and weight.size >= _LARGE_FILTER:
            value = ops.permute_dims(weight, _FILTER_ORDER)
            copies[leaf := context.input(value.shape, value.dtype)] = value
            pairs.append((weight._handle, ops.permute_dims(leaf, np.argsort(_FILTER_ORDER))._handle))
    rewritten = map(context._wrap, context.graph(*tensors)._handle.substituted_outputs(pairs))
    return copies, [[next(rewritten) for _ in group] for group in groups]

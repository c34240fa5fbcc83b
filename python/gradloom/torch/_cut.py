"""The cheapest choice between saving values for the backward pass and computing them again, as a minimum cut."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

from .._core import Tensor as Node

# Costs are in multiply-adds of a matrix product.
_PER_SAVED_BYTE, _PER_SAVED_TENSOR = 6, 4096
_PER_ELEMENT, _PER_FUNCTION_VALUE, _PER_KERNEL_ELEMENT = 2, 12, 16

VIEWS = frozenset({"reshape", "permute", "broadcast", "slice"})
_ARITHMETIC = frozenset(
    """negative abs relu add subtract multiply chain maximum minimum equal not_equal less less_equal greater
    greater_equal logical_not logical_and logical_or where cast""".split()  # noqa: SIM905
)
_FUNCTIONS = frozenset({"divide", "exp", "log", "sqrt", "rsqrt", "tanh", "erf", "sigmoid"})

_SOURCE, _SINK = -1, -2


def _cost_to_compute(node: Node) -> float:
    op, size = node.op, math.prod(node.shape)
    if op in ("random", "attention", "conv_input_grad"):
        return math.inf
    if op in VIEWS or not node.inputs:
        return 0
    if op in ("matmul", "conv"):
        weights = node.inputs[1].shape
        return size * (_PER_ELEMENT + (weights[-2] if op == "matmul" else math.prod(weights[1:])))
    if op in _ARITHMETIC or op in _FUNCTIONS:
        return size * (_PER_ELEMENT if op in _ARITHMETIC else _PER_FUNCTION_VALUE)
    return _PER_KERNEL_ELEMENT * (size if op == "gather" else max(size, math.prod(node.inputs[0].shape)))


def _cost_to_save(node: Node) -> float:
    if node.op in VIEWS or not node.inputs:
        return math.inf
    return _PER_SAVED_TENSOR + _PER_SAVED_BYTE * math.prod(node.shape) * node.dtype.itemsize


def worth_saving(nodes: Sequence[Node], needed: Iterable[Node]) -> list[Node]:
    """`nodes` are the `needed` ones and all that they are computed from.

    Each has two vertices. The source reaches the first if the value is needed, and the second if it is computed again.
    """
    capacity: defaultdict[int, dict[int, float]] = defaultdict(dict)

    def join(start: int, end: int, amount: float) -> None:
        capacity[start][end], capacity[end][start] = amount, 0

    for node in needed:
        join(_SOURCE, 2 * node.id, math.inf)
    for node in nodes:
        join(2 * node.id, 2 * node.id + 1, _cost_to_save(node))
        join(2 * node.id + 1, _SINK, _cost_to_compute(node))
        for operand in node.inputs:  # An op's further outputs cannot be had from its saved first one.
            join(2 * node.id + 1, 2 * operand.id + (node.op == "output"), math.inf)
    while _SINK in (parents := _search(capacity)):
        for last in capacity[_SINK].keys() & parents.keys():
            _push(capacity, parents, last)
    return [node for node in nodes if 2 * node.id in parents and 2 * node.id + 1 not in parents]


def _search(capacity: dict[int, dict[int, float]]) -> dict[int, int]:
    """Each vertex that can take more flow from the source, and the one before it on a shortest path."""
    parents, queue = {_SOURCE: _SOURCE}, deque([_SOURCE])
    while queue:
        if (vertex := queue.popleft()) != _SINK:
            for other, amount in capacity[vertex].items():
                if amount > 0 and other not in parents:
                    parents[other] = vertex
                    queue.append(other)
    return parents


def _push(capacity: dict[int, dict[int, float]], parents: dict[int, int], vertex: int) -> None:
    path, amount = [(vertex, _SINK)], capacity[vertex][_SINK]
    while amount and vertex != _SOURCE:
        path.append((parents[vertex], vertex))
        vertex, amount = parents[vertex], min(amount, capacity[parents[vertex]][vertex])
    for start, end in path:
        capacity[start][end] -= amount
        capacity[end][start] += amount

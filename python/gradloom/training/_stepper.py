"""One optimizer step per logical batch, and the graphs that it takes."""

from __future__ import annotations

import enum
from collections import Counter

import numpy as np

from .._arrays import Array
from .._frontend import Graph, Tensor
from ..optim import Optimizer
from ._buckets import Buckets
from ._sweep import Sweep


class _Role(enum.Enum):
    WHOLE = enum.auto()  # The only piece of its batch: its gradients go straight into the optimizer.
    ACCUMULATE = enum.auto()
    LAST = enum.auto()  # Accumulates, then steps.


class Stepper:
    """`leaves` are the model's parameters and state by name, and `params` those of them that are trained."""

    def __init__(self, sweep: Sweep, optimizer: Optimizer, debug: bool) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"fit: expected an optimizer from gradloom.optim, not {optimizer!r}")
        self._sweep, self._optimizer, self._debug = sweep, optimizer, debug
        context, world = sweep.setup.context, sweep.setup.world
        # One over the logical batch's weight, so that the gradients of its pieces add up to that of its mean loss.
        self._scale = context.state(np.float32(0))
        self._weight = 0
        self._graphs: dict[tuple[int, _Role], Graph] = {}

        nodes = sweep.forward(sweep.usual_piece)[0].nodes
        not_the_models = {*sweep.batches.own_state, *_inputs_of(nodes, "random", 0)}
        self.leaves = _named([n for n in nodes if n._handle.op in ("param", "state") and n not in not_the_models])
        backward = self._graph(sweep.usual_piece, _Role.ACCUMULATE)
        trained = set(backward.parameters)
        self.params = {name: leaf for name, leaf in self.leaves.items() if leaf in trained}
        backward.zero_grad()
        self._buckets = None
        if world.size > 1:
            gradients = [param.grad for param in self.params.values()]
            self._buckets = Buckets(context, world, gradients, _inputs_of(nodes, "update_state", 1))
            self._update = optimizer.step_graph(self.params.values())

    def step(self) -> None:
        rows, pieces = self._sweep.next_batch()
        weight = max(self._sweep.objective.weigh(rows)[0], 1)
        if weight != self._weight:
            self._scale.set(1 / weight)
            self._weight = weight
        last = _Role.ACCUMULATE if self._buckets else _Role.LAST if len(pieces) > 1 else _Role.WHOLE
        for piece in pieces:
            graph = self._graph(len(piece), last if piece is pieces[-1] else _Role.ACCUMULATE)
            (self._run_watched if self._debug else self._sweep.run)(graph, piece)
        if self._buckets:
            self._buckets.reduce(sum(map(len, pieces)) / len(rows))
            self._update.compute()

    def _graph(self, count: int, role: _Role) -> Graph:
        if (count, role) not in self._graphs:
            forward, loss = self._sweep.forward(count)
            graph = forward.backward(loss * self._scale, accumulate=role is not _Role.WHOLE)
            self._graphs[count, role] = graph if role is _Role.ACCUMULATE else graph.optimize(self._optimizer)
        return self._graphs[count, role]

    def _run_watched(self, graph: Graph, rows: Array) -> None:
        culprit = graph.find_nan(self._sweep.batches.feeds(rows))
        if culprit is None:
            return self._sweep.run(graph, rows)
        # A NaN that `where` discards does no harm, so it has to reach the loss, a parameter or a gradient.
        loss = self._sweep.forward(len(rows))[1].numpy()
        self._sweep.run(graph, rows)
        results = [leaf for param in self.params.values() for leaf in (param, param.grad)]
        if np.isnan(loss) or any(np.isnan(leaf.numpy()).any() for leaf in results):
            sources = " and ".join(map(str, culprit._handle.inputs))
            origin = f", the result of {culprit._handle.op} on {sources}" if sources else f" ({culprit._handle.op})"
            raise FloatingPointError(f"the first NaN is in {culprit._handle}{origin}")


def _inputs_of(nodes: list[Tensor], op: str, index: int) -> list[Tensor]:
    found = (node.context._wrap(node._handle.inputs[index]) for node in nodes if node._handle.op == op)
    return list(dict.fromkeys(found))


def _named(leaves: list[Tensor]) -> dict[str, Tensor]:
    """A leaf without a name of its own is known by its place in the graph."""
    uses = Counter(leaf.name for leaf in leaves)
    return {
        leaf.name if leaf.name and uses[leaf.name] == 1 else f"{leaf.name or ''}#{place}": leaf
        for place, leaf in enumerate(leaves)
    }

"""Running one logical batch, to measure it or to take an optimizer step, and the graphs that this needs."""

from __future__ import annotations

import functools
from collections import defaultdict

import numpy as np

from .._arrays import Array
from .._frontend import Graph, Tensor
from .._ops.shapes import stack
from .._traces import Traces, Watch
from ..nn import Module
from ..optim import Optimizer
from ._accumulation import Accumulation
from ._batches import Batches
from ._losses import ancestors, nonzero
from ._objective import Loss, Model, Objective, add
from ._reports import Metrics, Sums, added, metrics_of

# A run needs up to four sizes of physical batch. The rest is room for what callbacks switch back and forth.
MAX_TRACES = 8


class Trace:
    """The graphs for physical batches of one size. `leaves` are the parameters and state that the loss reads."""

    def __init__(self, stepper: Stepper, count: int, is_split: bool, watch: Watch) -> None:
        batches, self._optimizer, self._is_split, self.watch = stepper.batches, stepper.optimizer, is_split, watch
        self._memory_budget = stepper.memory_budget
        context, start = batches.context, batches.context.zeros(())
        self.inputs = batches.tensors(count)
        self.loss, self.shares, sums = stepper.objective.measure(self.inputs, is_split, watch)
        self.forward = batches.graph(count, sums)
        nodes = ancestors(self.loss)
        others = {*batches.own_state, *(context._wrap(node.inputs[0]) for node in nodes if node.op == "random")}
        leaves = (context._wrap(node) for node in nodes if node.op in ("param", "state"))
        self.leaves = [leaf for leaf in leaves if leaf not in others]
        self.statistics = [context._wrap(node.inputs[1]) for node in nodes if node.op == "update_state"]
        watch.note_parameters(nodes, start._handle, trains=True)
        # Each mean is scaled by one over its weight in the logical batch, so that the pieces' gradients add up.
        self.minimized = add(
            share.total * (stepper.scales[index] if is_split or share.weight_per_sample else 1 / nonzero(share.weight))
            for index, share in enumerate(self.shares)
        )
        weights = [share.weight for share in self.shares if is_split and not share.weight_per_sample]
        self.weights = context.graph(stack(weights)) if weights else None

    @functools.cached_property
    def trained(self) -> list[Tensor]:
        """Empty if the whole model has been frozen."""
        return self.backward.parameters if any(leaf.requires_grad for leaf in self.leaves) else []

    @functools.cached_property
    def backward(self) -> Graph:
        return self.forward.backward(self.minimized, accumulate=self._is_split, memory_budget=self._memory_budget)

    @functools.cached_property
    def update(self) -> Graph:
        assert self._optimizer
        return self.backward.optimize(self._optimizer)


class Stepper:
    """Without an optimizer it only measures. `totals` are the sums of all ranks as of the last `exchange`."""

    def __init__(
        self,
        batches: Batches,
        model: Model,
        loss: Loss | None,
        optimizer: Optimizer | None = None,
        debug: bool = False,
        memory_budget: int | None = None,
    ) -> None:
        self.memory_budget = memory_budget
        self.batches, self.model, self.optimizer, self._debug = batches, model, optimizer, debug
        self.objective = Objective(batches.context, model, loss, batches.dataset, optimizer is not None)
        self.totals: Sums = []
        self._world = batches.world
        # A module is told its mode. Those that a plain function calls show only while it is traced.
        hides_modules = optimizer is None and not isinstance(model, Module)
        watch = functools.partial(Watch, evaluates_modules=hides_modules, follows_variables=True)
        self._traces: Traces[Trace] = Traces([model, loss, batches.dataset._transform], MAX_TRACES, watch)
        self.scales: defaultdict[int, Tensor] = defaultdict(lambda: batches.context.state(np.float32(0)))
        self._accumulation: Accumulation | None = None
        self._kept: Accumulation | None = None  # It outlasts a last batch of one piece.
        self._prepared_size = self._unread_batches = 0
        self._current = [self._usual_trace()]
        if optimizer is not None:
            self._current[0].backward  # noqa: B018  Refuses a model with nothing to train.

    def run(self, rows: Array, step: int) -> None:
        if len(rows) != self._prepared_size:
            self._prepare(len(rows))
        self._unread_batches += 1
        if self.optimizer and self._current[0].weights:
            self._weigh(rows)
        if accumulation := self._accumulation:
            accumulation.begin()
        try:
            for trace, graph, part in self._pieces:
                if self._debug:
                    self._run_checked(trace, graph, rows[part], step)
                else:
                    self.batches.run(graph, trace.inputs, rows[part])
        except BaseException:
            if accumulation:
                accumulation.undo()
            raise
        if accumulation and not self._is_fused:
            accumulation.step(sum(len(trace.inputs[0]) for trace, _, _ in self._pieces) / len(rows))

    def follow_changes(self) -> None:
        """To be called after the user's code has run, which may have changed the model."""
        if not all(trace.watch.holds() for trace in set(self._current)):
            self._prepared_size = 0

    def current_trace(self) -> Trace:
        """Traces only if the model has changed, as a trace may use up the user's random numbers."""
        return self._current[0] if self._current[0].watch.is_current() else self._usual_trace()

    @property
    def is_exchange_due(self) -> bool:
        return self.batches.is_done or self._unread_batches >= self.batches.steps_per_read

    def exchange(self, flags: Sums) -> Sums:
        """Brings `totals` up to date, and tells for each flag how many ranks have it set."""
        summed = self._world.reduce(flags + self.batches.take_sums(), added)
        self.totals, self._unread_batches = added(self.totals, summed[len(flags) :]), 0
        return summed[: len(flags)]

    def rewind(self) -> None:
        self.batches.position, self.totals = 0, []

    def metrics(self) -> Metrics:
        return metrics_of(self.totals, self.objective.has_accuracy)

    def _prepare(self, size: int) -> None:
        """Chooses each piece's graph. All that stays the same from batch to batch is done here."""
        parts = self.batches.pieces(size)
        is_split = self._world.size > 1 or len(parts) > 1
        # A last batch of one piece would hold its gradients in the arena, and could exceed a budget that others met.
        is_split |= self.memory_budget is not None and self.batches.piece_size < self._usual_size
        traces = [self._trace(part.stop - part.start, is_split) for part in parts]
        graphs = [trace.backward if self.optimizer and trace.trained else trace.forward for trace in traces]
        self._pieces = list(zip(traces, graphs, parts, strict=True))
        self._current = traces = traces or [self._usual_trace()]
        self._prepared_size = 0 if any(trace.watch.is_volatile for trace in traces) else size
        self.objective.batch_size.set(size)
        if self.optimizer is None:
            return
        for index, share in enumerate(traces[0].shares):
            if share.weight_per_sample:
                self.scales[index].set(1 / (share.weight_per_sample * size))
        params = list(dict.fromkeys(param for trace in traces for param in trace.trained))
        statistics = list(dict.fromkeys(statistic for trace in traces for statistic in trace.statistics))
        if is_split and not (self._kept and self._kept.serves(params, statistics)):
            self._kept = Accumulation(self.batches.context, self._world, self.optimizer, params, statistics)
        self._accumulation = self._kept if is_split else None
        # The last piece's graph takes the step too, if it has all the gradients.
        self._is_fused = self._world.size == 1 and len(traces[-1].trained) == len(params)
        if self._is_fused and params:
            self._pieces[-1] = traces[-1], traces[-1].update, parts[-1]

    @property
    def _usual_size(self) -> int:
        return min(self.batches.size, len(self.batches.dataset))

    def _usual_trace(self) -> Trace:
        """Even a rank that gets no samples has to know the model."""
        size = self._usual_size
        count = min(self.batches.piece_size, -(-size // self._world.size))
        return self._trace(count, self._world.size > 1 or count < size)

    def _trace(self, count: int, is_split: bool) -> Trace:
        try:
            return self._traces.get((count, is_split), functools.partial(Trace, self, count, is_split))
        except ValueError as error:
            batches = self.batches
            if any(len(trace.inputs[0]) > count for trace in self._traces.values()):
                sizes = f"batch_size={batches.size}" + f", physical_batch_size={batches.piece_size}" * is_split
                raise ValueError(
                    f"{len(batches.dataset)} samples with {sizes} leave a last batch of {count}, which the model "
                    f"cannot take; choose another batch size, or leave out a sample ({error})"
                ) from error
            raise

    def _weigh(self, rows: Array) -> None:
        """Weights that depend on the data are added up before any gradient is."""
        found: Sums = []
        for index, (trace, _, part) in enumerate(self._pieces):
            if trace.weights:
                found = added(found, self.batches.preview(trace.weights, trace.inputs, rows[part], index))
        indices = [index for index, share in enumerate(self._current[0].shares) if not share.weight_per_sample]
        for index, weight in zip(indices, self._world.reduce(found, added), strict=False):
            self.scales[index].set(1 / (weight or 1))

    def _run_checked(self, trace: Trace, graph: Graph, rows: Array, step: int) -> None:
        culprit = graph.find_nan(self.batches.feeds(trace.inputs, rows))
        loss = trace.minimized.numpy() if culprit is not None else 0
        self.batches.run(graph, trace.inputs, rows)
        # A NaN that `where` discards does no harm, so it has to reach the loss, a parameter or a gradient.
        results = (tensor.numpy() for param in trace.trained for tensor in (param, param.grad))
        if culprit is not None and (np.isnan(loss) or any(np.isnan(result).any() for result in results)):
            sources = " and ".join(map(str, culprit._handle.inputs))
            origin = f", the result of {culprit._handle.op} on {sources}" if sources else f" ({culprit._handle.op})"
            raise FloatingPointError(
                f"training stopped at step {step}: the first NaN is in {culprit._handle}{origin}{self.batches.flaw()}"
            )

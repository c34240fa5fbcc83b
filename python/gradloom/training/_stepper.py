"""Running one logical batch, to measure it or to take an optimizer step, and the graphs that this needs."""

from __future__ import annotations

import functools

import numpy as np

from .._arrays import Array
from .._frontend import Graph, Tensor
from .._ops.shapes import stack
from .._traces import Traces, Watch
from ..nn import Module
from ..optim import Optimizer
from ._batches import Batch, Batches
from ._buckets import Buckets
from ._losses import ancestors, nonzero
from ._objective import Loss, Model, Objective, add
from ._reports import Metrics, Sums, added, metrics_of

# A run needs up to four sizes of physical batch. The rest is room for what callbacks switch back and forth.
MAX_TRACES = 8


class Trace:
    """The graphs for physical batches of one size. `leaves` are the parameters and state that the loss reads."""

    def __init__(self, stepper: Stepper, count: int, is_split: bool, watch: Watch) -> None:
        batches, self._optimizer, self._is_split = stepper.batches, stepper.optimizer, is_split
        context, start = batches.context, batches.context.zeros(())
        self.inputs = batches.tensors(count)
        self.loss, self.shares, sums = stepper.objective.measure(self.inputs, is_split, watch)
        self.modules: list[Module] = list(watch.modules.values())
        self.forward = batches.graph(count, sums)
        nodes = ancestors(self.loss)
        others = {*batches.own_state, *(context._wrap(node.inputs[0]) for node in nodes if node.op == "random")}
        leaves = (context._wrap(node) for node in nodes if node.op in ("param", "state"))
        self.leaves = [leaf for leaf in leaves if leaf not in others]
        self.statistics = [context._wrap(node.inputs[1]) for node in nodes if node.op == "update_state"]
        watch.note_parameters(nodes, start._handle)
        # Each mean is scaled by one over its weight in the logical batch, so that the pieces' gradients add up.
        self.minimized = add(
            share.total * (stepper.scale(index) if is_split or share.weight_per_sample else 1 / nonzero(share.weight))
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
        return self.forward.backward(self.minimized, accumulate=self._is_split)

    @functools.cached_property
    def update(self) -> Graph:
        assert self._optimizer
        return self.backward.optimize(self._optimizer)


class Stepper:
    """Without an optimizer it only measures. `totals` are the sums of all ranks as of the last `exchange`."""

    def __init__(
        self, batches: Batches, model: Model, loss: Loss | None, optimizer: Optimizer | None = None, debug: bool = False
    ) -> None:
        self.batches, self.model, self.optimizer, self._debug = batches, model, optimizer, debug
        self.objective = Objective(batches.context, model, loss, batches.dataset, optimizer is not None)
        self.totals: Sums = []
        self._world = batches.world
        # A module is told its mode. Those that a plain function calls show only while it is traced.
        hides_modules = optimizer is None and not isinstance(model, Module)
        self._traces: Traces[Trace] = Traces([model, loss, batches.dataset._transform], MAX_TRACES, hides_modules)
        self._scales: list[Tensor] = []
        self._written: dict[Tensor, float] = {}
        self._accumulation: _Accumulation | None = None
        self._unread_batches = 0
        usual = self.usual_trace()
        if optimizer is not None:
            usual.backward  # noqa: B018  Refuses a model with nothing to train.

    def usual_trace(self) -> Trace:
        """Even a rank that gets no samples has to know the model."""
        size = min(self.batches.size, len(self.batches.dataset))
        count = min(self.batches.piece_size, -(-size // self._world.size))
        return self._trace(count, self._world.size > 1 or count < size)

    def scale(self, index: int) -> Tensor:
        self._scales += [self.batches.context.state(np.float32(0)) for _ in range(index + 1 - len(self._scales))]
        return self._scales[index]

    def run(self, batch: Batch, step: int) -> None:
        is_split = self._world.size > 1 or len(batch.pieces) > 1
        pieces = [(self._trace(len(rows), is_split), rows) for rows in batch.pieces]
        self._unread_batches += 1
        if is_split:
            self._write(self.objective.batch_size, len(batch.rows))
        if self.optimizer is None:
            for trace, rows in pieces:
                self.batches.run(trace.forward, trace.inputs, rows)
            return
        traces = [trace for trace, _ in pieces] or [self.usual_trace()]
        self._weigh(traces[0], pieces, len(batch.rows))
        if not is_split:
            return self._train(*pieces[0], step, is_last=True)
        if self._accumulation is None or not self._accumulation.serves(traces):
            self._accumulation = _Accumulation(self.batches, self.optimizer, traces)
        with self._accumulation as accumulation:
            # The last piece's graph takes the step too, if it has all the gradients.
            is_fused = self._world.size == 1 and len(traces[-1].trained) == len(accumulation.params)
            for index, (trace, rows) in enumerate(pieces, 1):
                self._train(trace, rows, step, is_last=is_fused and index == len(pieces))
            if not is_fused:
                accumulation.step(sum(map(len, batch.pieces)) / len(batch.rows))

    @property
    def is_exchange_due(self) -> bool:
        return self.batches.is_done or self._unread_batches >= self.batches.steps_per_read

    def exchange(self, *flags: bool) -> list[bool]:
        """Brings `totals` up to date, and tells for each flag whether any rank has it set."""
        summed = self._world.reduce([*flags, *self.batches.take_sums()], added)
        self.totals, self._unread_batches = added(self.totals, summed[len(flags) :]), 0
        return [count > 0 for count in summed[: len(flags)]]

    def rewind(self) -> None:
        self.batches.position, self.totals = 0, []

    def metrics(self) -> Metrics:
        return metrics_of(self.totals, self.objective.has_accuracy)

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

    def _write(self, state: Tensor, value: float) -> None:
        if self._written.get(state) != value:
            state.set(value)
            self._written[state] = value

    def _weigh(self, first: Trace, pieces: list[tuple[Trace, Array]], size: int) -> None:
        """Sets the scales. Weights that depend on the data are added up before any gradient is."""
        found: Sums = []
        for index, (trace, rows) in enumerate(pieces):
            if trace.weights:
                ahead = index * self.batches.piece_size
                found = added(found, self.batches.preview(trace.weights, trace.inputs, rows, ahead))
        weights = iter(self._world.reduce(found, added) if first.weights else ())
        for index, share in enumerate(first.shares):
            weight = share.weight_per_sample * size if share.weight_per_sample else next(weights, 0)
            self._write(self.scale(index), 1 / (weight or 1))

    def _train(self, trace: Trace, rows: Array, step: int, is_last: bool) -> None:
        graph = trace.forward if not trace.trained else trace.update if is_last else trace.backward
        culprit = graph.find_nan(self.batches.feeds(trace.inputs, rows)) if self._debug else None
        if culprit is None:
            return self.batches.run(graph, trace.inputs, rows)
        # A NaN that `where` discards does no harm, so it has to reach the loss, a parameter or a gradient.
        loss = trace.minimized.numpy()
        self.batches.run(graph, trace.inputs, rows)
        if np.isnan(loss) or any(np.isnan((p if is_last else p.grad).numpy()).any() for p in trace.trained):
            sources = " and ".join(map(str, culprit._handle.inputs))
            origin = f", the result of {culprit._handle.op} on {sources}" if sources else f" ({culprit._handle.op})"
            raise FloatingPointError(
                f"training stopped at step {step}: the first NaN is in {culprit._handle}{origin}{self.batches.flaw()}"
            )


class _Accumulation:
    """Adds up the gradients of a batch's pieces. A batch that fails inside `with` leaves no trace of those that ran."""

    def __init__(self, batches: Batches, optimizer: Optimizer, traces: list[Trace]) -> None:
        context, self._optimizer, self._traces = batches.context, optimizer, set(traces)
        self.params, self._statistics = self._leaves(traces)
        self._gradients = context.graph(*self.params)
        self._gradients.zero_grad()
        kept = [*self._statistics, context._wrap(context._handle.random_state())]
        copies = {leaf: context.state(leaf.numpy()) for leaf in kept}
        self._keep = context.graph().assign({copy: leaf for leaf, copy in copies.items()})
        self._undo = context.graph().assign(copies)
        gradients = [param.grad for param in self.params]
        self._buckets = (
            Buckets(context, batches.world, gradients, [*self._statistics]) if batches.world.size > 1 else None
        )

    def serves(self, traces: list[Trace]) -> bool:
        is_known, self._traces = self._traces == set(traces), set(traces)
        return is_known or self._leaves(traces) == (self.params, self._statistics)

    def step(self, share: float) -> None:
        if self._buckets:
            self._buckets.reduce(share)
        if self.params:
            self._update.compute()

    def __enter__(self) -> _Accumulation:
        self._keep.compute()
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind is not None:
            self._gradients.zero_grad()
            self._undo.compute()

    @functools.cached_property
    def _update(self) -> Graph:
        return self._optimizer.step_graph(self.params)

    @staticmethod
    def _leaves(traces: list[Trace]) -> tuple[dict[Tensor, None], dict[Tensor, None]]:
        params = dict.fromkeys(param for trace in traces for param in trace.trained)
        return params, dict.fromkeys(statistic for trace in traces for statistic in trace.statistics)

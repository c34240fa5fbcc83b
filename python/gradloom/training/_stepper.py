"""Running one logical batch, to measure it or to take an optimizer step, and the graphs that this needs."""

from __future__ import annotations

import functools
import warnings
from collections import defaultdict

import numpy as np

from .._frontend import Graph, Tensor
from .._ops.shapes import stack
from .._traces import Traces, Watch
from ..nn import Module
from ..optim import Optimizer
from ._accumulation import Accumulation
from ._batches import Batches
from ._losses import ancestors, nonzero
from ._metrics import MetricChoice, Tallies
from ._objective import Objective, add
from ._reports import Metrics, Sums, added, metrics_of
from ._sources import Batch, Forms

# A run needs up to four sizes of physical batch. The rest is room for what callbacks switch back and forth.
MAX_TRACES = 8
# The same where batches may differ in shape, and how many shapes suggest that padding was forgotten.
MAX_TRACES_OF_LOADED_DATA, MANY_SHAPES = 128, 32


class Trace:
    """The graphs for physical batches of one shape. `leaves` are the parameters and state that the loss reads."""

    def __init__(self, stepper: Stepper, count: int, forms: Forms, is_split: bool, watch: Watch) -> None:
        batches, self._optimizer, self._is_split, self.watch = stepper.batches, stepper.optimizer, is_split, watch
        self._memory_budget = stepper.memory_budget
        context, start = batches.context, batches.context.zeros(())
        self.inputs, self.forms = batches.tensors(count, forms), forms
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
        metrics: MetricChoice,
        optimizer: Optimizer | None = None,
        debug: bool = False,
        memory_budget: int | None = None,
    ) -> None:
        self.memory_budget = memory_budget
        source, model = batches.source, batches.source.options.model
        self.batches, self.source, self.model, self.optimizer, self._debug = batches, source, model, optimizer, debug
        self.tallies = Tallies(metrics)
        self.objective = Objective(batches.context, source, self.tallies, optimizer is not None)
        self.totals: Sums = []
        self._world = batches.world
        # A module is told its mode. Those that a plain function calls show only while it is traced.
        hides_modules = optimizer is None and not isinstance(model, Module)

        def watch() -> Watch:
            source.loader.wait()  # What a loader draws from a global generator would seem to be the model's.
            return Watch(evaluates_modules=hides_modules, follows_variables=True)

        functions = [model, source.options.loss, source.transform, *self.tallies.functions]
        limit = MAX_TRACES if source.is_fixed else MAX_TRACES_OF_LOADED_DATA
        self._traces: Traces[Trace] = Traces(functions, limit, watch)
        self._forms_seen: set[Forms] = set()
        self.scales: defaultdict[int, Tensor] = defaultdict(lambda: batches.context.state(np.float32(0)))
        self._accumulation: Accumulation | None = None
        self._kept: Accumulation | None = None  # It outlasts a last batch of one piece.
        self._prepared: object = None  # The sizes and forms of the batch that `_pieces` are for.
        self._unread_batches = 0
        self._current = [self._usual_trace()]
        if optimizer is not None:
            self._current[0].backward  # noqa: B018  Refuses a model with nothing to train.

    def run(self, batch: Batch, step: int) -> None:
        if batch[:3] != self._prepared:
            self._prepare(batch)
        self._unread_batches += 1
        if self.optimizer and self._current[0].weights:
            self._weigh(batch)
        if accumulation := self._accumulation:
            accumulation.begin()
        try:
            for trace, graph, part in self._pieces:
                if self._debug:
                    self._run_checked(trace, graph, batch, part, step)
                else:
                    self.batches.run(graph, trace.inputs, batch, part)
        except BaseException:
            if accumulation:
                accumulation.undo()
            raise
        if accumulation and not self._is_fused:
            accumulation.step(len(batch.own) / batch.size)

    def follow_changes(self) -> None:
        """To be called after the user's code has run, which may have changed the model."""
        if not all(trace.watch.holds() for trace in set(self._current)):
            self._prepared = None

    def current_trace(self) -> Trace:
        """Traces only if the model has changed, as a trace may use up the user's random numbers."""
        return self._current[0] if self._current[0].watch.is_current() else self._usual_trace()

    @property
    def is_exchange_due(self) -> bool:
        return self.source.is_done or self._unread_batches >= self.batches.steps_per_read

    def exchange(self, flags: Sums) -> Sums:
        """Brings `totals` up to date, and tells for each flag how many ranks have it set."""
        summed = self._world.reduce(flags + self.batches.take_sums(), added)
        self.totals, self._unread_batches = added(self.totals, self.tallies.take(summed[len(flags) :])), 0
        return summed[: len(flags)]

    def rewind(self) -> None:
        self.source.rewind()
        self.totals, self.tallies.totals = [], {}

    def metrics(self) -> Metrics:
        return metrics_of(self.totals, self.objective.has_accuracy, self.tallies.values())

    def _prepare(self, batch: Batch) -> None:
        """Chooses each piece's graph. All that stays the same from batch to batch is done here."""
        size, parts = batch.size, self.batches.pieces(batch)
        is_split = self._world.size > 1 or len(parts) > 1
        # A last batch of one piece would hold its gradients in the arena, and could exceed a budget that others met.
        is_split |= self.memory_budget is not None and self.batches.piece_size < self.source.example.size
        traces = [self._trace(part.stop - part.start, batch.forms, is_split) for part in parts]
        graphs = [trace.backward if self.optimizer and trace.trained else trace.forward for trace in traces]
        self._pieces = list(zip(traces, graphs, parts, strict=True))
        self._current = traces = traces or [self._usual_trace()]
        self._prepared = None if any(trace.watch.is_volatile for trace in traces) else batch[:3]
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
        if self.memory_budget is not None:  # Planning takes memory too, so all of it comes before the arena is used.
            for _, graph, _ in self._pieces:
                graph.arena_bytes  # noqa: B018

    def _usual_trace(self) -> Trace:
        """Even a rank that gets no samples has to know the model."""
        example = self.source.example
        count = min(self.batches.piece_size, len(example.own))
        return self._trace(count, example.forms, self._world.size > 1 or count < example.size)

    def _trace(self, count: int, forms: Forms, is_split: bool) -> Trace:
        if len(self._forms_seen) <= MANY_SHAPES and forms not in self._forms_seen:
            self._forms_seen.add(forms)
            if len(self._forms_seen) > MANY_SHAPES:
                message = f"batches have come in over {MANY_SHAPES} shapes, and each needs graphs of its own"
                warnings.warn(f"{message}: gl.data.pad_to_buckets pads them to a few", RuntimeWarning, stacklevel=1)
        try:
            return self._traces.get((count, forms, is_split), functools.partial(Trace, self, count, forms, is_split))
        except ValueError as error:
            if any(len(trace.inputs[0]) > count and trace.forms == forms for trace in self._traces.values()):
                raise ValueError(
                    f"{self.source.describe(is_split)} leave a last batch of {count}, which the model cannot take; "
                    f"choose another batch size, or train with drop_last=True ({error})"
                ) from error
            raise

    def _weigh(self, batch: Batch) -> None:
        """Weights that depend on the data are added up before any gradient is."""
        found: Sums = []
        for trace, _, part in self._pieces:
            if trace.weights:
                found = added(found, self.batches.preview(trace.weights, trace.inputs, batch, part))
        indices = [index for index, share in enumerate(self._current[0].shares) if not share.weight_per_sample]
        for index, weight in zip(indices, self._world.reduce(found, added), strict=False):
            self.scales[index].set(1 / (weight or 1))

    def _run_checked(self, trace: Trace, graph: Graph, batch: Batch, part: slice, step: int) -> None:
        culprit = graph.find_nan(self.batches.feeds(trace.inputs, batch, part))
        loss = trace.minimized.numpy() if culprit is not None else 0
        self.batches.run(graph, trace.inputs, batch, part)
        # A NaN that `where` discards does no harm, so it has to reach the loss, a parameter or a gradient.
        results = (tensor.numpy() for param in trace.trained for tensor in (param, param.grad))
        if culprit is not None and (np.isnan(loss) or any(np.isnan(result).any() for result in results)):
            sources = " and ".join(map(str, culprit._handle.inputs))
            origin = f", the result of {culprit._handle.op} on {sources}" if sources else f" ({culprit._handle.op})"
            raise FloatingPointError(
                f"training stopped at step {step}: the first NaN is in {culprit._handle}{origin}{self.batches.flaw()}"
            )

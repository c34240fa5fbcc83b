"""Measuring a model on a data set."""

from __future__ import annotations

import time

from .._frontend import Context
from ..data import Dataset
from ._objective import Loss, Model
from ._reports import Bar, Callbacks, Metrics, Progress, listeners
from ._sweep import Setup, Sweep
from ._world import world


def evaluate(
    ctx: Context,
    model: Model,
    dataset: Dataset,
    *,
    batch_size: int = 256,
    physical_batch_size: int | None = None,
    loss: Loss | None = None,
    callbacks: Callbacks = (),
    progress: bool | None = None,
    resident: bool | None = None,
    distributed: bool = True,
) -> Metrics:
    """The loss and accuracy over every sample, with the model in evaluation mode. The arguments are those of `fit`."""
    ranks = world(distributed)
    with ranks.failing_together():
        on_step, on_end = listeners(callbacks)
        sweep = Sweep(Setup(ctx, model, loss, batch_size, physical_batch_size, resident, ranks), dataset, False)
        state, began, is_stopping = Progress(sweep.metrics), time.perf_counter(), False
        sweep.start(dataset.indices())
        with Bar(ranks.rank == 0 and progress, "evaluating", 0, sweep.batches_in(len(dataset)), state) as bar:
            while not sweep.is_done and not is_stopping:
                sweep.measure_next_batch()
                if sweep.is_exchange_due:
                    [is_stopping] = sweep.exchange(state._is_stopping)
                state.step += 1
                state.seconds = time.perf_counter() - began
                bar.advance()
                for listener in on_step:
                    listener(state)
                is_stopping |= state._is_stopping and ranks.size == 1
        sweep.exchange()
        for listener in on_end:
            listener(state)
        return sweep.metrics()

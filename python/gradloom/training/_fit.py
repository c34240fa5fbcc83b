"""The training loop."""

from __future__ import annotations

import math
import numbers
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from .._frontend import Context
from ..data import Dataset
from ..optim import Optimizer
from ._checkpoint import check_writable
from ._objective import Loss, Model
from ._reports import Bar, Callbacks, History, Progress, listeners
from ._signals import SIGNALS, HeldSignals
from ._state import RunState
from ._stepper import Stepper
from ._sweep import Setup, Sweep, at_least
from ._world import world

SECONDS_PER_CHECKPOINT = 60


def fit(
    ctx: Context,
    model: Model,
    dataset: Dataset,
    optimizer: Optimizer,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int = 32,
    physical_batch_size: int | None = None,
    loss: Loss | None = None,
    validation: Dataset | float | None = None,
    shuffle: bool = True,
    seed: int | None = None,
    schedule: Callable[[int], float] | None = None,
    callbacks: Callbacks = (),
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    resume: bool = False,
    debug: bool = False,
    resident: bool | None = None,
    distributed: bool = True,
) -> History:
    """Trains `model` until `epochs` or `steps` is reached, or for one epoch, and returns each epoch's metrics.

    The optimizer steps once per `batch_size` samples, which run `physical_batch_size` at a time. `loss(output, target)`
    gives a batch's mean or a value per sample; the default is cross-entropy over the output's last axis. `validation`
    is a data set, or the share of `dataset` to hold out. `seed` orders the data, and defaults to the context's.
    `schedule(step)` gives the learning rate.

    `checkpoint` is saved after each epoch, each minute or `checkpoint_every` steps, and on Ctrl-C or SIGTERM; `resume`
    goes on from it if it exists. A loss that is not finite raises FloatingPointError, which with `debug` names the
    first tensor with a NaN. `resident` keeps the data in the backend's memory, which is the default on CUDA. Under
    mpiexec the ranks share each batch, unless `distributed` is false.
    """
    ranks = world(distributed)
    with ranks.failing_together():
        if resume and checkpoint is None:
            raise ValueError("fit: resume needs a checkpoint")
        if checkpoint is not None and ranks.rank == 0:
            check_writable(Path(checkpoint))
        setup = Setup(ctx, model, loss, batch_size, physical_batch_size, False if debug else resident, ranks)
        seed = ranks.broadcast(ctx.seed if seed is None else int(seed))
        if not isinstance(validation, Dataset | numbers.Real | None):
            raise TypeError(f"fit: validation is a gl.Dataset or a share to hold out, not {type(validation).__name__}")
        if validation is not None and not isinstance(validation, Dataset):
            dataset, validation = dataset.split(validation, seed) if validation else (dataset, None)
        options = _Options(
            epochs=at_least(0, "epochs", epochs) if epochs is not None else 1 if steps is None else math.inf,
            steps=math.inf if steps is None else at_least(0, "steps", steps),
            seed=seed if shuffle else None,
            schedule=schedule,
            shows_bar=ranks.rank == 0 and progress,
            checkpoint=None if checkpoint is None else Path(checkpoint),
            checkpoint_every=None if checkpoint_every is None else at_least(1, "checkpoint_every", checkpoint_every),
            debug=debug,
        )
        return _Run(setup, dataset, validation, optimizer, callbacks, options).train(resume)


@dataclass(frozen=True)
class _Options:
    epochs: float
    steps: float
    seed: int | None
    schedule: Callable[[int], float] | None
    shows_bar: bool | None
    checkpoint: Path | None
    checkpoint_every: int | None
    debug: bool


class _Run:
    """Ranks decide to stop or save only in `_exchange`, so that all do it at the same step."""

    def __init__(
        self,
        setup: Setup,
        dataset: Dataset,
        validation: Dataset | None,
        optimizer: Optimizer,
        callbacks: Callbacks,
        options: _Options,
    ) -> None:
        self._options, self._optimizer = options, optimizer
        self._on_step, self._on_epoch = listeners(callbacks)
        self._is_alone = setup.world.size == 1
        self._sweep = Sweep(setup, dataset, True)
        self._validation = None if validation is None else Sweep(setup, validation, False)
        self._stepper = Stepper(self._sweep, optimizer, options.debug)
        self._progress = Progress(self._sweep.metrics)
        self._state = RunState(self._sweep, self._stepper, optimizer, self._progress, options.seed)
        self._signals = HeldSignals(options.checkpoint is not None)
        self._is_interrupted = self._is_stopping = self._is_save_due = False
        self._saved_at = time.monotonic()

    def train(self, resume: bool) -> History:
        options, progress, sweep = self._options, self._progress, self._sweep
        self._state.align_ranks()
        if resume and options.checkpoint:
            self._state.restore(options.checkpoint)
        with self._signals:
            # A run that ended inside an epoch reports that epoch again when it is resumed.
            while progress.epoch <= options.epochs and (progress.step < options.steps or sweep.position):
                began = time.perf_counter() - progress.seconds
                self._train_epoch(began)
                if not sweep.is_done:
                    self._save()  # Before validation, so that more steps would go on as if there had been no end.
                if not self._is_interrupted:
                    self._validate()
                if self._is_interrupted:
                    if sweep.is_done:
                        self._save()
                    break
                progress.seconds = time.perf_counter() - began
                progress.history.append(progress._snapshot())
                for listener in self._on_epoch:
                    listener(progress)
                if not sweep.is_done:
                    break
                progress.epoch, progress.seconds, progress.validation = progress.epoch + 1, 0, None
                sweep.rewind()
                self._save()
                self._exchange(sweep)
                if self._is_stopping or self._is_interrupted:
                    break
            if self._is_interrupted and options.shows_bar is not False:
                print(f"saved step {progress.step} to {options.checkpoint}", file=sys.stderr, flush=True)
        return progress.history

    def _train_epoch(self, began: float) -> None:
        options, progress, sweep = self._options, self._progress, self._sweep
        sweep.start(sweep.dataset.indices(options.seed, progress.epoch - 1))
        done = sweep.batches_in(sweep.position)
        total = int(min(sweep.batches_in(len(sweep.dataset)), done + options.steps - progress.step))
        with Bar(options.shows_bar, f"epoch {progress.epoch}", done, total, progress) as bar:
            while not (sweep.is_done or progress.step >= options.steps or self._is_stopping or self._is_interrupted):
                self._step()
                is_counted_save = bool(options.checkpoint_every and progress.step % options.checkpoint_every == 0)
                if sweep.is_exchange_due or is_counted_save or progress.step >= options.steps:
                    self._exchange(sweep)
                progress.seconds = time.perf_counter() - began
                bar.advance()
                for listener in self._on_step:
                    listener(progress)
                if self._is_alone and (progress._is_stopping or self._signals.received):
                    self._exchange(sweep)
                if is_counted_save or self._is_save_due:
                    self._save()

    def _step(self) -> None:
        if schedule := self._options.schedule:
            rate = schedule(self._progress.step)
            if rate != self._optimizer.lr:
                self._optimizer.lr = rate
        self._progress.step += 1
        try:
            self._stepper.step()
        except FloatingPointError as error:
            raise FloatingPointError(f"training stopped at step {self._progress.step}: {error}") from None

    def _validate(self) -> None:
        if (sweep := self._validation) is None:
            return
        random = self._state.random.numpy()
        sweep.rewind()
        sweep.start(sweep.dataset.indices())
        while not sweep.is_done and not self._is_interrupted:
            sweep.measure_next_batch()
            if sweep.is_exchange_due or (self._is_alone and self._signals.received):
                self._exchange(sweep)
        self._state.random.set(random)  # Training is then the same whether or not validation ran to its end.
        self._progress.validation = sweep.metrics()

    def _exchange(self, sweep: Sweep) -> None:
        options = self._options
        is_late = not options.checkpoint_every and time.monotonic() - self._saved_at > SECONDS_PER_CHECKPOINT
        signals = [number in self._signals.received for number in SIGNALS]
        self._is_stopping, self._is_save_due, *signals = sweep.exchange(self._progress._is_stopping, is_late, *signals)
        if any(signals):
            self._is_interrupted = True
            self._signals.received.update(number for number, is_set in zip(SIGNALS, signals, strict=True) if is_set)
        if not math.isfinite(loss := self._sweep.totals.loss):
            raise FloatingPointError(
                f"the loss is {'NaN' if math.isnan(loss) else 'infinite'} at step {self._progress.step}, so training "
                "stopped; try a lower learning rate, or debug mode to find the first NaN"
            )

    def _save(self) -> None:
        if self._options.checkpoint:
            self._state.save(self._options.checkpoint)
        self._saved_at, self._is_save_due = time.monotonic(), False

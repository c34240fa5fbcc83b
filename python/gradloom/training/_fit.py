"""The training loop: batches in, step, report, checkpoint."""

from __future__ import annotations

import contextlib
import itertools
import math
import numbers
import operator
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from signal import SIGINT, SIGTERM

from .._frontend import Context, Tensor
from ..data import Dataset
from ..optim import Optimizer
from ._batches import Batches, resident_if_it_fits
from ._checkpoint import RunState, check_writable
from ._objective import Loss, Model
from ._reports import Callbacks, History, Metrics, Progress, Sums, listeners, progress_bar, total_loss
from ._stepper import Stepper
from ._world import World, world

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
    memory_budget: int | None = None,
    identity: Mapping[str, object] | None = None,
) -> History:
    """Trains `model` until `epochs` or `steps` is reached, or for one epoch, and returns each epoch's metrics.

    The optimizer steps once per `batch_size` samples, which run `physical_batch_size` at a time. `loss(output, target)`
    gives a batch's loss or a value per sample; the default is cross-entropy over the output's last axis. `validation`
    is a data set, or the share of `dataset` to hold out. `seed` orders the data, and defaults to the context's.
    `schedule(step)` gives the learning rate.

    `checkpoint` is saved after each epoch, each minute or `checkpoint_every` steps, and on Ctrl-C or SIGTERM; `resume`
    goes on from it if it exists. A loss that is not finite raises FloatingPointError, which with `debug` names the
    first tensor with a NaN. `resident` keeps the data in the backend's memory, which is the default on CUDA. Under
    mpiexec the ranks share each batch, unless `distributed` is false.

    `memory_budget` is that of `Graph.backward`. `identity` holds what else defines the run, as values for JSON: a
    checkpoint with another is refused.
    """
    ranks = world(distributed)
    with ranks.failing_together():
        if resume and checkpoint is None:
            raise ValueError("fit: resume needs a checkpoint")
        if checkpoint is not None and ranks.rank == 0:
            check_writable(Path(checkpoint))
        batches_of = _batching(ctx, loss, batch_size, physical_batch_size, False if debug else resident, ranks)
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"fit: expected an optimizer from gradloom.optim, not {optimizer!r}")
        if not isinstance(validation, Dataset | numbers.Real | None):
            raise TypeError(f"fit: validation is a gl.Dataset or a share to hold out, not {type(validation).__name__}")
        seed = ranks.broadcast(ctx.seed if seed is None else int(seed))
        if validation is not None and not isinstance(validation, Dataset):
            dataset, validation = dataset.split(validation, seed) if validation else (dataset, None)
        run = _Run(
            Stepper(batches_of(dataset), model, loss, optimizer, debug, memory_budget),
            callbacks,
            shows_bar=progress,
            epochs=_at_least(0, "epochs", epochs) if epochs is not None else 1 if steps is None else math.inf,
            steps=math.inf if steps is None else _at_least(0, "steps", steps),
            seed=seed if shuffle else None,
            schedule=schedule,
            checkpoint=None if checkpoint is None else Path(checkpoint),
            checkpoint_every=None if checkpoint_every is None else _at_least(1, "checkpoint_every", checkpoint_every),
            identity=identity,
            validation=None if validation is None else Stepper(batches_of(validation), model, loss),
        )
        return run.train(resume)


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
        batches = _batching(ctx, loss, batch_size, physical_batch_size, resident, ranks)(dataset)
        return _Run(Stepper(batches, model, loss), callbacks, shows_bar=progress).measure()


@dataclass
class _Run:
    """Ranks decide to stop or save only in `_exchange`, so that all do it at the same step."""

    stepper: Stepper
    callbacks: Callbacks
    shows_bar: bool | None
    epochs: float = 1
    steps: float = math.inf
    seed: int | None = None
    schedule: Callable[[int], float] | None = None
    checkpoint: Path | None = None
    checkpoint_every: int | None = None
    identity: Mapping[str, object] | None = None
    validation: Stepper | None = None

    def __post_init__(self) -> None:
        self._on_step, self._on_epoch = listeners(self.callbacks)
        self._progress, ranks = Progress(self.stepper.metrics), self.stepper.batches.world
        self.shows_bar = ranks.rank == 0 and self.shows_bar
        self._is_alone, self._saved_at = ranks.size == 1, time.monotonic()
        self._is_interrupted, self._is_stopping, self._is_save_due = False, 0.0, 0.0  # The last two count ranks.
        self._signals: set[int] = set()

    def measure(self) -> Metrics:
        self._sweep("evaluating", time.perf_counter())
        for listener in self._on_epoch:
            listener(self._progress)
        return self.stepper.metrics()

    def train(self, resume: bool) -> History:
        progress, batches = self._progress, self.stepper.batches
        self._state = RunState(self.stepper, progress, self.seed, self.identity or {})
        self._state.align_ranks()
        if resume and self.checkpoint:
            self._state.restore(self.checkpoint)
        with _held_signals(self._signals, self.checkpoint is not None):
            # A run that ended inside an epoch reports that epoch again when it is resumed.
            while progress.epoch <= self.epochs and (progress.step < self.steps or batches.position):
                if not self._epoch():
                    break
            if self._is_interrupted and self.shows_bar is not False:
                print(f"saved step {progress.step} to {self.checkpoint}", file=sys.stderr, flush=True)
        return progress.history

    def _epoch(self) -> bool:
        """Trains, validates, reports and saves. Tells whether the run goes on."""
        progress, batches = self._progress, self.stepper.batches
        began = time.perf_counter() - progress.seconds
        self._sweep(f"epoch {progress.epoch}", began)
        if not batches.is_done:
            self._save()  # Before validation, so that more steps would go on as if there had been no end.
        self._validate()
        if not self._is_interrupted:
            progress.seconds = time.perf_counter() - began
            progress.history.append(progress._snapshot())
            for listener in self._on_epoch:
                listener(progress)
        if not batches.is_done:
            return False
        if not self._is_interrupted:
            progress.epoch, progress.seconds, progress.validation = progress.epoch + 1, 0, None
            self.stepper.rewind()
        self._save()
        self._exchange(self.stepper)
        return not (self._is_stopping or self._is_interrupted)

    def _sweep(self, title: str, began: float) -> None:
        """The rest of an epoch: batches in, step, report, checkpoint."""
        progress, stepper = self._progress, self.stepper
        batches, optimizer = stepper.batches, stepper.optimizer
        order, done = batches.dataset.indices(self.seed, progress.epoch - 1), batches.count_in(batches.position)
        count = int(max(min(batches.count_in(len(order)) - done, self.steps - progress.step), 0))
        stepper.follow_changes()
        with progress_bar(self.shows_bar, title, done, done + count) as bar:
            for rows in itertools.islice(batches.rest_of(order), count):
                if self.schedule and optimizer and (rate := self.schedule(progress.step)) != optimizer.lr:
                    optimizer.lr = rate
                progress.step += 1
                stepper.run(rows, progress.step)

                is_counted_save = bool(self.checkpoint_every and progress.step % self.checkpoint_every == 0)
                if stepper.is_exchange_due or is_counted_save or progress.step >= self.steps:
                    self._exchange(stepper)
                progress.seconds = time.perf_counter() - began
                for listener in bar + self._on_step:
                    listener(progress)
                if self._on_step:
                    stepper.follow_changes()

                if self._is_alone and (progress._is_stopping or self._signals):
                    self._exchange(stepper)
                if is_counted_save or self._is_save_due:
                    self._save()
                if self._is_stopping or self._is_interrupted:
                    break

    def _validate(self) -> None:
        if (stepper := self.validation) is None or self._is_interrupted:
            return
        random = self._state.random.numpy()
        stepper.rewind()
        stepper.follow_changes()
        for rows in stepper.batches.rest_of(stepper.batches.dataset.indices()):
            stepper.run(rows, self._progress.step)
            if stepper.is_exchange_due or (self._is_alone and self._signals):
                self._exchange(stepper)
            if self._is_interrupted:
                break
        self._state.random.set(random)  # Training is then the same whether or not validation ran to its end.
        self._progress.validation = stepper.metrics()

    def _exchange(self, stepper: Stepper) -> None:
        is_late = not self.checkpoint_every and time.monotonic() - self._saved_at > SECONDS_PER_CHECKPOINT
        flags: Sums = [self._progress._is_stopping, is_late, SIGINT in self._signals, SIGTERM in self._signals]
        self._is_stopping, self._is_save_due, interrupts, terminations = stepper.exchange(flags)
        if interrupts or terminations:
            self._is_interrupted = True
            self._signals.add(SIGTERM if terminations else SIGINT)
        if stepper.optimizer and not math.isfinite(loss := total_loss(stepper.totals)):
            kind, step = "NaN" if math.isnan(loss) else "infinite", self._progress.step
            remedy = "try a lower learning rate" if step > 1 else "look at the data, the transform and the model"
            cause = stepper.batches.flaw() or f"; {remedy}, or pass debug=True to find the first NaN"
            raise FloatingPointError(f"the loss is {kind} at step {step}, so training stopped{cause}")

    def _save(self) -> None:
        if self.checkpoint:
            self._state.save(self.checkpoint)
        self._saved_at, self._is_save_due = time.monotonic(), 0


def _at_least(minimum: int, name: str, value: int) -> int:
    if operator.index(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")
    return int(value)


def _batching(
    ctx: Context, loss: Loss | None, size: int, physical_size: int | None, resident: bool | None, ranks: World
) -> Callable[[Dataset], Batches]:
    """Checks the arguments that `fit` and `evaluate` share, and gives the function that cuts up a data set."""
    if not isinstance(ctx, Context):
        raise TypeError(f"the first argument must be a Context, not {type(ctx).__name__}")
    if loss is not None and not callable(loss):
        raise TypeError(f"loss is a function of the output and the target, such as gl.mse_loss, not {loss!r}")
    size = _at_least(1, "batch_size", size)
    piece_size = size if physical_size is None else min(_at_least(1, "physical_batch_size", physical_size), size)
    is_resident = ctx.backend.startswith("cuda") if resident is None else resident
    uploads: dict[int, Tensor] = {}

    def batches_of(dataset: Dataset) -> Batches:
        if not isinstance(dataset, Dataset):
            raise TypeError(f"expected a gl.Dataset, not {type(dataset).__name__}")
        fed = Batches(ctx, dataset, size, piece_size, ranks)
        return resident_if_it_fits(fed, uploads) if is_resident else fed

    return batches_of


@contextlib.contextmanager
def _held_signals(received: set[int], is_wanted: bool) -> Iterator[None]:
    """Ctrl-C and SIGTERM are only noted, until a checkpoint is saved. On the way out, their usual handlers get them."""
    handlers = {
        number: signal.signal(number, lambda number, frame: received.add(number))
        for number in ((SIGINT, SIGTERM) if is_wanted and threading.current_thread() is threading.main_thread() else ())
        if signal.getsignal(number) not in (signal.SIG_IGN, None)
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(max(received))

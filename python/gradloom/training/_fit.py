"""The training loop: batches in, step, report, checkpoint."""

from __future__ import annotations

import contextlib
import math
import numbers
import operator
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from signal import SIGINT, SIGTERM
from typing import Any

from .._frontend import Context, Tensor
from ..data import Dataset
from ..optim import Optimizer
from ._batches import Batches, resident_if_it_fits
from ._checkpoint import RunState, check_writable
from ._early_stopping import Best, EarlyStopping
from ._metrics import MetricChoice
from ._objective import Loss, Model
from ._reports import Callbacks, History, Metrics, Progress, Sums, listeners, progress_bar, total_loss
from ._roles import Keys
from ._sources import Augment, Batch, Collate, Options, as_data, source_of
from ._stepper import Stepper
from ._world import World, world

SECONDS_PER_CHECKPOINT = 60


def fit(
    ctx: Context,
    model: Model,
    dataset: Any,
    optimizer: Optimizer,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = 32,
    physical_batch_size: int | None = None,
    loss: Loss | None = None,
    validation: Any = None,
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
    inputs: Keys = None,
    targets: Keys = None,
    collate: Collate | None = None,
    augment: Augment | None = None,
    drop_last: bool = False,
    workers: int | None = None,
    metrics: MetricChoice = None,
    early_stopping: EarlyStopping | int | None = None,
) -> History:
    """Trains `model` until `epochs` or `steps` is reached, or for one epoch, and returns each epoch's metrics.

    The optimizer steps once per `batch_size` samples, which run `physical_batch_size` at a time. `loss(output, target)`
    gives a batch's loss or a value per sample; the default is cross-entropy over the output's last axis. `validation`
    is a data set, or the share of `dataset` to hold out. `seed` orders the data, and defaults to the context's.
    `schedule(step)` gives the learning rate.

    `dataset` is a `gl.Dataset`, a map-style data set or an iterable of batches. `inputs` and `targets` choose the parts
    of a sample for the model and for the loss. `augment(sample, rng)` changes training samples, `collate(samples)`
    makes a batch, and `workers` threads do this while the step runs. `metrics` names functions to measure beside the
    loss. `early_stopping` is an `EarlyStopping`, or its patience.

    `checkpoint` is saved after each epoch, each minute or `checkpoint_every` steps, and on Ctrl-C or SIGTERM; `resume`
    goes on from it if it exists. A loss that is not finite raises FloatingPointError, which with `debug` names the
    first tensor with a NaN. `resident` keeps the data in the backend's memory, which is the default on CUDA. Under
    mpiexec the ranks share each batch, unless `distributed` is false.

    `memory_budget` is that of `Graph.backward`. `identity` holds what else defines the run, as values for JSON: a
    checkpoint with another is refused.
    """
    ranks = world(distributed)
    with ranks.failing_together(), contextlib.ExitStack() as stack:
        if resume and checkpoint is None:
            raise ValueError("fit: resume needs a checkpoint")
        if checkpoint is not None and ranks.rank == 0:
            check_writable(Path(checkpoint))
        options = _options(ctx, ranks, model, loss, batch_size, physical_batch_size, inputs, targets, collate, workers)
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"fit: expected an optimizer from gradloom.optim, not {optimizer!r}")
        if augment is not None and not callable(augment):
            raise TypeError(f"fit: augment is a function of a sample and a random generator, not {augment!r}")
        seed = ranks.broadcast(ctx.seed if seed is None else int(seed))
        dataset, validation = _two_sets(dataset, validation, options, seed)
        if early_stopping is not None:
            if validation is None:
                raise ValueError("fit: early_stopping needs validation")
            if not isinstance(early_stopping, EarlyStopping):
                early_stopping = EarlyStopping(early_stopping)
        most_epochs = _at_least(0, "epochs", epochs) if epochs is not None else 1 if steps is None else math.inf
        _check_repeatable(dataset, validation, most_epochs)
        batches_of = _batching(ctx, False if debug else resident, stack)
        training = replace(options, seed=seed, shuffle=bool(shuffle), drop_last=bool(drop_last), augment=augment)
        run = _Run(
            Stepper(batches_of(dataset, training), metrics, optimizer, debug, memory_budget),
            callbacks,
            shows_bar=progress,
            epochs=most_epochs,
            steps=math.inf if steps is None else _at_least(0, "steps", steps),
            schedule=schedule,
            checkpoint=None if checkpoint is None else Path(checkpoint),
            checkpoint_every=None if checkpoint_every is None else _at_least(1, "checkpoint_every", checkpoint_every),
            identity=identity,
            validation=None if validation is None else Stepper(batches_of(validation, options), metrics),
            early_stopping=early_stopping,
        )
        return run.train(resume)


def evaluate(
    ctx: Context,
    model: Model,
    dataset: Any,
    *,
    batch_size: int | None = 256,
    physical_batch_size: int | None = None,
    loss: Loss | None = None,
    callbacks: Callbacks = (),
    progress: bool | None = None,
    resident: bool | None = None,
    distributed: bool = True,
    inputs: Keys = None,
    targets: Keys = None,
    collate: Collate | None = None,
    workers: int | None = None,
    metrics: MetricChoice = None,
) -> Metrics:
    """The loss and accuracy over every sample, with the model in evaluation mode. The arguments are those of `fit`."""
    ranks = world(distributed)
    with ranks.failing_together(), contextlib.ExitStack() as stack:
        options = _options(ctx, ranks, model, loss, batch_size, physical_batch_size, inputs, targets, collate, workers)
        batches = _batching(ctx, resident, stack)(as_data("dataset", dataset, options), options)
        return _Run(Stepper(batches, metrics), callbacks, shows_bar=progress).measure()


@dataclass
class _Run:
    """Ranks decide to stop or save only in `_exchange`, so that all do it at the same step."""

    stepper: Stepper
    callbacks: Callbacks
    shows_bar: bool | None
    epochs: float = 1
    steps: float = math.inf
    schedule: Callable[[int], float] | None = None
    checkpoint: Path | None = None
    checkpoint_every: int | None = None
    identity: Mapping[str, object] | None = None
    validation: Stepper | None = None
    early_stopping: EarlyStopping | None = None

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
        progress, source = self._progress, self.stepper.source
        self._best = best = None
        if self.early_stopping and self.validation:
            measured = ["loss", *["accuracy"] * self.validation.objective.has_accuracy, *self.stepper.tallies.metrics]
            self._best = best = Best(self.early_stopping, progress.history, measured)
        self._state = RunState(self.stepper, progress, best, self.identity or {})
        self._state.align_ranks()
        if resume and self.checkpoint:
            self._state.restore(self.checkpoint)
        with _held_signals(self._signals, self.checkpoint is not None):
            # A run that ended inside an epoch reports that epoch again when it is resumed.
            while progress.epoch <= self.epochs and (progress.step < self.steps or source.position):
                if (best and best.is_patience_over) or not self._epoch():
                    break
            if self._is_interrupted and self.shows_bar is not False:
                print(f"saved step {progress.step} to {self.checkpoint}", file=sys.stderr, flush=True)
        if best:
            best.restore(self._state.tensors())
        return progress.history

    def _epoch(self) -> bool:
        """Trains, validates, reports and saves. Tells whether the run goes on."""
        progress, source = self._progress, self.stepper.source
        began = time.perf_counter() - progress.seconds
        self._sweep(f"epoch {progress.epoch}", began)
        if not source.is_done:
            self._save()  # Before validation, so that more steps would go on as if there had been no end.
        self._validate()
        if not self._is_interrupted:
            progress.seconds = time.perf_counter() - began
            progress.history.append(progress._snapshot())
            if self._best:
                self._best.consider_last_epoch(self._state.tensors())
            for listener in self._on_epoch:
                listener(progress)
        if not source.is_done:
            return False
        if not self._is_interrupted:
            progress.epoch, progress.seconds, progress.validation = progress.epoch + 1, 0, None
            self.stepper.rewind()
        self._save()
        self._exchange(self.stepper)
        return not (self._is_stopping or self._is_interrupted or source.is_single_use)

    def _sweep(self, title: str, began: float) -> None:
        """The rest of an epoch: batches in, step, report, checkpoint."""
        progress, stepper = self._progress, self.stepper
        source, optimizer, limit = stepper.source, stepper.optimizer, None
        done, total = source.counts()
        if self.steps < math.inf:
            limit = int(max(self.steps - progress.step, 0))
            total = done + limit if total is None else min(total, done + limit)
        stepper.follow_changes()
        with progress_bar(self.shows_bar, title, done, total) as bar, contextlib.closing(source):
            for batch in self._until_signal(stepper, progress.epoch - 1, limit):
                if self.schedule and optimizer and (rate := self.schedule(progress.step)) != optimizer.lr:
                    optimizer.lr = rate
                progress.step += 1
                stepper.run(batch, progress.step)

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
        with contextlib.closing(stepper.source):
            for batch in self._until_signal(stepper, 0, None):
                stepper.run(batch, self._progress.step)
                if stepper.is_exchange_due or (self._is_alone and self._signals):
                    self._exchange(stepper)
                if self._is_interrupted:
                    break
        self._state.random.set(random)  # Training is then the same whether or not validation ran to its end.
        self._progress.validation = stepper.metrics()

    def _until_signal(self, stepper: Stepper, epoch: int, limit: int | None) -> Iterator[Batch]:
        """Ctrl-C also reaches a loader's own processes, and their end must not keep the run from being saved."""
        try:
            yield from stepper.batches.rest_of(epoch, limit)
        except Exception:
            if not (self._is_alone and self._signals):
                raise
            self._exchange(stepper)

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


def _options(
    ctx: Context,
    ranks: World,
    model: Model,
    loss: Loss | None,
    size: int | None,
    physical_size: int | None,
    inputs: Keys,
    targets: Keys,
    collate: Collate | None,
    workers: int | None,
) -> Options:
    """Checks the arguments that `fit` and `evaluate` share."""
    if not isinstance(ctx, Context):
        raise TypeError(f"the first argument must be a Context, not {type(ctx).__name__}")
    if loss is not None and not callable(loss):
        raise TypeError(f"loss is a function of the output and the target, such as gl.mse_loss, not {loss!r}")
    if collate is not None and not callable(collate):
        raise TypeError(f"collate is a function from a list of samples to a batch, not {collate!r}")
    size = None if size is None else _at_least(1, "batch_size", size)
    piece_size = None if physical_size is None else _at_least(1, "physical_batch_size", physical_size)
    workers = None if workers is None else _at_least(0, "workers", workers)
    return Options(ranks, model, loss, size, piece_size, inputs, targets, collate, workers)


def _two_sets(data: Any, validation: Any, options: Options, seed: int) -> tuple[Any, Any]:
    data = as_data("dataset", data, options)
    if not isinstance(validation, numbers.Real):
        return data, None if validation is None else as_data("validation", validation, options)
    if validation and not isinstance(data, Dataset):
        raise TypeError("fit: no share of an iterable can be held out, so pass the validation data itself")
    return data.split(validation, seed) if validation else (data, None)


def _check_repeatable(data: Any, validation: Any, epochs: float) -> None:
    """An iterator is one epoch, in which `steps` may end."""
    once = data if isinstance(data, Iterator) else validation
    if isinstance(once, Iterator) and epochs > 1 and not (once is data and epochs == math.inf):
        raise ValueError(
            f"fit: a {type(once).__name__} gives its batches only once, so for several epochs pass a function that "
            "returns it"
        )


def _batching(ctx: Context, resident: bool | None, stack: contextlib.ExitStack) -> Callable[[Any, Options], Batches]:
    """The function that opens data, until the stack is closed."""
    is_resident = ctx.backend.startswith("cuda") if resident is None else resident
    uploads: dict[int, Tensor] = {}

    def batches_of(data: Any, options: Options) -> Batches:
        source = stack.enter_context(contextlib.closing(source_of(data, options)))
        return resident_if_it_fits(ctx, source, uploads) if is_resident else Batches(ctx, source)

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

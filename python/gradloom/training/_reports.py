"""What training tells its caller: metrics, the history, callbacks and the progress bar."""

from __future__ import annotations

import contextlib
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Metrics:
    """Means over samples, each with its standard error. Accuracy is a fraction, or None without class targets.

    `custom` holds the metrics that the run was given, by name.
    """

    loss: float
    loss_uncertainty: float
    accuracy: float | None
    accuracy_uncertainty: float | None
    samples: int
    custom: dict[str, float] = field(default_factory=dict, hash=False)

    def describe(self, prefix: str = "", separator: str = " ") -> str:
        """Such as "test_loss=0.066868+-0.009223 test_acc=98.05+-0.14%" for the prefix "test_"."""
        texts = [f"loss={self.loss:.6f}+-{self.loss_uncertainty:.6f}"]
        if self.accuracy is not None and self.accuracy_uncertainty is not None:
            texts.append(f"acc={100 * self.accuracy:.2f}+-{100 * self.accuracy_uncertainty:.2f}%")
        texts += [f"{name}={value:.4g}" for name, value in self.custom.items()]
        return separator.join(prefix + text for text in texts)

    def __str__(self) -> str:
        return self.describe()


# The sums behind `Metrics`: loss, squared loss, right predictions, the loss's weight, groups, samples and labels that
# count; then a loss and a weight for each further mean that the loss adds. A group is a sample, or a physical batch if
# the loss is a scalar, and its squared loss is its weight times the square of its mean. Missing sums are 0.
Sums = list[float]


def added(one: Sums, other: Sums) -> Sums:
    return [a + b for a, b in itertools.zip_longest(one, other, fillvalue=0)] if one else other


def total_loss(sums: Sums) -> float:
    return sum(sums[:1] + sums[7::2])


def metrics_of(sums: Sums, has_accuracy: bool, custom: dict[str, float]) -> Metrics:
    total, squared, correct, weight, groups, samples, labels, *more = added(sums, [0] * 7)
    weight = weight or math.nan
    loss = total / weight + sum(total / (weight or 1) for total, weight in zip(more[::2], more[1::2], strict=True))
    loss_error = _standard_error(squared / weight - loss * loss, groups)
    if not has_accuracy:
        return Metrics(loss, loss_error, None, None, round(samples), custom)
    accuracy = min(correct / (labels or math.nan), 1)
    accuracy_error = _standard_error(accuracy * (1 - accuracy), labels)
    return Metrics(loss, loss_error, accuracy, accuracy_error, round(samples), custom)


def _standard_error(variance: float, count: float) -> float:
    return math.sqrt(max(variance, 0) / (count - 1)) if count > 1 else math.nan


@dataclass(frozen=True)
class Epoch:
    """`epoch` counts from 1, and `step` is the number of optimizer steps since training began."""

    epoch: int
    step: int
    train: Metrics
    validation: Metrics | None
    seconds: float

    def __str__(self) -> str:
        validation = f" {self.validation.describe('val_')}" if self.validation else ""
        return f"epoch {self.epoch}: {self.train.describe('train_')}{validation} ({self.seconds:.2f} s)"


class History(list[Epoch]):
    """All epochs of a run, those before a resume included. `best` is the one that early stopping found."""

    best: Epoch | None = None

    @property
    def train(self) -> Metrics:
        """Of the last epoch."""
        return self[-1].train

    @property
    def validation(self) -> Metrics | None:
        """Of the last epoch."""
        return self[-1].validation


class Progress:
    """What a callback sees: the fields of `Epoch`, as far as the epoch has come."""

    def __init__(self, metrics: Callable[[], Metrics]) -> None:
        self.epoch = 1
        self.step = 0
        self.validation: Metrics | None = None
        self.seconds = 0.0
        self.history = History()
        self._metrics = metrics
        self._is_stopping = False

    @property
    def metrics(self) -> Metrics:
        """Over the batches of this epoch or evaluation so far."""
        return self._metrics()

    train = metrics

    def stop(self) -> None:
        """Ends the run after this step or epoch."""
        self._is_stopping = True

    def __str__(self) -> str:
        return str(self._snapshot())

    def _snapshot(self) -> Epoch:
        return Epoch(self.epoch, self.step, self.metrics, self.validation, self.seconds)


class Callback:
    """Override either method. A plain function in `callbacks` serves as `on_epoch`."""

    def on_step(self, progress: Progress) -> None:
        """Called after each logical batch."""

    def on_epoch(self, progress: Progress) -> None:
        """Called after each epoch and its validation, and at the end of `evaluate`."""


Listener = Callable[[Progress], object]
Callbacks = Iterable[Callback | Listener]


def listeners(callbacks: Callbacks) -> tuple[list[Listener], list[Listener]]:
    """The functions to call after a step, and after an epoch."""
    if callable(callbacks) or isinstance(callbacks, Callback):
        raise TypeError("callbacks is a list: put the one callback in brackets")
    on_step: list[Listener] = []
    on_epoch: list[Listener] = []
    for callback in callbacks:
        if isinstance(callback, Callback):
            on_step.append(callback.on_step)
            on_epoch.append(callback.on_epoch)
        elif callable(callback):
            on_epoch.append(callback)
        else:
            raise TypeError(f"a callback is a function or a gl.training.Callback, not {callback!r}")
    return on_step, on_epoch


@contextlib.contextmanager
def progress_bar(shown: bool | None, title: str, done: int, total: int | None) -> Iterator[list[Listener]]:
    """A bar on standard error, as a listener for steps. With `shown` as None, it shows if that is a terminal."""
    if not (shown or (shown is None and sys.stderr is not None and sys.stderr.isatty())):
        yield []
        return
    from tqdm import tqdm

    with tqdm(desc=title, initial=done, total=total, unit="step", leave=False, dynamic_ncols=True) as bar:
        yield [lambda progress: bar.update() and bar.set_postfix_str(str(progress.metrics), refresh=False)]

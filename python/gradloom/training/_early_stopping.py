"""Ending a run when validation has stopped improving, and keeping the best epoch's weights."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from .._arrays import Array
from .._frontend import Tensor
from ._reports import Epoch, History

_MODES = {"loss": "min", "accuracy": "max"}


@dataclass(frozen=True)
class EarlyStopping:
    """Ends `fit` after `patience` epochs in which `monitor` on the validation set has not improved by over `min_delta`.

    `monitor` is "loss", "accuracy" or the name of a metric, which needs a `mode` too. However the run ends, short of an
    exception, `restore_best` leaves the model with the weights of the best epoch.
    """

    patience: int = 3
    monitor: str = "loss"
    mode: Literal["min", "max"] | None = None
    min_delta: float = 0
    restore_best: bool = True

    def __post_init__(self) -> None:
        if operator.index(self.patience) < 1 or not self.min_delta >= 0:
            raise ValueError(f"early stopping needs patience >= 1 and min_delta >= 0, not {self}")
        if (self.mode or _MODES.get(self.monitor)) not in ("min", "max"):
            raise ValueError(f'early stopping needs mode="min" or "max", to know which {self.monitor!r} is better')


class Best:
    """The best epoch's number, which is 0 while there is none, and its weights."""

    def __init__(self, rule: EarlyStopping, history: History, measured: Collection[str]) -> None:
        if rule.monitor not in measured:
            raise ValueError(f"early stopping can monitor {' or '.join(map(repr, measured))}, not {rule.monitor!r}")
        self._rule, self._history = rule, history
        self.epoch = 0
        self.weights: dict[str, Array] = {}

    @property
    def is_patience_over(self) -> bool:
        scored = [epoch for epoch in self._history if epoch.epoch > self.epoch and self._score(epoch) is not None]
        return bool(self.epoch) and len(scored) >= self._rule.patience

    def consider_last_epoch(self, tensors: dict[str, Tensor]) -> None:
        score, best = self._score(self._history[-1]), self._score(self._history.best)
        if score is not None and score < (math.inf if best is None else best - self._rule.min_delta):
            self.set(self._history[-1].epoch, {key: leaf.numpy() for key, leaf in tensors.items() if self._keeps(leaf)})

    def set(self, number: int, weights: dict[str, Array]) -> None:
        self.epoch, self.weights = number, weights
        self._history.best = next((epoch for epoch in self._history if epoch.epoch == number), None)

    def restore(self, tensors: dict[str, Tensor]) -> None:
        for key, array in self.weights.items() if self._rule.restore_best else ():
            if key in tensors and tensors[key].shape == array.shape:  # A callback may have replaced a layer since.
                tensors[key].set(array)

    def _keeps(self, leaf: Tensor) -> bool:
        return self._rule.restore_best and leaf._handle.op in ("param", "state")

    def _score(self, epoch: Epoch | None) -> float | None:
        """Less is better."""
        if epoch is None or (metrics := epoch.validation) is None:
            return None
        rule = self._rule
        value = {"loss": metrics.loss, "accuracy": metrics.accuracy, **metrics.custom}.get(rule.monitor)
        return None if value is None else value if (rule.mode or _MODES[rule.monitor]) == "min" else -value

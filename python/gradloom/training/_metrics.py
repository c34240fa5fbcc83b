"""Metrics of the user's choice, as sums in the graph and a function of their totals."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._frontend import Tensor
from ._reports import Sums


@dataclass(frozen=True)
class Metric:
    """A metric that is no mean over samples, such as F1 or intersection over union.

    `counts(output, target)` gives a tensor, or a tuple of them, to add up over all batches and ranks. `value` gets
    the totals as arrays, and returns the metric.
    """

    counts: Callable[..., Any]
    value: Callable[..., Any]


MetricChoice = Mapping[str, Metric | Callable[..., Tensor]] | Iterable[Callable[..., Tensor]] | None


class Tallies:
    """`totals` holds each metric's sums so far."""

    def __init__(self, metrics: MetricChoice) -> None:
        if callable(metrics) or isinstance(metrics, Metric | str):
            raise TypeError('metrics is a dict, such as {"error": gl.l1_loss}, or a list of functions')
        if not isinstance(metrics, Mapping):
            functions = list(metrics or ())
            metrics = {getattr(function, "__name__", repr(function)): function for function in functions}
            if len(metrics) < len(functions):
                raise ValueError("two metrics have the same name: give them as a dict")
        for name, metric in metrics.items():
            if not isinstance(name, str) or not (callable(metric) or isinstance(metric, Metric)):
                raise TypeError(f"a metric is a function of the output and the target, under a name, not {metric!r}")
        self.metrics = dict(metrics)
        self.functions = [metric.counts if isinstance(metric, Metric) else metric for metric in metrics.values()]
        self.totals: dict[str, Sums] = {}
        self._shapes: dict[str, list[tuple[int, ...]]] = {}

    def sums(self, output: Any, targets: list[Any], count: int) -> list[Tensor]:
        """Vectors, for a piece of `count` samples."""
        sums = []
        for name, function in zip(self.metrics, self.functions, strict=True):
            result, is_mean = function(output, *targets), not isinstance(self.metrics[name], Metric)
            parts = list(result) if isinstance(result, tuple) and not is_mean else [result]
            if not all(isinstance(part, Tensor) for part in parts):
                raise TypeError(f"the metric {name!r} must return a Tensor, not {type(result).__name__}")
            parts = [part.astype("float32") for part in parts]
            if is_mean:
                parts = [parts[0].mean() * count, result.context.full((), count, "float32")]
            shapes = [part.shape for part in parts]
            if (first := self._shapes.setdefault(name, shapes)) != shapes:
                raise ValueError(f"the counts of the metric {name!r} have the shapes {first}, and then {shapes}")
            sums += [part.reshape(-1) for part in parts]
        return sums

    def take(self, sums: Sums) -> Sums:
        """Adds the numbers that `sums` begins with to the totals, and returns the rest."""
        for name, shapes in self._shapes.items() if sums else ():
            size = sum(map(math.prod, shapes))
            totals = self.totals[name] if len(self.totals.get(name, ())) == size else [0.0] * size
            self.totals[name], sums = [a + b for a, b in zip(totals, sums, strict=False)], sums[size:]
        return sums

    def values(self) -> dict[str, float]:
        return {name: self._value(name) if name in self.totals else math.nan for name in self.metrics}

    def _value(self, name: str) -> float:
        metric, shapes = self.metrics[name], self._shapes[name]
        arrays = np.split(np.array(self.totals[name]), list(itertools.accumulate(map(math.prod, shapes))))
        value = metric.value if isinstance(metric, Metric) else np.divide
        with np.errstate(divide="ignore", invalid="ignore"):  # A class may not have come up yet.
            return float(value(*map(np.reshape, arrays, shapes)))

"""From a batch's tensors to its loss and the sums that metrics are made of."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._arrays import Array
from .._frontend import Tensor
from .._ops import reductions, shapes
from .._ops.elementwise import maximum
from .._ops.neural import cross_entropy
from ..data import Dataset

Model = Callable[..., Any]
Loss = Callable[..., Tensor]

IGNORED_LABEL = -100
CHECKED_SAMPLES = 64


class Sums(NamedTuple):
    """The first three fields of `Totals`, for one batch."""

    loss: Tensor
    squared_loss: Tensor
    correct: Tensor


class Objective:
    """A sample weighs as much as it has class labels that count, or else 1, so any split of a batch gives its mean."""

    def __init__(self, model: Model, loss: Loss | None, dataset: Dataset, is_training: bool) -> None:
        self._model, self._loss, self._dataset, self._is_training = model, loss, dataset, is_training
        # These depend on the model's output, so they hold once `measure` has been called.
        self.has_accuracy = False
        self._has_labels = False
        self._is_per_sample = True

    def measure(self, batch: list[Tensor]) -> Sums:
        inputs, targets = batch[: len(self._dataset._inputs)], batch[len(self._dataset._inputs) :]
        with _mode(self._model, self._is_training):
            if self._dataset._transform:
                transformed = self._dataset._transform(*inputs)
                inputs = list(transformed) if isinstance(transformed, tuple) else [transformed]
            output = self._model(*inputs)
        axis = self._class_axis(output, *targets) if targets and isinstance(output, Tensor) else None
        self.has_accuracy = axis is not None
        self._has_labels = self.has_accuracy and _is_integer(targets[0])
        count, context = len(batch[0]), batch[0].context
        weights = context.full(count, self._labels_per_sample, "float32")
        if self._ignores_labels:
            weights = _rows(targets[0] != IGNORED_LABEL).sum(1)

        losses = self._losses(output, targets, axis).astype("float32")
        self._is_per_sample = losses.ndim > 0
        if not self._is_per_sample:
            weights = weights.sum()
            totals = losses * weights
        elif len(losses) != count:
            raise ValueError(f"the loss must be a scalar or have a first axis of {count} samples, not {losses.shape}")
        elif self._has_labels and losses.shape == targets[0].shape:
            totals = _rows(losses).sum(1)
        else:
            totals = _rows(losses).mean(1) * weights
        correct = context.zeros(()) if axis is None else _correct(output, targets[0], axis)
        return Sums(totals.sum(), (totals * totals / maximum(weights, 1)).sum(), correct)

    def weigh(self, rows: Array) -> tuple[int, int]:
        """The weight of a batch, and the number of groups in it."""
        if not self._ignores_labels:
            return len(rows) * self._labels_per_sample, len(rows) if self._is_per_sample else 1
        counts = (self._dataset._arrays[-1][rows] != IGNORED_LABEL).reshape(len(rows), -1).sum(1)
        return int(counts.sum()), int(np.count_nonzero(counts)) if self._is_per_sample else 1

    @property
    def _labels_per_sample(self) -> int:
        return math.prod(self._dataset._arrays[-1].shape[1:]) if self._has_labels else 1

    @property
    def _ignores_labels(self) -> bool:
        return self._has_labels and self._has_negative_targets

    @functools.cached_property
    def _has_negative_targets(self) -> bool:
        targets = self._dataset._arrays[-1]
        return targets.dtype.kind == "i" and bool(targets.min(initial=0) < 0)

    def _class_axis(self, output: Tensor, target: Tensor) -> int | None:
        if output.ndim < 2:
            return None
        # gl.cross_entropy has PyTorch's convention, while sequence models put their classes last.
        axes = (1, output.ndim - 1) if self._loss is cross_entropy else (output.ndim - 1, 1)
        if _is_integer(target):
            fitting = (axis for axis in axes if output.shape[:axis] + output.shape[axis + 1 :] == target.shape)
            return next((axis for axis in fitting if output.shape[axis] > 1), None)
        is_distribution = self._loss in (None, cross_entropy) and target.shape == output.shape
        return axes[0] if is_distribution and output.shape[axes[0]] > 1 else None

    def _check_probabilities(self, axis: int) -> None:
        """A regression whose `loss` was forgotten has the same shapes. The first samples are enough to tell."""
        first = np.asarray(self._dataset._arrays[-1][:CHECKED_SAMPLES], np.float32)
        sums = first.sum(axis)
        # Rows of zeros are padding.
        if (first < 0).any() or ((abs(sums - 1) > 0.02) & (sums != 0)).any():
            raise ValueError(
                "the default loss is cross-entropy, and these targets are not probabilities that add up to 1: "
                "pass a `loss`, such as gl.mse_loss"
            )

    def _losses(self, output: Any, targets: list[Tensor], axis: int | None) -> Tensor:
        if self._loss is not None and self._loss is not cross_entropy:
            losses = self._loss(output, *targets)
            if not isinstance(losses, Tensor):
                raise TypeError(f"the loss must return a Tensor, not {type(losses).__name__}")
            return losses
        if axis is None:
            raise ValueError(
                "cross-entropy needs a score per class from the model, and as targets either integers without the "
                f"class axis or probabilities; for the output {output} and the targets {targets}, convert the targets "
                "or pass another `loss`"
            )
        if self._loss is None and not self._has_labels:
            self._check_probabilities(axis)
        target = targets[0] if self._has_labels else shapes.moveaxis(targets[0], axis, 1)
        return cross_entropy(shapes.moveaxis(output, axis, 1), target, reduction="none")


def _is_integer(tensor: Tensor) -> bool:
    return tensor.dtype.kind in "iu"


def _rows(tensor: Tensor) -> Tensor:
    return tensor.astype("float32").reshape(len(tensor), -1)


def _correct(output: Tensor, target: Tensor, axis: int) -> Tensor:
    predicted = reductions.argmax(output, axis)
    if _is_integer(target):
        return (predicted == target.astype("int64")).astype("float32").sum()
    return _rows(predicted == reductions.argmax(target, axis)).mean(1).sum()


@contextlib.contextmanager
def _mode(model: Any, is_training: bool) -> Iterator[None]:
    """A module that is already training keeps the layers that its owner put in evaluation mode."""
    if not hasattr(model, "training") or not hasattr(model, "train") or (is_training and model.training):
        yield
        return
    before = [(module, module.training) for module in (model.modules() if hasattr(model, "modules") else [model])]
    model.train(is_training)
    try:
        yield
    finally:
        for module, was_training in before:
            module.training = was_training

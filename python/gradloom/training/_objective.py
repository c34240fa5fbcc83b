"""From a batch's tensors to its loss and the sums that metrics are made of."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._compile import mapped
from .._frontend import Context, Tensor
from .._ops.neural import cross_entropy
from .._ops.reductions import argmax
from .._ops.shapes import concat, moveaxis, stack
from .._traces import Watch
from ._losses import Node, Term, ancestors, depends, find_sums, nonzero, terms_of, under
from ._metrics import Tallies
from ._sources import Source

Model = Callable[..., Any]
Loss = Callable[..., Tensor]

IGNORED_LABEL = -100
CHECKED_SAMPLES = 64


class Share(NamedTuple):
    """A piece's part of one mean. Over a batch, the mean is the sum of the totals over the sum of the weights."""

    total: Tensor
    weight: Tensor
    weight_per_sample: int | None = None  # None if the data decides it.


class Objective:
    """`batch_size` is to hold the size of the logical batch whenever that is split."""

    def __init__(self, context: Context, source: Source, tallies: Tallies, is_training: bool) -> None:
        self._model, self._loss, self._is_training = source.options.model, source.options.loss, is_training
        self._source, self._roles, self._tallies = source, source.roles, tallies
        self._context, self._is_builtin = context, self._loss is None or self._loss is cross_entropy
        self.batch_size = context.state(np.float32(0))
        self.has_accuracy = False  # Known once `measure` has been called.

    def measure(self, batch: list[Tensor], is_split: bool, watch: Watch) -> tuple[Tensor, list[Share], Tensor]:
        """The loss as its function gave it, the shares whose means add up to what is minimized, and the `Sums`.

        Those of the user's metrics come before the others.
        """
        count, targets = len(batch[0]), batch[self._roles.input_count :]
        output, zero = self._output(batch, watch), self._context.zeros(())
        axes = []
        if targets and isinstance(output, Tensor):
            targets.sort(key=lambda target: not self._class_axes(output, target))  # Class labels first.
            axes = self._class_axes(output, targets[0])
        loss = self._cross_entropy(output, targets, axes) if self._is_builtin else self._call(output, batch)
        if loss.ndim and len(loss) != count:
            raise ValueError(f"the loss must be a scalar or have a first axis of {count} samples, not {loss.shape}")
        terms = [] if loss.ndim else terms_of(loss, batch, count)
        nodes = [node for node in ancestors(loss) if node.id > zero._handle.id]
        predictions = _predictions(output, targets[0], axes, nodes, terms) if targets else None
        self.has_accuracy = predictions is not None
        hits, counted = predictions or (zero, zero)

        # A sample weighs as much as it has class labels that count, or else 1.
        has_labels = bool(axes) and _is_integer(targets[0])
        is_per_label = has_labels and loss.shape == targets[0].shape
        labels = math.prod(targets[0].shape[1:]) if has_labels else 1
        if is_per_label and not self._is_builtin and counted.size == loss.size and predictions:
            weights, per_sample = counted.reshape(count, -1).sum(1), None
        elif has_labels and self._has_negative_targets:
            weights, per_sample = _rows(targets[0] != IGNORED_LABEL).sum(1), None
        else:
            weights, per_sample = self._context.full(count, labels, "float32"), labels
        weight = zero + per_sample * count if per_sample else weights.sum()

        if loss.ndim:
            totals = _rows(loss).sum(1) if is_per_label else _rows(loss).mean(1) * weights
            minimized = shares = [Share(totals.sum(), weight, per_sample)]
        else:
            value, shares = self._shares(loss, terms, batch, output, labels, is_split)
            minimized = shares if is_split else [Share(value * nonzero(weight), weight, per_sample)]
            weights = shares[0].weight
            totals = weights * add(share.total / nonzero(share.weight) for share in shares)
        squared, groups = (totals * totals / nonzero(weights)).sum(), (weights != 0).astype("float32").sum()
        sums = [shares[0].total, squared, hits.sum(), shares[0].weight, groups, zero + count, counted.sum()]
        usual = stack(sums + [part for share in shares[1:] for part in (share.total, share.weight)])
        custom = self._tallies.sums(output, self._roles.targets(batch), count)
        return loss, minimized, concat([*custom, usual]) if custom else usual

    def _shares(
        self, loss: Tensor, terms: list[Term], batch: list[Tensor], output: Any, labels: int, is_split: bool
    ) -> tuple[Tensor, list[Share]]:
        """A scalar loss with no 0 / 0 in it, and its shares: one per weighted mean, and one for the rest."""
        count, weight = len(batch[0]), self._context.full((), labels * len(batch[0]), "float32")

        def loss_of(size: int, made: list[Tensor]) -> Tensor:
            other, samples = mapped(lambda item: _stand_in(item, count, size, made), (output, batch))
            loss = self._call(other, samples)
            if depends(loss._handle, batch):  # The model has computed a part of it.
                loss = self._call(self._output(samples, Watch()), samples)
            return loss

        is_compared = is_split or sum(term.weight is not None for term in terms) > 1
        found = find_sums(terms, batch, loss_of, is_split) if is_compared else [(term, False) for term in terms]
        weighted = [(term.value, term.weight) for term, _ in found if term.weight is not None]
        shares = [Share(value * nonzero(by), by, self._labels_counted(by, batch[-1])) for value, by in weighted]
        if not shares and not any(is_sum for _, is_sum in found):
            return loss.astype("float32"), [Share(loss.astype("float32") * weight, weight, labels)]
        whole = self.batch_size * labels
        rest = [term.value * (whole if is_sum else weight) for term, is_sum in found if term.weight is None]
        return add(term.value for term in terms), [*shares, Share(add(rest), weight, labels)] if rest else shares

    def _labels_counted(self, weight: Tensor, target: Tensor) -> int | None:
        """Per sample, if `weight` leaves out only a negative label, and the data has none."""
        test = under(weight._handle, "reshape", "cast", "sum")
        if test.op != "not_equal" or under(test.inputs[0], "reshape", "cast").id != target._handle.id:
            return None
        is_negative = _is_integer(target) and test.inputs[1].op == "literal" and test.inputs[1].attrs["value"] < 0
        return math.prod(target.shape[1:]) if is_negative and not self._has_negative_targets else None

    def _output(self, batch: list[Tensor], watch: Watch) -> Any:
        with _mode(self._model, self._is_training):
            if not (transform := self._source.transform):
                return self._roles.call(self._model, batch)
            # A second call shows the draws that leave no mark in a known generator, such as PyTorch's.
            calls = [self._roles.call(transform, batch) for _ in range(2)]
            calls = [result if isinstance(result, tuple) else (result,) for result in calls]
            first, second = (ancestors(*(item for item in call if isinstance(item, Tensor))) for call in calls)
            watch.is_volatile |= len(first) != len(second) or not all(map(_is_same_op, first, second))
            return self._model(*calls[0])

    def _call(self, output: Any, batch: list[Tensor]) -> Tensor:
        assert self._loss
        if not isinstance(loss := self._loss(output, *self._roles.targets(batch)), Tensor):
            raise TypeError(f"the loss must return a Tensor, not {type(loss).__name__}")
        return loss

    @functools.cached_property
    def _has_negative_targets(self) -> bool:
        """Data that has not been read yet may have some."""
        signed = [array for array in self._source.example.arrays[self._roles.input_count :] if array.dtype.kind == "i"]
        return any(not self._source.is_fixed or array.min(initial=0) < 0 for array in signed)

    def _class_axes(self, output: Tensor, target: Tensor) -> list[int]:
        """The axes of the output that could hold the classes, the likelier first."""
        # gl.cross_entropy has PyTorch's convention, while sequence models put their classes last.
        axes = [1, output.ndim - 1][:: 1 if self._loss is cross_entropy else -1] if output.ndim > 1 else []
        if _is_integer(target):
            axes = [axis for axis in axes if output.shape[:axis] + output.shape[axis + 1 :] == target.shape]
        else:
            axes = axes[:1] if self._is_builtin and target.shape == output.shape else []
        return [axis for axis in dict.fromkeys(axes) if output.shape[axis] > 1][: 1 if self._is_builtin else 2]

    def _cross_entropy(self, output: Any, targets: list[Tensor], axes: list[int]) -> Tensor:
        if not axes or len(targets) > 1:
            raise ValueError(
                "cross-entropy needs a score per class from the model, and as targets either integers without the "
                f"class axis or probabilities; for the output {output} and the targets {targets}, convert the targets "
                "or pass another `loss`"
            )
        if self._loss is None and not _is_integer(targets[0]):
            # A regression whose `loss` was forgotten has the same shapes. Rows of zeros are padding.
            first = np.asarray(self._source.example.arrays[-1][:CHECKED_SAMPLES], np.float32)
            if (first < 0).any() or ((abs((sums := first.sum(axes[0])) - 1) > 0.02) & (sums != 0)).any():
                raise ValueError(
                    "the default loss is cross-entropy, and these targets are not probabilities that add up to 1: "
                    "pass a `loss`, such as gl.mse_loss"
                )
        target = targets[0] if _is_integer(targets[0]) else moveaxis(targets[0], axes[0], 1)
        return cross_entropy(moveaxis(output, axes[0], 1), target, reduction="none")


def add(tensors: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.add, tensors)


def _is_integer(tensor: Tensor) -> bool:
    return tensor.dtype.kind in "iu"


def _rows(tensor: Tensor) -> Tensor:
    return tensor.astype("float32").reshape(len(tensor), -1)


def _stand_in(item: Any, count: int, size: int, made: list[Tensor]) -> Any:
    """An input like `item`, for `size` samples in place of `count`."""
    if not isinstance(item, Tensor) or item._handle.op in ("param", "state", "constant") or not item.ndim:
        return item
    shape = list(item.shape)
    if shape[axis := shape.index(count) if count in shape else 0] % count:
        return item
    shape[axis] = shape[axis] // count * size
    made.append(item.context.input(shape, item.dtype))
    return made[-1]


def _is_same_op(one: Node, other: Node) -> bool:
    if one.id == other.id or (one.op, one.shape) != (other.op, other.shape):
        return one.id == other.id
    if one.op == "constant":
        return one.read().tobytes() == other.read().tobytes()
    return one.op == "random" or repr(one.attrs) == repr(other.attrs)


def _predictions(
    output: Any, target: Tensor, axes: list[int], nodes: list[Node], terms: list[Term]
) -> tuple[Tensor, Tensor] | None:
    """Which predictions are right and which count, as ones and zeros. `nodes` are those that the loss made."""
    wrap = target.context._wrap
    if axes and not _is_integer(target):
        hits = _rows(argmax(output, axes[0]) == argmax(target, axes[0])).mean(1)
        return hits, target.context.ones(len(hits))
    losses = [node for node in nodes if node.op == "label_loss"]
    if len(axes) > 1 and not losses:
        axes = list({axis for node in nodes if (axis := _normalized_axis(node, output)) in axes})
    own = [node for node in losses if under(node.inputs[1], "reshape", "cast").id == target._handle.id]
    # The scores that the one loss takes are the predictions, unless the target has gone into them, as in a margin.
    has_scores = len(losses) == 1 and not depends(losses[0].inputs[0], [target])
    if len(axes) == 1 and (own or not losses) and not has_scores:
        cases = [(output, axes[0], target, own[0].attrs["ignore"] if own else IGNORED_LABEL)]
    elif len(losses) == 1 or (losses and isinstance(output, Tensor)):
        cases = [(wrap(node.inputs[0]), 1, wrap(node.inputs[1]), node.attrs["ignore"]) for node in losses]
    else:
        return None
    # A mean that divides by the sum of a mask leaves out the labels that the mask does.
    summed = (under(term.weight._handle, "reshape", "cast", "sum") for term in terms if term.weight is not None)
    masks = [wrap(node) for node in summed if node.dtype.kind == "b" and len(cases) == 1]
    all_hits, all_counted = [], []
    for scores, axis, labels, ignored in cases:
        labels = labels.astype("int64").reshape(-1)
        counted = (labels != ignored) & (labels >= 0) & (labels < scores.shape[axis])
        if len(masks) == 1 and masks[0].size == labels.size:
            counted &= masks[0].reshape(-1)
        all_hits.append((argmax(scores, axis).reshape(-1) == labels) & counted)
        all_counted.append(counted)
    return concat(all_hits).astype("float32"), concat(all_counted).astype("float32")


def _normalized_axis(node: Node, output: Tensor) -> int | None:
    """The axis of the output that a softmax or a logsumexp runs along."""
    source = under(node.inputs[0], "cast") if node.op in ("softmax", "log_softmax", "max") else node
    if source.op == "permute" and node.op != "max" and under(source.inputs[0], "cast").id == output._handle.id:
        return int(source.attrs["axes"][-1])
    return node.attrs.get("axes", [output.ndim - 1])[-1] if source.id == output._handle.id else None


@contextlib.contextmanager
def _mode(model: Any, is_training: bool) -> Iterator[None]:
    """A module that is already training keeps the layers that its owner put in evaluation mode."""
    if not hasattr(model, "training") or not hasattr(model, "train") or (is_training and model.training):
        yield
        return
    before = [(module, module.training) for module in (model.modules() if hasattr(model, "modules") else [model])]
    try:
        model.train(is_training)
        yield
    finally:
        for module, was_training in before:
            module.training = was_training

"""The losses that need no kernel of their own, with the arguments of `torch.nn.functional`."""

from __future__ import annotations

import math

import numpy as np

from .. import _core
from .._frontend.objects import Tensor, TensorLike, operands, with_indices
from ._checks import as_indices, check_choice, common_shape, widened
from .elementwise import exp, log, maximum, stop_gradient, where
from .reductions import cumulative_sum
from .shapes import concat, embedding, expand_dims, pad, stack, take, take_along_axis

# Stands for log(0). As it is finite, differences of it are not NaN.
_IMPOSSIBLE = -1e30


def huber_loss(
    input: Tensor, target: TensorLike, reduction: str = "mean", delta: float = 1.0, weight: TensorLike | None = None
) -> Tensor:
    """Half the square of errors up to `delta`, and linear beyond."""
    if not delta > 0:
        raise ValueError(f"huber_loss: delta must be positive, not {delta}")
    error = widened("huber_loss", input) - _fitting("huber_loss", input, target)
    losses = where(abs(error) <= delta, error * error * 0.5, (abs(error) - delta / 2) * delta)
    losses = losses if weight is None else losses * _fitting("huber_loss", input, weight)
    return _reduced("huber_loss", losses, reduction).astype(input.dtype)


def kl_div(input: Tensor, target: TensorLike, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """`input` holds log-probabilities. The reduction "batchmean" gives the divergence of a sample; "mean" does not."""
    check_choice("kl_div", "reduction", reduction, "mean", "batchmean", "sum", "none")
    logs, given = widened("kl_div", input), _fitting("kl_div", input, target)
    shares, wanted_logs = (exp(given), given) if log_target else (given, log(given))
    losses = where(shares == 0, 0, shares * (wanted_logs - logs))
    if reduction == "batchmean":
        losses, reduction = losses.sum(range(1, losses.ndim)), "mean"
    return _reduced("kl_div", losses, reduction).astype(input.dtype)


def nll_loss(
    input: Tensor,
    target: TensorLike,
    weight: TensorLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """`cross_entropy` for log-probabilities. The classes lie along axis 1."""
    logs, labels = widened("nll_loss", input), with_indices(input, target)[1]
    axis = int(logs.ndim > 1)
    if not logs.ndim or labels.shape != logs.shape[:axis] + logs.shape[axis + 1 :]:
        raise ValueError(f"nll_loss: {input._handle} needs a label for each sample, and got {labels._handle}")
    class_weights = input.context.ones(logs.shape[axis]) if weight is None else operands(logs, weight)[1]
    if class_weights.shape != (logs.shape[axis],):
        raise ValueError(f"nll_loss: {input._handle} needs a weight for each class, and got {class_weights._handle}")
    labels = as_indices("nll_loss", "class indices", labels)
    counts = labels != _core.integer(ignore_index)
    labels = where(counts, labels, 0)
    weights = where(counts, _looked_up(class_weights.astype("float32"), labels), 0)
    losses = where(counts, -take_along_axis(logs, expand_dims(labels, axis), axis).reshape(labels.shape) * weights, 0)
    loss = losses.sum() / weights.sum() if reduction == "mean" else _reduced("nll_loss", losses, reduction)
    return loss.astype(input.dtype)


def ctc_loss(
    log_probs: Tensor,
    targets: TensorLike,
    input_lengths: TensorLike,
    target_lengths: TensorLike,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Minus the log-probability of all alignments of each target with `log_probs`, which are (time, batch, classes).

    The targets are padded to (batch, length), or joined in one vector. "mean" divides each loss by its target's length.
    """
    op, logs = "ctc_loss", widened("ctc_loss", log_probs)
    given = targets, input_lengths, target_lengths
    labels, steps, lengths = (as_indices(op, "targets and lengths", with_indices(logs, x)[1]) for x in given)
    count = logs.shape[1] if logs.ndim == 3 else 1
    fit = labels.ndim == 1 or (labels.ndim == 2 and len(labels) == count)
    if logs.ndim not in (2, 3) or not fit or steps.size != count or lengths.size != count:
        raise ValueError(
            f"{op}: {log_probs._handle} must be (time, batch, classes) with a target and two lengths for each sample, "
            f"and got {labels._handle}, {steps._handle} and {lengths._handle}"
        )
    if not 0 <= _core.integer(blank) < logs.shape[-1]:
        raise ValueError(f"{op}: blank {blank} is not a class of {log_probs._handle}")
    logs, steps, lengths = logs.reshape(len(logs), count, logs.shape[-1]), steps.reshape(count), lengths.reshape(count)
    if labels.ndim == 1:
        longest = len(labels) if isinstance(target_lengths, Tensor) else int(np.max(target_lengths, initial=0))
        labels = _unjoined(labels, lengths, longest)
    lengths = _within(lengths, labels.shape[1] + 1)
    losses = -_log_likelihoods(logs, labels, _within(steps, len(logs) + 1), lengths, blank)
    losses = where(losses > -_IMPOSSIBLE / 2, 0 if zero_infinity else math.inf, losses)
    losses = losses / maximum(lengths, 1) if reduction == "mean" else losses.reshape(log_probs.shape[1:-1])
    return _reduced(op, losses, reduction).astype(log_probs.dtype)


def _unjoined(joined: Tensor, lengths: Tensor, longest: int) -> Tensor:
    places, starts = joined.context.arange(longest), cumulative_sum(lengths) - lengths
    return take(pad(joined, (1, 0)), where(places < lengths[:, None], starts[:, None] + places + 1, 0))


def _log_likelihoods(logs: Tensor, labels: Tensor, steps: Tensor, lengths: Tensor, blank: int) -> Tensor:
    """The forward algorithm. Its states are a target's labels, with a blank before, between and after them."""
    context, (count, longest) = logs.context, labels.shape
    labels = _within(where(context.arange(longest) < lengths[:, None], labels, blank), logs.shape[-1])
    pairs = stack([context.full(labels.shape, blank), labels], -1).reshape(count, 2 * longest)
    states = pad(pairs, [(0, 0), (0, 1)], constant_values=blank)
    skips = where(states == pad(states, [(0, 0), (2, 0)], constant_values=blank)[:, :-2], _IMPOSSIBLE, 0.0)
    # Time comes first and the batch last, so that each step shifts whole rows.
    is_running = (context.arange(len(logs))[:, None] < steps)[:, None]
    emitted = where(is_running, maximum(take_along_axis(logs, states[None], 2), _IMPOSSIBLE).mT, 0)
    skips, border = skips.T, context.full((2, count), _IMPOSSIBLE)
    totals = where(context.arange(2 * longest + 1)[:, None] == 0, context.zeros(count), _IMPOSSIBLE)
    for emission, goes_on in zip(emitted, is_running, strict=True):
        earlier = concat([border, totals])
        totals = where(goes_on, _log_of_sum(earlier[2:], earlier[1:-1], earlier[:-2] + skips) + emission, totals)
    ends = take_along_axis(concat([border, totals]), 2 * lengths + context.arange(1, 3)[:, None], 0)
    return _log_of_sum(ends[0], ends[1])


def _log_of_sum(first: Tensor, *others: Tensor) -> Tensor:
    peak = first
    for other in others:
        peak = maximum(peak, other)
    peak = stop_gradient(peak)
    return log(sum((exp(other - peak) for other in others), exp(first - peak))) + peak


def _looked_up(vector: Tensor, indices: Tensor) -> Tensor:
    """Unlike with `take`, a run refuses negative indices too."""
    return embedding(indices, vector[:, None]).reshape(indices.shape)


def _within(indices: Tensor, count: int) -> Tensor:
    return _looked_up(indices.context.arange(count), indices)


def _fitting(op: str, input: Tensor, target: TensorLike) -> Tensor:
    """Broadcasting (n, 1) against (n,) is nearly always a mistake, and would train on nonsense in silence."""
    tensor = operands(input.astype("float32"), target)[1]
    if common_shape(op, input, tensor) != input.shape:
        raise ValueError(f"{op}: {tensor._handle} does not fit {input._handle}")
    return tensor.astype("float32")


def _reduced(op: str, losses: Tensor, reduction: str) -> Tensor:
    check_choice(op, "reduction", reduction, "mean", "sum", "none")
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()

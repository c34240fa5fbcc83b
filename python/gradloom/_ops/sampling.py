"""Random draws, new on every run of a graph."""

from __future__ import annotations

import math

from .. import _core
from .._frontend.objects import Tensor, TensorLike, operands
from ._checks import checked_axis, common_dtype, common_shape, widened
from .elementwise import log, maximum, where
from .reductions import argmax, cumulative_sum, searchsorted, top_k
from .shapes import take


def normal(mean: TensorLike, std: TensorLike = 1.0) -> Tensor:
    """mean + std * noise, so that gradients reach both. One of them is a tensor; `ctx.normal` takes a shape."""
    if isinstance(std, int | float) and not std >= 0:
        raise ValueError(f"normal: std cannot be {std}")
    center, spread = operands(mean, std)
    noise = center.context.normal(common_shape("normal", center, spread))
    return (widened("normal", center) + noise * widened("normal", spread)).astype(common_dtype(center, spread))


def categorical(logits: Tensor, axis: int = -1) -> Tensor:
    """An int64 index along `axis`, with the probabilities softmax(logits)."""
    x = widened("categorical", logits)
    axis = checked_axis("categorical", x, axis)
    return argmax(_perturbed(x - x.max(axis, True)), axis)


def multinomial(input: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
    """Indices along the last axis, drawn in proportion to its weights. They replace that axis.

    A run raises IndexError if a weight is negative or not finite, or if too few are positive.
    """
    weights, count = widened("multinomial", input), _core.integer(num_samples)
    classes = weights.shape[checked_axis("multinomial", weights, -1)]
    if count < 1 or classes < (1 if replacement else count):
        raise ValueError(
            f"multinomial: cannot draw {count} from {input._handle}" + " without replacement" * (not replacement)
        )
    if replacement:
        totals = cumulative_sum(weights, -1)
        draws = input.context.random((*weights.shape[:-1], count)) * totals[..., -1:]
        is_one_row = weights.ndim == 1
        picks = (
            searchsorted(totals, draws, "right") if is_one_row else (totals[..., None, :] <= draws[..., None]).sum(-1)
        )
    else:
        picks = top_k(_perturbed(log(weights)), count)[1]
    are_weights = ((weights >= 0) & (weights < math.inf)).sum(-1, True) == classes
    are_enough = (weights > 0).sum(-1, True) >= (1 if replacement else count)
    return take(input.context.arange(classes), where(are_weights & are_enough, picks, classes))


def _perturbed(logits: Tensor) -> Tensor:
    """With Gumbel noise, after which the order of the elements is a draw without replacement."""
    return logits - log(-log(maximum(logits.context.random(logits.shape), 2.0**-25)))

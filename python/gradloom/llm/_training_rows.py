"""From examples to the rows that training runs on, and the loss of a batch of those."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from .. import _ops as ops, nn
from .._frontend import Tensor
from ..data import Dataset
from ._decoder import CausalLM
from ._packing import IGNORED, Example, _places, pack

USUAL_LENGTH = 512
# A small data set gets shorter rows, so that an epoch has several steps.
_LEAST_ROWS = 16
# What a row costs beside its tokens, in tokens: mainly a pass over the weights.
_ROW_OVERHEAD = 32
_SAMPLED_EXAMPLES = 2048


def row_length(examples: Sequence[Example], most: int) -> int:
    """The length, from the longest example's up to `most`, at which packed rows take the least time."""
    lengths = [len(example.tokens) for example in examples]
    longest, sample = max(lengths), lengths[:: math.ceil(len(lengths) / _SAMPLED_EXAMPLES)]
    most = max(longest, min(most, sum(lengths) // _LEAST_ROWS))
    choices = [*range(most, max(longest, most // 2), -max(8, most // 512 * 8)), longest]
    return min(choices, key=lambda length: (max(_places(sample, length))[0] + 1) * (length + _ROW_OVERHEAD))


def rows_of(examples: Sequence[Example], length: int) -> Dataset:
    """Tokens, starts and labels. Where many tokens do not count, only the others' labels, and their columns."""
    tokens, labels, starts = pack(examples, length)
    most_counted = max(int((labels != IGNORED).sum(axis=1).max()), 1)
    if most_counted > 0.9 * length:
        return Dataset((tokens, starts, labels))
    columns = np.argsort(labels == IGNORED, axis=1, kind="stable")[:, :most_counted].astype(np.int32)
    return Dataset((tokens, starts, np.take_along_axis(labels, columns, 1), columns))


class TokenLosses(nn.Module):
    """From a batch of `rows_of` to each label's loss, and whether it counts."""

    def __init__(self, model: CausalLM) -> None:
        self.base = model
        self.eval()  # Or `fit` would take the base's mode as meant, and leave its dropout off.

    def forward(
        self, tokens: Tensor, starts: Tensor, labels: Tensor, columns: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        def pick(x: Tensor) -> Tensor:
            if columns is None:
                return x
            row_starts = x.context.arange(len(x))[:, None] * x.shape[1]
            return ops.take(x.reshape(tokens.size, -1), columns + row_starts, axis=0)

        return self.base._loss(self.base._hidden(tokens, starts, pick), labels, "none"), labels != IGNORED


def mean_loss(output: tuple[Tensor, Tensor]) -> Tensor:
    """In this form, `fit` weighs the parts of a batch by their counted tokens."""
    losses, counts = output
    return losses.sum() / counts.astype("float32").sum()

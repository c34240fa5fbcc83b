"""The frequencies of rotary embeddings, and the ways in which models stretch them for longer texts."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from .._arrays import Array


@dataclass(frozen=True)
class Yarn:
    """Pairs that turn over `beta_fast` times in the original context are not slowed; under `beta_slow`, fully."""

    original_length: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True


@dataclass(frozen=True)
class Rotary:
    base: float
    factor: float = 1.0  # Slows every pair, or those that `yarn` picks.
    yarn: Yarn | None = None
    divisors: tuple[float, ...] | None = None  # Slows each pair by a number of its own.
    magnitude: float = 1.0  # Of the cosines and sines.

    def frequencies(self, head_dim: int) -> Array:
        """In radians per position, for each pair of a head's values."""
        slowed = 1.0 if self.yarn is None else self._ramp(self.yarn, head_dim)
        plain = plain_frequencies(self.base, head_dim)
        return np.asarray(plain * (1 - slowed + slowed / self.factor) / (self.divisors or 1), np.float32)

    def _ramp(self, yarn: Yarn, head_dim: int) -> Array:
        low, high = (
            head_dim / 2 * math.log(yarn.original_length / (2 * math.pi * turns), self.base)
            for turns in (yarn.beta_fast, yarn.beta_slow)
        )
        if yarn.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, head_dim - 1)
        return np.clip((np.arange(head_dim // 2) - low) / (high - low or 1e-3), 0, 1)


def plain_frequencies(base: float, head_dim: int) -> Array:
    return np.asarray(base ** -(np.arange(0, head_dim, 2) / head_dim))


def llama3_divisors(frequencies: Array, factor: float, low: float, high: float, original_length: int) -> Array:
    """Pairs that turn over `high` times in the original context are not slowed; under `low`, by `factor`."""
    kept = np.interp(original_length * frequencies / (2 * math.pi), [low, high], [0, 1])
    return np.asarray(1 / (kept + (1 - kept) / factor), np.float32)


def yarn_magnitude(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def interleave_rows(rows: Array, heads: int, undo: bool = False) -> Array:
    """Reorders the rows of a query or key projection, or its bias, from rotating halves to rotating neighbours."""
    split = (heads, -1, 2) if undo else (heads, 2, -1)
    return rows.reshape(*split, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)

"""Choosing the next token, and ending at a stop string."""

from __future__ import annotations

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from .._arrays import Array

PENALIZED_TOKENS = 64
_COLUMNS = 2048


def _check(name: str, value: Any, kind: type, rule: str, low: float, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high or value == math.inf:  # type: ignore[operator]
        raise ValueError(f"{name} must be {rule}, not {value!r}")


def _largest(logits: Array, count: int) -> Array:
    """The ids of the `count` largest, in no order. NaN counts as the largest of all."""
    rows = len(logits) // _COLUMNS
    if count == 1:
        return np.array([logits.argmax()])
    if rows < 4 or count > _COLUMNS // 4:
        return np.argpartition(logits, -count)[-count:]
    # Seen as a table, they lie in the columns with the largest maxima, or after the last whole row.
    columns = np.argpartition(logits[: rows * _COLUMNS].reshape(rows, _COLUMNS).max(axis=0), -count)[-count:]
    ids = np.append(np.arange(0, rows * _COLUMNS, _COLUMNS)[:, None] + columns, np.arange(rows * _COLUMNS, len(logits)))
    return ids[np.argpartition(logits[ids], -count)[-count:]]


class Sampler:
    """Applies, in llama.cpp's order: the repeat penalty, top-k, top-p, min-p, and then the temperature.

    A temperature of 0 takes the likeliest token. A `top_k` or `min_p` of 0, and a `top_p` or `repeat_penalty` of 1,
    turn that step off."""

    def __init__(
        self,
        temperature: float = 0.8,
        top_k: int = 40,
        top_p: float = 0.95,
        min_p: float = 0.05,
        repeat_penalty: float = 1.0,
        seed: int | None = None,
    ) -> None:
        _check("temperature", temperature, Real, "a number that is 0 or more", 0)
        _check("top_k", top_k, Integral, "an integer that is 0 or more", 0)
        _check("top_p", top_p, Real, "a number from 0 to 1", 0, 1)
        _check("min_p", min_p, Real, "a number from 0 to 1", 0, 1)
        _check("repeat_penalty", repeat_penalty, Real, "a number above 0", math.ulp(0))
        if seed is not None:
            _check("seed", seed, Integral, "an integer that is 0 or more", 0)
        self.temperature, self.top_k, self.top_p, self.min_p = temperature, top_k, top_p, min_p
        self.repeat_penalty = repeat_penalty
        self._random = random.Random(None if seed is None else int(seed))  # NumPy's takes long to import.

    def __call__(self, logits: Array, previous_ids: Sequence[int] = ()) -> int:
        ids, weights = self.candidates(logits, previous_ids)
        totals = np.cumsum(weights)
        return int(ids[np.searchsorted(totals[:-1], self._random.random() * totals[-1], side="right")])

    def candidates(self, logits: Array, previous_ids: Sequence[int] = ()) -> tuple[Array, Array]:
        """The tokens that may be drawn, and weights in proportion to their chances."""
        logits = self._penalized(np.asarray(logits, np.float32), previous_ids)
        count = 1 if self.temperature == 0 else self.top_k
        ids = _largest(logits, count) if 0 < count < len(logits) else None
        logits = logits if ids is None else logits[ids]
        if not math.isfinite(peak := float(logits.max())):
            token = logits.argmax() if ids is None else ids[logits.argmax()]
            raise ValueError(f"the model's logit for token {token} is {peak}; its weights or adapter may be damaged")
        if count == 1:
            return np.zeros(1, int) if ids is None else ids, np.ones(1)
        chances = logits - peak
        np.exp(chances, out=chances)
        total = float(chances.sum())
        # All that are below the second floor have less than 1 - top_p together, so they need no sorting.
        kept = np.flatnonzero(chances >= min(1, max(self.min_p, (1 - self.top_p) * total / len(chances))))
        if self.top_p < 1:
            kept = kept[np.argsort(-logits[kept])]
            kept = kept[: np.searchsorted(np.cumsum(chances[kept], dtype=np.float64), self.top_p * total) + 1]
        with np.errstate(over="ignore"):
            weights = np.exp((logits[kept].astype(np.float64) - peak) / self.temperature)
        return kept if ids is None else ids[kept], weights

    def _penalized(self, logits: Array, previous_ids: Sequence[int]) -> Array:
        if logits.ndim != 1 or not logits.size:
            raise ValueError(f"the logits must have the shape (vocabulary,), not {logits.shape}")
        if self.repeat_penalty == 1:
            return logits
        recent = np.asarray(previous_ids[-PENALIZED_TOKENS:], np.int64)
        logits, values = logits.copy(), logits[recent]
        logits[recent] = np.where(values > 0, values / self.repeat_penalty, values * self.repeat_penalty)
        return logits


def until_stop(pieces: Iterable[str], stop_strings: str | Iterable[str] | None) -> Iterator[str]:
    """The pieces up to the first stop string to be complete. Text that may begin one is held back meanwhile."""
    stops = [stop_strings] if isinstance(stop_strings, str) else list(stop_strings or ())
    if not all(isinstance(stop, str) and stop for stop in stops):
        raise ValueError(f"each stop string must be a str that is not empty, not {stops!r}")
    return _until_stop(pieces, stops)


def _until_stop(pieces: Iterable[str], stops: list[str]) -> Iterator[str]:
    held, longest = "", max(map(len, stops), default=0)
    for piece in pieces:
        held += piece
        if found := [(start + len(stop), start) for stop in stops if (start := held.find(stop)) >= 0]:
            held = held[: min(found)[1]]
            break
        starts = range(max(0, len(held) - longest + 1), len(held))
        safe = next((i for i in starts if any(stop.startswith(held[i:]) for stop in stops)), len(held))
        if safe:
            yield held[:safe]
            held = held[safe:]
    if held:
        yield held

"""Ops whose outputs have sizes that depend on the values of their inputs. They choose with NumPy."""

from typing import Any, Literal

import numpy as np

from ..._arrays import Array
from .._values import Value
from .registry import Call, axis_of, converts, formulas

SELECTING_OPS = ("Compress", "NonMaxSuppression", "NonZero", "Unique")

formulas(Array, NonZero=lambda x: np.argwhere(x).T.astype(np.int64))


@converts("Compress")
def compress(call: Call, x: Value, condition: Array, *, axis: int | None = None) -> Any:
    x, axis = (x.reshape(x.size), 0) if axis is None else (x, axis_of(x, axis))
    xp, (source, picks) = call.alike(x, np.flatnonzero(condition[: x.shape[axis]]))
    return xp.take(source, picks, axis=axis)


@converts("Unique")
def unique(x: Array, *, axis: int | None = None, sorted: Literal[0, 1] = 1) -> tuple[Array, ...]:
    x, axis = (x.ravel(), 0) if axis is None else (x, axis_of(x, axis))
    keys = x.astype(np.float32) if x.dtype.name == "bfloat16" else x
    _, firsts, inverse, counts = np.unique(keys, True, True, True, axis if x.ndim > 1 else None)
    order = np.arange(len(firsts)) if sorted else np.argsort(firsts)
    indices = (firsts[order], np.argsort(order)[inverse.ravel()], counts[order])
    return (np.take(x, firsts[order], axis), *(part.astype(np.int64) for part in indices))


@converts("NonMaxSuppression")
def non_max_suppression(
    boxes: Array,
    scores: Array,
    most: int | None = None,
    most_overlap: float | None = None,
    least_score: float | None = None,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> Array:
    if scores.ndim != 3 or boxes.shape != (len(scores), scores.shape[2], 4):
        raise ValueError(f"boxes of shape {boxes.shape} do not fit scores of shape {scores.shape}")
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    lows, highs = np.minimum(first, second), np.maximum(first, second)
    areas, selected = (highs - lows).prod(-1), []
    for image, kind in np.ndindex(scores.shape[:2]):
        low, high, area, score = lows[image], highs[image], areas[image], scores[image, kind]
        left = np.arange(len(score)) if least_score is None else np.flatnonzero(score > least_score)
        left = left[np.argsort(-score[left], kind="stable")]
        for _ in range(most or 0):
            if not len(left):
                break
            best, left = left[0], left[1:]
            selected.append((image, kind, best))
            shared = (np.minimum(high[left], high[best]) - np.maximum(low[left], low[best])).clip(0).prod(-1)
            left = left[~(shared / (area[left] + area[best] - shared) > (most_overlap or 0))]
    return np.array(selected, np.int64).reshape(-1, 3)

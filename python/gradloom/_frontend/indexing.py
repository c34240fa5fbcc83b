"""NumPy's indexing syntax, as slices and gathers."""

from __future__ import annotations

import math
import operator
from types import EllipsisType
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from .. import _core
from .._arrays import Array, exact
from .._core import Tensor


class _Mask(NamedTuple):
    """One axis of a boolean array."""

    size: int
    indices: Array


def _parts(x: Tensor, key: list[Any]) -> tuple[list[Any], bool]:
    """One part per axis, plus None for each new one; and whether the parts that gather stand together in the key."""
    parts: list[Any] = []
    for part in key:
        if isinstance(part, Tensor) and part.dtype == bool:
            raise TypeError("a boolean tensor cannot index, as the shape would depend on its values; use gl.where")
        if isinstance(part, list | tuple | np.ndarray):
            array = np.asarray(part)
            if array.size and (array.dtype.kind not in "biu" or (array.dtype == bool and not array.ndim)):
                raise TypeError(f"cannot index {x} with an array of {array.dtype} and shape {array.shape}")
            parts += map(_Mask, array.shape, np.nonzero(array)) if array.dtype == bool else [array]
        elif isinstance(part, Tensor | slice | SupportsIndex | EllipsisType | None) and not isinstance(part, bool):
            parts.append(part)
        else:
            raise TypeError(f"cannot index {x} with {part!r}")
    used = sum(part is not None and part is not ... for part in parts)
    dots = [place for place, part in enumerate(parts) if part is ...]
    if used > len(x.shape) or len(dots) > 1:
        raise IndexError(f"too many indices for {x}")
    gathering = [
        place for place, part in enumerate(parts) if not (part is None or part is ... or isinstance(part, slice))
    ]
    together = not gathering or gathering[-1] - gathering[0] == len(gathering) - 1
    place = dots[0] if dots else len(parts)
    parts[place : place + 1] = [slice(None)] * (len(x.shape) - used)
    return parts, together


def _known_indices(x: Tensor, part: Any, size: int) -> Array:
    if isinstance(part, _Mask):
        if part.size != size:
            raise IndexError(f"a mask of size {part.size} does not fit an axis of size {size} of {x}")
        return part.indices
    indices = part if isinstance(part, np.ndarray) else np.asarray(operator.index(part))
    if (outside := indices[(indices < -size) | (indices >= size)]).size:
        raise IndexError(f"index {outside[0]} is out of range for an axis of size {size} of {x}")
    return np.asarray(indices.astype(np.int64) % max(size, 1))


def _constant_beside(x: Tensor, indices: Array) -> Tensor:
    constant = x.context.leaf("constant", indices.shape, "int64")
    constant.write(exact(indices, constant), 0)
    return constant


def _gather(x: Tensor, picks: dict[int, Tensor], together: bool) -> Tensor:
    """Takes from several axes at once, by one index into their product."""
    axes = list(picks)
    flat = picks[axes[0]]
    if len(axes) > 1:
        shapes = [indices.shape for indices in picks.values()]
        try:
            flat = _core.full(x.context, np.broadcast_shapes(*shapes), 0, "int64")
        except ValueError:
            raise IndexError(f"indices of shapes {shapes} into {x} do not broadcast") from None
        for axis, indices in picks.items():  # Taking from a range checks an index and makes it positive.
            checked = _core.take(_core.arange(x.context, 0, x.shape[axis], 1, True, "int64"), indices, 0)
            flat = _core.elementwise("add", flat, [_core.elementwise("multiply", flat, [flat, x.shape[axis]]), checked])
    others = [axis for axis in range(len(x.shape)) if axis not in picks]
    place = axes[0] if together else 0
    sizes = [x.shape[axis] for axis in others]
    sizes.insert(place, math.prod(x.shape[axis] for axis in axes))
    joined = _core.reshape(_core.permute_dims(x, others[:place] + axes + others[place:]), sizes)
    return _core.take(joined, flat, place)


def index(x: Tensor, key: list[Any]) -> Tensor:
    parts, together = _parts(x, key)
    gathers = any(isinstance(part, Tensor | np.ndarray | _Mask) for part in parts)
    result, shape, axis = x, [], 0
    picks: dict[int, Tensor] = {}
    for part in parts:
        if part is None:
            shape.append(1)
            continue
        size = x.shape[axis]
        if isinstance(part, slice):
            span = range(*part.indices(size))
            result = _core.slice(result, axis, span.start, len(span), span.step if len(span) > 1 else 1)
            shape.append(len(span))
        elif gathers:
            picks[len(shape)] = part if isinstance(part, Tensor) else _constant_beside(x, _known_indices(x, part, size))
            shape.append(size)
        else:
            result = _core.slice(result, axis, int(_known_indices(x, part, size)), 1, 1)
        axis += 1
    result = _core.reshape(result, shape)
    return _gather(result, picks, together) if picks else result

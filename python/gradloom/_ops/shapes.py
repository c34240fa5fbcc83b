"""Ops that rearrange, join or pick elements."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence, Sized

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .. import _core
from .._arrays import IntOrInts, dtype_name, ints
from .._frontend.objects import Axes, Tensor, TensorLike, beside, call, handle_of, operands, with_indices
from ._checks import as_indices, checked_axis
from .elementwise import where
from .reductions import argsort


def reshape(x: Tensor, shape: IntOrInts) -> Tensor:
    return call(_core.reshape, x, shape)


def flatten(x: Tensor, start_axis: int = 0, end_axis: int = -1) -> Tensor:
    return call(_core.flatten, x, start_axis, end_axis)


def expand_dims(x: Tensor, axis: IntOrInts = 0) -> Tensor:
    return call(_core.expand_dims, x, axis)


def squeeze(x: Tensor, axis: Axes = None) -> Tensor:
    return call(_core.squeeze, x, axis)


def permute_dims(x: Tensor, axes: IntOrInts) -> Tensor:
    return call(_core.permute_dims, x, axes)


def moveaxis(x: Tensor, source: int, destination: int) -> Tensor:
    return call(_core.moveaxis, x, source, destination)


def swapaxes(x: Tensor, axis1: int, axis2: int) -> Tensor:
    return call(_core.swapaxes, x, axis1, axis2)


def matrix_transpose(x: Tensor) -> Tensor:
    return swapaxes(x, -2, -1)


def broadcast_to(x: Tensor, shape: IntOrInts) -> Tensor:
    return call(_core.broadcast_to, x, shape)


def flip(x: Tensor, axis: Axes = None) -> Tensor:
    return call(_core.flip, x, axis)


def roll(x: Tensor, shift: IntOrInts, axis: Axes = None) -> Tensor:
    """Moves elements on by `shift`, and those that pass the end to the start. Without an axis, as if `x` were flat."""
    if axis is None:
        return roll(flatten(x), shift, 0).reshape(x.shape)
    shape, shifts, axes = handle_of(x).shape, ints(shift), ints(axis)
    if len(shifts) not in (1, len(axes)):
        raise ValueError(f"roll: needs one shift, or one for each axis, and got {shift} for the axes {axis}")
    for step, given in zip(itertools.cycle(shifts), axes):
        if (size := shape[checked_axis("roll", x, given)]) and step % size:
            x = concat(split(x, [-step % size], given)[::-1], given)
    return x


def tile(x: Tensor, repetitions: IntOrInts) -> Tensor:
    return call(_core.tile, x, repetitions)


def repeat(x: Tensor, repeats: int, axis: int | None = None) -> Tensor:
    return call(_core.repeat, flatten(x) if axis is None else x, repeats, 0 if axis is None else axis)


def _joined(join: Callable[..., _core.Tensor], arrays: Sequence[TensorLike], axis: int | None) -> Tensor:
    if isinstance(arrays, str | bytes) or not isinstance(arrays, Sized) or getattr(arrays, "ndim", 1) == 0:
        _core.refuse(arrays, "a sequence of Tensors")
    if not len(arrays):
        raise ValueError(f"{join.__name__}: needs at least one tensor")
    tensors = operands(*arrays)
    if axis is None and join is _core.concat:
        tensors, axis = list(map(flatten, tensors)), 0
    return tensors[-1].context._wrap(join([tensor._handle for tensor in tensors], axis))


def concat(arrays: Sequence[TensorLike], axis: int | None = 0) -> Tensor:
    return _joined(_core.concat, arrays, axis)


def stack(arrays: Sequence[TensorLike], axis: int = 0) -> Tensor:
    return _joined(_core.stack, arrays, axis)


def split(x: Tensor, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """As NumPy's: into a number of equal parts, or at the given indices."""
    if not -len(handle_of(x).shape) <= _core.integer(axis) < x.ndim:
        raise ValueError(f"split: axis {axis} is out of range for {x._handle}")
    size = x.shape[axis]
    if isinstance(count := indices_or_sections, int | np.integer):
        if count < 1 or size % count or count > max(size, 2**16):
            raise ValueError(f"split: axis {axis} of {x._handle} does not divide into {count} equal parts")
        return list(map(x.context._wrap, _core.split(x._handle, [size // count] * count, axis)))
    spans = (range(size)[start:stop] for start, stop in itertools.pairwise([0, *ints(indices_or_sections), size]))
    return [call(_core.slice, x, axis, span.start, len(span), 1) for span in spans]


def unstack(x: Tensor, axis: int = 0) -> tuple[Tensor, ...]:
    return tuple(moveaxis(x, axis, 0))


def pad(x: Tensor, pad_width: ArrayLike, mode: str = "constant", constant_values: float = 0) -> Tensor:
    """As NumPy's, with the modes "constant", "reflect", "edge" and "wrap". A negative width crops."""
    widths, wanted = np.asarray(pad_width), (len(handle_of(x).shape), 2)
    try:
        before, after = np.broadcast_to(widths, wanted).T
    except ValueError:
        choices = "one width, one (before, after) pair, or a pair per axis"
        raise ValueError(f"pad: {x._handle} needs {choices}, not {pad_width!r}") from None
    return call(_core.pad, x, before, after, mode, constant_values)


def take(x: TensorLike, indices: TensorLike, axis: int | None = None) -> Tensor:
    """Replaces `axis` by the axes of `indices`. Without an axis, `x` is flattened."""
    source, picks = with_indices(x, indices)
    return call(_core.take, flatten(source) if axis is None else source, picks, 0 if axis is None else axis)


def take_along_axis(x: TensorLike, indices: TensorLike, axis: int = -1) -> Tensor:
    source, picks = with_indices(x, indices)
    return call(_core.take_along_axis, source, picks, axis)


def scatter_add(x: Tensor, indices: TensorLike, updates: TensorLike, axis: int = 0) -> Tensor:
    """`x`, plus each update at the place that `take_along_axis` would read. Repeated indices add up."""
    return call(_core.scatter_add, x, with_indices(x, indices)[1], beside(x, updates), axis)


def scatter(x: Tensor, indices: TensorLike, updates: TensorLike, axis: int = 0) -> Tensor:
    """`x` with each update at the place that `take_along_axis` would read. Of repeated indices, the last wins."""
    x = operands(x)[0]
    places, values = as_indices("scatter", "indices", with_indices(x, indices)[1]), operands(x, updates)[1]
    size = x.shape[axis := checked_axis("scatter", x, axis)]
    shape = (*x.shape[:axis], places.shape[axis] if places.ndim == x.ndim else 0, *x.shape[axis + 1 :])
    sizes = (pair for given in (places, values) for pair in zip(given.shape[::-1], shape[::-1], strict=False))
    if places.ndim != x.ndim or values.ndim > x.ndim or any(own not in (1, wanted) for own, wanted in sizes):
        raise ValueError(
            f"scatter: the indices {places._handle} and updates {values._handle} do not fit {x._handle} "
            f"along axis {axis}"
        )
    if not shape[axis]:
        return x
    # Each place learns which update it gets, counted from 1. A stable sort puts that last among those of its index.
    places = moveaxis(where((places < 0) & (places >= -size), places + size, places), axis, -1)
    order = argsort(places)
    places = take_along_axis(places, order)
    is_last = places != pad(places[..., 1:], [*[(0, 0)] * (x.ndim - 1), (0, 1)], constant_values=-1)
    nobody = x.context.zeros((*places.shape[:-1], size), "int64")
    winners = moveaxis(scatter_add(nobody, places, where(is_last, order + 1, 0), -1), -1, axis)
    return where(winners > 0, take_along_axis(broadcast_to(values.astype(x.dtype), shape), winners - 1, axis), x)


def update_slice(x: Tensor, update: TensorLike, start: TensorLike, axis: int = 0) -> Tensor:
    """`x` with `update` in its place from `start` on along `axis`. The start may be a tensor.

    A graph that assigns the result to the leaf `x`, and reads `x` nowhere else, writes only that part.
    """
    return call(_core.update_slice, x, beside(x, update), with_indices(x, start)[1], axis)


def embedding(input: TensorLike, weight: TensorLike, padding_idx: int | None = None) -> Tensor:
    table, picks = with_indices(weight, input)
    return call(_core.embedding, picks, table, padding_idx)


def one_hot(x: Tensor, num_classes: int, dtype: DTypeLike = "float32") -> Tensor:
    return call(_core.one_hot, x, num_classes, dtype_name(dtype))


def tril(x: Tensor, k: int = 0) -> Tensor:
    return call(_core.tril, x, k)


def triu(x: Tensor, k: int = 0) -> Tensor:
    return call(_core.triu, x, k)


def full_like(x: Tensor, fill_value: float, dtype: DTypeLike | None = None) -> Tensor:
    shape = handle_of(x).shape
    return x.context.full(shape, fill_value, x.dtype if dtype is None else dtype)


def zeros_like(x: Tensor, dtype: DTypeLike | None = None) -> Tensor:
    return full_like(x, 0, dtype)


def ones_like(x: Tensor, dtype: DTypeLike | None = None) -> Tensor:
    return full_like(x, 1, dtype)

"""Ops that rearrange, join or pick elements."""

from __future__ import annotations

import itertools
from collections.abc import Sequence, Sized

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .. import _core
from .._arrays import IntOrInts, dtype_name, ints
from .._frontend import (
    Axes,
    Context,
    Tensor,
    TensorLike,
    axes_list,
    blames_arguments,
    call,
    handle_of,
    operands,
    with_indices,
)


@blames_arguments
def reshape(x: Tensor, shape: IntOrInts) -> Tensor:
    return call(_core.reshape, x, ints(shape))


@blames_arguments
def flatten(x: Tensor, start_axis: int = 0, end_axis: int = -1) -> Tensor:
    return call(_core.flatten, x, start_axis, end_axis)


@blames_arguments
def expand_dims(x: Tensor, axis: IntOrInts = 0) -> Tensor:
    return call(_core.expand_dims, x, ints(axis))


@blames_arguments
def squeeze(x: Tensor, axis: Axes = None) -> Tensor:
    return call(_core.squeeze, x, axes_list(axis))


@blames_arguments
def permute_dims(x: Tensor, axes: IntOrInts) -> Tensor:
    return call(_core.permute_dims, x, ints(axes))


@blames_arguments
def moveaxis(x: Tensor, source: int, destination: int) -> Tensor:
    return call(_core.moveaxis, x, source, destination)


@blames_arguments
def swapaxes(x: Tensor, axis1: int, axis2: int) -> Tensor:
    return call(_core.swapaxes, x, axis1, axis2)


@blames_arguments
def matrix_transpose(x: Tensor) -> Tensor:
    return swapaxes(x, -2, -1)


@blames_arguments
def broadcast_to(x: Tensor, shape: IntOrInts) -> Tensor:
    return call(_core.broadcast_to, x, ints(shape))


@blames_arguments
def flip(x: Tensor, axis: Axes = None) -> Tensor:
    return call(_core.flip, x, axes_list(axis))


@blames_arguments
def tile(x: Tensor, repetitions: IntOrInts) -> Tensor:
    return call(_core.tile, x, ints(repetitions))


@blames_arguments
def repeat(x: Tensor, repeats: int, axis: int | None = None) -> Tensor:
    return call(_core.repeat, flatten(x) if axis is None else x, repeats, 0 if axis is None else axis)


def _several(name: str, arrays: Sequence[TensorLike]) -> tuple[Context, list[_core.Tensor]]:
    if isinstance(arrays, str | bytes) or not isinstance(arrays, Sized) or getattr(arrays, "ndim", 1) == 0:
        _core.refuse(arrays, "a sequence of Tensors")
    if not len(arrays):
        raise ValueError(f"{name}: needs at least one tensor")
    return operands(*arrays)


@blames_arguments
def concat(arrays: Sequence[TensorLike], axis: int | None = 0) -> Tensor:
    context, handles = _several("concat", arrays)
    if axis is None:
        handles = [_core.flatten(handle, 0, -1) for handle in handles]
    return context._wrap(_core.concat(handles, 0 if axis is None else axis))


@blames_arguments
def stack(arrays: Sequence[TensorLike], axis: int = 0) -> Tensor:
    context, handles = _several("stack", arrays)
    return context._wrap(_core.stack(handles, axis))


@blames_arguments
def split(x: Tensor, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """As NumPy's: into a number of equal parts, or at the given indices."""
    if not -len(handle_of(x).shape) <= _core.integer(axis) < x.ndim:
        raise ValueError(f"split: axis {axis} is out of range for {x._handle}")
    size = x.shape[axis]
    if isinstance(indices_or_sections, int | np.integer):
        if indices_or_sections < 1 or size % indices_or_sections or indices_or_sections > max(size, 2**16):
            raise ValueError(
                f"split: axis {axis} of {x._handle} does not divide into {indices_or_sections} equal parts"
            )
        sizes = [size // indices_or_sections] * indices_or_sections
        return list(map(x.context._wrap, _core.split(x._handle, sizes, axis)))
    spans = (range(size)[start:stop] for start, stop in itertools.pairwise([0, *ints(indices_or_sections), size]))
    return [call(_core.slice, x, axis, span.start, len(span), 1) for span in spans]


@blames_arguments
def unstack(x: Tensor, axis: int = 0) -> tuple[Tensor, ...]:
    return tuple(moveaxis(x, axis, 0))


@blames_arguments
def pad(x: Tensor, pad_width: ArrayLike, mode: str = "constant", constant_values: float = 0) -> Tensor:
    """As NumPy's, with the modes "constant", "reflect", "edge" and "wrap". A negative width crops."""
    widths = np.asarray(pad_width)
    if (
        widths.ndim > 2
        or widths.shape[-1:] not in ((), (1,), (2,))
        or widths.shape[:-1] not in ((), (1,), (len(handle_of(x).shape),))
    ):
        raise ValueError(
            f"pad: {x._handle} needs one width, one (before, after) pair, or a pair per axis, not {pad_width!r}"
        )
    before, after = np.broadcast_to(widths, (x.ndim, 2)).T
    return call(_core.pad, x, ints(before), ints(after), mode, constant_values)


@blames_arguments
def take(x: TensorLike, indices: TensorLike, axis: int | None = None) -> Tensor:
    """Replaces `axis` by the axes of `indices`. Without an axis, `x` is flattened."""
    context, (source, picks) = with_indices(x, indices)
    if axis is None:
        source, axis = _core.flatten(source, 0, -1), 0
    return context._wrap(_core.take(source, picks, axis))


@blames_arguments
def take_along_axis(x: TensorLike, indices: TensorLike, axis: int = -1) -> Tensor:
    context, (source, picks) = with_indices(x, indices)
    return context._wrap(_core.take_along_axis(source, picks, axis))


@blames_arguments
def scatter_add(x: Tensor, indices: TensorLike, updates: TensorLike, axis: int = 0) -> Tensor:
    """`x`, plus each update at the place that `take_along_axis` would read. Repeated indices add up."""
    return call(_core.scatter_add, x, with_indices(x, indices)[1][1], operands(x, updates)[1][1], axis)


@blames_arguments
def embedding(input: TensorLike, weight: TensorLike, padding_idx: int | None = None) -> Tensor:
    context, (table, picks) = with_indices(weight, input)
    return context._wrap(_core.embedding(picks, table, padding_idx))


@blames_arguments
def one_hot(x: Tensor, num_classes: int, dtype: DTypeLike = "float32") -> Tensor:
    return call(_core.one_hot, x, num_classes, dtype_name(dtype))


@blames_arguments
def tril(x: Tensor, k: int = 0) -> Tensor:
    return call(_core.tril, x, k)


@blames_arguments
def triu(x: Tensor, k: int = 0) -> Tensor:
    return call(_core.triu, x, k)


@blames_arguments
def full_like(x: Tensor, fill_value: float, dtype: DTypeLike | None = None) -> Tensor:
    shape = handle_of(x).shape
    return x.context.full(shape, fill_value, x.dtype if dtype is None else dtype)


@blames_arguments
def zeros_like(x: Tensor, dtype: DTypeLike | None = None) -> Tensor:
    return full_like(x, 0, dtype)


@blames_arguments
def ones_like(x: Tensor, dtype: DTypeLike | None = None) -> Tensor:
    return full_like(x, 1, dtype)

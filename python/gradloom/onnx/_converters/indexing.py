"""Gathers and scatters."""

import math
from typing import Any, Literal

import numpy as np

from ... import _ops as gl
from ..._frontend import Tensor
from .._values import UnsupportedError, Value, is_float
from .registry import Call, Fixed, along, axis_of, converts

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
Wrapping = Literal["linear", "circular"]


@converts("Gather")
def gather(call: Call, x: Value, indices: Value, *, axis: int = 0) -> Any:
    if isinstance(indices, np.ndarray) and indices.ndim == 0:
        return along(x, axis, int(indices))  # A view.
    xp, (source, picks) = call.alike(x, indices)
    return xp.take(source, picks, axis=axis)


@converts("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(x, axis)
    reached = tuple(slice(None if other == axis else size) for other, size in enumerate(indices.shape))
    return gl.take_along_axis(x[reached], indices, axis)


def _checked(indices: Tensor, size: int) -> Tensor:
    """Counted from the front. One that is out of range fails when the graph runs."""
    return gl.take(indices.context.arange(size), indices)


def _flat_indices(indices: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """One index into axes of these sizes for each tuple along the last axis."""
    flat = indices.context.zeros(indices.shape[:-1], "int64")
    for place in range(indices.shape[-1]):
        flat = flat * sizes[place] + _checked(indices[..., place], sizes[place])
    return flat


@converts("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    end = batch_dims + indices.shape[-1]
    batch, sizes, rest = x.shape[:batch_dims], x.shape[batch_dims:end], x.shape[end:]
    flat = _flat_indices(indices, sizes)
    flat = flat.reshape(flat.shape[:batch_dims], math.prod(flat.shape[batch_dims:]), 1)
    picked = gl.take_along_axis(x.reshape(batch, math.prod(sizes), math.prod(rest)), flat, batch_dims)
    return picked.reshape(picked.shape[:batch_dims], indices.shape[batch_dims:-1], rest)


def scatter_rows(x: Tensor, rank: int, rows: Tensor, updates: Tensor, reduction: Reduction = "none") -> Tensor:
    """`rows` index the first `rank` axes of `x`, flattened, and none is negative."""
    count, width = math.prod(x.shape[:rank]), math.prod(x.shape[rank:])
    y = _scattered(x.reshape(count, width), gl.flatten(rows), updates.reshape(rows.size, width), reduction)
    return y.reshape(x.shape)


def _scattered(x: Tensor, rows: Tensor, updates: Tensor, reduction: Reduction) -> Tensor:
    if not updates.size:
        return x
    places, ones = rows[:, None], gl.ones_like(rows[:, None])
    if reduction == "add":
        return gl.scatter_add(x, places, updates)
    counts = gl.scatter_add(x.context.zeros((len(x), 1), "int64"), places, ones)
    if reduction == "mean":
        total = gl.scatter_add(x.astype("float32" if is_float(x) else "int64"), places, updates)
        return (total / (counts + 1) if is_float(x) else total // (counts + 1)).astype(x.dtype)
    if reduction in ("max", "min"):  # The best update of each place comes last.
        order = gl.argsort(updates, 0, descending=reduction == "min")
        places, updates = gl.take(rows, order), gl.take_along_axis(updates, order, 0)
    order = gl.argsort(places, 0)
    places, updates = gl.take_along_axis(places, order, 0), gl.take_along_axis(updates, order, 0)
    if reduction == "mul":  # Each round doubles the span of the products within a run of equal places.
        for shift in (2**power for power in range((len(places) - 1).bit_length())):
            earlier = [(shift, -shift), (0, 0)]
            is_same = places == gl.pad(places, earlier, constant_values=-1)
            updates = gl.where(is_same, updates * gl.pad(updates, earlier), updates)
    is_last = places != gl.pad(places[1:], [(0, 1), (0, 0)], constant_values=-1)
    written = gl.scatter_add(gl.zeros_like(x), places, gl.where(is_last, updates, gl.zeros_like(updates)))
    if reduction != "none":
        written = {"max": gl.maximum, "min": gl.minimum, "mul": gl.multiply}[reduction](x, written)
    return gl.where(counts > 0, written, x)


@converts("ScatterElements", "Scatter")
def scatter(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: Reduction = "none") -> Tensor:
    axis, flat = axis_of(x, axis), gl.zeros_like(indices, "int64")
    for other, size in enumerate(x.shape):
        position = x.context.arange(indices.shape[other]).reshape(-1, [1] * (x.ndim - 1 - other))
        flat = flat * size + _checked(indices if other == axis else position, size)
    return scatter_rows(x, x.ndim, flat, updates, reduction)


@converts("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none") -> Tensor:
    return scatter_rows(x, indices.shape[-1], _flat_indices(indices, x.shape), updates, reduction)


def _mask_over(x: Tensor, mask: Tensor, fits: bool) -> Tensor:
    if not fits or mask.shape != x.shape[: mask.ndim]:
        raise UnsupportedError(f"this assignment to shape {x.shape} by a mask of shape {mask.shape} is not supported")
    return mask.astype("bool").reshape(mask.shape, [1] * (x.ndim - mask.ndim))


@converts("MaskedRead")
def masked_read(x: Tensor, mask: Tensor, target: Tensor) -> Tensor:
    """Not an ONNX op. What is computed outside the mask is dropped, and must send no NaN back as a gradient."""
    fits = x.size == 1 or (x.ndim == target.ndim and x.shape[: mask.ndim] == mask.shape)
    x = x.reshape(()) if x.size == 1 else x
    return gl.where(_mask_over(target, mask, fits), x, gl.stop_gradient(x))


@converts("MaskedWrite")
def masked_write(x: Tensor, mask: Tensor, values: Tensor, read_mask: Tensor) -> Tensor:
    """Not an ONNX op. `values` were computed from what was read through `read_mask`."""
    return gl.where(_mask_over(x, mask, read_mask.shape == mask.shape), gl.broadcast_to(values, x.shape), x)


@converts("TensorScatter")
def tensor_scatter(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: Wrapping = "linear"
) -> Tensor:
    axis = axis_of(cache, axis)
    offsets = cache.context.arange(cache.shape[axis]).reshape([-1 if a == axis else 1 for a in range(cache.ndim)])
    if starts is not None:
        offsets = offsets - starts.reshape(-1, [1] * (cache.ndim - 1))
    if mode == "circular":
        offsets = offsets % cache.shape[axis]
    picks = gl.clip(offsets, 0, update.shape[axis] - 1)
    return gl.where(picks == offsets, gl.take_along_axis(update, picks, axis), cache)


@converts("OneHot")
def one_hot(indices: Tensor, depth: int, values: Fixed, *, axis: int = -1) -> Tensor:
    axis, whole = axis_of(indices, axis, 1), indices.astype("int64")
    classes = indices.context.arange(depth).reshape(depth, [1] * (indices.ndim - axis))
    return gl.where(gl.expand_dims(gl.where(whole < 0, whole + depth, whole), axis) == classes, values[1], values[0])


@converts("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Tensor:
    steps, ends = gl.expand_dims(x.context.arange(x.shape[time_axis]), batch_axis), gl.expand_dims(lengths, time_axis)
    picks = gl.where(steps < ends, ends - 1 - steps, steps)
    return gl.take_along_axis(x, picks.reshape(picks.shape, [1] * (x.ndim - 2)), time_axis)

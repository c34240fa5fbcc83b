"""Ops that rearrange, join or pick elements."""

from __future__ import annotations

from typing import Any

from ... import _ops as ops
from ..._frontend import Tensor
from .table import Result, converts, with_an_axis


def _sliced(x: Tensor, axis: int, part: slice | int) -> Tensor:
    return x[(*[slice(None)] * (axis % x.ndim), part)]


@converts("view _unsafe_view _reshape_alias squeeze unsqueeze alias lift_fresh view_of")
def _reshape(out: Result, x: Tensor, *sizes: Any) -> Any:
    if x.dtype.name != out.dtype:
        raise TypeError("gradloom cannot read a tensor's bits as another dtype")
    return x.reshape(out.shape)


@converts("detach")
def _detach(out: Result, x: Tensor) -> Any:
    return ops.stop_gradient(x)


@converts("permute")
def _permute(out: Result, x: Tensor, dims: list[int]) -> Any:
    return ops.permute_dims(x, dims)


@converts("transpose t")
def _transpose(out: Result, x: Tensor, first: int = 0, second: int = -1) -> Any:
    return ops.swapaxes(with_an_axis(x), first, second)


@converts("expand")
def _expand(out: Result, x: Tensor, size: list[int], implicit: bool = False) -> Any:
    return ops.broadcast_to(x, out.shape)


@converts("slice")
def _slice(out: Result, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    return _sliced(x, dim, slice(start, end, step))


@converts("select")
def _select(out: Result, x: Tensor, dim: int, index: int) -> Any:
    return _sliced(x, dim, index)


@converts("unfold")
def _unfold(out: Result, x: Tensor, dim: int, size: int, step: int) -> Any:
    axis = dim % (x := with_an_axis(x)).ndim
    starts = out.context.arange(0, x.shape[axis] - size + 1, step)
    return ops.moveaxis(ops.take(x, starts[:, None] + out.context.arange(size), axis), axis + 1, -1)


@converts("diagonal")
def _diagonal(out: Result, x: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Any:
    axes = [first % x.ndim, second % x.ndim]
    x = ops.permute_dims(x, [axis for axis in range(x.ndim) if axis not in axes] + axes)
    columns = x.shape[-1]
    return ops.flatten(x, -2)[..., max(offset, -offset * columns) :: columns + 1][..., : out.shape[-1]]


@converts("cat")
def _cat(out: Result, parts: list[Tensor], dim: int = 0) -> Any:
    parts = [part.astype(out.dtype) for part in parts if part.size]
    return ops.concat(parts, dim) if parts else out.full(0)


@converts("repeat")
def _repeat(out: Result, x: Tensor, counts: list[int]) -> Any:
    return ops.tile(x, counts)


@converts("flip")
def _flip(out: Result, x: Tensor, dims: list[int]) -> Any:
    return ops.flip(with_an_axis(x), dims)


@converts("roll")
def _roll(out: Result, x: Tensor, shifts: list[int], dims: Any = ()) -> Any:
    return ops.roll(x, shifts, dims or None)


@converts("pad")
def _pad(out: Result, x: Tensor, widths: list[int], mode: str = "constant", value: float | None = None) -> Any:
    if mode == "circular" and min(widths) < 0:
        return NotImplemented
    pairs = [*zip(widths[::2], widths[1::2], strict=True), *[(0, 0)] * (x.ndim - len(widths) // 2)]
    return (
        ops.pad(x, pairs[::-1], {"replicate": "edge", "circular": "wrap"}.get(mode, mode), value or 0) if pairs else x
    )


@converts("constant_pad_nd")
def _constant_pad(out: Result, x: Tensor, widths: list[int], value: float = 0) -> Any:
    return _pad(out, x, widths, "constant", value)


@converts("embedding")
def _embedding(
    out: Result, weight: Tensor, indices: Tensor, padding: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Any:
    if by_frequency or sparse:
        raise ValueError("gradloom has no sparse gradients, and does not scale them by frequency")
    return ops.embedding(indices, weight, None if padding < 0 else padding)


@converts("index_select")
def _index_select(out: Result, x: Tensor, dim: int, indices: Tensor) -> Any:
    return ops.take(with_an_axis(x), indices, dim)


@converts("index _unsafe_index")
def _index(out: Result, x: Tensor, indices: list[Tensor | None]) -> Any:
    if any(index is not None and index.dtype.kind != "i" for index in indices):
        raise TypeError("the shape depends on the values of a mask")
    return x[tuple(slice(None) if index is None else index for index in indices)]


def _positions(x: Tensor) -> Tensor:
    return x.context.arange(x.size).reshape(x.shape)


@converts("index_put _unsafe_index_put")
def _index_put(out: Result, x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
    *skipped, mask = indices
    if mask is not None and mask.dtype == bool and values.size == 1 and all(index is None for index in skipped):
        mask = mask.reshape(mask.shape, [1] * (x.ndim - len(skipped) - mask.ndim))
        return ops.where(mask, x + values.reshape(()) if accumulate else values.reshape(()), x)
    places = _index(out, _positions(x), indices)
    values = ops.broadcast_to(values.reshape(values.shape[max(values.ndim - places.ndim, 0) :]), places.shape)
    return (ops.scatter_add if accumulate else ops.scatter)(x.reshape(-1), places.reshape(-1), values.reshape(-1))


def _corner(x: Tensor, indices: Tensor, whole_axis: int | None = None) -> Tensor:
    """PyTorch's gather and scatter use only as much of an operand as the indices cover."""
    sizes = with_an_axis(indices).shape
    whole = None if whole_axis is None else whole_axis % len(sizes)
    return with_an_axis(x)[tuple(slice(None if axis == whole else size) for axis, size in enumerate(sizes))]


@converts("gather")
def _gather(out: Result, x: Tensor, dim: int, indices: Tensor, sparse_grad: bool = False) -> Any:
    return ops.take_along_axis(_corner(x, indices, dim), with_an_axis(indices), dim) if indices.size else out.full(0)


def _scattered(function: Any, x: Tensor, dim: int, indices: Tensor, source: Any) -> Any:
    if not indices.size:
        return x
    x, indices = with_an_axis(x), with_an_axis(indices)
    source = _corner(source, indices) if isinstance(source, Tensor) else x.context.full(indices.shape, source, x.dtype)
    if _corner(x, indices, dim).shape == x.shape:
        return function(x, indices, source, dim)
    places = ops.take_along_axis(_corner(_positions(x), indices, dim), indices, dim)
    return function(*map(ops.flatten, (x, places, source)))


@converts("scatter")
def _scatter(out: Result, x: Tensor, dim: int, indices: Tensor, source: Any, reduce: str | None = None) -> Any:
    return NotImplemented if reduce else _scattered(ops.scatter, x, dim, indices, source)


@converts("scatter_add")
def _scatter_add(out: Result, x: Tensor, dim: int, indices: Tensor, source: Tensor) -> Any:
    return _scattered(ops.scatter_add, x, dim, indices, source)

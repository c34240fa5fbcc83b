"""Ops that rearrange elements. Those that shape arithmetic uses also take NumPy arrays."""

import itertools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from ... import _ops as gl
from ..._arrays import Array
from ..._frontend import Tensor
from .._values import Value, is_float
from .registry import Call, Ints, along, axis_of, converts


@converts("Identity")
def identity(x: Any) -> Any:
    return x


@converts("Apply")
def apply(*inputs: Tensor, function: Callable[..., Tensor]) -> Tensor:
    """Not an ONNX op: it lays out a module's parameters as the file's nodes take them."""
    return function(*inputs)


@converts("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@converts("Size")
def size_of(x: Value) -> Array:
    return np.array(x.size, np.int64)


@converts("Reshape")
def reshape(x: Value, shape: Ints, *, allowzero: int = 0) -> Value:
    return x.reshape([x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(shape)])


@converts("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    first = axis if axis == x.ndim else axis_of(x, axis)
    return x.reshape(math.prod(x.shape[:first]), math.prod(x.shape[first:]))


@converts("Squeeze")
def squeeze(call: Call, x: Value, axes: Ints | None = None) -> Any:
    return call.alike(x)[0].squeeze(x, None if axes is None else tuple(axes))


@converts("Unsqueeze")
def unsqueeze(call: Call, x: Value, axes: Ints) -> Any:
    return call.alike(x)[0].expand_dims(x, tuple(axes))


@converts("Transpose")
def transpose(x: Value, *, perm: Ints | None = None) -> Value:
    return x.T if perm is None else x.transpose(perm)


@converts("Expand")
def expand(call: Call, x: Value, shape: Ints) -> Any:
    return call.alike(x)[0].broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape)))


@converts("Tile")
def tile(x: Tensor, repeats: Ints) -> Tensor:
    return gl.tile(x, repeats)


@converts("Concat")
def concat(call: Call, *inputs: Value, axis: int) -> Any:
    xp, pieces = call.alike(*inputs)
    return xp.concat(pieces, axis=axis)


def pieces_of(x: Value, sizes: Ints, axis: int) -> list[Value]:
    if sum(sizes) != x.shape[axis_of(x, axis)] or min(sizes, default=0) < 0:
        raise ValueError(f"sizes {sizes} do not add up to axis {axis} of shape {x.shape}")
    return [along(x, axis, slice(*ends)) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]


@converts("Split")
def split(
    call: Call, x: Value, split: Ints | None = None, *, axis: int = 0, num_outputs: int | None = None
) -> tuple[Value, ...]:
    if split is None:
        size, count = x.shape[axis_of(x, axis)], len(call.node.outputs)
        if num_outputs not in (None, count):
            raise ValueError(f"num_outputs is {num_outputs}, and it has {count} outputs")
        part = -(-size // count)
        split = [max(min(part, size - part * place), 0) for place in range(count)]
    return tuple(pieces_of(x, split, axis))


@converts("Slice")
def take_slice(x: Value, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Value:
    for start, end, axis, step in zip(
        starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
    ):
        # Going backwards, ONNX clamps a start before the front to the first element, where Python gives nothing.
        x = along(x, axis, slice(max(start, -x.shape[axis_of(x, axis)]), end, step))
    return x


@converts("Pad")
def pad(
    x: Tensor,
    pads: Ints,
    value: Value | None = None,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[slice(None) if axes is None else axes] = np.reshape(pads, (2, -1)).T
    if mode != "constant":  # Cropping comes first.
        return gl.pad(gl.pad(x, np.minimum(widths, 0)), np.maximum(widths, 0), mode)
    if value is None or value.size == 0:
        return gl.pad(x, widths)
    if isinstance(value, np.ndarray):
        return gl.pad(x, widths, constant_values=float(value.item()) if is_float(value) else value.item())
    return gl.where(gl.pad(gl.ones_like(x, "bool"), widths), gl.pad(x, widths), value.reshape(()))


@converts("Trilu")
def triangle(x: Tensor, k: int = 0, *, upper: int = 1) -> Tensor:
    return gl.triu(x, k) if upper else gl.tril(x, k)


@converts("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    block, depth = (blocksize, blocksize), channels // blocksize**2
    if mode == "DCR":
        blocks = x.reshape(batch, block, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, depth, block, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, depth, height * blocksize, width * blocksize)


@converts("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = x.reshape(batch, channels, rows, blocksize, columns, blocksize)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape(batch, channels * blocksize**2, rows, columns)

"""Ops that rearrange elements. Those that shape arithmetic uses also take NumPy arrays."""

import itertools
import math
from typing import Any, Literal

import numpy as np

from ... import _ops as gl
from ..._frontend import Tensor
from .._values import Value, is_float
from .registry import Call, Ints, along, axis_of, converts, formulas

formulas(Any, Identity=lambda x: x)
formulas(
    Value,
    Ints,
    Expand=lambda call, x, shape: call.alike(x)[0].broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))),
    Shape=lambda x, *, start=0, end=None: np.array(x.shape[start:end], np.int64),
    Size=lambda x: np.array(x.size, np.int64),
    Squeeze=lambda call, x, axes=None: call.alike(x)[0].squeeze(x, None if axes is None else tuple(axes)),
    Transpose=lambda x, *, perm=None: x.T if perm is None else x.transpose(perm),
    Unsqueeze=lambda call, x, axes: call.alike(x)[0].expand_dims(x, tuple(axes)),
)
formulas(Tensor, Ints, Tile=lambda x, repeats: gl.tile(x, repeats))
formulas(Tensor, int, Trilu=lambda x, k=0, *, upper=1: gl.triu(x, k) if upper else gl.tril(x, k))
# Not an ONNX op: it lays out a module's parameters as the file's nodes take them.
formulas(Tensor, Apply=lambda *inputs, function: function(*inputs))


@converts("Reshape")
def reshape(x: Value, shape: Ints, *, allowzero: int = 0) -> Value:
    return x.reshape([x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(shape)])


@converts("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    first = axis if axis == x.ndim else axis_of(x, axis)
    return x.reshape(math.prod(x.shape[:first]), math.prod(x.shape[first:]))


@converts("ConcatFromSequence")
def joined(call: Call, items: list[Value], *, axis: int, new_axis: int = 0) -> Any:
    xp, pieces = call.alike(*items)
    return (xp.stack if new_axis else xp.concat)(pieces, axis=axis)


formulas(Value, Concat=lambda call, *inputs, axis: joined(call, list(inputs), axis=axis))


def pieces_of(x: Value, sizes: Ints, axis: int) -> list[Value]:
    if sum(sizes) != x.shape[axis_of(x, axis)] or min(sizes, default=0) < 0:
        raise ValueError(f"sizes {sizes} do not add up to axis {axis} of shape {x.shape}")
    return [along(x, axis, slice(*ends)) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]


@converts("Split")
def split(call: Call, x: Value, split: Ints | None = None, *, axis: int = 0, num_outputs: int | None = None) -> Any:
    if split is None:
        size, count = x.shape[axis_of(x, axis)], len(call.node.outputs)
        if num_outputs not in (None, count):
            raise ValueError(f"num_outputs is {num_outputs}, and it has {count} outputs")
        part = -(-size // count)
        split = [max(min(part, size - part * place), 0) for place in range(count)]
    return tuple(pieces_of(x, split, axis))


@converts("Slice")
def take_slice(x: Value, starts: Ints, ends: Ints, axes: Ints = (), steps: Ints = ()) -> Value:
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        # Going backwards, ONNX clamps a start before the front to the first element, where Python gives nothing.
        x = along(x, axis, slice(max(start, -x.shape[axis_of(x, axis)]), end, step))
    return x


Padding = Literal["constant", "reflect", "edge", "wrap"]


@converts("Pad")
def pad(x: Tensor, pads: Ints, value: Value | None = None, axes: Ints = (), *, mode: Padding = "constant") -> Tensor:
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[list(axes) if axes else slice(None)] = np.reshape(pads, (2, -1)).T
    if mode != "constant":  # Cropping comes first.
        return gl.pad(gl.pad(x, np.minimum(widths, 0)), np.maximum(widths, 0), mode)
    if value is None or value.size == 0:
        return gl.pad(x, widths)
    if isinstance(value, np.ndarray):
        return gl.pad(x, widths, constant_values=float(value.item()) if is_float(value) else value.item())
    return gl.where(gl.pad(gl.ones_like(x, "bool"), widths), gl.pad(x, widths), value.reshape(()))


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

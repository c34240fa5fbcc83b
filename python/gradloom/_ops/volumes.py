"""Convolution and pooling of (batch, channels, depth, height, width), by the kernels for images.

The depth joins the batch. Channels go last before each reshape, as that is how images lie, so it copies nothing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from .. import _core
from .._arrays import IntOrInts, ints
from .._frontend.objects import Tensor, TensorLike, handle_of, operands
from ._checks import common_dtype, widened
from .shapes import moveaxis, pad, scatter_add, stack
from .windows import Padding, adaptive_avg_pool2d, avg_pool2d, conv2d, conv_transpose2d, max_pool2d

Sides = list[tuple[int, int]]


def conv3d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: IntOrInts = 1,
    padding: Padding = 0,
    dilation: IntOrInts = 1,
    groups: int = 1,
) -> Tensor:
    op, (given, filters) = "conv3d", operands(input, weight)
    x, strides, dilations = _volumes(op, given), _three(op, "stride", stride), _three(op, "dilation", dilation)
    _check_filters(op, x, filters, groups, filters.shape[1:2] and filters.shape[1] * _core.integer(groups))
    sides = _sides(op, padding, x, filters.shape[2:], strides, dilations)
    with _blaming(op, given):
        y = _convolved(x, widened(op, filters), bias, strides, sides, dilations, groups)
    return _like(y, given).astype(common_dtype(given, filters))


def conv_transpose3d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: IntOrInts = 1,
    padding: Padding = 0,
    output_padding: IntOrInts = 0,
    groups: int = 1,
    dilation: IntOrInts = 1,
) -> Tensor:
    op, (given, filters) = "conv_transpose3d", operands(input, weight)
    x, strides, dilations = _volumes(op, given), _three(op, "stride", stride), _three(op, "dilation", dilation)
    _check_filters(op, x, filters, groups, filters.shape[:1] and filters.shape[0])
    extras = _three(op, "output_padding", output_padding, 0)
    if extras[0] >= max(strides[0], dilations[0]):
        raise ValueError(f"{op}: output padding {output_padding} must be less than the stride or the dilation")
    if isinstance(padding, str) and padding == "same":
        raise ValueError(f"{op}: padding must be given in numbers")
    with _blaming(op, given):
        y = _spread(x, widened(op, filters), strides, _sides(op, padding, x), extras, groups, dilations)
    if bias is not None:
        if (shift := operands(y, bias)[1]).shape != y.shape[1:2]:
            raise ValueError(f"{op}: the bias for {filters._handle} needs the shape {y.shape[1:2]}, not {shift.shape}")
        y = y + shift[:, None, None, None]
    return _like(y, given).astype(common_dtype(given, filters))


def max_pool3d(
    input: Tensor,
    kernel_size: IntOrInts,
    stride: IntOrInts | None = None,
    padding: Padding = 0,
    dilation: IntOrInts = 1,
    ceil_mode: bool = False,
) -> Tensor:
    x = input.astype("float32") if handle_of(input).dtype == np.uint8 else input
    pool = partial(max_pool2d, ceil_mode=ceil_mode)
    return _windowed("max_pool3d", pool, x, kernel_size, stride, padding, dilation).astype(input.dtype)


def avg_pool3d(
    input: Tensor,
    kernel_size: IntOrInts,
    stride: IntOrInts | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    dilation: IntOrInts = 1,
) -> Tensor:
    pool = partial(avg_pool2d, ceil_mode=ceil_mode, count_include_pad=count_include_pad)
    return _windowed("avg_pool3d", pool, input, kernel_size, stride, padding, dilation).astype(input.dtype)


def adaptive_avg_pool3d(input: Tensor, output_size: IntOrInts) -> Tensor:
    op = "adaptive_avg_pool3d"
    depth, rows, columns = _three(op, "output_size", output_size)
    passes = [partial(adaptive_avg_pool2d, output_size=size) for size in [(rows, columns), (depth, rows * columns)]]
    return _pooled(op, input, *passes).astype(input.dtype)


def _convolved(
    x: Tensor,
    weight: Tensor,
    bias: TensorLike | None,
    strides: Sequence[int],
    sides: Sides,
    dilations: Sequence[int],
    groups: int,
) -> Tensor:
    """Of two or more spatial axes. The taps along the first lie side by side as channels, so one product sums all."""
    if x.ndim == 4:
        return conv2d(x, weight, bias, strides, sides, dilations, groups)
    padded = pad(moveaxis(x, 1, -1), [(0, 0), sides[0], *[(0, 0)] * (x.ndim - 2)])
    (outputs, inputs, kernel), span = weight.shape[:3], (weight.shape[2] - 1) * dilations[0] + 1
    if (starts := padded.shape[1] - span + 1) < 1:
        raise ValueError(f"a window that spans {span} does not fit the padded depth of {padded.shape[1]}")
    grouped = padded.reshape(padded.shape[:-1], groups, inputs)
    taps = stack([grouped[:, first : first + starts : strides[0]] for first in range(0, span, dilations[0])], -2)
    images = moveaxis(taps.reshape(len(x) * taps.shape[1], x.shape[3:], kernel * x.shape[1]), -1, 1)
    filters = moveaxis(weight, 2, 1).reshape(outputs, kernel * inputs, weight.shape[3:])
    y = moveaxis(_convolved(images, filters, bias, strides[1:], sides[1:], dilations[1:], groups), 1, -1)
    return moveaxis(y.reshape(taps.shape[:2], y.shape[1:]), -1, 1)


def _spread(
    x: Tensor,
    weight: Tensor,
    strides: Sequence[int],
    sides: Sides,
    extras: Sequence[int],
    groups: int,
    dilations: Sequence[int],
) -> Tensor:
    """The transposed convolution. Each tap along the first axis gives channels of its own, which are then added up."""
    if x.ndim == 4:
        return conv_transpose2d(x, weight, None, strides, sides, extras, groups, dilations)
    (count, _, depth), (inputs, outputs, kernel) = x.shape[:3], weight.shape[:3]
    extent = (depth - 1) * strides[0] + (kernel - 1) * dilations[0] + 1 + extras[0]
    if extent <= sum(sides[0]) or not depth:
        raise ValueError("this padding leaves no output")
    images = moveaxis(moveaxis(x, 1, -1).reshape(count * depth, x.shape[3:], inputs), -1, 1)
    filters = moveaxis(weight, 2, 1).reshape(inputs, kernel * outputs, weight.shape[3:])
    y = moveaxis(_spread(images, filters, strides[1:], sides[1:], extras[1:], groups, dilations[1:]), 1, -1)
    plane = (*y.shape[1:-1], groups * outputs)
    taps = moveaxis(y.reshape(count, depth, plane[:-1], groups, kernel, outputs), -2, 2)
    taps = taps.reshape(count, depth * kernel, plane)
    if kernel != strides[0] or extent != depth * kernel or dilations[0] != 1:  # Otherwise they are in place already.
        places = np.arange(depth)[:, None] * strides[0] + np.arange(kernel) * dilations[0]
        taps = scatter_add(x.context.zeros((count, extent, *plane)), places.reshape(1, -1, *[1] * len(plane)), taps, 1)
    return moveaxis(taps[:, sides[0][0] : extent - sides[0][1]], -1, 1)


def _windowed(
    op: str,
    pool: Callable[..., Tensor],
    x: Tensor,
    size: IntOrInts,
    stride: IntOrInts | None,
    padding: Padding,
    dilation: IntOrInts,
) -> Tensor:
    kernel, dilations = _three(op, "kernel_size", size), _three(op, "dilation", dilation)
    strides = kernel if stride is None else _three(op, "stride", stride)
    sides = _sides(op, padding, _volumes(op, x), kernel, strides, dilations)
    return _pooled(
        op,
        x,
        lambda planes: pool(planes, kernel[1:], strides[1:], sides[1:], dilation=dilations[1:]),
        lambda deep: pool(deep, (kernel[0], 1), (strides[0], 1), [sides[0], (0, 0)], dilation=(dilations[0], 1)),
    )


def _pooled(
    op: str, given: Tensor, in_planes: Callable[[Tensor], Tensor], in_depth: Callable[[Tensor], Tensor]
) -> Tensor:
    """Maxima and means can be taken in two passes. With the depth last, the first of equal maxima still wins."""
    count, channels, depth, height, width = (x := _volumes(op, given)).shape
    with _blaming(op, given):
        planes = in_planes(moveaxis(moveaxis(x, 1, -1).reshape(count * depth, height, width, channels), -1, 1))
        rows, columns = planes.shape[2:]
        y = in_depth(moveaxis(moveaxis(planes, 1, -1).reshape(count, depth, rows * columns, channels), -1, 1))
    return _like(moveaxis(moveaxis(y, 1, -1).reshape(count, y.shape[2], rows, columns, channels), -1, 1), given)


def _volumes(op: str, x: Tensor) -> Tensor:
    if (wide := widened(op, x)).ndim not in (4, 5):
        raise ValueError(
            f"{op}: the input must be shaped (batch, channels, depth, height, width), and it is {x._handle}"
        )
    return wide if x.ndim == 5 else wide[None]


def _like(y: Tensor, given: Tensor) -> Tensor:
    return y if given.ndim == 5 else y[0]


def _check_filters(op: str, x: Tensor, weight: Tensor, groups: int, channels: object) -> None:
    if weight.ndim != 5 or 0 in weight.shape[2:]:
        raise ValueError(f"{op}: the weight must have 5 axes and a kernel, and it is {weight._handle}")
    if _core.integer(groups) < 1 or len(weight) % groups:
        raise ValueError(f"{op}: {groups} groups do not divide the first axis of the weight {weight._handle}")
    if x.shape[1] != channels:
        raise ValueError(
            f"{op}: {x._handle} has {x.shape[1]} channels but the weight {weight._handle} takes {channels}"
        )


def _three(op: str, name: str, given: IntOrInts, least: int = 1) -> list[int]:
    values = ints(given)
    if len(values) not in (1, 3) or not all(least <= value <= 2**30 for value in values):
        raise ValueError(f"{op}: {name} {given} must be 1 or 3 values from {least} to 2**30")
    return values * (3 // len(values))


def _sides(op: str, padding: Padding, x: Tensor, *window: Sequence[int]) -> Sides:
    """The widths before and after each axis. "same" needs the `window`: its kernel, strides and dilations."""
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise ValueError(f"{op}: padding must be numbers, 'same' or 'valid', not {padding!r}")
        axes = zip(x.shape[2:], *window, strict=True) if padding == "same" else [(1, 1, 1, 1)] * 3
        totals = [max((kernel - 1) * gap - (size - 1) % stride, 0) for size, kernel, stride, gap in axes]
        return [(total // 2, total - total // 2) for total in totals]
    parts: Sequence[Any] = padding if isinstance(padding, Sequence) else ints(padding)
    pairs = [ints(part) for part in parts]
    if any(len(pair) not in (1, 2) for pair in pairs):
        raise ValueError(f"{op}: padding {padding} must give each spatial axis a width or a (before, after) pair")
    before, after = (_three(op, "padding", [pair[side] for pair in pairs], 0) for side in (0, -1))
    return list(zip(before, after, strict=True))


@contextlib.contextmanager
def _blaming(op: str, x: Tensor) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        error.args = (f"{op} of {x._handle}: {error}",)
        raise

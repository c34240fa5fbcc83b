"""Convolution, pooling and resizing. Images are (batch, channels, height, width), and the batch may be left out."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from .. import _core
from .._arrays import IntOrInts, ints
from .._frontend.blame import variant
from .._frontend.objects import Tensor, TensorLike, call, operands, optional

# A width, one per axis, a (before, after) pair per axis, "same" or "valid".
Padding = IntOrInts | Sequence[IntOrInts] | str


def _window(stride: IntOrInts, padding: Padding, dilation: IntOrInts) -> _core.WindowOptions:
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise ValueError(f"padding must be numbers, 'same' or 'valid', not {padding!r}")
        return _core.WindowOptions(ints(stride), [0], ints(dilation), padding == "same")
    parts: Sequence[Any] = padding if isinstance(padding, Sequence) else ints(padding)
    sides = [ints(part) for part in parts]
    if len(sides) > 2 or any(len(side) not in (1, 2) for side in sides):
        raise ValueError(f"padding {padding} must give each spatial axis a width or a (before, after) pair")
    widths = [side[0] for side in sides]
    if any(len(side) == 2 for side in sides):
        widths += [side[-1] for side in sides]
    return _core.WindowOptions(ints(stride), widths, ints(dilation), False)


def _conv(
    rank: int,
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: IntOrInts = 1,
    padding: Padding = 0,
    dilation: IntOrInts = 1,
    groups: int = 1,
) -> Tensor:
    x, filters = operands(input, weight)
    return call(partial(_core.conv, rank), x, filters, optional(x, bias), _window(stride, padding, dilation), groups)


def _conv_transpose(
    rank: int,
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: IntOrInts = 1,
    padding: Padding = 0,
    output_padding: IntOrInts = 0,
    groups: int = 1,
    dilation: IntOrInts = 1,
) -> Tensor:
    (x, filters), window = operands(input, weight), _window(stride, padding, dilation)
    return call(partial(_core.conv_transpose, rank), x, filters, optional(x, bias), window, groups, output_padding)


def _max_pool(
    rank: int,
    input: Tensor,
    kernel_size: IntOrInts,
    stride: IntOrInts | None = None,
    padding: Padding = 0,
    dilation: IntOrInts = 1,
    ceil_mode: bool = False,
) -> Tensor:
    window = _window(kernel_size if stride is None else stride, padding, dilation)
    return call(partial(_core.max_pool, rank), input, kernel_size, window, ceil_mode)


def _avg_pool(
    rank: int,
    input: Tensor,
    kernel_size: IntOrInts,
    stride: IntOrInts | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    dilation: IntOrInts = 1,
) -> Tensor:
    window = _window(kernel_size if stride is None else stride, padding, dilation)
    return call(partial(_core.avg_pool, rank), input, kernel_size, window, ceil_mode, count_include_pad)


def _adaptive_avg_pool(rank: int, input: Tensor, output_size: IntOrInts) -> Tensor:
    return call(partial(_core.adaptive_avg_pool, rank), input, output_size)


conv1d = variant(_conv, 1)
conv2d = variant(_conv, 2)
conv_transpose1d = variant(_conv_transpose, 1)
conv_transpose2d = variant(_conv_transpose, 2)
max_pool1d = variant(_max_pool, 1)
max_pool2d = variant(_max_pool, 2)
avg_pool1d = variant(_avg_pool, 1)
avg_pool2d = variant(_avg_pool, 2)
adaptive_avg_pool1d = variant(_adaptive_avg_pool, 1)
adaptive_avg_pool2d = variant(_adaptive_avg_pool, 2)


def interpolate(
    input: Tensor,
    size: IntOrInts | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    """The modes are "nearest", "nearest-exact", "linear", "bilinear" and "trilinear"."""
    mode = "linear" if mode == "trilinear" else mode
    factors = [] if scale_factor is None else np.ravel(scale_factor).tolist()
    if not all(isinstance(factor, int | float) for factor in factors):
        _core.refuse(scale_factor, "a number or a sequence of numbers")
    return call(_core.interpolate, input, [] if size is None else size, factors, mode, bool(align_corners))

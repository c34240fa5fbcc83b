"""Convolution and pooling. Three spatial axes are built from gradloom's two."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from ... import _ops as gl
from ..._arrays import Array
from ..._frontend import Tensor
from .._program import Node
from .indexing import scatter_rows
from .reductions import norm
from .registry import Call, Ints, Wide, converts

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


class Slide(NamedTuple):
    """How a window moves along one axis."""

    kernel: int
    stride: int
    dilation: int
    padding: tuple[int, int]

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1


def _halves(total: int, odd_one_after: bool) -> tuple[int, int]:
    return (total // 2, total - total // 2) if odd_one_after else (total - total // 2, total // 2)


def slides_of(
    sizes: Sequence[int],
    kernel: Sequence[int],
    strides: Ints | None,
    dilations: Ints | None,
    pads: Ints | None,
    auto_pad: AutoPad = "NOTSET",
) -> list[Slide]:
    rank = len(sizes)
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    if not 0 < rank == len(kernel) == len(strides) == len(dilations) == len(pads) / 2:
        raise ValueError(f"its kernel, strides, dilations and pads must all fit {rank} spatial axes")
    if min(*kernel, *strides, *dilations) < 1 or (auto_pad != "NOTSET" and any(pads)):
        raise ValueError("its kernel, strides and dilations must be positive, and it cannot have pads with auto_pad")
    slides = list(map(Slide, kernel, strides, dilations, zip(pads[:rank], pads[rank:], strict=True)))
    for axis, (size, slide) in enumerate(zip(sizes, slides, strict=True)):
        if auto_pad.startswith("SAME"):
            total = max((-(-size // slide.stride) - 1) * slide.stride + slide.span - size, 0)
            slides[axis] = slide._replace(padding=_halves(total, auto_pad == "SAME_UPPER"))
    return slides


def kernel_of(weight: Tensor, kernel_shape: Ints | None) -> tuple[int, ...]:
    if kernel_shape is not None and tuple(kernel_shape) != weight.shape[2:]:
        raise ValueError(f"kernel_shape {kernel_shape} does not fit the weight's shape {weight.shape}")
    return weight.shape[2:]


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, slides: list[Slide], groups: int) -> Tensor:
    if len(slides) <= 2:
        _, strides, dilations, padding = zip(*slides, strict=True)
        return (gl.conv1d, gl.conv2d)[len(slides) - 1](x, weight, bias, strides, padding, dilations, groups)
    # The first spatial axis joins the batch, and its taps join each channel.
    first = slides[0]
    padded = gl.pad(x, [(0, 0), (0, 0), first.padding, *[(0, 0)] * (x.ndim - 3)])
    starts = np.arange(0, padded.shape[2] - first.span + 1, first.stride)
    taps = gl.moveaxis(gl.take(padded, starts[:, None] + np.arange(first.kernel) * first.dilation, 2), 2, 1)
    y = _convolve(gl.flatten(gl.flatten(taps, 2, 3), 0, 1), gl.flatten(weight, 1, 2), bias, slides[1:], groups)
    return gl.moveaxis(y.reshape(taps.shape[:2], y.shape[1:]), 1, 2)


@converts("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    slides = slides_of(x.shape[2:], kernel_of(weight, kernel_shape), strides, dilations, pads, auto_pad)
    return _convolve(x, weight, bias, slides, group)


def _spread(x: Tensor, weight: Tensor, slides: list[Slide], groups: int) -> Tensor:
    if len(slides) <= 2:
        _, strides, dilations, padding = zip(*slides, strict=True)
        function = (gl.conv_transpose1d, gl.conv_transpose2d)[len(slides) - 1]
        return function(x, weight, None, strides, padding, 0, groups, dilations)
    # The first spatial axis joins the batch, and each of its taps gives channels of its own, which are then added up.
    first, depth = slides[0], x.shape[2]
    y = _spread(gl.flatten(gl.moveaxis(x, 2, 1), 0, 1), gl.flatten(weight, 1, 2), slides[1:], groups)
    taps = gl.flatten(gl.moveaxis(y.reshape(len(x), depth, -1, first.kernel, y.shape[2:]), 1, 2), 2, 3)
    places = np.arange(depth)[:, None] * first.stride + np.arange(first.kernel) * first.dilation
    extent = (depth - 1) * first.stride + first.span
    zeros = x.context.zeros((*taps.shape[:2], extent, *taps.shape[3:]), y.dtype)
    total = gl.scatter_add(zeros, places.reshape(1, 1, -1, *[1] * (x.ndim - 3)), taps, 2)
    return total[:, :, first.padding[0] : extent - first.padding[1]]


@converts("ConvTranspose")
def conv_transpose(
    x: Wide,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    slides = slides_of(x.shape[2:], kernel_of(weight, kernel_shape), strides, dilations, pads)
    crops = []
    for axis, (size, slide) in enumerate(zip(x.shape[2:], slides, strict=True)):
        extra, (before, after) = output_padding[axis] if output_padding else 0, slide.padding
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis - len(slides)] if output_shape else size * slide.stride
            total = (size - 1) * slide.stride + slide.span + extra - wanted
            before, after = _halves(total, auto_pad == "SAME_UPPER") if total >= 0 else (0, total)
        crops.append((before, after - extra))
    cropping = [
        slide._replace(padding=(before, max(after, 0))) for slide, (before, after) in zip(slides, crops, strict=True)
    ]
    y = _spread(x, weight, cropping, group)
    y = gl.pad(y, [(0, 0), (0, 0), *((0, max(-after, 0)) for _, after in crops)])
    return y if bias is None else y + bias.reshape(-1, [1] * len(slides))


def _pool(x: Tensor, slides: list[Slide], pool2d: Callable[..., Tensor]) -> Tensor:
    """Maxima and means can be taken one axis at a time."""
    if len(slides) == 2:
        kernel, strides, dilations, padding = zip(*slides, strict=True)
        return pool2d(x, kernel, strides, padding, dilation=dilations)
    for axis, slide in enumerate(slides, 2):
        before, after = x.shape[1:axis], x.shape[axis + 1 :]
        images = x.reshape(len(x), math.prod(before), x.shape[axis], math.prod(after))
        pooled = _pool(images, [slide, Slide(1, 1, 1, (0, 0))], pool2d)
        x = pooled.reshape(len(x), before, pooled.shape[2], after)
    return x


def _taps(sizes: Sequence[int], slides: list[Slide], counts: Sequence[int]) -> Array:
    """For each window and each of its taps, the flat position that it reads, or -1 in the padding."""
    rank, flat, inside = len(sizes), np.zeros((), np.int64), np.ones((), bool)
    for axis, (size, slide, count) in enumerate(zip(sizes, slides, counts, strict=True)):
        places = np.arange(count)[:, None] * slide.stride - slide.padding[0] + np.arange(slide.kernel) * slide.dilation
        places = np.expand_dims(places, [other for other in range(2 * rank) if other % rank != axis])
        flat, inside = flat * size + places, inside & (places >= 0) & (places < size)
    return np.where(inside, flat, -1).reshape(math.prod(counts), -1)


@converts("MaxPool")
def max_pool(
    call: Call,
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    storage_order: Literal[0, 1] = 0,
    strides: Ints | None = None,
) -> tuple[Tensor, ...]:
    sizes = x.shape[2:]
    slides = slides_of(sizes, kernel_shape, strides, dilations, pads, auto_pad)
    y = _pool(x, slides, functools.partial(gl.max_pool2d, ceil_mode=bool(ceil_mode)))
    if not call.wants(1):
        return (y,)
    taps, area = _taps(sizes, slides, y.shape[2:]), math.prod(sizes)
    taps = np.where(taps < 0, np.take_along_axis(taps, (taps >= 0).argmax(1)[:, None], 1), taps)  # Padding never wins.
    windows = gl.take(gl.flatten(x, 2), taps, 2)
    if storage_order:
        taps = np.arange(area).reshape(sizes[::-1]).T.ravel()[taps]
    winners = gl.take_along_axis(taps[None, None], gl.argmax(windows, -1, True))
    return y, (winners + call.context.arange(0, x.size, area).reshape(x.shape[:2], 1, 1)).reshape(y.shape)


def _average_pool_problems(node: Node) -> Iterator[str]:
    """onnx's own case and ONNX Runtime disagree on the divisor of the last window."""
    settings = node.attributes
    if settings.get("ceil_mode") and settings.get("count_include_pad") and set(settings.get("dilations", ())) - {1}:
        yield "AveragePool attribute dilations together with ceil_mode and count_include_pad"


@converts("AveragePool", check=_average_pool_problems)
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    pool = functools.partial(gl.avg_pool2d, ceil_mode=bool(ceil_mode), count_include_pad=bool(count_include_pad))
    return _pool(x, slides_of(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad), pool)


@converts("LpPool")
def lp_pool(
    x: Wide,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    p: int = 2,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    slides = slides_of(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    counts = _pool(x, slides, functools.partial(gl.avg_pool2d, ceil_mode=bool(ceil_mode))).shape[2:]
    taps = _taps(x.shape[2:], slides, counts)
    return norm(gl.where(taps < 0, 0, gl.take(gl.flatten(x, 2), taps, 2)), [3], p).reshape(x.shape[:2], counts)


@converts("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(range(2, x.ndim), True)


@converts("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.max(range(2, x.ndim), True)


@converts("GlobalLpPool")
def global_lp_pool(x: Wide, *, p: int = 2) -> Tensor:
    return norm(x, range(2, x.ndim), p)


@converts("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Ints | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    slides = slides_of(x.shape[2:], kernel_shape, strides, None, pads)
    sizes = [(size - 1) * s.stride + s.kernel - sum(s.padding) for size, s in zip(x.shape[2:], slides, strict=True)]
    shape = output_shape or [*x.shape[:2], *sizes]
    zeros = x.context.zeros((math.prod(shape), 1), x.dtype)
    return scatter_rows(zeros, gl.flatten(indices), x.reshape(x.size, 1)).reshape(shape)


@converts("Col2Im")
def columns_to_image(
    x: Tensor,
    image_shape: Ints,
    block_shape: Ints,
    *,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    slides = slides_of(image_shape, block_shape, strides, dilations, pads)
    counts = [(size + sum(s.padding) - s.span) // s.stride + 1 for size, s in zip(image_shape, slides, strict=True)]
    if math.prod(counts) != x.shape[2] or x.shape[1] % math.prod(block_shape):
        raise ValueError(f"shape {x.shape} does not hold blocks of {block_shape} for an image of {image_shape}")
    places = _taps(image_shape, slides, counts).T.reshape(1, 1, -1)
    columns = x.reshape(len(x), x.shape[1] // math.prod(block_shape), places.size)
    zeros = x.context.zeros((*columns.shape[:2], math.prod(image_shape) + 1), x.dtype)  # The last takes the padding.
    return gl.scatter_add(zeros, places, columns, 2)[..., :-1].reshape(columns.shape[:2], image_shape)

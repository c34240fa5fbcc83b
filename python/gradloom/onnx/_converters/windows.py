"""Convolution and pooling, with any number of spatial axes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from ... import _ops as gl
from ..._arrays import Array
from ..._frontend import Tensor
from ..._ops.volumes import _convolved, _spread
from .._program import Node
from .indexing import scatter_rows
from .reductions import norm
from .registry import Call, Ints, Wide, converts, formulas


class Slide(NamedTuple):
    """How a window moves along one axis."""

    kernel: int
    stride: int
    dilation: int
    padding: tuple[int, int]

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def places(self, count: int) -> Array:
        """What each tap of `count` windows reads, counted from the end of the padding."""
        return np.arange(count)[:, None] * self.stride + np.arange(self.kernel) * self.dilation - self.padding[0]


class Window(NamedTuple):
    """An op's schema refuses the attributes that do not apply to it."""

    kernel_shape: Ints = ()
    strides: Ints = ()
    dilations: Ints = ()
    pads: Ints = ()
    auto_pad: Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"] = "NOTSET"
    group: int = 1
    ceil_mode: int = 0

    def slides(self, sizes: Ints, kernel: Ints = ()) -> list[Slide]:
        if kernel and self.kernel_shape and tuple(kernel) != tuple(self.kernel_shape):
            raise ValueError(f"kernel_shape {self.kernel_shape} does not fit the weight's, which is {kernel}")
        rank, kernel = len(sizes), kernel or self.kernel_shape
        strides, dilations, pads = self.strides or [1] * rank, self.dilations or [1] * rank, self.pads or [0] * 2 * rank
        if not 0 < rank == len(kernel) == len(strides) == len(dilations) == len(pads) / 2:
            raise ValueError(f"its kernel, strides, dilations and pads must all fit {rank} spatial axes")
        if min(*kernel, *strides, *dilations) < 1 or (self.auto_pad != "NOTSET" and any(pads)):
            raise ValueError("its kernel, strides and dilations must be positive, and auto_pad excludes pads")
        slides = list(map(Slide, kernel, strides, dilations, zip(pads[:rank], pads[rank:], strict=True)))
        for axis, (size, slide) in enumerate(zip(sizes, slides, strict=True)):
            if self.auto_pad.startswith("SAME"):
                total = max((-(-size // slide.stride) - 1) * slide.stride + slide.span - size, 0)
                slides[axis] = slide._replace(padding=self.halves(total))
        return slides

    def halves(self, total: int) -> tuple[int, int]:
        return (total // 2, total - total // 2) if self.auto_pad == "SAME_UPPER" else (total - total // 2, total // 2)


@converts("Conv")
def conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, window: Window) -> Tensor:
    _, strides, dilations, padding = map(list, zip(*window.slides(x.shape[2:], weight.shape[2:]), strict=True))
    return (gl.conv1d if x.ndim == 3 else _convolved)(x, weight, bias, strides, padding, dilations, window.group)


@converts("ConvTranspose")
def conv_transpose(
    x: Wide, w: Tensor, b: Tensor | None = None, *, window: Window, output_padding: Ints = (), output_shape: Ints = ()
) -> Tensor:
    slides, added = window._replace(auto_pad="NOTSET").slides(x.shape[2:], w.shape[2:]), [(0, 0), (0, 0)]
    for axis, (size, slide) in enumerate(zip(x.shape[2:], slides, strict=True)):
        extra, (before, after) = output_padding[axis] if output_padding else 0, slide.padding
        if output_shape or window.auto_pad.startswith("SAME"):
            wanted = output_shape[axis - len(slides)] if output_shape else size * slide.stride
            total = (size - 1) * slide.stride + slide.span + extra - wanted
            before, after = window.halves(total) if total >= 0 else (0, total)
        slides[axis] = slide._replace(padding=(before, max(after - extra, 0)))
        added.append((0, max(extra - after, 0)))
    _, strides, dilations, padding = map(list, zip(*slides, strict=True))
    if x.ndim == 3:
        y = gl.pad(gl.conv_transpose1d(x, w, None, strides, padding, 0, window.group, dilations), added)
    else:
        y = gl.pad(_spread(x, w, strides, padding, [0] * len(slides), window.group, dilations), added)
    return y if b is None else y + b.reshape(-1, [1] * len(slides))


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


def _taps(sizes: Ints, slides: list[Slide], counts: Ints) -> Array:
    """For each window and each of its taps, the flat position that it reads, or -1 in the padding."""
    rank, flat, inside = len(sizes), np.zeros((), np.int64), np.ones((), bool)
    for axis, (size, slide, count) in enumerate(zip(sizes, slides, counts, strict=True)):
        places = np.expand_dims(slide.places(count), [other for other in range(2 * rank) if other % rank != axis])
        flat, inside = flat * size + places, inside & (places >= 0) & (places < size)
    return np.where(inside, flat, -1).reshape(math.prod(counts), -1)


@converts("MaxPool")
def max_pool(call: Call, x: Tensor, *, window: Window, storage_order: Literal[0, 1] = 0) -> Any:
    slides = window.slides(sizes := x.shape[2:])
    levels = x.astype("float32") if x.dtype == np.int32 else x  # It carries int8.
    y = _pool(levels, slides, partial(gl.max_pool2d, ceil_mode=bool(window.ceil_mode))).astype(x.dtype)
    if not call.wants(1):
        return y
    taps, area = _taps(sizes, slides, y.shape[2:]), math.prod(sizes)
    taps = np.where(taps < 0, np.take_along_axis(taps, (taps >= 0).argmax(1)[:, None], 1), taps)  # Padding never wins.
    windows = gl.take(gl.flatten(x, 2), taps, 2)
    if storage_order:
        taps = np.arange(area).reshape(sizes[::-1]).T.ravel()[taps]
    winners = gl.take_along_axis(taps[None, None], gl.argmax(windows, -1, True))
    return y, (winners + call.context.arange(0, x.size, area).reshape(x.shape[:2], 1, 1)).reshape(y.shape)


def _average_pool_problem(node: Node) -> str | None:
    """onnx's own case and ONNX Runtime disagree on the divisor of the last window."""
    settings = node.attributes
    if settings.get("ceil_mode") and settings.get("count_include_pad") and set(settings.get("dilations", ())) - {1}:
        return "AveragePool attribute dilations together with ceil_mode and count_include_pad"
    return None


@converts("AveragePool", check=_average_pool_problem)
def average_pool(x: Tensor, *, window: Window, count_include_pad: int = 0) -> Tensor:
    pool = partial(gl.avg_pool2d, ceil_mode=bool(window.ceil_mode), count_include_pad=bool(count_include_pad))
    return _pool(x, window.slides(x.shape[2:]), pool)


@converts("LpPool")
def lp_pool(x: Wide, *, window: Window, p: int = 2) -> Tensor:
    counts = average_pool(x, window=window).shape[2:]
    taps = _taps(x.shape[2:], window.slides(x.shape[2:]), counts)
    return norm(gl.where(taps < 0, 0, gl.take(gl.flatten(x, 2), taps, 2)), [3], p).reshape(x.shape[:2], counts)


formulas(Tensor, GlobalAveragePool=lambda x: x.mean(range(2, x.ndim), True))
formulas(Tensor, GlobalMaxPool=lambda x: x.max(range(2, x.ndim), True))
formulas(Wide, GlobalLpPool=lambda x, *, p=2: norm(x, range(2, x.ndim), p))


@converts("MaxUnpool")
def max_unpool(x: Tensor, indices: Tensor, output_shape: Ints = (), *, window: Window) -> Tensor:
    slides = window.slides(x.shape[2:])
    sizes = [(size - 1) * s.stride + s.kernel - sum(s.padding) for size, s in zip(x.shape[2:], slides, strict=True)]
    zeros = x.context.zeros(output_shape or [*x.shape[:2], *sizes], x.dtype)
    return scatter_rows(zeros, zeros.ndim, indices, x)


@converts("Col2Im")
def columns_to_image(x: Tensor, image_shape: Ints, block_shape: Ints, *, window: Window) -> Tensor:
    slides = window.slides(image_shape, block_shape)
    counts = [(size + sum(s.padding) - s.span) // s.stride + 1 for size, s in zip(image_shape, slides, strict=True)]
    if math.prod(counts) != x.shape[2] or x.shape[1] % math.prod(block_shape):
        raise ValueError(f"shape {x.shape} does not hold blocks of {block_shape} for an image of {image_shape}")
    places = _taps(image_shape, slides, counts).T.reshape(1, 1, -1)
    columns = x.reshape(len(x), x.shape[1] // math.prod(block_shape), places.size)
    zeros = x.context.zeros((*columns.shape[:2], math.prod(image_shape) + 1), x.dtype)  # The last takes the padding.
    return gl.scatter_add(zeros, places, columns, 2)[..., :-1].reshape(columns.shape[:2], image_shape)

"""Ops that read images between pixels, at places that another tensor gives."""

import itertools
import math
from collections.abc import Iterator
from typing import Literal

import numpy as np

from ... import _ops as gl
from ..._frontend import Tensor
from .._program import Node
from .registry import Call, Ints, Wide, converts
from .resampling import sampled
from .windows import kernel_of, slides_of


def _roi_align_problems(node: Node) -> Iterator[str]:
    if node.attributes.get("sampling_ratio", 0) < 1:  # The number of samples would depend on each box.
        yield "RoiAlign attribute sampling_ratio=0"


@converts("RoiAlign", check=_roi_align_problems)
def roi_align(
    call: Call,
    x: Wide,
    boxes: Tensor,
    images: Tensor,
    *,
    sampling_ratio: int,
    coordinate_transformation_mode: Literal["", "half_pixel", "output_half_pixel"] = "",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    spatial_scale: float = 1.0,
) -> Tensor:
    default = "half_pixel" if call.node.opset >= 16 else "output_half_pixel"
    is_centered = (coordinate_transformation_mode or default) == "half_pixel"
    (_, channels, height, width), corners = x.shape, boxes.astype("float32") * spatial_scale - 0.5 * is_centered
    neighbors = []
    for side, size, bins in ((1, height, output_height), (0, width, output_width)):
        start, extent = corners[:, side, None], corners[:, side + 2, None] - corners[:, side, None]
        steps = (np.arange(bins * sampling_ratio, dtype=np.float32) + 0.5) / (bins * sampling_ratio)
        position = start + (extent if is_centered else gl.maximum(extent, 1)) * steps
        is_near, position = (position >= -1) & (position <= size), gl.clip(position, 0, size - 1)
        below, part = position.astype("int64"), position - gl.floor(position)
        neighbors.append([(below, (1 - part) * is_near), (gl.minimum(below + 1, size - 1), part * is_near)])
    pixels = gl.moveaxis(x, 1, -1).reshape(-1, channels)
    terms = [
        gl.take(pixels, (images[:, None, None] * height + row[:, :, None]) * width + column[:, None], 0)
        * (row_weight[:, :, None] * column_weight[:, None])[..., None]
        for (row, row_weight), (column, column_weight) in itertools.product(*neighbors)
    ]
    samples = gl.stack(terms).reshape(
        4, len(boxes), output_height, sampling_ratio, output_width, sampling_ratio, channels
    )
    pooled = samples.sum(0).mean((2, 4)) if mode == "avg" else samples.max((0, 3, 5))
    return gl.moveaxis(pooled, -1, 1)


@converts("DeformConv")
def deformable_conv(
    x: Wide,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    offset_group: int = 1,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    kernel, sizes, counts = kernel_of(weight, kernel_shape), x.shape[2:], offsets.shape[2:]
    rank, taps, area, sets = len(sizes), math.prod(kernel), math.prod(counts), len(x) * offset_group
    shifts, positions = offsets.astype("float32").reshape(sets, taps, rank, area), []
    for axis, slide in enumerate(slides_of(sizes, kernel, strides, dilations, pads)):
        tap, window = np.indices(kernel)[axis].reshape(-1, 1), np.indices(counts)[axis].ravel()
        regular = (window * slide.stride - slide.padding[0] + tap * slide.dilation).astype(np.float32)
        positions.append(gl.flatten(shifts[:, :, axis] + regular, 1))
    patches = sampled(x.reshape(sets, -1, sizes), positions)
    if mask is not None:
        patches = patches * mask.reshape(sets, 1, taps * area)
    y = weight.reshape(group, len(weight) // group, -1) @ patches.reshape(len(x), group, -1, area)
    y = y.reshape(len(x), len(weight), counts)
    return y if bias is None else y + bias.reshape(-1, [1] * rank)

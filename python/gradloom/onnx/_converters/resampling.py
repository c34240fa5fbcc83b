"""Reading between pixels. Resize works out its positions with NumPy; the other ops get theirs from a tensor."""

import itertools
import math
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from ... import _ops as gl
from ..._arrays import Array
from ..._frontend import Tensor
from ..._ops.resampling import _cubic, _sampled
from .._program import Node
from .._values import Typed, carrier_of, carrying, integer_range, is_float
from .registry import Call, Ints, Wide, axis_of, converts, widened
from .windows import Window

Transformation = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Sampling = Literal["linear", "bilinear", "nearest", "cubic", "bicubic"]
Outside = Literal["zeros", "border", "reflection"]
_MAX_RESIZED = 2**24
_DECIMALS = 8  # Up to that size, enough to tell positions apart and few enough to drop float64's rounding.


@converts("Resize")
def resize(
    call: Call,
    data: Typed,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Ints | None = None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: Transformation = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Typed:
    x = widened(call.tensor(data))
    chosen = [axis_of(x, axis) for axis in axes or range(x.ndim)]
    before = np.array([x.shape[axis] for axis in chosen])
    if sizes:
        factors = np.array(sizes) / before
        if keep_aspect_ratio_policy != "stretch":
            factors[:] = factors.min() if keep_aspect_ratio_policy == "not_larger" else factors.max()
        counts = np.floor(factors * before + 0.5)
    elif scales is not None and scales.size:
        counts = np.floor(scales * before.astype(np.float32))
        factors = np.array(list(map(_intended, scales, counts / before)))
    else:
        raise ValueError("it needs scales or sizes")
    if not ((counts >= 1) & (counts <= _MAX_RESIZED)).all():
        raise ValueError(f"cannot resize shape {x.shape} to {counts.tolist()}; a size must be from 1 to {_MAX_RESIZED}")
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    bounds = [*map(_intended, roi)] if crops and roi is not None else np.repeat([0, 1], len(chosen))
    regions = np.reshape(bounds, (2, -1)).T.tolist()
    y, outside = x, np.zeros((), bool)
    for axis, factor, count, (start, end) in zip(chosen, factors, counts.astype(int), regions, strict=True):
        size, trailing = x.shape[axis], [1] * (x.ndim - 1 - axis)
        if factor == 1 and coordinate_transformation_mode not in ("tf_crop_and_resize", "tf_half_pixel_for_nn"):
            continue
        positions = _positions(coordinate_transformation_mode, size, count, factor, start, end).round(_DECIMALS)
        if crops:
            outside = outside | ((positions < 0) | (positions > size - 1)).reshape(-1, *trailing)
        if mode == "nearest":
            y = _picked(y, np.clip(_rounded(positions, nearest_mode), 0, size - 1).astype(np.int64), axis)
            continue
        taps, weights = _filter(positions, mode == "cubic", cubic_coeff_a, min(factor, 1) if antialias else 1)
        if exclude_outside:
            weights = weights * ((taps >= 0) & (taps < size))
        weights = (weights / weights.sum(0)).astype(np.float32).reshape(len(taps), -1, *trailing)
        terms = [_picked(y, tap, axis) * weight for tap, weight in zip(taps.clip(0, size - 1), weights, strict=True)]
        y = sum(terms[1:], terms[0])
    if outside.any():
        y = gl.where(outside, extrapolation_value, y)
    if not is_float(x) and mode != "nearest":
        y = gl.clip(gl.round(y), *map(float, integer_range(data.dtype)))
    return carrying(y.astype(carrier_of(data.dtype)), data.dtype)


def _intended(number: np.floating[Any], likely: float = 0) -> float:
    """The ratio that a stored number was rounded from. Its rounding must not move a position off a whole or a half."""
    guesses = (likely, float(Fraction(float(number)).limit_denominator(1000))) if np.isfinite(number) else ()
    return next((guess for guess in guesses if type(number)(guess) == number), float(number))


def _positions(mode: Transformation, size: int, count: int, factor: float, start: float, end: float) -> Array:
    """Where each output element lies in the input."""
    index, extent = np.arange(count, dtype=float), size * factor
    match mode:
        case "asymmetric":
            return index / factor
        case "align_corners":
            return index * (size - 1) / (count - 1) if count > 1 else index * 0
        case "tf_half_pixel_for_nn":
            return (index + 0.5) / factor
        case "tf_crop_and_resize":
            return (start + (end - start) * (index / (count - 1) if count > 1 else index + 0.5)) * (size - 1)
        case "pytorch_half_pixel" if count == 1:
            return index * 0
    return (index + 0.5) / factor - 0.5 + (size / 2 * (1 - count / extent) if mode == "half_pixel_symmetric" else 0)


def _rounded(positions: Array, mode: Rounding) -> Array:
    shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(mode, 0)
    return np.asarray((np.floor if mode in ("floor", "round_prefer_ceil") else np.ceil)(positions + shift))


def _picked(x: Tensor, picks: Array, axis: int) -> Tensor:
    repeats = len(picks) // x.shape[axis]
    if np.array_equal(picks, np.arange(x.shape[axis]).repeat(repeats)):  # A view, where a gather would copy.
        return gl.repeat(x, repeats, axis)
    return gl.take(x, picks, axis)


def _filter(positions: Array, is_cubic: bool, a: float, sharpness: float) -> tuple[Array, Array]:
    """The indices and weights of each tap at each position. A sharpness below 1 widens the filter."""
    reach = math.ceil((2 if is_cubic else 1) / sharpness)
    taps = np.floor(positions).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    distance = abs(taps - positions) * sharpness
    return taps, _cubic(distance, a, np.where) if is_cubic else np.maximum(1 - distance, 0)


@converts("AffineGrid")
def affine_grid(theta: Wide, size: Ints, *, align_corners: int = 0) -> Tensor:
    if theta.shape != (size[0], len(size) - 2, len(size) - 1):
        raise ValueError(f"matrices of shape {theta.shape} do not fit the size {size}")
    ones = theta.context.ones(size[2:])
    axes = [
        ((theta.context.arange(n) * 2 - (n - 1)) / max(n - bool(align_corners), 1)).reshape(n, [1] * later) * ones
        for later, n in enumerate(reversed(size[2:]))
    ]
    return (gl.flatten(gl.stack([*axes, ones], -1), 0, -2) @ theta.mT).reshape(size[0], size[2:], len(axes))


@converts("GridSample")
def grid_sample(
    x: Wide, grid: Tensor, *, align_corners: int = 0, mode: Sampling = "linear", padding_mode: Outside = "zeros"
) -> Tensor:
    kind = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return gl.grid_sample(x, grid, kind, padding_mode, bool(align_corners))


def _roi_align_problem(node: Node) -> str | None:
    """The number of samples would depend on each box."""
    return "RoiAlign attribute sampling_ratio=0" if node.attributes.get("sampling_ratio", 0) < 1 else None


@converts("RoiAlign", check=_roi_align_problem)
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
    grid = output_height, sampling_ratio, output_width, sampling_ratio
    samples = gl.stack(terms).reshape(4, len(boxes), grid, channels)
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
    window: Window,
    offset_group: int = 1,
) -> Tensor:
    kernel, sizes, counts, group = weight.shape[2:], x.shape[2:], offsets.shape[2:], window.group
    rank, taps, area, sets = len(sizes), math.prod(kernel), math.prod(counts), len(x) * offset_group
    shifts, positions = offsets.astype("float32").reshape(sets, taps, rank, area), []
    for axis, slide in enumerate(window.slides(sizes, kernel)):
        regular = slide.places(counts[axis])[np.indices(counts)[axis].ravel(), np.indices(kernel)[axis].reshape(-1, 1)]
        positions.append(gl.flatten(shifts[:, :, axis] + regular.astype(np.float32), 1))
    patches = _sampled(x.reshape(sets, -1, sizes), positions)
    if mask is not None:
        patches = patches * mask.reshape(sets, 1, taps * area)
    y = weight.reshape(group, len(weight) // group, -1) @ patches.reshape(len(x), group, -1, area)
    y = y.reshape(len(x), len(weight), counts)
    return y if bias is None else y + bias.reshape(-1, [1] * rank)

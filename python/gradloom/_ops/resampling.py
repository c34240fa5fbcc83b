"""Reading images and volumes at positions that come from a tensor."""

from __future__ import annotations

import itertools
from typing import Any

from .._frontend.objects import Tensor, TensorLike, operands
from ._checks import check_choice, widened
from .elementwise import floor, round, where
from .shapes import flatten, take_along_axis


def grid_sample(
    input: TensorLike,
    grid: TensorLike,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Reads (batch, channels, *sizes) at the points of `grid`, whose last axis is x, y and z, each from -1 to 1."""
    op, (source, points) = "grid_sample", operands(input, grid)
    check_choice(op, "mode", mode, "bilinear", "nearest", "bicubic")
    check_choice(op, "padding_mode", padding_mode, "zeros", "border", "reflection")
    x, sizes = widened(op, source), source.shape[2:]
    if not sizes or points.ndim != x.ndim or (len(points), points.shape[-1]) != (len(x), len(sizes)) or 0 in sizes:
        raise ValueError(
            f"{op}: {source._handle} must be (batch, channels, *sizes), with pixels, and the grid {points._handle} "
            "(batch, *new sizes, one coordinate per size)"
        )
    flat, margin = flatten(widened(op, points), 1, -2), 0 if align_corners else 0.5
    positions = [(flat[..., -1 - axis] + 1) * ((size - 1) / 2 + margin) - margin for axis, size in enumerate(sizes)]
    values = _sampled(x, positions, mode, padding_mode, margin)
    return values.reshape(x.shape[:2], points.shape[1:-1]).astype(source.dtype)


def _sampled(
    x: Tensor, positions: list[Tensor], mode: str = "bilinear", padding_mode: str = "zeros", margin: float = 0
) -> Tensor:
    """(batch, channels, points) from a (batch, points) tensor of positions, in pixels, per spatial axis."""
    sizes, per_axis = x.shape[2:], []
    for size, position in zip(sizes, positions, strict=True):
        taps = _taps(position[:, None], size, mode, padding_mode, margin)
        insides = [(tap >= 0) & (tap < size) for tap, _ in taps]
        per_axis.append(
            [(where(ok, tap, 0).astype("int64"), ok, w) for ok, (tap, w) in zip(insides, taps, strict=True)]
        )
    pixels, terms = flatten(x, 2), []
    for corner in itertools.product(*per_axis):
        flat, inside, weight = corner[0]
        for size, (index, is_inside, factor) in zip(sizes[1:], corner[1:], strict=True):
            flat, inside, weight = flat * size + index, inside & is_inside, weight * factor
        terms.append(where(inside, take_along_axis(pixels, flat, 2) * weight, 0))
    return sum(terms[1:], terms[0])


def _taps(position: Tensor, size: int, mode: str, padding_mode: str, margin: float) -> list[tuple[Tensor, Tensor]]:
    """The pixels that are read along one axis, and their weights."""
    if mode == "bicubic":
        near = [floor(position) + offset for offset in (-1, 0, 1, 2)]
        return [(_brought_inside(t, size, margin, padding_mode), _cubic(abs(t - position), -0.75, where)) for t in near]
    position = _brought_inside(position, size, margin, padding_mode)
    if mode == "nearest":
        return [(nearest := round(position), nearest * 0 + 1)]  # The grid then has a gradient, of zero.
    part = position - (below := floor(position))
    return [(below, 1 - part), (below + 1, part)]


def _brought_inside(position: Tensor, size: int, margin: float, padding_mode: str) -> Tensor:
    width = size - 1 + 2 * margin
    if padding_mode == "reflection" and width:
        reflected = width - abs((position + margin) % (2 * width) - width) - margin
        position = where((position < 0) | (position > size - 1), reflected, position)  # Others are not rounded.
    # As in PyTorch, a position on the border gets no gradient.
    return (
        position
        if padding_mode == "zeros"
        else where(position <= 0, 0, where(position >= size - 1, size - 1, position))
    )


def _cubic(distance: Any, a: float, where: Any) -> Any:
    near, far = ((a + 2) * distance - (a + 3)) * distance**2 + 1, (((distance - 5) * distance + 8) * distance - 4) * a
    return where(distance <= 1, near, where(distance < 2, far, 0))

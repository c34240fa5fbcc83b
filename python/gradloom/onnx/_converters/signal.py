"""Fourier transforms, as products with a table of sines and cosines. The last axis holds real and imaginary parts."""

import math

import numpy as np

from ... import _ops as gl
from ..._arrays import Array
from ..._frontend import Tensor
from .._values import UnsupportedError, dtype_of
from .registry import Call, Fixed, Wide, along, axis_of, converts

_MAX_LENGTH = 4096  # The table grows with the square.


@converts("DFT")
def fourier(
    call: Call, x: Wide, length: int | None = None, axis: int | None = None, *, inverse: int = 0, onesided: int = 0
) -> Tensor:
    axis = axis_of(x, (1 if call.node.opset < 20 else -2) if axis is None else axis)
    to_real = bool(inverse and onesided)
    if length is None:
        length = 2 * (x.shape[axis] - 1) if to_real else x.shape[axis]
    if not 0 < length <= _MAX_LENGTH:
        raise UnsupportedError(f"a transform of length {length} is not supported; the limit is {_MAX_LENGTH}")
    half = length // 2 + 1
    rows = gl.moveaxis(along(x, axis, slice(half if to_real else length)), axis, -2)
    given, wanted = np.arange(rows.shape[-2]), np.arange(half if onesided and not inverse else length)
    turns = np.exp((1j if inverse else -1j) * math.tau / length * (np.outer(given, wanted) % length))
    turns /= length if inverse else 1
    if to_real:  # Each bin but the first and the middle one also stands for its mirror image.
        turns *= np.where(2 * given % length, 2, 1)[:, None]
    parts = np.stack([turns, 1j * turns][: x.shape[-1]], 1).reshape(-1, len(wanted))
    table = np.stack([parts.real] if to_real else [parts.real, parts.imag], -1).astype(np.float32)
    y = gl.flatten(rows, -2) @ table.reshape(len(table), -1)
    return gl.moveaxis(y.reshape(rows.shape[:-2], table.shape[1:]), -2, axis)


@converts("STFT")
def short_time_fourier(
    call: Call, x: Wide, step: int, window: Fixed | None = None, length: int | None = None, *, onesided: int = 1
) -> Tensor:
    if length is None:
        length = x.shape[1] if window is None else len(window)
    starts = call.context.arange(0, x.shape[1] - length + 1, step)
    frames = gl.take(x if x.ndim == 3 else x[..., None], starts[:, None] + call.context.arange(length), 1)
    return fourier(call, frames if window is None else frames * window[:, None], length, 2, onesided=onesided)


@converts("MelWeightMatrix")
def mel_weights(
    bands: int, length: int, sample_rate: int, lowest: float, highest: float, *, output_datatype: int = 1
) -> Array:
    """A triangle per band, between edges that are evenly spaced on the mel scale."""
    low, high = np.log1p(np.array([lowest, highest]) / 700)
    hertz = 700 * np.expm1(np.linspace(low, high, bands + 2, endpoint=False))
    edges, bins = (length + 1) * hertz // sample_rate, np.arange(length // 2 + 1)[:, None]
    left, center, right = edges[:-2], edges[1:-1], edges[2:]
    slopes = np.where(bins < center, (bins - left) / (center - left), (right - bins) / (right - center))
    return np.where(bins == center, 1, np.maximum(slopes, 0)).astype(dtype_of(output_datatype))

"""Leaves over the memory of another library's arrays, through DLPack."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from .. import _core
from .._arrays import natural_dtype
from .._mappings import mapping_of
from .objects import Context, Tensor
from .to_dlpack import HOST, place_of

# DLPack's kinds of memory that the host can read: its own, pinned for CUDA or ROCm, and managed by CUDA.
_HOST_KINDS = (1, 3, 11, 13)


def _view_of(source: Any, **request: object) -> _core.ArrayView:
    if isinstance(source, np.ndarray):  # Also those that DLPack cannot describe, such as big-endian ones.
        return _core.ArrayView.of_array(source)
    try:
        capsule = source.__dlpack__(max_version=(1, 0), **request)
    except TypeError:  # This is how a producer from before DLPack 1.0 answers.
        capsule = source.__dlpack__(**request)
    return _core.ArrayView.of_capsule(capsule)


def _obstacle_to_sharing(view: _core.ArrayView, trainable: bool) -> str | None:
    if natural_dtype(np.empty(0, view.dtype)) != view.dtype.name or not view.dtype.isnative:
        return f"tensors do not have the dtype {view.dtype}"
    if not view.is_dense():
        return "its elements are not aligned, or have gaps, repeat or run backwards"
    return "it is read-only, and a parameter is written" if trainable and not view.writeable else None


def _leaf_from(ctx: Context, source: Any, copy: bool | None, trainable: bool) -> Tensor:
    role, place, gpu = "param" if trainable else "input", tuple(source.__dlpack_device__()), ctx._device
    if gpu is not None and place == place_of(gpu):
        view, download, is_here = gpu.driver.take_over(functools.partial(_view_of, source)), gpu.download, True
    else:
        view = _view_of(source) if place[0] in _HOST_KINDS else _view_of(source, dl_device=HOST)
        download, is_here = None, gpu is None and place[0] in _HOST_KINDS
    obstacle = _obstacle_to_sharing(view, trainable) if is_here else f"it is not on {ctx.backend}"
    if obstacle and copy is False:
        raise BufferError(f"from_dlpack: the array cannot be shared without a copy: {obstacle}")
    if copy or obstacle or 0 in view.shape:
        return ctx._filled(role, view.to_array(download), None, None)
    size = view.dtype.itemsize
    owner = gpu.borrow(view.address, math.prod(view.shape) * size, view) if gpu else view
    address = None if gpu else view.address
    strides = [stride // size for stride in view.byte_strides]
    role, is_constant = role if view.writeable else "constant", mapping_of(source) is not None
    return ctx._wrap(ctx._handle.adopt(role, view.dtype.name, view.shape, strides, owner, address, is_constant))


def from_dlpack(
    ctx: Context, source: Any, *, copy: bool | None = None, trainable: bool = False, name: str | None = None
) -> Tensor:
    """A leaf over the memory of a NumPy, PyTorch, JAX or CuPy array, or over a copy where that cannot be shared.

    It is an input, a parameter if `trainable`, or a constant if the shared memory is read-only. `copy=False` raises
    BufferError instead of copying, and `copy=True` always copies.
    """
    if not isinstance(ctx, Context):
        raise TypeError(f"from_dlpack: the first argument is a Context, not {type(ctx).__name__}")
    if not hasattr(source, "__dlpack__") or not hasattr(source, "__dlpack_device__"):
        raise TypeError(f"from_dlpack: {type(source).__name__} does not support DLPack")
    tensor = _leaf_from(ctx, source, copy, trainable)
    tensor.name = name
    return tensor

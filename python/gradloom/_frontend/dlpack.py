"""Sharing memory with other array libraries through DLPack.

NumPy speaks the protocol for host memory, and a context's device object for a GPU's.
"""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from .._arrays import Array, natural_dtype
from .context import Context
from .tensor import Tensor

_HOST = (1, 0)
_CUDA = 2
# Type codes. NumPy has no bfloat16, so that crosses it as uint16, and the capsule is relabelled.
_UNSIGNED, _BFLOAT = 1, 4
_LEAVES = ("input", "param", "constant", "state")


class _Header(ctypes.Structure):
    """A DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedHeader(ctypes.Structure):
    """A DLManagedTensorVersioned."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Header),
    )


_is_capsule_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _header_of(capsule: object) -> _Header:
    if _is_capsule_named(capsule, b"dltensor_versioned"):
        header: _Header = _VersionedHeader.from_address(_pointer_in(capsule, b"dltensor_versioned")).tensor
        return header
    return _Header.from_address(_pointer_in(capsule, b"dltensor"))


def _address_of(source: Any) -> int:
    capsule = source.__dlpack__()
    header = _header_of(capsule)
    return int((header.data or 0) + header.byte_offset)


def device_of(context: Context) -> tuple[int, int]:
    return _HOST if context._device is None else (_CUDA, context._device.index)


def _view_of(leaf: Tensor) -> Array:
    """A leaf's own memory, which the array keeps alive even after the context has closed."""
    owner, address, strides = leaf._handle.share()
    size = leaf.dtype.itemsize
    interface = {
        "version": 3,
        "shape": leaf.shape,
        "typestr": f"u{size}",
        "strides": tuple(size * stride for stride in strides),
        "data": (address, leaf._handle.op == "constant"),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(leaf.dtype)


def export(
    tensor: Tensor,
    *,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """A capsule over a leaf's memory, or over a copy of any other tensor's value."""
    context, op = tensor.context, tensor._handle.op
    home = device_of(context)
    device = home if dl_device is None else tuple(dl_device)
    if device not in (home, _HOST):
        raise BufferError(f"{tensor._handle} is on {context.backend} and cannot be exported to device {device}")
    obstacle = None
    if op not in _LEAVES:
        obstacle = "it is computed on demand and has no memory of its own"
    elif device != home:
        obstacle = f"it is on {context.backend}"
    elif op == "constant" and (device != _HOST or max_version is None or max_version[0] < 1):
        obstacle = "it is a constant, and the memory cannot be marked read-only"
    if obstacle and copy is False:
        raise BufferError(f"{tensor._handle} cannot be exported without a copy: {obstacle}")
    copies = bool(copy or obstacle)

    if device != _HOST:
        leaf = context.state(tensor.numpy()) if copies else tensor
        buffer, _, strides = leaf._handle.share()
        return context._device.dlpack_export(
            buffer, leaf.shape, strides, leaf.dtype.name, stream=stream, max_version=max_version
        )
    array = tensor.numpy() if copies or tensor.size == 0 else _view_of(tensor)
    if array.dtype.name != "bfloat16":
        return array.__dlpack__(max_version=max_version)
    capsule = array.view(np.uint16).__dlpack__(max_version=max_version)
    _header_of(capsule).code = _BFLOAT
    return capsule


class _Relabelling:
    """Shows NumPy a producer's bfloat16 as uint16."""

    def __init__(self, producer: Any) -> None:
        self.producer = producer
        self.is_bfloat16 = False

    def __dlpack__(self, **keywords: Any) -> Any:
        capsule = self.producer.__dlpack__(**keywords)
        header = _header_of(capsule)
        if (header.code, header.bits) == (_BFLOAT, 16):
            header.code, self.is_bfloat16 = _UNSIGNED, True
        return capsule


def _host_array(source: Any) -> Array:
    if isinstance(source, np.ndarray):  # Also those that DLPack cannot describe, such as big-endian ones.
        return np.asarray(source)
    relabelling = _Relabelling(source)
    array: Array = np.from_dlpack(relabelling, device=None if source.__dlpack_device__()[0] != _CUDA else "cpu")
    if not relabelling.is_bfloat16:
        return array
    import ml_dtypes

    return np.asarray(array.view(ml_dtypes.bfloat16))


def _obstacle_to_sharing(context: Context, array: Array, trainable: bool) -> str | None:
    if context._device is not None:
        return f"it is not on {context.backend}"
    if natural_dtype(array) != array.dtype.name or not array.dtype.isnative:
        return f"tensors do not have the dtype {array.dtype}"
    outermost_first = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    if not array.transpose(outermost_first).flags.c_contiguous or not array.flags.aligned:
        return "its elements are not aligned, or have gaps, repeat or run backwards"
    if trainable and not array.flags.writeable:
        return "it is read-only, and a parameter is written"
    return None


def _leaf_from(ctx: Context, source: Any, copy: bool | None, trainable: bool) -> Tensor:
    role, device = "param" if trainable else "input", tuple(source.__dlpack_device__())
    if ctx._device is not None and device == device_of(ctx):
        buffer, shape, strides, dtype = ctx._device.dlpack_import(source)
        if copy is False and all(shape) and buffer.address != _address_of(source):
            raise BufferError("from_dlpack: the array cannot be shared without a copy: its elements have gaps")
        shared = ctx._wrap(ctx._handle.adopt(role, dtype, shape, strides, buffer, None))
        return ctx._filled(role, shared.numpy(), None, None) if copy else shared
    array = _host_array(source)
    obstacle = "it is on another device" if device[0] == _CUDA else _obstacle_to_sharing(ctx, array, trainable)
    if obstacle and copy is False:
        raise BufferError(f"from_dlpack: the array cannot be shared without a copy: {obstacle}")
    if copy or obstacle or array.size == 0:
        return ctx._filled(role, array, None, None)
    strides = [stride // array.itemsize for stride in array.strides]
    role = role if array.flags.writeable else "constant"
    return ctx._wrap(ctx._handle.adopt(role, array.dtype.name, array.shape, strides, array, array.ctypes.data))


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

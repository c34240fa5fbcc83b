"""Handing a tensor's memory, or a copy of it, to another array library through DLPack."""

from __future__ import annotations

from typing import Any

from .. import _core

HOST = (1, 0)
_CUDA = 2
_WRITABLE_LEAVES = ("input", "param", "state")


def place_of(device: Any) -> tuple[int, int]:
    """DLPack's name for where a context's tensors are."""
    return HOST if device is None else (_CUDA, device.index)


def _copy_of(tensor: _core.Tensor, device: Any) -> _core.ArrayView:
    array = tensor.read()
    if device is None:
        return _core.ArrayView.of_array(array)
    buffer = device.allocate(array.nbytes)
    buffer.write(0, array.ctypes.data, array.nbytes)
    return _core.ArrayView(buffer, buffer.address, array.dtype, array.shape, array.strides, True)


def to_dlpack(
    tensor: _core.Tensor,
    device: Any,
    stream: int | None,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> Any:
    """A capsule. A constant's own memory never leaves, because PyTorch writes to memory that is marked read-only."""
    home = place_of(device)
    place = home if dl_device is None else (int(dl_device[0]), dl_device[1])
    if place not in (home, HOST):
        raise BufferError(f"{tensor} is on device {home} and cannot be exported to device {place}")
    is_versioned = max_version is not None and max_version[0] >= 1
    is_read_only = tensor.op == "constant" and is_versioned and place == HOST and not copy
    obstacle = None
    if place != home:
        obstacle = f"it is on {device.name}"
    elif tensor.op not in _WRITABLE_LEAVES:
        obstacle = "it is a constant" if tensor.op == "constant" else "it is computed on demand and has no memory"
    # A read-only copy of a value that never changes serves as well as a view of it.
    if obstacle and copy is False and not (is_read_only and place == home and not tensor.is_shared):
        raise BufferError(f"{tensor} cannot be exported without a copy: {obstacle}")
    if copy or obstacle:
        view = _copy_of(tensor, None if place == HOST else device)
        view.writeable = not is_read_only
    else:
        owner, address, strides = tensor.share()
        byte_strides = [stride * tensor.dtype.itemsize for stride in strides]
        view = _core.ArrayView(owner, address, tensor.dtype, tensor.shape, byte_strides, True)
    if place != HOST:
        device.driver.hand_over(stream)
    return view.capsule(place, is_versioned, bool(copy or obstacle))

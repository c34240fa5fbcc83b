"""Leaves that PyTorch's tensors are copied to, or whose memory is PyTorch's."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .. import _ops as ops
from .._arrays import Array
from .._frontend import Context, Tensor
from .._frontend.from_dlpack import from_dlpack
from ._values import to_array, to_torch


class Order:
    """The axes of a PyTorch tensor as they lie in memory. Values cross in this order, so no copy rearranges them."""

    def __init__(self, strides: Sequence[int]) -> None:
        self._axes = sorted(range(len(strides)), key=lambda axis: -strides[axis] or -np.inf)
        self._inverse = sorted(range(len(strides)), key=self._axes.__getitem__)

    def stored(self, value: Tensor) -> Tensor:
        return ops.permute_dims(value, self._axes)

    def logical(self, stored: Tensor) -> Tensor:
        return ops.permute_dims(stored, self._inverse)

    def leaf(self, context: Context, shape: Sequence[int], dtype: Any) -> Tensor:
        return context.input([shape[axis] for axis in self._axes], dtype)

    def array(self, tensor: torch.Tensor) -> Array:
        return to_array(tensor).transpose(self._axes)

    def tensor(self, stored: Array) -> torch.Tensor:
        return to_torch(stored.transpose(self._inverse))


class SharedParameter:
    """A leaf over a parameter's memory, and one over the memory that its gradient is handed to PyTorch in.

    Both are inputs, of which gradloom caches nothing, so PyTorch may change the parameter at any time.
    """

    def __init__(self, context: Context, parameter: torch.nn.Parameter) -> None:
        self.owner, self.address, self._strides = weakref.ref(parameter), parameter.data_ptr(), parameter.stride()
        self.leaf = from_dlpack(context, to_array(parameter), copy=False)
        self._gradient_leaf: Tensor | None = None

    def describes(self, parameter: torch.nn.Parameter) -> bool:
        now = parameter.data_ptr(), parameter.shape, parameter.stride(), to_array(parameter).dtype
        return now == (self.address, self.leaf.shape, self._strides, self.leaf.dtype)

    def gradient_leaf(self) -> Tensor:
        if self._gradient_leaf is None:
            self._gradient_leaf = Order(self._strides).leaf(self.leaf.context, self.leaf.shape, self.leaf.dtype)
            with torch.inference_mode(False):
                self._gradient = torch.from_dlpack(self._gradient_leaf).as_strided(self.leaf.shape, self._strides)
            self._storage = self._gradient.untyped_storage()._cdata
            self._when_idle = self._use()
        return self._gradient_leaf

    def is_gradient_lent(self) -> bool:
        """Whether another tensor has that memory, as `parameter.grad` does until `zero_grad`, or it has moved."""
        return self._gradient_leaf is not None and self._use() != self._when_idle

    def _use(self) -> tuple[int, int]:
        return torch._C._storage_Use_Count(self._storage), self._gradient.data_ptr()

    def lend_gradient(self) -> torch.Tensor:
        """`data` gives a new tensor, which autograd adopts without a copy."""
        return self._gradient.data


_shared: dict[int, SharedParameter] = {}


def shared_parameter(context: Context, parameter: torch.nn.Parameter) -> SharedParameter | None:
    """One for all graphs, for as long as the parameter lives. None if its elements do not fill a block of memory."""
    known = _shared.get(id(parameter))
    if known is None or known.leaf.context is not context or not known.describes(parameter):
        try:
            _shared[id(parameter)] = SharedParameter(context, parameter)
        except BufferError:
            return None
        if known is None:
            weakref.finalize(parameter, _shared.pop, id(parameter), None)
    return _shared[id(parameter)]

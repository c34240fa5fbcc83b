"""PyTorch's tensors and dtypes as NumPy's, and back."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from .._arrays import Array

DTYPES = {getattr(torch, name): name for name in ("float32", "float16", "bfloat16", "int64", "int32", "uint8", "bool")}
_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


class UnsupportedError(ValueError, NotImplementedError):
    """A valid PyTorch program does something that gradloom cannot express."""


def to_array(tensor: torch.Tensor) -> Array:
    """It shares the memory of a tensor on the CPU."""
    is_bfloat16 = tensor.dtype is torch.bfloat16
    array: Array = (tensor.detach().view(torch.int16) if is_bfloat16 else tensor).numpy(force=True)
    return array.view(_BFLOAT16) if is_bfloat16 else array


def to_torch(array: Array) -> torch.Tensor:
    """It shares the array's memory and keeps the array alive. Autograd does not count it as a view."""
    if array.dtype == _BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).detach()
    return torch.from_numpy(array)


class Weights(np.ndarray[Any, Any]):
    """An array that PyTorch takes in place of a tensor, as in `load_state_dict`."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        arguments, options = tree_map_only(cls, to_torch, (arguments, options or {}))
        return function(*arguments, **options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

"""Contexts."""

from __future__ import annotations

import operator
import weakref
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from . import _backends, _core
from ._arrays import IntOrInts, dtype_name, ints, natural_dtype
from ._graph import Graph
from ._tensor import Tensor, handle_of


class Context:
    """Owns a backend, its memory, the named tensors and the random state. It grows as needed.

    `threads` defaults to the cores that this process may use. `fast_math` allows Winograd convolution and TF32.
    """

    def __init__(
        self, backend: str = "cpu", threads: int | None = None, seed: int = 0, fast_math: bool = False
    ) -> None:
        self._backend = _backends.canonical_name(backend)
        self._threads = _backends.thread_count(threads)
        self._seed = operator.index(seed)
        self._fast_math = bool(fast_math)
        self._device = _backends.open_device(self._backend, self._fast_math)
        backend = _backends.core_backend(self._backend, self._device, self._threads, self._fast_math)
        self._handle = _core.Context(backend, self._seed % 2**64)
        # One Python object per node, so that tensors work as keys and with `is`.
        self._tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    @property
    def backend(self) -> str:
        return self._backend

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def seed(self) -> int:
        return self._seed

    @property
    def fast_math(self) -> bool:
        return self._fast_math

    def input(self, shape: IntOrInts, dtype: DTypeLike = "float32", name: str | None = None) -> Tensor:
        """A tensor that is fed to a graph."""
        return self._leaf("input", shape, dtype, name)

    def param(self, data: ArrayLike, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:
        """A trainable copy of `data`. It is float32 unless the data is float16 or bfloat16."""
        array = np.asarray(data)
        return self._filled("param", array, "float32" if dtype is None and array.dtype.kind in "biu" else dtype, name)

    def constant(self, data: ArrayLike, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:
        """A copy of `data` that never changes."""
        return self._filled("constant", data, dtype, name)

    def state(self, data: ArrayLike, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:
        """A copy of `data` that is not trained but may be written, such as a running mean."""
        return self._filled("state", data, dtype, name)

    def full(self, shape: IntOrInts, fill_value: float, dtype: DTypeLike | None = None) -> Tensor:
        """One value, repeated. It takes no memory."""
        name = natural_dtype(np.asarray(fill_value)) if dtype is None else dtype_name(dtype)
        return self._wrap(_core.full(self._handle, ints(shape), fill_value, name))

    def zeros(self, shape: IntOrInts, dtype: DTypeLike = "float32") -> Tensor:
        return self.full(shape, 0, dtype)

    def ones(self, shape: IntOrInts, dtype: DTypeLike = "float32") -> Tensor:
        return self.full(shape, 1, dtype)

    def arange(
        self, start: float, stop: float | None = None, step: float = 1, dtype: DTypeLike | None = None
    ) -> Tensor:
        bounds = (0, start, step) if stop is None else (start, stop, step)
        is_whole = all(isinstance(bound, int | np.integer) for bound in bounds)
        name = ("int64" if is_whole else "float32") if dtype is None else dtype_name(dtype)
        return self._wrap(_core.arange(self._handle, *bounds, is_whole, name))

    def random(self, shape: IntOrInts) -> Tensor:
        """Uniform float32 numbers in [0, 1), drawn anew on every run of a graph."""
        return self._wrap(_core.random_uniform(self._handle, ints(shape)))

    def graph(self, *outputs: Tensor) -> Graph:
        """A forward graph that computes `outputs`."""
        return Graph(self, _core.Graph(self._handle, [handle_of(output) for output in outputs]))

    def __getitem__(self, name: str) -> Tensor:
        """The live tensor that was last given this name."""
        if handle := self._handle.find(name):
            return self._wrap(handle)
        raise KeyError(name)

    def __contains__(self, name: str) -> bool:
        return bool(self._handle.find(name))

    def close(self) -> None:
        """Frees the memory of all tensors and graphs. Using one afterwards raises ValueError."""
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return (
            f"Context(backend={self.backend!r}, threads={self.threads}, seed={self.seed}, fast_math={self.fast_math})"
        )

    def _wrap(self, handle: _core.Tensor) -> Tensor:
        return self._tensors.setdefault(handle.id, Tensor(self, handle))

    def _leaf(self, role: str, shape: IntOrInts, dtype: DTypeLike, name: str | None) -> Tensor:
        """Zeros, which take no memory until they are written."""
        tensor = self._wrap(self._handle.leaf(role, ints(shape), dtype_name(dtype)))
        tensor.name = name
        return tensor

    def _filled(self, role: str, data: ArrayLike, dtype: DTypeLike | None, name: str | None) -> Tensor:
        array = np.asarray(data)
        tensor = self._leaf(role, array.shape, natural_dtype(array) if dtype is None else dtype, name)
        tensor._write(array if dtype is None else array.astype(tensor.dtype, copy=False))
        return tensor

"""Contexts."""

from __future__ import annotations

import itertools
import operator
import weakref
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .. import _core
from .._arrays import IntOrInts, dtype_name, ints, natural_dtype
from . import backends
from .blame import blames_arguments
from .graph import Graph
from .tensor import Tensor, handle_of

_serials = itertools.count()
_contexts: weakref.WeakValueDictionary[int, Context] = weakref.WeakValueDictionary()


def open_contexts() -> list[Context]:
    """The newest first."""
    alive = [reference() for reference in reversed(_contexts.valuerefs())]
    return [context for context in alive if context and not context._handle.closed]


class Context:
    """Owns a backend, its memory, the named tensors and the random state. It grows as needed.

    `threads` defaults to the cores that this process may use. `fast_math` allows Winograd convolution and TF32.
    """

    @blames_arguments
    def __init__(
        self, backend: str = "cpu", threads: int | None = None, seed: int = 0, fast_math: bool = False
    ) -> None:
        self._backend = backends.canonical_name(backend)
        self._threads = backends.thread_count(threads)
        self._seed = operator.index(seed)
        self._fast_math = bool(fast_math)
        self._device = backends.open_device(self._backend, self._fast_math)
        core = backends.core_backend(self._backend, self._device, self._threads, self._fast_math)
        self._handle = _core.Context(core, self._seed % 2**64)
        # One Python object per node, so that tensors work as keys and with `is`.
        self._tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        _contexts[next(_serials)] = self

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

    @blames_arguments
    def input(self, shape: IntOrInts, dtype: DTypeLike = "float32", name: str | None = None) -> Tensor:
        """A tensor that is fed to a graph."""
        return self._leaf("input", shape, dtype, name)

    @blames_arguments
    def param(self, data: ArrayLike, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:
        """A trainable copy of `data`. It is float32 unless the data is float16 or bfloat16."""
        array = np.asarray(data)
        return self._filled("param", array, "float32" if dtype is None and array.dtype.kind in "biu" else dtype, name)

    @blames_arguments
    def constant(self, data: ArrayLike, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:
        """A copy of `data` that never changes."""
        return self._filled("constant", data, dtype, name)

    @blames_arguments
    def state(self, data: ArrayLike, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:
        """A copy of `data` that is not trained but may be written, such as a running mean."""
        return self._filled("state", data, dtype, name)

    @blames_arguments
    def full(self, shape: IntOrInts, fill_value: float, dtype: DTypeLike | None = None) -> Tensor:
        """One value, repeated. It takes no memory."""
        name = natural_dtype(np.asarray(fill_value)) if dtype is None else dtype_name(dtype)
        return self._wrap(_core.full(self._handle, ints(shape), fill_value, name))

    @blames_arguments
    def zeros(self, shape: IntOrInts, dtype: DTypeLike = "float32") -> Tensor:
        return self.full(shape, 0, dtype)

    @blames_arguments
    def ones(self, shape: IntOrInts, dtype: DTypeLike = "float32") -> Tensor:
        return self.full(shape, 1, dtype)

    @blames_arguments
    def arange(
        self, start: float, stop: float | None = None, step: float = 1, dtype: DTypeLike | None = None
    ) -> Tensor:
        start, stop = (0, start) if stop is None else (start, stop)
        is_whole = all(isinstance(bound, int | np.integer) for bound in (start, stop, step))
        name = ("int64" if is_whole else "float32") if dtype is None else dtype_name(dtype)
        return self._wrap(_core.arange(self._handle, start, stop, step, is_whole, name))

    @blames_arguments
    def random(self, shape: IntOrInts) -> Tensor:
        """Uniform float32 numbers in [0, 1), drawn anew on every run of a graph."""
        return self._wrap(_core.random_uniform(self._handle, ints(shape)))

    @blames_arguments
    def graph(self, *outputs: Tensor) -> Graph:
        """A forward graph that computes `outputs`."""
        return Graph(self, _core.Graph(self._handle, [handle_of(output) for output in outputs]))

    def __getitem__(self, name: str) -> Tensor:
        """The live tensor that was last given this name."""
        if isinstance(name, str) and (handle := self._handle.find(name)):
            return self._wrap(handle)
        raise KeyError(name)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and bool(self._handle.find(name))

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
        natural = natural_dtype(array)
        tensor = self._leaf(role, array.shape, natural if dtype is None else dtype, name)
        tensor._write(array if dtype is None else array.astype(tensor.dtype, copy=False))
        return tensor

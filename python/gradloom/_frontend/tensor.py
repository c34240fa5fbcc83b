"""Tensors, and the conversion of an op's arguments to them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Union

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .. import _core
from .._arrays import Array, IntOrInts, converted, dtype_name, exact, ints
from .blame import blames_arguments

if TYPE_CHECKING:
    from .context import Context

TensorLike = Union["Tensor", ArrayLike]
Axes = IntOrInts | None

_ARITHMETIC = ("add", "subtract", "multiply", "divide", "pow")


def handle_of(tensor: Tensor) -> _core.Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a Tensor, not {type(tensor).__name__}; make one with ctx.constant, param or input")
    return tensor._handle


def _beside(like: Tensor, value: TensorLike) -> _core.Tensor:
    if isinstance(value, Tensor):
        return value._handle
    if value is None:
        raise TypeError("expected a Tensor, an array or a number, not None")
    if isinstance(value, bool | np.bool_):
        return like.context.full((), bool(value))._handle
    if isinstance(value, int | np.integer) and like.dtype.kind in "biu":
        return _core.integer_like(like._handle, ints(value)[0])
    if isinstance(value, int | float | np.integer | np.floating):
        return _core.real_like(like._handle, float(value))
    return like.context.constant(value)._handle


def operands(*values: TensorLike) -> tuple[Context, list[_core.Tensor]]:
    """Arrays become constants in the tensors' context, and numbers take the dtype of the last tensor."""
    like = next((value for value in reversed(values) if isinstance(value, Tensor)), None)
    if like is None:
        raise TypeError("an op needs at least one Tensor, to take its context from; make one with ctx.constant")
    return like.context, [_beside(like, value) for value in values]


def with_indices(x: TensorLike, indices: TensorLike) -> tuple[Context, list[_core.Tensor]]:
    """Like `operands`, but a Python integer stays an integer."""
    return operands(x, indices if isinstance(indices, Tensor) else np.asarray(indices))


def optional(like: Tensor, value: TensorLike | None) -> _core.Tensor:
    return _core.NO_TENSOR if value is None else _beside(like, value)


def call(function: Callable[..., _core.Tensor], x: Tensor, *arguments: object) -> Tensor:
    """Applies one of the core's ops to `x`."""
    result = function(handle_of(x), *arguments)
    return x.context._wrap(result)


def elementwise(name: str, *values: TensorLike) -> Tensor:
    context, handles = operands(*values)
    if name in _ARITHMETIC and handles[0].dtype.itemsize == 2 and any(isinstance(x, int | float) for x in values):
        # As in PyTorch, the number is not rounded to 16 bits, where 1e5 would be infinite and 1e-8 zero.
        wide = [value.astype("float32") if isinstance(value, Tensor) else value for value in values]
        return elementwise(name, *wide).astype(handles[0].dtype)
    return context._wrap(_core.elementwise(name, handles))


def axes_list(axis: Axes) -> list[int] | None:
    return None if axis is None else ints(axis)


def _operator(name: str, reflected: bool = False) -> Callable[[Tensor, TensorLike], Tensor]:
    def method(self: Tensor, other: TensorLike) -> Tensor:
        if other is None or isinstance(other, str):
            return NotImplemented  # type: ignore[no-any-return]
        return elementwise(name, other, self) if reflected else elementwise(name, self, other)

    return method


class Tensor:
    """A value in a graph. Ops only describe a computation; a graph, or `numpy()`, carries it out."""

    __slots__ = ("__weakref__", "_handle", "context")
    __array_ufunc__ = None  # Makes `array + tensor` a tensor.

    def __init__(self, context: Context, handle: _core.Tensor) -> None:
        self.context = context
        self._handle = handle

    @property
    def shape(self) -> tuple[int, ...]:
        return self._handle.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._handle.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def name(self) -> str | None:
        return self._handle.name or None

    @name.setter
    def name(self, name: str | None) -> None:
        if not isinstance(name, str | None):
            raise TypeError(f"a tensor's name must be a string, not {type(name).__name__}")
        self._handle.name = (name or "").encode()  # type: ignore[assignment]

    @property
    def requires_grad(self) -> bool:
        """Whether backward graphs that are built from now on train this parameter."""
        return self._handle.trainable

    @requires_grad.setter
    def requires_grad(self, trainable: bool) -> None:
        self._handle.trainable = bool(trainable)

    @property
    def grad(self) -> Tensor:
        """Where backward graphs put this parameter's gradient. It starts as zeros."""
        return self.context._wrap(self._handle.accumulator())

    def numpy(self) -> Array:
        """A copy of the value, computed now if this is not a leaf."""
        return self._handle.read()

    @blames_arguments
    def get(self, offset: int, count: int) -> Array:
        """`count` elements of a leaf from `offset` on, in row-major order."""
        return self._handle.read_part(*ints((offset, count)))

    @blames_arguments
    def set(self, data: TensorLike, offset: int | None = None) -> None:
        """Overwrites a leaf with an array or with a tensor of any context.

        With `offset`, the data may have any shape, and replaces the elements from there on in row-major order.
        """
        if self._handle.op == "constant":
            raise ValueError(f"{self._handle} is a constant; use ctx.input, param or state for a value that changes")
        if offset is None:
            self._write(data)
        else:
            self._handle.write(converted(data, self._handle), ints(offset)[0])

    def item(self) -> Any:
        if self.size != 1:
            raise ValueError(f"only a tensor of one element is a Python number, not {self._handle}")
        return self.numpy().item()

    def astype(self, dtype: DTypeLike) -> Tensor:
        return call(_core.astype, self, dtype_name(dtype))

    @blames_arguments
    def reshape(self, *shape: IntOrInts) -> Tensor:
        return call(_core.reshape, self, [size for part in shape for size in ints(part)])

    @blames_arguments
    def transpose(self, *axes: IntOrInts) -> Tensor:
        """As NumPy's: the axes in their new order, or reversed if none are given."""
        order = [axis for part in axes for axis in ints(part)] if axes else list(range(self.ndim))[::-1]
        return call(_core.permute_dims, self, order)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        return call(_core.swapaxes, self, -2, -1)

    @blames_arguments
    def sum(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return call(_core.sum, self, axes_list(axis), keepdims)

    @blames_arguments
    def mean(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return call(_core.mean, self, axes_list(axis), keepdims)

    @blames_arguments
    def max(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return call(_core.max, self, axes_list(axis), keepdims)

    @blames_arguments
    def min(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return call(_core.min, self, axes_list(axis), keepdims)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__ = __rand__ = _operator("bitwise_and")
    __or__ = __ror__ = _operator("bitwise_or")
    __xor__ = __rxor__ = _operator("bitwise_xor")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __neg__(self) -> Tensor:
        return elementwise("negative", self)

    def __pos__(self) -> Tensor:
        return self

    def __abs__(self) -> Tensor:
        return elementwise("abs", self)

    def __invert__(self) -> Tensor:
        return self ^ {"bool": True, "uint8": 255}.get(self.dtype.name, -1)

    def __matmul__(self, other: TensorLike) -> Tensor:
        return call(_core.matmul, self, _beside(self, other))

    def __rmatmul__(self, other: TensorLike) -> Tensor:
        return self.context._wrap(_core.matmul(_beside(self, other), self._handle))

    def __getitem__(self, key: object) -> Tensor:
        from .indexing import index

        return index(self, key)

    def __setitem__(self, key: object, value: object) -> None:
        raise TypeError("a tensor cannot be changed in part: use gl.where or gl.scatter_add, or set() on a leaf")

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self._handle} has no axes, so it has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __bool__(self) -> bool:
        raise TypeError(f"{self._handle} has no truth value: use gl.where, or item() for its value now")

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a tensor's value is copied out; use np.from_dlpack to share a leaf's memory")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        from .dlpack import export

        return export(self, stream=stream, max_version=max_version, dl_device=dl_device, copy=copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        from .dlpack import device_of

        return device_of(self.context)

    def __repr__(self) -> str:
        return f"Tensor({self._handle}, op={self._handle.op!r})"

    def _write(self, data: TensorLike) -> None:
        self._handle.write(exact(data, self._handle), 0)

"""Ops that users add, with gradients of their own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import DTypeLike

from .. import _core
from .._arrays import Array, IntOrInts, dtype_name, ints
from .objects import Tensor, TensorLike, operands, optional

Function = Callable[..., Any]
Op = Callable[..., Tensor]


def _name_of(function: Function) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _check_callable(maker: str, **functions: object) -> None:
    for role, function in functions.items():
        if function is not None and not callable(function):
            raise TypeError(f"{maker}: {role} must be callable, not {type(function).__name__}")


def _one_per_argument(name: str, gradients: Any, count: int) -> Sequence[Any]:
    several = gradients if isinstance(gradients, tuple | list) else [gradients]
    if len(several) != count:
        raise ValueError(f"{name}: its gradient gave {len(several)} values for {count} arguments")
    return several


def _refuse_hidden_params(name: str, value: Tensor, arguments: list[Tensor]) -> None:
    """A rule gives gradients for arguments only, so a parameter that is reached otherwise would never train."""
    seen, pending = {argument._handle.id for argument in arguments}, [value._handle]
    while pending:
        node = pending.pop()
        if node.id in seen or node.op == "stop_gradient":
            continue
        if node.trainable:
            raise ValueError(f"{name}: it uses the parameter {node}, which must be an argument to get a gradient")
        seen.add(node.id)
        pending += node.inputs


@overload
def custom_op(function: Function, gradient: Function | None = None, *, name: str | None = None) -> Op: ...
@overload
def custom_op(*, gradient: Function | None = None, name: str | None = None) -> Callable[[Function], Op]: ...
def custom_op(function: Function | None = None, gradient: Function | None = None, *, name: str | None = None) -> Any:
    """Makes an op of `function(*tensors, **settings)`, which builds one tensor from other ops. Also a decorator.

    `gradient(incoming, output, *tensors, **settings)` builds one gradient, or None, per tensor. Without it, asking for
    a gradient through the op is an error.
    """
    _check_callable("custom_op", function=function, gradient=gradient)
    if function is None:
        return functools.partial(custom_op, gradient=gradient, name=name)
    label = name or _name_of(function)

    @functools.wraps(function)
    def op(*values: TensorLike, **settings: object) -> Tensor:
        arguments = operands(*values)
        value, context = function(*arguments, **settings), arguments[0].context
        if not isinstance(value, Tensor):
            raise TypeError(f"{label}: it must return one Tensor, not {type(value).__name__}")
        _refuse_hidden_params(label, value, arguments)

        def rule(incoming: _core.Tensor, output: _core.Tensor, inputs: Sequence[_core.Tensor]) -> list[_core.Tensor]:
            assert gradient
            tensors = list(map(context._wrap, [incoming, output, *inputs]))
            gradients = _one_per_argument(label, gradient(*tensors, **settings), len(inputs))
            return [optional(tensors[0], each) for each in gradients]

        handles = [argument._handle for argument in arguments]
        return context._wrap(_core.custom_gradient(label, value._handle, handles, rule if gradient else None))

    return op


def _checked(name: str, result: object, shape: tuple[int, ...], dtype: str) -> Array:
    array = np.asarray(result)
    is_whole = np.dtype(dtype).kind in "biu"
    if not np.can_cast(array.dtype, np.int64 if is_whole else np.float64, "same_kind"):
        raise TypeError(f"{name} gave {array.dtype} where {dtype} was declared")
    if array.shape != shape:
        raise ValueError(f"{name} gave shape {array.shape} where {shape} was declared")
    return np.require(array, dtype, ["C", "A", "E"])


def _on_host(function: Function, tensors: Sequence[Tensor], types: Sequence[tuple[str, Sequence[int]]]) -> list[Tensor]:
    return list(map(tensors[0].context._wrap, _core.host_call([tensor._handle for tensor in tensors], types, function)))


def _gradient_on_host(name: str, gradient: Function) -> Function:
    def rule(incoming: Tensor, output: Tensor, *arguments: Tensor, **settings: object) -> list[Tensor]:
        shapes, inputs = [x.shape for x in arguments], [incoming, output, *arguments]

        def call(*arrays: Array) -> list[Array]:
            gradients = _one_per_argument(name, gradient(*arrays, **settings), len(shapes))
            return [
                _checked(f"{name}: its gradient", np.zeros(shape) if part is None else part, shape, "float32")
                for part, shape in zip(gradients, shapes, strict=True)
            ]

        final = custom_op(lambda tensor: tensor, name=f"{name}'s gradient")
        return list(map(final, _on_host(call, inputs, [("float32", shape) for shape in shapes])))

    return rule


@overload
def numpy_op(
    function: Function,
    gradient: Function | None = None,
    *,
    shape: IntOrInts | Callable[..., IntOrInts] | None = None,
    dtype: DTypeLike | None = None,
    name: str | None = None,
) -> Op: ...
@overload
def numpy_op(
    *,
    gradient: Function | None = None,
    shape: IntOrInts | Callable[..., IntOrInts] | None = None,
    dtype: DTypeLike | None = None,
    name: str | None = None,
) -> Callable[[Function], Op]: ...
def numpy_op(
    function: Function | None = None,
    gradient: Function | None = None,
    *,
    shape: IntOrInts | Callable[..., IntOrInts] | None = None,
    dtype: DTypeLike | None = None,
    name: str | None = None,
) -> Any:
    """Like `custom_op`, but `function` and `gradient` take and return NumPy arrays, on every run of a graph.

    The result has the first argument's shape and dtype unless others are given. `shape` may be a function of the
    arguments' shapes and the settings.
    """
    _check_callable("numpy_op", function=function, gradient=gradient)
    if function is None:
        return functools.partial(numpy_op, gradient=gradient, shape=shape, dtype=dtype, name=name)
    label = name or _name_of(function)

    @functools.wraps(function)
    def build(*tensors: Tensor, **settings: object) -> Tensor:
        sizes = shape(*(tensor.shape for tensor in tensors), **settings) if callable(shape) else shape
        result_shape = tensors[0].shape if sizes is None else tuple(ints(sizes))
        result_dtype = dtype_name(tensors[0].dtype if dtype is None else dtype)

        def call(*arrays: Array) -> list[Array]:
            return [_checked(label, function(*arrays, **settings), result_shape, result_dtype)]

        return _on_host(call, tensors, [(result_dtype, result_shape)])[0]

    return custom_op(build, _gradient_on_host(label, gradient) if gradient else None, name=label)

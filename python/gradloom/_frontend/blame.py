"""Short messages for arguments of the wrong Python type. A call that succeeds pays for no checks."""

from __future__ import annotations

import functools
import numbers
import operator
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ParamSpec, TypeVar

import numpy as np

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _is_tensor(value: Any) -> bool:
    from .tensor import Tensor

    return isinstance(value, Tensor)


def _is_int(value: Any) -> bool:
    if operator.index(value).bit_length() > 63:
        raise OverflowError
    return True


def _are_ints(value: Any) -> bool:
    return all(map(_is_int, value)) if isinstance(value, Iterable) and getattr(value, "ndim", True) else _is_int(value)


def _is_data(value: Any) -> bool:
    return _is_tensor(value) or np.can_cast(np.asarray(value).dtype, np.float64, "same_kind")


_INTS = ("an integer or a sequence of integers", _are_ints)
_DATA = ("a Tensor, an array or a number", _is_data)
# What each annotation asks for.
_WANTED: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "Tensor": ("a Tensor, which ctx.constant, ctx.param and ctx.input make", _is_tensor),
    "TensorLike": _DATA,
    "TensorOrNone": _DATA,
    "Sequence[TensorLike]": ("a sequence of tensors", lambda value: len(value) >= 0 and all(map(_is_data, value))),
    "Feeds": ("a mapping from tensors or names to arrays", lambda value: isinstance(value, Mapping)),
    "int": ("an integer", _is_int),
    "IntOrInts": _INTS,
    "int | Sequence[int]": _INTS,
    "Axes": _INTS,
    "float": ("a number", lambda value: isinstance(value, numbers.Real) and isinstance(float(value), float)),
    "bool": ("True or False", lambda value: isinstance(value, numbers.Real | np.bool_)),
    "str": ("a string", lambda value: isinstance(value, str) and isinstance(value.encode(), bytes)),
}


def _complaint(name: str, annotation: str, value: object) -> Exception | None:
    if value is None and annotation.endswith(("None", "Axes")):
        return None
    wanted, fits = _WANTED.get(annotation.removesuffix(" | None"), ("", lambda _: True))
    try:
        if fits(value):
            return None
    except OverflowError:
        return ValueError(f"{name} does not fit 64 bits")
    except (TypeError, ValueError):
        pass
    is_plain = value is None or isinstance(value, str | numbers.Number | tuple | list)
    return TypeError(f"{name} must be {wanted}, not {reprlib.repr(value) if is_plain else type(value).__name__}")


def _explained(function: Callable[..., Any], arguments: Any, keywords: Any, error: Exception) -> Exception:
    import inspect

    signature = inspect.signature(function)
    label = function.__qualname__.removesuffix(".__init__").rpartition(".")[2]
    try:
        given = signature.bind(*arguments, **keywords).arguments
    except TypeError:
        return error
    for name, value in given.items():
        parameter = signature.parameters[name]
        for item in value if parameter.kind is parameter.VAR_POSITIONAL else [value]:
            if complaint := _complaint(f"{label}: {name}", str(parameter.annotation), item):
                return complaint
    message = str(error)
    if isinstance(error, TypeError) and "incompatible function arguments" in message:
        return TypeError(f"{label}: cannot take the arguments {reprlib.repr((*arguments, *keywords.values()))}")
    return error


def blames_arguments(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """If the call fails, names the first argument that does not fit its annotation."""

    @functools.wraps(function)
    def wrapper(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            return function(*arguments, **keywords)
        except (TypeError, AttributeError, OverflowError) as error:
            if (explained := _explained(function, arguments, keywords, error)) is error:
                raise
            raise explained from None

    return wrapper

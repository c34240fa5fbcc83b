"""Naming the parameter whose argument the bindings refused. A call that succeeds pays for no checks."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Fixed = TypeVar("Fixed")


def _holders(value: object, signature: inspect.Signature, arguments: dict[str, Any]) -> Iterator[str]:
    for name, given in arguments.items():
        parameter = signature.parameters[name]
        if given is value and value is not parameter.default:
            yield name
        elif isinstance(given, list | tuple) and any(item is value for item in given):
            yield name if parameter.kind is parameter.VAR_POSITIONAL else f"each item of {name}"


def blames_arguments(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(function)
    def wrapper(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            return function(*arguments, **keywords)
        except (TypeError, ValueError) as error:
            label = function.__qualname__.removesuffix(".__init__").rpartition(".")[2]
            signature = inspect.signature(function)
            try:
                given = signature.bind(*arguments, **keywords).arguments
            except TypeError as mismatch:  # Python's own message would name a variant's template.
                raise TypeError(f"{label}() {mismatch}") from None
            if hasattr(error, "refused"):
                value, problem = error.refused
                error.args = (f"{label}: {' or '.join(_holders(value, signature, given)) or 'an argument'} {problem}",)
            raise

    return wrapper


def variant(template: Callable[Concatenate[Fixed, Arguments], Result], fixed: Fixed) -> Callable[Arguments, Result]:
    """The op that is `template` with its first argument fixed."""

    @functools.wraps(template)
    def op(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        return template(fixed, *arguments, **keywords)

    vars(op)["__signature__"] = inspect.signature(functools.partial(template, fixed))
    op.__annotations__ = dict(list(template.__annotations__.items())[1:])
    return op

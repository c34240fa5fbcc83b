"""A converter's signature is all that the importer knows of an op.

Positional parameters are the op's inputs, and their annotations say what the converter gets: a `Tensor`, a `Value`
(which may be a NumPy array to fold), or the known value of a setting as an `Array`, `Ints`, `int` or `float`.
Attributes bind by name. One that the signature does not name is refused at load, as is a value outside a `Literal`.
A first parameter named `call` gets the node and its context.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import numpy as np

from ... import _ops as gl
from ..._arrays import Array
from ..._frontend import Context, Tensor
from .._program import Node, Program
from .._values import Value, as_tensor, is_float, known

Ints = list[int]
# A tensor that is not trained even if the file stores it as an initializer.
Fixed = Annotated[Tensor, "fixed"]
# A first input that comes as float32 if it is a narrower float. The op's results get its dtype back.
Wide = Annotated[Tensor, "wide"]
Function = TypeVar("Function", bound=Callable[..., Any])

_SETTINGS: list[tuple[Any, Callable[[Array], Any]]] = [
    (Array, lambda array: array),
    (Ints, lambda array: [int(number) for number in array.flat]),
    (int, lambda array: int(array.item())),
    (float, lambda array: float(array.item())),
]


@dataclass
class Call:
    context: Context
    node: Node
    run: Callable[[Program, Sequence[Any]], list[Any]]  # Runs a subgraph, which sees the model's values.
    run_apart: Callable[[Program, dict[str, Any], Sequence[Any]], list[Any]]  # Runs a program on its own constants.

    def tensor(self, value: Value) -> Tensor:
        return as_tensor(self.context, value)

    def alike(self, *values: Value) -> tuple[Any, list[Any]]:
        """NumPy and the arrays if all values are known; else gradloom and tensors. Their functions share names."""
        if all(isinstance(value, np.ndarray) for value in values):
            return np, list(values)
        return gl, [self.tensor(value) for value in values]

    def wants(self, output: int) -> bool:
        return any(self.node.outputs[output : output + 1])


class Converter:
    def __init__(self, function: Callable[..., Any], check: Callable[[Node], Iterator[str]] | None = None) -> None:
        self.function = function
        self._check = check
        self._parameters = dict(inspect.signature(function).parameters)
        self._takes_call = self._parameters.pop("call", None) is not None
        self._inputs = [p for p in self._parameters.values() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.VAR_POSITIONAL)]

    def problems(self, node: Node) -> Iterator[str]:
        takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in self._parameters.values())
        for name, value in node.attributes.items():
            if name not in self._parameters:
                if not takes_any:
                    yield f"{node.op} attribute {name}"
            elif get_origin(hint := self._parameters[name].annotation) is Literal and value not in get_args(hint):
                yield f"{node.op} attribute {name}={value!r}"
        if any(node.inputs[len(self._inputs) :]) and self._inputs[-1].kind != inspect.Parameter.VAR_POSITIONAL:
            yield f"{node.op} with {len(node.inputs)} inputs"
        if self._check:
            yield from self._check(node)

    def takes_setting(self, place: int) -> bool:
        return any(self._takes(place, hint) for hint, _ in _SETTINGS)

    def takes_fixed(self, place: int) -> bool:
        return self._takes(place, Fixed)

    def __call__(self, call: Call, inputs: list[Any]) -> list[Any]:
        while inputs and inputs[-1] is None:
            inputs.pop()
        arguments = [self._argument(call, place, value) for place, value in enumerate(inputs)]
        result = self.function(*([call] if self._takes_call else []), *arguments, **call.node.attributes)
        results = result if isinstance(result, tuple) else (result,)
        if inputs and self._takes(0, Wide):
            return [value.astype(inputs[0].dtype) for value in results]
        return [np.asarray(value) if isinstance(value, np.generic) else value for value in results]

    def _takes(self, place: int, hint: Any) -> bool:
        return self._inputs[min(place, len(self._inputs) - 1)].annotation in (hint, hint | None)

    def _argument(self, call: Call, place: int, value: Any) -> Any:
        if value is None or self._takes(place, Any):
            return value
        if isinstance(value, list) != self._takes(place, list[Value]):
            raise TypeError(f"input {place} must {'not ' * isinstance(value, list)}be a sequence")
        if self._takes(place, Wide):
            return widened(call.tensor(value))
        if self._takes(place, Tensor) or self.takes_fixed(place):
            return call.tensor(value)
        return next((read(known(value)) for hint, read in _SETTINGS if self._takes(place, hint)), value)


CONVERTERS: dict[str, Converter] = {}


def converts(*ops: str, check: Callable[[Node], Iterator[str]] | None = None) -> Callable[[Function], Function]:
    """`check` names what else the converter cannot do for a node."""

    def register(function: Function) -> Function:
        CONVERTERS.update(dict.fromkeys(ops, Converter(function, check)))
        return function

    return register


def widened(x: Any) -> Any:
    return x.astype("float32") if is_float(x) and x.dtype.itemsize < 4 else x


def axis_of(x: Value, axis: int, added: int = 0) -> int:
    """`axis` counted from the front, in a tensor with `added` more axes than `x`."""
    rank = x.ndim + added
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for shape {x.shape}")
    return axis % rank


def along(x: Any, axis: int, part: int | slice) -> Any:
    return x[(slice(None),) * axis_of(x, axis) + (part,)]

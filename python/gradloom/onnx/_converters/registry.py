"""A converter's signature is all that the importer knows of an op.

Positional parameters are the op's inputs, and their annotations say what the converter gets: a `Tensor`, a `Value`
(which may be a NumPy array to fold), or the known value of a setting as an `Array`, `Ints`, `int` or `float`.
Attributes bind by name. One that the signature does not name is refused at load, as is a value outside a `Literal`.
A keyword that is a NamedTuple gathers the attributes that are its fields.
A first parameter named `call` gets the node and its context.

A dtype that tensors lack reaches only the inputs that are `Typed` or `Any`. Other inputs come in its carrier, and the
results to which the op's schema gives the same dtype are wrapped back into it.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import numpy as np
from onnx import defs

from ... import _ops as gl
from ..._arrays import Array
from ..._frontend import Context, Tensor
from .._program import Node, Program
from .._readings import Readings
from .._values import CARRIERS, Typed, Value, as_tensor, each, in_carrier, is_float, wrapped

Ints = Sequence[int]
# A tensor that is not trained even if the file stores it as an initializer.
Fixed = Annotated[Tensor, "fixed"]
# A first input that comes as float32 if it is a narrower float. The op's results get its dtype back.
Wide = Annotated[Tensor, "wide"]
Check = Callable[[Node], str | None]  # Names what else a converter cannot do for a node.
RunsSubgraph = Callable[[Program, Sequence[Any]], list[Any]]  # The subgraph sees the model's values.
Function = TypeVar("Function", bound=Callable[..., Any])

_SETTINGS: list[tuple[Any, Callable[[Array], Any]]] = [
    (Array, lambda array: array),
    (Ints, lambda array: [int(number) for number in array.flat]),
    (int, lambda array: int(array.item())),
    (float, lambda array: float(array.item())),
]
# No converter needs these: statistics are always float32, and the dtype that `round_mode` is for is refused.
_INERT = {"stash_type": (1,), "round_mode": ("up", "down", "nearest")}


@dataclass
class Call:
    context: Context
    node: Node
    readings: Readings
    build: RunsSubgraph
    build_apart: Callable[[Program, dict[str, Any], Sequence[Any]], list[Any]]  # For a program with its own constants.
    execute: RunsSubgraph | None  # Only between stages, where the inputs are arrays and the results must be.

    @property
    def run(self) -> RunsSubgraph:
        return self.execute or self.build

    def tensor(self, value: Typed) -> Tensor:
        return as_tensor(self.context, value)

    def alike(self, *values: Value) -> tuple[Any, list[Any]]:
        """NumPy and the arrays if all values are known; else gradloom and tensors. Their functions share names."""
        if all(isinstance(value, np.ndarray) for value in values):
            return np, list(values)
        return gl, [self.tensor(value) for value in values]

    def wants(self, output: int) -> bool:
        return any(self.node.outputs[output : output + 1])


@cache
def _with_optional(hint: Any) -> tuple[Any, Any]:
    return hint, hint | None


class Converter:
    """`kinds` stand in for the annotations of a lambda's inputs."""

    def __init__(self, function: Callable[..., Any], check: Check | None = None, kinds: Sequence[Any] = ()) -> None:
        self.function, self._check = function, check
        parameters = dict(inspect.signature(function).parameters)
        self._takes_call = parameters.pop("call", None) is not None
        self._takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
        inputs = [p for p in parameters.values() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.VAR_POSITIONAL)]
        self._kinds = kinds or [p.annotation for p in inputs]
        self._most_inputs = None if inputs and inputs[-1].kind == inputs[-1].VAR_POSITIONAL else len(inputs)
        self._hints = {name: p.annotation for name, p in parameters.items()}
        self._groups = {name: hint for name, hint in self._hints.items() if hasattr(hint, "_fields")}
        for group in self._groups.values():
            self._hints |= group.__annotations__

    def problems(self, node: Node) -> Iterator[str]:
        for name, value in () if self._takes_any else node.attributes.items():
            allowed = get_args(hint) if get_origin(hint := self._hints.get(name)) is Literal else _INERT.get(name)
            if hint is None and allowed is None:
                yield f"{node.op} attribute {name}"
            elif allowed and value not in allowed:
                yield f"{node.op} attribute {name}={value!r}"
        if self._most_inputs is not None and any(node.inputs[self._most_inputs :]):
            yield f"{node.op} with {len(node.inputs)} inputs"
        if self._check and (problem := self._check(node)):
            yield problem

    def takes(self, place: int, hint: Any) -> bool:
        return self._kinds[min(place, len(self._kinds) - 1)] in _with_optional(hint)

    def takes_setting(self, place: int) -> bool:
        return any(self.takes(place, hint) for hint, _ in _SETTINGS)

    def __call__(self, call: Call, inputs: list[Any]) -> list[Any]:
        while inputs and inputs[-1] is None and not self.takes(len(inputs) - 1, Any):
            inputs = inputs[:-1]
        arguments = [self._argument(call, place, value) for place, value in enumerate(inputs)]
        settings = {key: value for key, value in call.node.attributes.items() if self._takes_any or key not in _INERT}
        for name, group in self._groups.items():
            settings[name] = group(**{key: settings.pop(key) for key in group._fields if key in settings})
        result = self.function(*([call] if self._takes_call else []), *arguments, **settings)
        results = result if isinstance(result, tuple) else (result,)
        if inputs and self.takes(0, Wide):
            results = tuple(value.astype(in_carrier(inputs[0]).dtype) for value in results)
        values = [np.asarray(value) if isinstance(value, np.generic) else value for value in results]
        for place, given in enumerate(inputs):
            first = given[0] if isinstance(given, list) and given else given
            if hasattr(first, "dtype") and first.dtype.name in CARRIERS and not self._keeps_dtype(place):
                for output in _outputs_typed_like(call.node, place, len(values)):
                    values[output] = each(partial(_rewrapped, first), values[output])
        return values

    def _keeps_dtype(self, place: int) -> bool:
        return any(self.takes(place, hint) for hint in (Any, Typed, list[Typed]))

    def _argument(self, call: Call, place: int, value: Any) -> Any:
        if value is None and self._most_inputs is None and self._kinds[-1] in (Value, Typed, Tensor, Wide):
            raise ValueError(f"it lacks its input {place}")
        if value is None or self.takes(place, Any):
            return value
        if isinstance(value, list) != (self.takes(place, list[Value]) or self.takes(place, list[Typed])):
            raise TypeError(f"input {place} must {'not ' * isinstance(value, list)}be a sequence")
        if self.takes(place, Wide):
            return widened(call.tensor(value))
        if self.takes(place, Tensor) or self.takes(place, Fixed):
            return call.tensor(value)
        for hint, read in _SETTINGS:
            if self.takes(place, hint):
                return read(call.readings.read(value))
        return value if self._keeps_dtype(place) else each(in_carrier, value)


def _rewrapped(like: Typed, result: Any) -> Typed:
    return result if result.dtype == like.dtype else wrapped(result, like.dtype)


def _outputs_typed_like(node: Node, place: int, count: int) -> list[int]:
    # No schema ties a sequence's dtype to its items', and the importer's own ops have none.
    if "Sequence" in node.op or not defs.has(node.op, node.opset):
        return [0] if place == 0 else []
    schema = defs.get_schema(node.op, node.opset)
    inputs, outputs = ([formal.type_str for formal in side] for side in (schema.inputs, schema.outputs))
    return [i for i in range(count) if outputs[min(i, len(outputs) - 1)] == inputs[min(place, len(inputs) - 1)]]


CONVERTERS: dict[str, Converter] = {}


def converts(*ops: str, check: Check | None = None) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        CONVERTERS.update(dict.fromkeys(ops, Converter(function, check)))
        return function

    return register


def formulas(*kinds: Any, **functions: Callable[..., Any]) -> None:
    """Registers ops of one expression each, whose inputs are of these kinds. The last kind repeats."""
    CONVERTERS.update({op: Converter(function, kinds=kinds) for op, function in functions.items()})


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

"""Branches, sequences and optionals. A sequence is a list, and an empty optional is None."""

import contextlib
from typing import Any

import numpy as np

from ... import _ops as gl
from ..._arrays import Array
from .._program import Program
from .._values import Typed, Value, carrier_of, carrying, dtype_of
from .registry import Call, along, axis_of, converts, formulas
from .shapes import pieces_of

formulas(Typed, SequenceConstruct=lambda *items: list(items))
formulas(
    list[Typed],
    int,
    SequenceAt=lambda items, position: items[position],
    SequenceErase=lambda items, position=-1: [items[i] for i in np.delete(np.arange(len(items)), position)],
    SequenceLength=lambda items: np.array(len(items), np.int64),
)
formulas(Any, OptionalHasElement=lambda optional=None: np.array(optional is not None))


@converts("Optional")
def optional(element: Any = None, *, type: object = None) -> Any:
    if element is None and type is None:
        raise ValueError("it needs an element or a type")
    return element


@converts("OptionalGetElement")
def optional_element(optional: Any) -> Any:
    if optional is None:
        raise ValueError("the optional is empty")
    return optional


@converts("If")
def branch(call: Call, condition: Value, *, then_branch: Program, else_branch: Program) -> tuple[Any, ...]:
    if call.readings.takes_chances and not call.readings.is_fixed(condition):
        with contextlib.suppress(ValueError):  # A branch that is not taken need not fit the shapes.
            pairs = zip(call.build(then_branch, []), call.build(else_branch, []), strict=True)
            return tuple(_either(call, condition, *pair) for pair in pairs)
    return tuple(call.run(then_branch if call.readings.read(condition).item() else else_branch, []))


def _either(call: Call, condition: Value, a: Any, b: Any) -> Typed:
    if not (hasattr(a, "shape") and hasattr(b, "shape")) or a.shape != b.shape:
        raise ValueError("the branches differ in shape")
    return carrying(gl.where(condition.reshape(()), call.tensor(a), call.tensor(b)), a.dtype)


@converts("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> list[Value]:
    carrier_of(dtype_of(dtype))
    return []


@converts("SequenceInsert")
def sequence_insert(items: list[Typed], item: Typed, position: int | None = None) -> list[Typed]:
    place = len(items) if position is None else position
    if abs(place) > len(items):
        raise IndexError(f"position {place} is out of range for a sequence of {len(items)}")
    return [*items[:place], item, *items[place:]]


@converts("SplitToSequence")
def split_to_sequence(x: Value, split: Array | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Value]:
    size = x.shape[axis_of(x, axis)]
    if split is None:
        return [along(x, axis, slice(place, place + 1) if keepdims else place) for place in range(size)]
    sizes = split.tolist() if split.ndim else [min(int(split), size - start) for start in range(0, size, int(split))]
    return pieces_of(x, sizes, axis)


@converts("SequenceMap")
def sequence_map(call: Call, items: list[Typed], *more: Any, body: Program) -> tuple[list[Typed], ...]:
    columns = [other if isinstance(other, list) else [other] * len(items) for other in more]
    rows = [call.run(body, row) for row in zip(items, *columns, strict=True)]
    return tuple([row[place] for row in rows] for place in range(len(body.outputs)))

"""Branches, loops and sequences. A graph has no control flow, so all of it is resolved while the graph is built."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ... import _ops as gl
from ..._arrays import Array
from ..._frontend import Tensor
from .._program import Program
from .._values import UnsupportedError, Value, dtype_of, known, tensor_dtype, varying_source
from .registry import Call, Ints, along, axis_of, converts, formulas
from .shapes import pieces_of

_MAX_ITERATIONS = 10_000

formulas(Value, SequenceConstruct=lambda *items: list(items))
formulas(
    list[Value],
    int,
    SequenceAt=lambda items, position: items[position],
    SequenceErase=lambda items, position=-1: [items[i] for i in np.delete(np.arange(len(items)), position)],
    SequenceLength=lambda items: np.array(len(items), np.int64),
)


@converts("If")
def branch(call: Call, condition: Value, *, then_branch: Program, else_branch: Program) -> tuple[Any, ...]:
    if varying_source(condition) is None:
        return tuple(call.run(then_branch if known(condition).item() else else_branch, []))
    pairs = list(zip(call.run(then_branch, []), call.run(else_branch, []), strict=True))
    if any(isinstance(a, list) or isinstance(b, list) or a.shape != b.shape for a, b in pairs):
        raise UnsupportedError("branches of different shapes are not supported when the condition depends on an input")
    return tuple(gl.where(condition.reshape(()), call.tensor(a), call.tensor(b)) for a, b in pairs)


def _stacked(call: Call, rows: list[list[Value]], place: int, axis: int = 0) -> Tensor:
    if not rows:
        raise UnsupportedError("collecting the outputs of no iteration is not supported")
    return gl.stack([call.tensor(row[place]) for row in rows], axis)


def _iterate(call: Call, body: Program, inputs: list[Any], rows: list[list[Any]]) -> list[Any]:
    if len(rows) >= _MAX_ITERATIONS:
        raise UnsupportedError(f"unrolling more than {_MAX_ITERATIONS} iterations is not supported")
    rows.append(call.run(body, inputs))
    return rows[-1]


@converts("Loop")
def loop(call: Call, limit: int | None = None, condition: int | None = None, *state: Any, body: Program) -> Any:
    rows, goes_on = list[list[Any]](), condition != 0
    while goes_on and (limit is None or len(rows) < limit):
        verdict, *results = _iterate(call, body, [np.array(len(rows), np.int64), np.array(True), *state], rows)
        goes_on, state = condition is None or bool(known(verdict).item()), tuple(results[: len(state)])
    return (*state, *(_stacked(call, rows, place) for place in range(1 + len(state), len(body.outputs))))


def _laid_out(items: Sequence[Any], axes: Ints, are_backward: Ints) -> Iterator[tuple[Any, int, int]]:
    """Each item with its axis and its step."""
    steps = [-1 if is_backward else 1 for is_backward in are_backward] or [1] * len(items)
    return zip(items, axes or [0] * len(items), steps, strict=True)


@converts("Scan")
def scan(
    call: Call,
    *inputs: Tensor,
    body: Program,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> tuple[Any, ...]:
    state, scanned, rows = list(inputs[:-num_scan_inputs]), inputs[-num_scan_inputs:], list[list[Any]]()
    sources = _laid_out(scanned, scan_input_axes, scan_input_directions)
    for items in zip(*(gl.moveaxis(x, axis, 0)[::step] for x, axis, step in sources), strict=True):
        state = _iterate(call, body, [*state, *items], rows)[: len(state)]
    collected = _laid_out(range(len(state), len(body.outputs)), scan_output_axes, scan_output_directions)
    return (*state, *(_stacked(call, rows[::step], place, axis) for place, axis, step in collected))


@converts("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> list[Value]:
    tensor_dtype(dtype_of(dtype))
    return []


@converts("SequenceInsert")
def sequence_insert(items: list[Value], item: Value, position: int | None = None) -> list[Value]:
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
def sequence_map(call: Call, items: list[Value], *more: Any, body: Program) -> tuple[list[Value], ...]:
    columns = [other if isinstance(other, list) else [other] * len(items) for other in more]
    rows = [call.run(body, row) for row in zip(items, *columns, strict=True)]
    return tuple([row[place] for row in rows] for place in range(len(body.outputs)))

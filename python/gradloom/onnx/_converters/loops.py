"""Loop and Scan. A long loop whose steps are all alike becomes one `gl.scan`, and any other runs step by step."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ... import _ops as gl
from ..._frontend import Tensor
from ..._frontend.transforms import rolls_loops, scan
from .._program import Program
from .._values import NeedsStages, Typed, Value, carrying, in_carrier, wrapped
from .registry import Call, Ints, axis_of, converts

_SHORT = 16  # Up to this many steps, unrolling costs little and lets the passes fuse across them.
_MAX_STEPS = 10_000  # That a graph unrolls, or runs regardless of the loop's condition.
_MAX_STEPS_IN_A_STAGE = 100  # A longer loop runs between stages, where its body is built once.
_TRUE = np.array(True)


class _Irregular(ValueError):
    """The steps of a loop differ in a way that `gl.scan` cannot hold."""


@dataclass
class _Loop:
    """The body takes the step's number, a condition, the state and a row of each of `sources`.

    It gives the next condition, the next state, and the values to collect.
    """

    call: Call
    body: Program
    state: list[Any]
    sources: list[Typed] = field(default_factory=list)
    is_conditional: bool = False

    def collected(self, limit: int | None, goes_on: Value = _TRUE) -> list[list[Typed] | Typed]:
        """Runs to the last state. What each step gave comes as a list, or stacked already."""
        if len(self.body.outputs) <= len(self.state):
            raise ValueError("its body has too few outputs")
        call, rows = self.call, list[list[Typed]]()
        is_long = limit is not None and limit > (0 if rolls_loops.get() else _SHORT)
        if limit and is_long and not call.execute and _is_true(call, goes_on):
            with contextlib.suppress(ValueError, TypeError):  # A real mistake comes up again below.
                return [*self._scanned(range(limit))]
        count = len(self.body.outputs) - 1 - len(self.state)
        may_idle = call.readings.takes_chances and not count
        while limit is None or len(rows) < limit:
            if may_idle and not call.readings.is_fixed(goes_on):
                may_idle = False
                with contextlib.suppress(ValueError, TypeError):
                    steps = range(len(rows), self._latest_end(len(rows), limit))
                    return [*self._scanned(steps, call.tensor(goes_on).reshape(()))]
            if not call.readings.read(goes_on).item():
                break
            most = _MAX_STEPS if call.readings.takes_chances else _MAX_STEPS_IN_A_STAGE
            if not call.execute and len(rows) >= most:
                raise NeedsStages(f"unrolling more than {most} iterations is not supported; use model.run")
            items = [_row(source, len(rows)) for source in self.sources]
            goes_on, self.state, row = self._step(call.run, np.array(len(rows), np.int64), self.state, items)
            rows.append(row)
        if rows or not count:
            return [[row[place] for row in rows] for place in range(count)]
        return [np.zeros((0, *value.shape), value.dtype) for value in self._sample()]

    def _step(self, run: Any, number: Value, state: list[Any], items: list[Any]) -> tuple[Any, list[Any], list[Any]]:
        verdict, *results = run(self.body, [number, _TRUE, *state, *items])
        if any(not hasattr(value, "shape") for value in [verdict] * self.is_conditional + results[len(state) :]):
            raise TypeError("its condition and the values that it collects must be tensors")
        return verdict if self.is_conditional else _TRUE, results[: len(state)], results[len(state) :]

    def _latest_end(self, start: int, limit: int | None) -> int:
        """For `for` with `break`, PyTorch writes no limit, and a condition of which one half counts the steps."""
        if limit is not None and limit <= _MAX_STEPS:
            return limit
        call, state = self.call, self.state
        halves = [
            x
            for node in self.body.nodes
            if (node.op, node.outputs) == ("And", self.body.outputs[:1])
            for x in node.inputs
        ]
        body = replace(self.body, outputs=[*halves, *self.body.outputs[1:]])
        for number in range(start, _MAX_STEPS if halves else 0):
            first, second, *state = call.build(body, [np.array(number, np.int64), _TRUE, *state])
            if not (fixed := [half for half in (first, second) if call.readings.is_fixed(half)]):
                break
            if not all(_is_true(call, half) for half in fixed):
                return number + 1
        raise _Irregular

    def _sample(self) -> list[Typed]:
        """What a step would collect. It is built for its shapes and never computed."""
        number = self.call.context.zeros((), "int64")
        items = [np.zeros(source.shape[1:], source.dtype) for source in self.sources]
        return self._step(self.call.build, number, self.state, items)[2]

    def _scanned(self, steps: range, goes_on: Tensor | None = None) -> list[Typed]:
        """With `goes_on`, all steps run, and those after the loop's end are ignored."""
        call, collected = self.call, list[Typed]()
        if not all(hasattr(value, "shape") for value in self.state):
            raise _Irregular
        first = [call.tensor(value) for value in self.state]

        def step(carry: tuple[Any, Tensor, list[Tensor]], items: list[Tensor]) -> tuple[Any, list[Tensor]]:
            is_live, number, before = carry
            now, given = number, before
            if is_live is not None:  # An ignored step repeats the first, so that it meets no bad index or infinity.
                now, given = gl.where(is_live, number, steps.start), _where(is_live, before, first)
            verdict, state, collected[:] = self._step(
                call.build, now, _typed(given, self.state), _typed(items, self.sources)
            )
            if any(getattr(new, "shape", None) != old.shape for new, old in zip(state, before, strict=True)):
                raise _Irregular
            after = [call.tensor(value) for value in state]
            if is_live is not None:
                is_live, after = is_live & call.tensor(verdict).reshape(()), _where(is_live, after, before)
            elif not _is_true(call, verdict):
                raise _Irregular
            return (is_live, number + 1, after), [call.tensor(value) for value in collected]

        start = (goes_on, call.context.full((), steps.start, "int64"), first)
        (_, _, last), stacks = scan(step, start, [call.tensor(source) for source in self.sources], len(steps))
        self.state = _typed(last, self.state)
        return _typed(stacks, collected)


def _is_true(call: Call, condition: Value) -> bool:
    return call.readings.is_fixed(condition) and bool(call.readings.read(condition).item())


def _where(condition: Tensor, chosen: list[Tensor], others: list[Tensor]) -> list[Tensor]:
    return [gl.where(condition, a, b) for a, b in zip(chosen, others, strict=True)]


def _typed(tensors: Sequence[Tensor], likes: Sequence[Typed]) -> list[Any]:
    return [carrying(tensor, like.dtype) for tensor, like in zip(tensors, likes, strict=True)]


def _row(stack: Typed, place: int) -> Typed:
    return stack[place, ...] if isinstance(stack, np.ndarray) else carrying(in_carrier(stack)[place], stack.dtype)


def _stacked(call: Call, rows: list[Typed] | Typed) -> Typed:
    if not isinstance(rows, list):
        return rows
    xp, pieces = call.alike(*map(in_carrier, rows))
    return wrapped(xp.stack(pieces), rows[0].dtype)


def _without_appends(body: Program, state: Sequence[Any]) -> tuple[Program, list[int]]:
    """The places of the sequences that the body only appends to, and a body that collects their items last instead."""
    items: dict[int, str] = {}
    for place, (value, taken, given) in enumerate(zip(state, body.inputs[2:], body.outputs[1:], strict=False)):
        if not isinstance(value, list) or taken in body.outputs or body.outputs.count(given) > 1:
            continue
        users = [node for node in body.nodes if not node.reads().isdisjoint((taken, given))]
        if len(users) == 1 and (users[0].op, users[0].outputs) == ("SequenceInsert", [given]):
            items |= {} if any(users[0].inputs[2:]) else {place: users[0].inputs[1]}
    inputs = [name for place, name in enumerate(body.inputs, -2) if place not in items]
    outputs = [name for place, name in enumerate(body.outputs, -1) if place not in items]
    return Program(inputs, body.nodes, [*outputs, *items.values()]).pruned(), list(items)


@converts("Loop")
def loop(call: Call, limit: int | None = None, condition: Value | None = None, *state: Any, body: Program) -> Any:
    body, appended = _without_appends(body, state)
    steps = _Loop(call, body, [x for place, x in enumerate(state) if place not in appended], [], condition is not None)
    collected = steps.collected(limit, _TRUE if condition is None else condition)
    stacks = len(collected) - len(appended)
    for place, rows in zip(appended, collected[stacks:], strict=True):
        items = rows if isinstance(rows, list) else [_row(rows, row) for row in range(rows.shape[0])]
        steps.state.insert(place, state[place] + items)
    return (*steps.state, *(_stacked(call, rows) for rows in collected[:stacks]))


def _turned(call: Call, stacks: Sequence[Typed], axes: Ints, are_backward: Ints, to_front: bool) -> Iterator[Typed]:
    """With the axis of the steps moved to or from the front, where they lie in the order in which they run."""
    for stack, axis, is_backward in zip(
        stacks, axes or [0] * len(stacks), are_backward or [0] * len(stacks), strict=True
    ):
        xp, (x,) = call.alike(in_carrier(stack))
        axis, order = axis_of(x, axis), slice(None, None, -1 if is_backward else 1)
        yield wrapped(xp.moveaxis(x, axis, 0)[order] if to_front else xp.moveaxis(x[order], 0, axis), stack.dtype)


@converts("Scan")
def scan_along(
    call: Call,
    *inputs: Typed,
    body: Program,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> tuple[Any, ...]:
    if not 0 < num_scan_inputs <= len(inputs):
        raise ValueError(f"num_scan_inputs is {num_scan_inputs}, and it has {len(inputs)} inputs")
    sources = list(_turned(call, inputs[-num_scan_inputs:], scan_input_axes, scan_input_directions, True))
    if len(lengths := {source.shape[0] for source in sources}) > 1:
        raise ValueError(f"the scanned axes must have one size, and they have {sorted(lengths)}")
    body = replace(body, inputs=["", "", *body.inputs], outputs=["", *body.outputs])  # It has no number or condition.
    steps = _Loop(call, body, list(inputs[:-num_scan_inputs]), sources)
    stacks = [_stacked(call, rows) for rows in steps.collected(lengths.pop())]
    return (*steps.state, *_turned(call, stacks, scan_output_axes, scan_output_directions, False))

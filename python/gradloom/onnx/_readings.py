"""Reading a tensor's value while a graph is built, without letting that graph go stale."""

import warnings
from enum import IntEnum

import numpy as np

from .. import _core, _ops as gl
from .._arrays import Array
from .._frontend import Tensor
from .._frontend.custom import numpy_op
from ._values import NeedsStages, Typed, as_array, in_carrier


class _Change(IntEnum):
    NEVER = 0
    POSSIBLE = 1  # It has a value now, and may have another on a later run.
    EXPECTED = 2  # It has a value only when the graph runs.


_CHANGES = {
    **dict.fromkeys(("param", "state", "random"), _Change.POSSIBLE),
    **dict.fromkeys(("input", "argument", "host_call"), _Change.EXPECTED),
}


class Readings:
    """Those of one build. Unless it `takes_chances`, it reads only what can never change."""

    def __init__(self, takes_chances: bool) -> None:
        self.takes_chances = takes_chances
        self._sources: dict[int, tuple[_Change, _core.Tensor | None]] = {}
        self._differences: list[Tensor] = []

    def is_fixed(self, value: Typed) -> bool:
        return self._source(value)[0] == _Change.NEVER

    def read(self, value: Typed) -> Array:
        change, source = self._source(value)
        if change > (_Change.POSSIBLE if self.takes_chances else _Change.NEVER):
            raise NeedsStages(
                f"a shape or setting depends on the values in {source}, and it must be known when the graph is built;"
                " use model.run, or pass that input as a NumPy array"
            )
        array = as_array(value)
        if change and isinstance(now := in_carrier(value), Tensor):
            then = now.context.constant(in_carrier(array))
            self._differences.append(gl.any((now != then) & ((now == now) | (then == then))))
        return array

    def guarded(self, result: Tensor) -> Tensor:
        """The same values, in a graph that raises once anything that was read has changed."""
        if not self._differences:
            return result
        if not result.size:  # No step runs for it, so no check can.
            warnings.warn(
                "an output of an ONNX model is empty for the weights and random numbers as they are now, and a graph"
                " keeps it empty when those change; use model.run",
                stacklevel=2,
            )
        is_current = numpy_op(_unchanged, shape=())(gl.stack(self._differences))
        return gl.where(is_current, result, gl.zeros_like(result))

    def _source(self, value: Typed) -> tuple[_Change, _core.Tensor | None]:
        """The node behind `value` that is most likely to change. Each node is visited once, as loops ask often."""
        if isinstance(value, np.ndarray) or not isinstance(tensor := in_carrier(value), Tensor):
            return _Change.NEVER, None
        found, pending = self._sources, [tensor._handle]
        while pending:
            node = pending[-1]
            if unseen := [source for source in node.inputs if source.id not in found]:
                pending += unseen
                continue
            own = (_CHANGES[node.op], node) if node.op in _CHANGES else (_Change.NEVER, None)
            found[pending.pop().id] = max([own, *(found[x.id] for x in node.inputs)], key=lambda pair: pair[0])
        return found[tensor._handle.id]


def _unchanged(differences: Array) -> bool:
    if differences.any():
        raise ValueError(
            "an ONNX model's sizes or choices depend on its weights or on random numbers, and are no longer those that"
            " this graph was built with; call the model again, or use model.run"
        )
    return True

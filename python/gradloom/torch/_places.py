"""PyTorch's views and in-place writes, over gradloom's immutable values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _ops as ops
from .._frontend import Tensor
from .._frontend.custom import custom_op
from ._values import UnsupportedError


@custom_op(gradient=lambda incoming, output, old, new: (incoming, None), name="unrecorded_write")
def _unrecorded(old: Tensor, new: Tensor) -> Tensor:
    """Autograd does not see the write, so gradients go to what was there before."""
    return ops.stop_gradient(new)


def _written(old: Tensor, new: Tensor, is_recorded: bool) -> Tensor:
    return new if is_recorded or "float" not in new.dtype.name else _unrecorded(old, new)


class Place:
    """The memory of a traced tensor, and the value that it holds by now."""

    is_writable = is_reshapable = True
    has_history = False  # Whether its gradient goes elsewhere than to what it is a view of.

    def __init__(self, value: Tensor, layout: Any) -> None:
        self.first = self._value = value
        self.layout = layout  # A tensor without data, which has PyTorch's strides.

    def read(self) -> Tensor:
        return self._value

    def write(self, value: Tensor, is_recorded: bool) -> None:
        if not self.is_writable:
            raise UnsupportedError("it writes to a parameter, or to an input that shares its memory")
        self._value = _written(self._value, value, is_recorded)


class View(Place):
    """`select` takes it from its parent's value in gradloom, and `replay` from the parent's tensor in PyTorch."""

    def __init__(
        self, parent: Place, layout: Any, select: Callable[[Tensor], Tensor], replay: Callable[[Any], Any]
    ) -> None:
        self.parent, self.replay, self._select, self._source = parent, replay, select, parent.read()
        super().__init__(select(self._source), layout)

    def read(self) -> Tensor:
        if (source := self.parent.read()) is not self._source:
            self._source, self._value = source, self._select(source)
        return self._value

    def write(self, value: Tensor, is_recorded: bool) -> None:
        self.parent.write(self._merged(self.parent.read(), value), is_recorded)

    def _merged(self, whole: Tensor, part: Tensor) -> Tensor:
        """Finds where the elements go by taking the same view of their positions."""
        if not part.size:
            return whole
        positions = self._select(whole.context.arange(whole.size).reshape(whole.shape)).numpy().ravel()
        if (np.diff(positions) > 0).all():
            first, last = (np.array(np.unravel_index(positions[end], whole.shape), int) for end in (0, -1))
            if _fills_box(positions, whole.shape, first, last):
                return _with_box(whole, part.reshape(last - first + 1), first.tolist())
        sources = np.full(whole.size, -1)
        sources[positions] = np.arange(positions.size)
        sources = sources.reshape(whole.shape)
        return ops.where(sources >= 0, ops.take(part, sources), whole)


class Detached(View):
    """It has its parent's memory, and a history of its own for autograd. PyTorch's factories return such a view."""

    def read(self) -> Tensor:
        if self.has_history and (source := self.parent.read()) is not self._source:
            self._source, self._value = source, _written(self._value, source, False)
        return super().read()

    def write(self, value: Tensor, is_recorded: bool) -> None:
        own = _written(self.read(), value, is_recorded)
        self.parent.write(value, False)
        self._source, self._value = self.parent.read(), own
        self.has_history |= is_recorded


def _fills_box(positions: Any, shape: tuple[int, ...], first: Any, last: Any) -> bool:
    box = np.arange(np.prod(shape, dtype=int)).reshape(shape)[tuple(map(slice, first, last + 1))]
    return np.array_equal(np.ravel(box), positions)


def _with_box(whole: Tensor, box: Tensor, corner: list[int], axis: int = 0) -> Tensor:
    if whole.shape == box.shape:
        return box
    before, middle, after = ops.split(whole, [corner[axis], corner[axis] + box.shape[axis]], axis)
    parts = [part for part in (before, _with_box(middle, box, corner, axis + 1), after) if part.size]
    return ops.concat(parts, axis) if len(parts) > 1 else parts[0]

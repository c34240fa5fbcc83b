"""Finding how to make a constant that was computed in NumPy for each size, such as positions or a causal mask."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._arrays import Array
from .._values import FLOAT_DTYPES
from .numbers import ROUNDING, Numbers, UnexplainedError
from .program import Node
from .terms import Size, Term
from .writer import Writer, carrier_of

Write = Callable[[Writer], str]

_MOST_SEPARATE_NUMBERS = 64


class Pattern:
    """`write` makes the constant. If that cuts it from a table, `stored_axes` are those that it limits."""

    def __init__(self, node: Node, arrays: Sequence[Array], numbers: Numbers) -> None:
        self.stored_axes: set[str] = set()
        self._node, self._numbers, self._dtype = node, numbers, carrier_of(node)
        self._wide = np.dtype("float32" if node.dtype.name in FLOAT_DTYPES else "int64")
        self._rounding = ROUNDING.get(node.dtype.name, 0)
        self._arrays = [array.astype(self._dtype, copy=False) for array in arrays]
        self._shape: list[Size] = list(node.shape)
        for axis, size in enumerate(node.shape):
            if size not in (0, 1) and all(_repeats(array, axis) for array in self._arrays):
                self._arrays, self._shape[axis] = [array.take([0], axis) for array in self._arrays], 1
        self._axes = [axis for axis, size in enumerate(self._shape) if size != 1]
        for form in (self._fixed, self._ramp, self._band, self._separate, self._table):
            with contextlib.suppress(UnexplainedError):
                self._write_core = form()
                return
        raise UnexplainedError

    def write(self, w: Writer) -> str:
        value = self._write_core(w)
        if tuple(self._shape) != self._node.shape:
            value = w("Expand", value, self._node.shape)
        return w.cast(value, self._dtype, self._node.dtype)

    def _fixed(self) -> Write:
        first = self._arrays[0]
        _require(all(are_equal(first, array) for array in self._arrays))
        return lambda w: w.number(first, self._dtype)

    def _ramp(self) -> Write:
        """A start, plus a step along each axis."""
        _require(self._dtype.kind != "b" and all(array.size and np.isfinite(array).all() for array in self._arrays))
        starts, steps = zip(*map(self._start_and_steps, self._arrays), strict=True)
        start = self._numbers.scalar(starts, self._node.dtype)
        slopes = [self._slope(column) for column in zip(*steps, strict=True)]

        def write(w: Writer) -> str:
            total = w.scalar(start, self._wide)
            for axis, slope in zip(self._axes, slopes, strict=True):
                positions = w.cast(self._positions(w, axis), "int64", self._wide)
                total = w("Add", total, w("Mul", positions, w.scalar(slope, self._wide)))
            return w.cast(total if self._axes else w("Reshape", total, self._shape), self._wide, self._dtype)

        return write

    def _start_and_steps(self, array: Array) -> tuple[Any, list[Any]]:
        is_real = self._wide.kind == "f"
        values = array.astype("float64" if is_real else "int64")
        start, steps = values.flat[0], []
        ramp = np.asarray(start)
        for axis in self._axes:
            count = array.shape[axis]
            rise = values.take(-1, axis).flat[0] - start
            steps.append(rise / (count - 1) if is_real else rise // (count - 1))
            ramp = ramp + np.arange(count).reshape([-1] + [1] * (array.ndim - 1 - axis)) * steps[-1]
        _require(bool((np.abs(ramp - values) <= self._rounding * np.abs(values).max()).all()))
        return start, steps

    def _slope(self, steps: Sequence[Any]) -> float | Term:
        if self._wide.kind == "f" and np.ptp(steps) <= self._rounding * abs(steps[0]):
            return float(np.median(steps))
        return self._numbers.scalar(steps, self._node.dtype)

    def _band(self) -> Write:
        """One value between two diagonals of a matrix, and another outside them."""
        _require(len(self._axes) == 2)
        matrices = [array.reshape([array.shape[axis] for axis in self._axes]) for array in self._arrays]
        values = np.unique(max(matrices, key=np.size))
        _require(len(values) == 2)
        for inside, outside in (values, values[::-1]):
            with contextlib.suppress(UnexplainedError):
                ends = zip(*(_diagonals(matrix, inside, outside) for matrix in matrices), strict=True)
                first, last = map(self._numbers.whole, ends)
                break
        else:
            raise UnexplainedError

        def write(w: Writer) -> str:
            offsets = w("Sub", *(self._positions(w, axis) for axis in self._axes[::-1]))
            is_inside = w("And", w("GreaterOrEqual", offsets, first), w("LessOrEqual", offsets, last))
            chosen = w("Where", is_inside, w.number(inside, self._wide), w.number(outside, self._wide))
            return w.cast(chosen, self._wide, self._dtype)

        return write

    def _separate(self) -> Write:
        """A few numbers with a formula each, such as a shape."""
        first = self._arrays[0]
        _require(first.size <= _MOST_SEPARATE_NUMBERS and all(array.shape == first.shape for array in self._arrays))
        columns = np.stack([array.ravel() for array in self._arrays], 1).tolist()
        items = [self._numbers.scalar(column, self._node.dtype) for column in columns]
        return lambda w: w(
            "Reshape", w("Concat", *(w("Unsqueeze", w.scalar(x, self._dtype), [0]) for x in items), axis=0), first.shape
        )

    def _table(self) -> Write:
        """The first rows of the largest one."""
        table = max(self._arrays, key=np.size)
        _require(all(are_equal(table[tuple(map(slice, array.shape))], array) for array in self._arrays))
        self.stored_axes = {name for size in self._shape if isinstance(size, Term) for name in size.axes()}
        _require(len(self.stored_axes) == 1)  # With more, no build has them all at their largest.
        return lambda w: w("Slice", w.number(table, self._dtype), [0] * table.ndim, self._shape)

    def _positions(self, w: Writer, axis: int) -> str:
        shape = [-1 if other == axis else 1 for other in range(len(self._shape))]
        return w("Reshape", w("Range", 0, self._shape[axis], 1), shape)


def are_equal(a: Array, b: Array) -> bool:
    return a.shape == b.shape and a.tobytes() == b.tobytes()


def _repeats(array: Array, axis: int) -> bool:
    return bool((array == array.take([0], axis)).all())


def _diagonals(matrix: Array, inside: Any, outside: Any) -> tuple[int, int]:
    """The first and the last that hold `inside`."""
    rows, columns = matrix.shape
    held = np.flatnonzero(np.concatenate([matrix[:0:-1, 0], matrix[0]]) == inside) - (rows - 1)
    _require(held.size > 0)
    first, last = int(held[0]), int(held[-1])
    is_inside = np.tri(rows, columns, last, bool) & ~np.tri(rows, columns, first - 1, bool)
    _require(np.array_equal(matrix, np.where(is_inside, inside, outside)))
    return first, last


def _require(condition: bool) -> None:
    if not condition:
        raise UnexplainedError

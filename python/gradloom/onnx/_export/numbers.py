"""Finding the formula of a number from its values in builds at many sizes.

A column holds one value for each build. A formula has at most three free numbers, and must give every value of some
forty, so that it does not fit by chance.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import reduce

import numpy as np

from ..._arrays import Array
from .._values import FLOAT_DTYPES, DType
from .terms import Size, Term, axis_named

Column = tuple[int, ...]

ROUNDING = {"float32": 2**-22, "float16": 2**-9, "bfloat16": 2**-6}  # Two units in the last place.
LONGEST_RUN = 16  # The builds have this many sizes in a row, which show how a number is rounded.


class UnexplainedError(Exception):
    """No formula gives the column."""


class Numbers:
    def __init__(self, axes: Mapping[str, Column]) -> None:
        self._known: dict[Column, Term] = {column: axis_named(name) for name, column in axes.items()}
        self._reals: dict[tuple[float, ...], Term] = {}
        self._multiplied: set[tuple[Column, ...]] = set()

    def note(self, column: Sequence[int], term: Term) -> None:
        """Later formulas may build on this one."""
        if len(set(column)) > 1:
            self._known.setdefault(tuple(column), term)

    def shape(self, shapes: Sequence[Sequence[int]]) -> tuple[Size, ...]:
        """Also notes the products of its sizes, which reshapes and means will ask for."""
        columns = list(zip(*shapes, strict=True))
        sizes = tuple(map(self.whole, columns))
        varying = tuple(column for column, size in zip(columns, sizes, strict=True) if isinstance(size, Term))
        if varying not in self._multiplied:
            self._multiplied.add(varying)
            for chosen in (part for count in range(2, 6) for part in itertools.combinations(varying, count)):
                product = [math.prod(values) for values in zip(*chosen, strict=True)]
                self.note(product, reduce(operator.mul, (self._known[column] for column in chosen)))
        return sizes

    def whole(self, values: Sequence[int]) -> Size:
        column = tuple(map(int, values))
        if len(set(column)) == 1:
            return column[0]
        if column not in self._known:
            if (term := next(self._formulas(column), None)) is None:
                raise UnexplainedError
            self._known[column] = term
        return self._known[column]

    def scalar(self, values: Sequence[float], dtype: DType) -> float | Term:
        """The term for a float may be an integer's, and is to be cast."""
        if dtype.name not in FLOAT_DTYPES:
            return self.whole([int(value) for value in values])
        column = np.array(values, np.float64)
        if np.array_equal(column, np.full_like(column, column[0]), equal_nan=True):
            return float(column[0])
        if (key := tuple(column.tolist())) not in self._reals:
            self._reals[key] = self._real(column, ROUNDING[dtype.name])
        return self._reals[key]

    def _formulas(self, y: Column) -> Iterator[Term]:
        """Simple ones come first."""
        known = list(self._known.items())
        for form in (_linear, _rounded, _clamped, _remainder, _periodic):
            yield from (found for x, term in known if (found := form(y, x, term)))
        for (x, term), (other, other_term) in itertools.product(known, known):
            if found := _linear(y, tuple(map(operator.mul, x, other)), term * other_term):
                yield found
            for sign in (1, -1):
                if found := _linear(tuple(a - sign * b for a, b in zip(y, other, strict=True)), x, term):
                    yield found + other_term * sign

    def _real(self, y: Array, tolerance: float) -> Term:
        if not np.isfinite(y).all():
            raise UnexplainedError
        if (y == y.round()).all() and isinstance(term := self._attempt(y), Term):
            return term
        best: tuple[float, Term | None] = (tolerance, None)
        with np.errstate(all="ignore"):
            for x, candidate in self._curves():
                ratios = y / x
                scale = float(np.median(ratios))
                if (error := float(np.abs(ratios / scale - 1).max())) < best[0]:
                    best = (error, candidate * scale)
                    if error < 2**-23:
                        break
        if best[1] is None:
            raise UnexplainedError
        return best[1]

    def _attempt(self, y: Array) -> Size | None:
        try:
            return self.whole([int(value) for value in y])
        except UnexplainedError:
            return None

    def _curves(self) -> Iterator[tuple[Array, Term]]:
        """What a float may be a multiple of."""
        known = [(np.array(x, np.float64), term) for x, term in self._known.items()]
        for x, term in known + [(x + shift, term + shift) for shift in (-1, 1) for x, term in known]:
            yield x, _real(term)
            for power in (-1.0, 0.5, -0.5, 2.0, -2.0):
                yield x**power, Term("Pow", (_real(term), power))
            yield np.log(x), Term("Log", (_real(term),))
            # A mean scales its operands by this when their sum overflows.
            bound, bound_term = 2 ** np.ceil(np.log2(x)), _real(Term("power_of_two", (term,)))
            yield bound, bound_term
            yield 1 / bound, Term("Reciprocal", (bound_term,))
            yield x / bound, Term("Div", (_real(term), bound_term))
        for (x, term), (other, other_term) in itertools.permutations(known, 2):
            yield x / other, Term("Div", (_real(term), _real(other_term)))


def _real(term: Term) -> Term:
    return Term("real", (term,))


def _slope(y: Column, x: Column) -> Fraction:
    low, high = x.index(min(x)), x.index(max(x))
    return Fraction(y[high] - y[low], x[high] - x[low] or 1)


def _linear(y: Column, x: Column, term: Term) -> Term | None:
    """y = (a x + b) / d, with no rest."""
    a, d = _slope(y, x).as_integer_ratio()
    b = y[0] * d - a * x[0]
    return (term * a + b) // d if a and all(j * d == a * i + b for i, j in zip(x, y, strict=True)) else None


def _rounded(y: Column, x: Column, term: Term) -> Term | None:
    """y = (x + b) // d * unit + rest, if the columns leave only one b."""
    unit = math.gcd(*(j - y[0] for j in y))
    counts = tuple(j // unit for j in y)
    if (slope := _slope(counts, x)) <= 0:
        return None
    for d in {math.floor(1 / slope), math.ceil(1 / slope)} - {0, 1}:
        shortfalls = [count * d - i for i, count in zip(x, counts, strict=True)]
        if max(shortfalls) - min(shortfalls) == d - 1 and len(set(counts)) > 3:
            return (term + max(shortfalls)) // d * unit + y[0] % unit
    return None


def _clamped(y: Column, x: Column, term: Term) -> Term | None:
    """y = min(b ± x, limit), or the same with max."""
    ops: list[tuple[str, Callable[..., int], int]] = [("Min", min, max(y)), ("Max", max, min(y))]
    for (op, pick, limit), sign in itertools.product(ops, (1, -1)):
        free = {(i, j - sign * i) for i, j in zip(x, y, strict=True) if j != limit}
        b = next(iter(free))[1]
        if len(free) > 1 and all(pick(sign * i + b, limit) == j for i, j in zip(x, y, strict=True)):
            return Term(op, (term * sign + b, limit))
    return None


def _remainder(y: Column, x: Column, term: Term) -> Term | None:
    """y = (b ± x) % d + least, such as padding to a multiple. The builds have every rest of a small d."""
    for sign in (1, -1):
        offsets = [j - sign * i for i, j in zip(x, y, strict=True)]
        d = math.gcd(*(offset - offsets[0] for offset in offsets))
        least = max(max(y) - d + 1, 0)
        if 1 < d <= LONGEST_RUN and least <= min(y):
            return Term("Mod", (term * sign + (offsets[0] - least) % d, d)) + least
    return None


def _periodic(y: Column, x: Column, term: Term) -> Term | None:
    """y = table[x % period], such as a strided window's padding. Each entry must be seen at two sizes."""
    pairs = set(zip(x, y, strict=True))
    for period in range(2, LONGEST_RUN // 2 + 1):
        seen = [[j for i, j in pairs if i % period == rest] for rest in range(period)]
        if all(len(values) > 1 and len(set(values)) == 1 for values in seen):
            return Term("Gather", (tuple(values[0] for values in seen), Term("Mod", (term, period))))
    return None

"""einsum, as matrix products."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from .. import _core
from .._frontend.objects import Tensor, TensorLike, operands as _tensors
from ._checks import common_dtype, is_float
from .shapes import flatten


class _Term(NamedTuple):
    tensor: Tensor
    labels: list[str]

    def shape(self, labels: list[str]) -> list[int]:
        return [self.tensor.shape[self.labels.index(label)] for label in labels]

    def summed_to(self, needed: Collection[str]) -> _Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        return _Term(self.tensor.sum(axes), [label for label in self.labels if label in needed]) if axes else self

    def arranged(self, labels: list[str]) -> Tensor:
        return self.tensor.transpose([self.labels.index(label) for label in labels])


def einsum(equation: str, *operands: TensorLike) -> Tensor:
    """Sums of products in Einstein's notation, such as "bij,bjk->bik". Pairs are multiplied in the cheapest order."""
    if not isinstance(equation, str):
        _core.refuse(equation, "a string")
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    left, arrow, right = "".join(equation.split()).partition("->")
    if len(left.split(",")) != len(operands):
        raise ValueError(f"einsum: {equation!r} is for {len(left.split(','))} operands, and got {len(operands)}")
    tensors = _tensors(*operands)
    dtype, wide = common_dtype(*tensors), "float32" if any(map(is_float, tensors)) else "int64"
    terms = [_Term(x, _labels(text, x)) for x, text in zip(tensors, left.split(","), strict=True)]
    sizes, wanted = _sizes(terms), _result_labels(right if arrow else None, terms)
    terms = [_without_repeats(term) for term in terms]
    terms = [_Term(term.tensor.astype(wide), term.labels) for term in terms]
    kept = [label for label in wanted if sizes[label] != 1]
    for places in _order(terms, kept):
        result, *chosen = (terms.pop(place) for place in sorted(places, reverse=True))
        while chosen:
            result = _product(chosen.pop(), result, kept, {label for term in terms + chosen for label in term.labels})
        terms.append(result)
    return terms[0].summed_to(kept).arranged(kept).reshape([sizes[label] for label in wanted]).astype(dtype)


def _labels(text: str, x: Tensor) -> list[str]:
    """The axes under an ellipsis are numbered from its end, so that they broadcast."""
    before, dots, after = text.partition("...")
    labels = [*before, *map(str, range(len(before + after) - x.ndim, 0) if dots else ()), *after]
    if len(labels) != x.ndim or not all(letter.isalpha() for letter in before + after):
        raise ValueError(f"einsum: the term {text!r} must have a letter for each axis of {x._handle}")
    return labels


def _sizes(terms: list[_Term]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for x, labels in terms:
        for label, size in zip(labels, x.shape, strict=True):
            known = sizes.get(label, 1)
            if size != x.shape[labels.index(label)] or (size != known and 1 not in (size, known)):
                shapes = " and ".join(str(term.tensor._handle) for term in terms if label in term.labels)
                raise ValueError(
                    f"einsum: the axes labelled {label if label.isalpha() else '...'!r} differ in {shapes}"
                )
            sizes[label] = known if size == 1 else size
    return sizes


def _result_labels(text: str | None, terms: list[_Term]) -> list[str]:
    counts = Counter(label for term in terms for label in term.labels)
    ellipsis = sorted((label for label in counts if not label.isalpha()), key=int)
    if text is None:
        return ellipsis + sorted(label for label, count in counts.items() if count == 1 and label.isalpha())
    before, dots, after = text.partition("...")
    if len(set(before + after) & counts.keys()) != len(before + after):
        raise ValueError(f"einsum: each letter of the result {text!r} must come once, and be in an operand")
    return [*before, *(ellipsis if dots else ()), *after]


def _without_repeats(term: _Term) -> _Term:
    """Takes diagonals, and drops the axes of size 1, which is all that broadcasting needs."""
    labels = [label for label, size in zip(term.labels, term.tensor.shape, strict=True) if size != 1]
    x = term.tensor.reshape([size for size in term.tensor.shape if size != 1])
    while repeated := next((label for label in labels if labels.count(label) > 1), None):
        first = labels.index(repeated)
        second = labels.index(repeated, first + 1)
        others = [axis for axis in range(x.ndim) if axis not in (first, second)]
        x = flatten(x.transpose(others, first, second), -2)[..., :: x.shape[first] + 1]
        labels = [*(labels[axis] for axis in others), repeated]
    return _Term(x, labels)


def _order(terms: list[_Term], kept: list[str]) -> list[tuple[int, ...]]:
    """The places of the terms to multiply next. Their product then goes to the end of the list."""
    if len(terms) <= 2:
        return [tuple(range(len(terms)))]
    numbers = list(dict.fromkeys(label for term in terms for label in term.labels))
    arguments = [
        part for x, labels in terms for part in (np.broadcast_to(False, x.shape), list(map(numbers.index, labels)))
    ]
    search = ("optimal" if len(terms) <= 5 else "greedy", 2**62)  # The default limit on memory rules out most pairs.
    return np.einsum_path(*arguments, list(map(numbers.index, kept)), optimize=search)[0][1:]


def _product(a: _Term, b: _Term, kept: list[str], in_others: set[str]) -> _Term:
    needed = in_others.union(kept)
    a, b = a.summed_to(needed.union(b.labels)), b.summed_to(needed.union(a.labels))
    if next((label in b.labels for label in kept if (label in a.labels) != (label in b.labels)), False):
        a, b = b, a  # The result's first free axis is then a row, which saves transposing it.
    larger = max(a, b, key=lambda term: term.tensor.size)  # Its order is kept, so that it need not be copied.
    shared = [label for label in larger.labels if label in a.labels and label in b.labels]
    batch, inner = [label for label in shared if label in needed], [label for label in shared if label not in needed]
    rows, columns = ([label for label in term.labels if label not in shared] for term in (a, b))
    x = a.arranged(batch + rows + inner).reshape(a.shape(batch), math.prod(a.shape(rows)), math.prod(a.shape(inner)))
    y = b.arranged(batch + columns + inner).reshape(b.shape(batch), math.prod(b.shape(columns)), x.shape[-1])
    # A map does better than a product with nothing to sum, or with one row and one column.
    product = x * y.mT if not inner else x @ y.mT if rows or columns else (x * y).sum(-1)
    return _Term(product.reshape(a.shape(batch + rows), b.shape(columns)), batch + rows + columns)

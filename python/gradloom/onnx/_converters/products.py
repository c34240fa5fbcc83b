"""Matrix products."""

import math
from collections import Counter

import numpy as np

from ... import _ops as gl
from ..._frontend import Tensor
from .registry import Wide, converts, formulas, widened

Labelled = tuple[Tensor, list[str]]  # A tensor with a label for each axis.

formulas(Tensor, MatMul=lambda a, b: a @ b)


@converts("Gemm")
def gemm(
    a: Wide, b: Tensor, c: Tensor | None = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Tensor:
    if b.ndim != 2:
        raise ValueError(f"its second input must be a matrix, not of shape {b.shape}")
    y = (a.mT if transA and a.ndim > 1 else a) @ (b.T if transB else b)
    y = y if alpha == 1 else y * alpha
    if c is not None and beta != 0:
        y = y + (c if beta == 1 else widened(c) * beta)
    return y


@converts("Einsum")
def einsum(*inputs: Wide, equation: str) -> Tensor:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [(x, _labels(term, x.ndim)) for x, term in zip(inputs, left.split(","), strict=True)]
    counts = Counter(label for _, labels in terms for label in labels)
    ellipsis = sorted((label for label in counts if not label.isalpha()), key=int)
    if arrow:
        wanted = _labels(right, len(right.replace("...", "")) + len(ellipsis) * ("..." in right))
    else:
        wanted = ellipsis + sorted(label for label, count in counts.items() if count == 1 and label.isalpha())
    result = _diagonal(*terms[0])
    for place, term in enumerate(terms[1:], 2):
        later = {label for _, labels in terms[place:] for label in labels}
        result = _contract(result, _diagonal(*term), later.union(wanted))
    return _arranged(result, wanted)


def _labels(term: str, rank: int) -> list[str]:
    """The axes under an ellipsis are numbered from its end, so that they broadcast."""
    before, dots, after = term.partition("...")
    labels = [*before, *map(str, range(len(before + after) - rank, 0) if dots else ()), *after]
    if len(labels) != rank or not all(letter.isalpha() for letter in before + after):
        raise ValueError(f"the term {term!r} does not fit {rank} axes")
    return labels


def _diagonal(x: Tensor, labels: list[str]) -> Labelled:
    while repeated := next((label for label in labels if labels.count(label) > 1), None):
        first = labels.index(repeated)
        second = labels.index(repeated, first + 1)
        others = [axis for axis in range(x.ndim) if axis not in (first, second)]
        if x.shape[first] != x.shape[second]:
            raise ValueError(f"the axes labelled {repeated!r} in shape {x.shape} differ in size")
        x = gl.flatten(x.transpose(others, first, second), -2)[..., :: x.shape[first] + 1]
        labels = [*(labels[axis] for axis in others), repeated]
    return x, labels


def _arranged(term: Labelled, order: list[str]) -> Tensor:
    """With its axes in this order, and summed over the others."""
    x, labels = term
    kept = [label for label in labels if label in order]
    total = x.sum([axis for axis, label in enumerate(labels) if label not in order])
    return total.transpose([kept.index(label) for label in order])


def _contract(a: Labelled, b: Labelled, needed: set[str]) -> Labelled:
    batch = [label for label in a[1] if label in b[1] and label in needed]
    inner = [label for label in a[1] if label in b[1] and label not in needed]
    rows = [label for label in a[1] if label not in b[1] and label in needed]
    columns = [label for label in b[1] if label not in a[1] and label in needed]
    x, y = _arranged(a, batch + rows + inner), _arranged(b, batch + columns + inner)
    start = len(batch)
    row_sizes, column_sizes = x.shape[start : x.ndim - len(inner)], y.shape[start : y.ndim - len(inner)]
    depth = np.broadcast_shapes(x.shape[x.ndim - len(inner) :], y.shape[y.ndim - len(inner) :])
    x, y = (
        gl.broadcast_to(side, side.shape[:start] + sizes + depth).reshape(
            side.shape[:start], math.prod(sizes), math.prod(depth)
        )
        for side, sizes in ((x, row_sizes), (y, column_sizes))
    )
    product = x @ y.mT
    return product.reshape(product.shape[:-2], row_sizes, column_sizes), batch + rows + columns

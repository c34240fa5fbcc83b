"""Reductions, and ops along one axis."""

import math

import numpy as np

from .case import DTYPES, given, mask, normal, row, sample, torch, uniform, whole

AXES = [
    ((), None),
    ((5,), 0),
    ((3, 67), None),
    ((3, 67), 0),
    ((19, 35), -1),
    ((4, 19, 5), 1),
    ((4, 19, 5), (0, 2)),
    ((3, 1, 4), 1),
    ((2, 3, 2, 1, 3, 2), (1, 3, -1)),
    ((0, 3), 1),
    ((131, 257), None),
    ((131, 257), 0),
    ((131, 257), 1),
    ((9, 20, 13, 11), (0, 2, 3)),
]
LAST_AXIS = {
    "sum": lambda x: x.sum(-1),
    "mean": lambda x: x.mean(-1),
    "prod": lambda x: x.prod(-1),
    "max": lambda x: x.amax(-1),
    "min": lambda x: x.amin(-1),
    "any": lambda x: x.bool().any(-1),
    "all": lambda x: x.bool().all(-1),
    "argmax": lambda x: (x * 1).argmax(-1),
    "argmin": lambda x: (x * 1).argmin(-1),
    "logsumexp": lambda x: x.logsumexp(-1),
    "var": lambda x, correction=0: x.var(-1, correction=correction),
    "std": lambda x, correction=0: x.std(-1, correction=correction),
}


def _over_axes(op):
    """PyTorch reduces some ops over one axis only, so the axes are joined into the last."""

    def theirs(x, axis=None, keepdims=False, **more):
        axes = range(x.ndim) if axis is None else [axis] if isinstance(axis, int) else axis
        axes = sorted(axis % x.ndim for axis in axes)
        kept = [axis for axis in range(x.ndim) if axis not in axes]
        count = math.prod(x.shape[axis] for axis in axes)
        result = LAST_AXIS[op](x.permute(kept + axes).reshape([x.shape[axis] for axis in kept] + [count]), **more)
        return result.reshape([1 if axis in axes else n for axis, n in enumerate(x.shape)]) if keepdims else result

    return theirs


def _reductions():
    for op in LAST_AXIS:
        for place, (shape, axis) in enumerate(AXES):
            arguments = {"axis": axis, "keepdims": place % 3 == 0}
            operand = mask(*shape) if op in ("any", "all") else normal(*shape)
            if op == "prod":
                operand = uniform(0.9, 1.1, *shape)
            if (op == "prod" and math.prod(shape) > 1000) or (op == "std" and shape in ((), (3, 1, 4))):
                continue
            # The slope of a deviation is not defined where all values are equal.
            yield row(op, [operand], _over_axes(op), arguments, second_derivatives=True, generic=op != "std")
    for op in ("sum", "prod", "mean", "any", "all", "logsumexp"):
        yield row(op, [normal(0, 3)], _over_axes(op), {"axis": 0})
    for op in ("var", "std"):
        yield row(op, [normal(5, 19)], _over_axes(op), {"axis": 1, "correction": 1}, generic=False)
    for op in ("max", "min", "argmax", "argmin"):
        for axis in (0, 1, None):
            yield row(op, [whole(0, 3, 19, 35, dtype="float32")], _over_axes(op), {"axis": axis}, label="ties")
    yield row("prod", [whole(0, 4, 35, 4, dtype="float32")], _over_axes("prod"), {"axis": 1}, label="zeros")
    for dtype in DTYPES[3:]:
        for op in ("sum", "max", "min", "any", "all", "argmax", "argmin"):
            for axis in (0, 1):
                yield row(op, [sample(dtype, 67, 5)], _over_axes(op), {"axis": axis})
        yield row("prod", [sample(dtype, 19, 5)], _over_axes("prod"), {"axis": 1})
        yield row("mean", [sample(dtype, 19, 5)], lambda x: x.double().mean())
    for op, theirs in {"sum": "sum", "prod": "prod", "cumulative_sum": "cumsum"}.items():
        in_int32 = lambda x, axis, dtype, name=theirs: getattr(x.detach(), name)(axis, dtype=torch.int32)  # noqa: E731
        yield row(op, [uniform(1, 4, 3, 5)], in_int32, {"axis": 1, "dtype": "int32"})
    for op in ("sum", "max", "argmax"):
        yield row(op, [whole(2**55, 2**55 + 9, 37)], _over_axes(op), label="past 53 bits")


def _cumulative_sum(x, axis, include_initial=False):
    sums = x.cumsum(axis)
    return torch.cat([torch.zeros_like(sums.narrow(axis, 0, 1)), sums], axis) if include_initial else sums


def _sort(x, axis, descending):
    return x.sort(dim=axis, descending=descending, stable=True)


def _top_k(x, k, axis, largest):
    return [part.narrow(axis, 0, k) for part in _sort(x, axis, largest)]


def _along_one_axis():
    lines = [((5,), 0), ((3, 67), 1), ((19, 35), 0), ((2, 1, 5, 2, 2, 3), 2), ((0, 4), -1), ((131, 157), -1)]
    operands = [(normal(*shape), axis) for shape, axis in lines]
    operands += [(sample(dtype, 3, 19), 1) for dtype in DTYPES[3:]] + [(whole(0, 3, 3, 37, dtype="float32"), 1)]
    for place, (operand, axis) in enumerate(operands):
        order = {"axis": axis, "descending": place % 2 == 0}
        yield row("cumulative_sum", [operand], _cumulative_sum, {"axis": axis}, second_derivatives=True)
        yield row("sort", [operand], lambda x, **order: _sort(x, **order).values, order, second_derivatives=True)
        yield row("argsort", [operand], lambda x, **order: _sort(x, **order).indices, order)
        yield row("top_k", [operand], _top_k, {"k": 3, "axis": axis, "largest": place % 3 > 0})
    yield row("cumulative_sum", [normal(3, 5)], _cumulative_sum, {"axis": -1, "include_initial": True})
    for k in (0, 7):
        yield row("topk", [normal(3, 7)], _top_k, {"k": k, "axis": -1, "largest": True})
    for shape, axis in [*lines, ((3, 1), 1), ((500, 10), 1), ((4, 19, 5), 1), ((2, 9001), 1)]:
        for op in ("softmax", "log_softmax"):
            theirs = lambda x, axis, op=op: getattr(x, op)(axis)  # noqa: E731
            yield row(op, [normal(*shape, std=2)], theirs, {"axis": axis}, second_derivatives=True)


def _searches():
    def theirs(x1, x2, side):
        return torch.as_tensor(np.searchsorted(x1.detach().numpy(), x2.detach().numpy(), side))

    ends = [-math.inf, -1, 0, 0, 2, math.inf, math.nan, math.nan]
    for side in ("left", "right"):
        for operands in [
            (given([-2, 0, 0, 0, 1, 3, 3]), whole(-3, 5, 5, 67, dtype="float32")),
            (given([2**60, 2**60 + 1, 2**60 + 1], "int64"), given([0, 2**60 + 1, 2**60 + 2], "int64")),
            (given([1, 2], "uint8"), given(1.5)),
            (given(ends), given(ends)),
            (normal(0), normal(3)),
        ]:
            yield row("searchsorted", operands, theirs, {"side": side}, gradients=False, generic=False)


def cases():
    return [*_reductions(), *_along_one_axis(), *_searches()]

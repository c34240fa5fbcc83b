"""Ops that rearrange, join or pick elements. NumPy says where each element goes."""

import gradloom as gl
import numpy as np

from .case import DTYPES, F, by_numpy, named, normal, row, sample, torch, whole

SIX = (2, 1, 3, 2, 4, 3)
REARRANGEMENTS = [
    ("reshape", (4, 6), {"shape": (3, -1, 2)}),
    ("reshape", (), {"shape": (1, 1)}),
    ("reshape", (0, 3), {"shape": (3, 0, 2)}),
    ("reshape", SIX, {"shape": (6, 24)}),
    ("expand_dims", (4, 6), {"axis": (0, -1)}),
    ("squeeze", (1, 4, 1, 6), {"axis": 2}),
    ("squeeze", (1, 4, 1), {}),
    ("permute_dims", SIX, {"axes": (4, 0, 5, 2, 1, 3)}),
    ("permute_dims", (131, 257), {"axes": (1, 0)}),
    ("permute_dims", (9, 20, 13, 11), {"axes": (0, 2, 3, 1)}),
    ("permute_dims", (0, 2, 3), {"axes": (2, 0, 1)}),
    ("moveaxis", (3, 4, 5), {"source": 0, "destination": -1}),
    ("moveaxis", (3, 4, 5), {"source": 2, "destination": 0}),
    ("swapaxes", (3, 4, 5), {"axis1": 0, "axis2": -1}),
    ("matrix_transpose", (3, 19, 35), {}),
    ("broadcast_to", (3, 1), {"shape": (2, 3, 19)}),
    ("broadcast_to", (), {"shape": (67,)}),
    ("broadcast_to", (1, 3), {"shape": (0, 3)}),
    ("flip", (3, 67), {}),
    ("flip", SIX, {"axis": (0, 4)}),
    ("flip", (0, 2), {"axis": 0}),
    ("repeat", (3, 5), {"repeats": 3, "axis": 1}),
    ("repeat", (3, 5), {"repeats": 2}),
    ("repeat", (3, 5), {"repeats": 0, "axis": 0}),
    ("split", (4, 36), {"indices_or_sections": 4, "axis": 1}),
    ("split", (19, 3), {"indices_or_sections": [2, 2, 11, 30]}),
    ("unstack", (3, 4, 5), {"axis": 1}),
    *[
        ("pad", (3, 4, 5), {"pad_width": [(0, 0), (1, 3), (2, 0)], "mode": mode})
        for mode in ("reflect", "edge", "wrap")
    ],
    *[("pad", (3,), {"pad_width": 8, "mode": mode}) for mode in ("reflect", "edge", "wrap")],
]
KEYS = [
    np.s_[1],
    np.s_[1:, ::2],
    np.s_[::-1, 3:0:-2, -1],
    np.s_[..., None, 2:19:3],
    np.s_[2:2],
    np.s_[[0, 0, 2]],
    np.s_[[[0], [3]], :, [1, -1, 1]],
    np.s_[:, [True, False, True, False, True]],
]


def _rearrangements():
    for op, shape, arguments in REARRANGEMENTS:
        yield row(op, [normal(*shape)], by_numpy(getattr(np, op)), arguments, second_derivatives=True)
    for dtype in DTYPES[1:]:
        yield row("permute_dims", [sample(dtype, 19, 35)], by_numpy(np.permute_dims), {"axes": (1, 0)})
    tiled = by_numpy(lambda x, repetitions: np.tile(x, repetitions))
    for shape, repetitions in [
        ((3, 4), (1, 5)),
        ((3,), (2, 1, 2)),
        ((2, 3, 4), 2),
        (SIX, (2,) * 6),
        ((2,), 0),
        ((), 3),
    ]:
        yield row("tile", [normal(*shape)], tiled, {"repetitions": repetitions})
    for shape, start, end in [((2, 3, 4, 5), 1, -1), ((2, 3, 4, 5), 1, 2), ((), 0, -1), ((0, 3, 2), 1, 2)]:
        theirs = lambda x, start_axis, end_axis: x.flatten(start_axis, end_axis)  # noqa: E731
        yield row("flatten", [normal(*shape)], theirs, {"start_axis": start, "end_axis": end})
    for key in KEYS:
        pick = lambda x, key: x[key]  # noqa: E731
        yield row("__getitem__", [normal(4, 5, 21)], by_numpy(pick), {"key": key}, ours=pick, second_derivatives=True)


def _pad(x, pad_width, constant_values=0):
    return F.pad(x, [width for pair in reversed(pad_width) for width in pair], value=constant_values)


def _assembly():
    groups = [
        ([(2, 3), (4, 3), (1, 3)], 0),
        ([(3, 19), (3, 0), (3, 35)], -1),
        ([(0, 2), (0, 3)], 1),
        ([(5,)], 0),
        ([SIX, SIX], 3),
        ([(9, 20, 13, 11), (9, 3, 13, 11)], 1),
    ]
    concat, stack = (lambda *xs, axis: gl.concat(xs, axis)), (lambda *xs, axis: gl.stack(xs, axis))
    for shapes, axis in groups:
        operands = [normal(*shape) for shape in shapes]
        yield row("concat", operands, lambda *xs, axis: torch.cat(xs, axis), {"axis": axis}, ours=concat)
        yield row("stack", operands[:1] * 3, lambda *xs, axis: torch.stack(xs, axis), {"axis": axis}, ours=stack)
    yield row("stack", [normal()] * 2, lambda *xs, axis: torch.stack(xs), {"axis": 0}, ours=stack)
    for dtype in DTYPES:
        operands = [sample(dtype, 3, 19), sample("uint8", 3, 2)]
        yield row("concat", operands, lambda *xs, axis: torch.cat(xs, axis), {"axis": 1}, ours=concat)
        yield row("pad", operands[:1], _pad, {"pad_width": [(1, 0), (2, 3)], "constant_values": 1})
        for op, k in [("tril", 0), ("triu", 1)]:
            yield row(op, [sample(dtype, 2, 5, 19)], lambda x, k, op=op: getattr(x, op)(k), {"k": k})
        yield row("zeros_like", operands[:1], named(torch, "zeros_like"))
        yield row("ones_like", operands[:1], named(torch, "ones_like"))
        yield row("full_like", operands[:1], named(torch, "full_like"), {"fill_value": 3})
    yield row("pad", [normal(4, 5)], _pad, {"pad_width": [(-1, 2), (1, -3)], "constant_values": -1.5})
    yield row("pad", [normal(0, 5)], _pad, {"pad_width": [(1, 2), (0, 1)]})
    yield row("pad", [normal(131, 257)], _pad, {"pad_width": [(1, 2), (3, 1)]})
    for op, k in [("tril", -2), ("triu", -1), ("tril", 99)]:
        yield row(op, [normal(19, 5)], lambda x, k, op=op: getattr(x, op)(k), {"k": k})


def _take(x, indices, axis):
    return by_numpy(np.take)(x, indices.numpy(), axis)


def _take_along_axis(x, indices, axis):
    return by_numpy(np.take_along_axis)(x, indices.numpy(), axis)


def _scatter_add(x, indices, updates, axis):
    return x.scatter_add(axis, indices.long(), updates)


def _picks():
    takes = [((7, 19), picks, 0) for picks in [(), (9,), (2, 5), (2, 3, 4), (0,)]]
    takes += [
        ((3, 7, 5), (2, 6), 1),
        ((19, 7), (35,), -1),
        ((7, 2), (5,), None),
        ((7, 257), (131,), 0),
        ((7, 0), (2,), 0),
    ]
    for shape, picks, axis in takes:
        yield row("take", [normal(*shape), whole(-7, 7, *picks)], _take, {"axis": axis}, second_derivatives=True)
    for shape, picks, axis in [
        ((7, 19), (9, 19), 0),
        ((3, 7), (3, 35), 1),
        ((0, 7), (0, 2), 1),
        ((99, 7), (99, 257), 1),
    ]:
        operands = [normal(*shape), whole(0, 7, *picks)]
        yield row("take_along_axis", operands, _take_along_axis, {"axis": axis}, second_derivatives=True)
        yield row("scatter_add", [*operands, normal(*picks)], _scatter_add, {"axis": axis}, second_derivatives=True)
    for shape, picks in [((3, 7, 5), (1, 4, 5)), ((1, 7, 1), (3, 2, 4))]:
        yield row("take_along_axis", [normal(*shape), whole(-7, 7, *picks)], _take_along_axis, {"axis": 1})
    for dtype in DTYPES[1:]:
        yield row("take", [sample(dtype, 7, 19), whole(0, 7, 9, dtype="int32")], _take, {"axis": 0})
        operands = [sample(dtype, 7, 19), whole(0, 7, 9, 19, dtype="uint8")]
        yield row("take_along_axis", operands, _take_along_axis, {"axis": 0})
        yield row("scatter_add", [*operands, sample(dtype, 9, 19)], _scatter_add, {"axis": 0})
    for picks, arguments in [((4, 9), {}), ((35,), {"padding_idx": 2}), ((35,), {"padding_idx": -1}), ((), {})]:
        yield row("embedding", [whole(0, 7, *picks), normal(7, 19)], named(F, "embedding"), arguments)
    for picks in [(), (0,), (3, 35), (32, 50)]:
        theirs = lambda x, num_classes: F.one_hot(x, num_classes).double()  # noqa: E731
        yield row("one_hot", [whole(0, 19, *picks)], theirs, {"num_classes": 19})
    yield row("one_hot", [whole(0, 5, 9)], lambda x, **_: F.one_hot(x, 5), {"num_classes": 5, "dtype": "int64"})


def _ranges():
    for bounds in [(67,), (3, 40, 7), (5, -5, -2), (0.5, 3.0, 0.25), (4, 4), (40001,), (2**60, 2**60 + 3)]:
        ours = lambda x, bounds: x.context.arange(*bounds)  # noqa: E731
        yield row("arange", [whole(0, 1)], lambda _, bounds: torch.arange(*bounds), {"bounds": bounds}, ours=ours)


def cases():
    return [*_rearrangements(), *_assembly(), *_picks(), *_ranges()]

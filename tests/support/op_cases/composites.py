"""The ops that are written in Python, from other ops."""

import itertools
import math

import gradloom as gl
import numpy as np

from .case import F, by_numpy, given, mask, named, normal, positive, row, torch, uniform, whole
from .windows import _padded

EINSUMS = [
    ("ij,jk->ki", (3, 4), (4, 5)),
    ("bqhd,bkhd->bhqk", (2, 3, 2, 4), (2, 5, 2, 4)),
    ("...ij,...jk", (2, 1, 3, 4), (3, 4, 2)),
    ("bi,oij,bj->bo", (2, 3), (4, 3, 5), (2, 5)),
    ("iij,jk->ik", (3, 3, 2), (2, 4)),
    ("bi,bi->b", (3, 4), (3, 1)),
    ("i,j,->ji", (3,), (4,), ()),
    ("ab,cd->", (2, 3), (4, 2)),
    ("ij,jk", (3, 0), (0, 2)),
    ("b...A", (2, 3, 4)),
    ("ii", (3, 3)),
]


def _einsums():
    for equation, *shapes in EINSUMS:
        ours, theirs = (lambda *x, e=equation, library=library: library.einsum(e, *x) for library in (gl, torch))
        yield row("einsum", [normal(*shape) for shape in shapes], theirs, ours=ours, label=equation)
    ours, theirs = (lambda *x, library=library: library.einsum("ij,jk", list(x)) for library in (gl, torch))
    yield row("einsum", [whole(-9, 9, 3, 4), whole(-9, 9, 4, 2)], theirs, ours=ours)


def _vectors():
    def norm(x, axis=None, keepdims=False, ord=2):
        return torch.linalg.vector_norm(x, ord, axis, keepdims)

    for power in (1, 0, 3, -1.5, math.inf, -math.inf):
        yield row("vector_norm", [normal(3, 5)], norm, {"axis": -1, "ord": power})
    yield row("vector_norm", [normal(2, 3, 4)], norm, {"axis": (0, 2), "keepdims": True}, second_derivatives=True)
    for power in (2, 3):
        yield row("vector_norm", [given([0, 0, 0])], norm, {"ord": power}, label="zeros")
    yield row("normalize", [normal(3, 5, 2)], named(F, "normalize"), second_derivatives=True)
    yield row("normalize", [given([[0, 0], [0.1, -0.2], [3, 4]])], named(F, "normalize"), {"p": 1, "eps": 0.5})
    yield row("cosine_similarity", [normal(3, 19), normal(19)], named(F, "cosine_similarity"))
    pairs = [normal(3, 1, 5), normal(4, 1)]
    yield row("cosine_similarity", pairs, lambda a, b, axis: F.cosine_similarity(a, b, axis), {"axis": -1})


def _moves():
    for arguments in ({"shift": 7}, {"shift": (-1, 11), "axis": (0, -1)}, {"shift": 3, "axis": (0, 1)}):
        yield row("roll", [normal(3, 4, 5)], by_numpy(np.roll), arguments)

    def assigned(x, indices, updates, axis):
        """NumPy tells which update wins. PyTorch's own scatter would give the losers a gradient too."""
        sources = np.arange(x.numel()).reshape(x.shape)
        np.put_along_axis(sources, indices.numpy(), x.numel() + np.arange(updates.numel()).reshape(updates.shape), axis)
        return torch.cat([x.reshape(-1), updates.reshape(-1)])[torch.tensor(sources)]

    yield row("scatter", [normal(3, 5), whole(-5, 5, 3, 7), normal(3, 7)], assigned, {"axis": 1})
    yield row("scatter", [normal(6, 4), whole(0, 6, 3, 1), normal(3, 4)], assigned, {"axis": 0})
    yield row("scatter", [mask(2, 5), whole(0, 5, 2, 3), mask()], assigned, {"axis": -1})
    special = [given([math.inf, 1, math.nan]), given([0, 1], "int64"), given([2, -math.inf])]
    yield row("scatter", special, lambda x, at, updates: x.scatter(0, at, updates), generic=False)


def _draws():
    """These rows hold what does not depend on the draws. tests/ops/test_composites.py checks their distributions."""
    yield row("normal", [normal(3, 5)], lambda x, std: x, {"std": 0.0})
    certain = given(np.where(np.eye(5)[[3, 0, 4]], 2, -math.inf))
    yield row("categorical", [certain], lambda x: x.argmax(-1), generic=False)
    for arguments in ({"num_samples": 1}, {"num_samples": 4, "replacement": True}):
        yield row("multinomial", [given(np.eye(5)[[3, 0, 4]])], named(torch, "multinomial"), arguments, generic=False)


def _losses():
    for reduction in ("mean", "sum", "none"):
        arguments = {"reduction": reduction}
        yield row("huber_loss", [normal(3, 19), normal(3, 19)], named(F, "huber_loss"), arguments | {"delta": 0.75})
        operands = [normal(4, 5, 3), whole(0, 5, 4, 3), positive(5, has_gradient=False)]
        yield row("nll_loss", operands, named(F, "nll_loss"), arguments | {"ignore_index": 2}, generic=False)
    yield row("nll_loss", [normal(19, 5), whole(0, 5, 19)], named(F, "nll_loss"))
    yield row("nll_loss", [normal(5), whole(0, 5)], named(F, "nll_loss"))
    for arguments in ({}, {"reduction": "batchmean"}, {"reduction": "none", "log_target": True}):
        yield row("kl_div", [normal(3, 19), positive(3, 19)], named(F, "kl_div"), arguments)
    yield row("kl_div", [normal(3), given([0, 0.5, 0.5], has_gradient=False)], named(F, "kl_div"), {"reduction": "sum"})


def _alignments():
    """PyTorch's gradient is right only behind a log_softmax."""
    ours, theirs = (lambda x, *more, f=f, **given: f.ctc_loss(f.log_softmax(x, -1), *more, **given) for f in (gl, F))
    padded, joined = [[1, 2, 2], [3, -1, 9], [0, 0, 0], [1, 1, 2]], [1, 2, 2, 3, 1, 1, 2]
    for targets, steps, arguments in [
        (padded, [6, 2, 3, 4], {}),
        (joined, [6, 6, 0, 5], {"blank": 4, "reduction": "none"}),
        (padded, [6, 0, 3, 3], {"zero_infinity": True, "reduction": "sum"}),
    ]:
        operands = [normal(6, 4, 5), *(given(values, "int64") for values in (targets, steps, [3, 1, 0, 3]))]
        yield row("ctc_loss", operands, theirs, arguments, ours=ours, generic=False)
    alone = [normal(3, 4), *(given(values, "int64") for values in ([1, 1, 2], 3, 3))]
    yield row("ctc_loss", alone, theirs, {"reduction": "none"}, ours=ours, gradients=False, generic=False)


def _samples():
    modes = itertools.product(("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection"))
    for place, (mode, outside) in enumerate(modes):
        arguments = {"mode": mode, "padding_mode": outside, "align_corners": place % 2 == 1}
        operands = [normal(2, 3, 4, 5), uniform(-2, 2, 2, 3, 4, 2)]
        yield row("grid_sample", operands, named(F, "grid_sample"), arguments, generic=place == 0)
    yield row(
        "grid_sample", [normal(1, 2, 3, 4, 2), uniform(-1, 1, 1, 2, 3, 2, 3)], named(F, "grid_sample"), generic=False
    )
    corners, arguments = given([[[[-1, -1], [1, 0.25]]]]), {"padding_mode": "border", "align_corners": True}
    yield row("grid_sample", [normal(1, 2, 3, 3), corners], named(F, "grid_sample"), arguments, generic=False)


def _volumes():
    for shape, filters, arguments in [
        ((2, 3, 4, 5, 4), (4, 3, 3, 2, 3), {"padding": 1}),
        ((2, 4, 7, 4, 5), (6, 2, 2, 3, 1), {"stride": (2, 1, 2), "dilation": (3, 1, 1), "groups": 2}),
        ((2, 3, 4, 3), (3, 2, 2, 2, 3), {"padding": "same"}),
        ((0, 1, 3, 3, 3), (2, 1, 3, 1, 1), {"padding": [(2, 0), (0, 1), (1, 1)]}),
    ]:
        yield row("conv3d", [normal(*shape), normal(*filters), normal(filters[0])], _padded("conv3d"), arguments)
    for filters, arguments in [
        ((4, 3, 2, 2, 2), {"stride": 2}),
        ((4, 2, 3, 2, 3), {"stride": (3, 1, 2), "padding": 1, "output_padding": (2, 0, 1), "groups": 2, "dilation": 2}),
    ]:
        operands = [normal(2, 4, 3, 2, 3), normal(*filters), normal(filters[1] * arguments.get("groups", 1))]
        yield row("conv_transpose3d", operands, named(F, "conv_transpose3d"), arguments)
    uneven = {"kernel_size": (3, 2, 3), "stride": 2, "padding": (1, 0, 1), "ceil_mode": True}
    for op, own in [("max_pool3d", {"dilation": (2, 1, 1)}), ("avg_pool3d", {"count_include_pad": False})]:
        yield row(op, [normal(3, 4, 5, 6)], named(F, op), {"kernel_size": 2})
        yield row(op, [normal(2, 3, 6, 5, 4)], named(F, op), uneven | own)
    yield row("avg_pool3d", [normal(1, 3, 6, 5, 4)], named(F, "avg_pool3d"), uneven)
    yield row("max_pool3d", [whole(0, 3, 2, 3, 4, 4, 4, dtype="float32")], named(F, "max_pool3d"), {"kernel_size": 2})
    for size in (1, (3, 2, 4)):
        yield row(
            "adaptive_avg_pool3d", [normal(2, 3, 5, 4, 6)], named(F, "adaptive_avg_pool3d"), {"output_size": size}
        )
    yield row("interpolate", [normal(1, 2, 3, 2, 4)], named(F, "interpolate"), {"scale_factor": 2, "mode": "trilinear"})


def cases():
    families = _einsums, _vectors, _moves, _draws, _losses, _alignments, _samples, _volumes
    return [case for family in families for case in family()]

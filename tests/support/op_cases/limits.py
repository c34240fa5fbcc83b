"""Gradients at singular points, answers whose intermediates leave their dtype's range, and positions on a border."""

import math
from fractions import Fraction
from functools import partial

import gradloom as gl
import numpy as np

from .case import F, given, named, normal, row, torch, uniform

INF, NAN = np.inf, np.nan
special = partial(row, generic=False)

# Each takes the library and a tensor.
BRANCHES = {
    **{
        name: partial(lambda name, lib, x: getattr(lib, name)(x), name)
        for name in "abs exp expm1 log log1p sqrt rsqrt sin cos tan asin acos atan tanh erf sigmoid reciprocal".split()  # noqa: SIM905
    },
    "multiply": lambda lib, x: x * lib.log(x) * lib.sqrt(x),
    "divide": lambda lib, x: lib.sin(x) / x,
    "pow": lambda lib, x: x**x + x**-1.5,
    "atan2": lambda lib, x: lib.atan2(x, x * x),
    "remainder": lambda lib, x: lib.remainder(x + 1, x * x),
}
ROW_BRANCHES = {
    "softmax": lambda lib, x: lib.softmax(x, -1),
    "log_softmax": lambda lib, x: lib.log_softmax(x, -1),
    "logsumexp": lambda lib, x: lib.logsumexp(x, -1),
    "prod": lambda lib, x: lib.prod(x, -1),
    "max": lambda lib, x: (gl.max if lib is gl else torch.amax)(x, -1),
    "std": lambda lib, x: lib.std(x, -1, correction=1),
    "var": lambda lib, x: lib.var(x, -1, correction=1),
    "layer_norm": lambda lib, x: (gl if lib is gl else F).layer_norm(x, (3,)),
    "rms_norm": lambda lib, x: (gl if lib is gl else F).rms_norm(x, (3,), eps=1e-5),
    "gelu": lambda lib, x: (gl if lib is gl else F).gelu(x, approximate="tanh"),
    "silu": lambda lib, x: (gl if lib is gl else F).silu(x),
}


def _unused_branches():
    """PyTorch sees only the elements that are used."""
    unused = partial(special, label="unused", second_derivatives=True, tolerance=3e-5)
    values = given([0.3, 0.7, 0, 1, -1, -2, 1e-44, 200, 3e38, INF, -INF, NAN])
    for op, function in BRANCHES.items():
        ours = partial(lambda f, x: gl.where(x.context.arange(12) < 2, f(gl, x), 0), function)
        yield unused(op, [values], partial(lambda f, x: F.pad(f(torch, x[:2]), (0, 10)), function), ours=ours)
    rows = given([[0.3, -1, 2], [0, 0, 0], [-INF] * 3, [INF, 0, 1], [NAN, 1, 2]])
    for op, function in ROW_BRANCHES.items():
        ours = partial(lambda f, x: f(gl, x)[:1], function)
        yield unused(op, [rows], partial(lambda f, x: f(torch, x[:1]), function), ours=ours)
    yield unused(
        "cross_entropy",
        [rows, given([1] * 5, "int64")],
        lambda x, labels: F.cross_entropy(x[:1], labels[:1], reduction="none"),
        ours=lambda x, labels: gl.cross_entropy(x, labels, reduction="none")[:1],
    )


def _singular_points():
    singular = partial(special, label="singular")
    ties = given([[3] * 7, [0] * 7, [0.1] * 7, [1e30] * 7, range(7)])
    exact_zeros = lambda x, axis: (x - x[:, :1].detach()).std(axis, correction=0)  # noqa: E731
    yield singular("std", [ties], exact_zeros, {"axis": 1}, floor=1e-1)
    yield singular("var", [ties], lambda x, axis: x.var(axis, correction=0), {"axis": 1})
    yield singular("layer_norm", [given([[1000.1] * 7, [0] * 7])], named(F, "layer_norm"), {"normalized_shape": (7,)})
    yield singular("atan2", [given([0, 0, 1, -0.0]), given([0, 1, 0, -0.0])], named(torch, "atan2"))
    norm = lambda x: gl.sqrt(gl.sum(x * x, 1))  # noqa: E731
    yield singular("sqrt", [given([[0, 0], [3, 4]])], lambda x: x.norm(dim=1), ours=norm)
    yield singular(
        "logsumexp",
        [given([[-INF, -INF], [-INF, 1], [0, INF]])],
        lambda x, axis: torch.stack([x[0, 0].detach(), x[1, 1], x[2, 1]]),
        {"axis": 1},
    )
    yield singular(
        "binary_cross_entropy_with_logits",
        [given([INF, -INF]), given([1, 0], has_gradient=False)],
        lambda x, _: F.softplus(-x.abs()).mean(),
    )
    for op in ("sqrt", "log", "asin"):
        yield special(op, [given([0, 1, -2, NAN])], named(torch, op), label="reaches the loss")
    yield special("max", [given([1, NAN])], named(torch, "amax"), label="reaches the loss")


def _scaled(function, scale, power, **arguments):
    return lambda *tensors: function(*(x * scale for x in tensors), **arguments) / scale**power


def _ranges():
    """Operands are scaled far from 1 and results are scaled back, so that one tolerance fits values and gradients."""
    rows = [normal(3, 19)]
    for scale in (1e-25, 1e25):
        for op, operands, theirs, arguments, power in (
            ("std", rows, named(torch, "std"), {"axis": 1, "correction": 1}, 1),
            ("layer_norm", rows, named(F, "layer_norm"), {"normalized_shape": (19,), "eps": 0}, 0),
            ("rms_norm", rows, named(F, "rms_norm"), {"normalized_shape": (19,), "eps": 0}, 0),
            ("group_norm", [normal(2, 4, 5)], named(F, "group_norm"), {"num_groups": 2, "eps": 1e-5 * (scale > 1)}, 0),
            ("atan2", rows * 2, named(torch, "atan2"), {}, 0),
        ):
            ours, theirs = (_scaled(f, scale, power, **arguments) for f in (getattr(gl, op), theirs))
            yield special(op, operands, theirs, ours=ours, label=f"range {scale}")
    relative = partial(special, label="range", floor=0)
    yield relative("var", [given([1e19, -1e19] * 9)], lambda x: x.var(correction=0))
    yield relative("std", [given([3e38, -3e38, -3e38])], lambda x: x.std(correction=0))
    yield relative("mean", [given([[3e38] * 70, [1e-43] * 70])], named(torch, "mean"), {"axis": 1})
    factors = [given([[1e-30, 1e-30, 2], [1e30, 0, 1e-30]])]
    yield relative("prod", factors, named(torch, "prod"), {"axis": 1}, floor=1e-33)
    yield relative("mse_loss", [given([3e19] + [1] * 99), given([0] * 100)], named(F, "mse_loss"))
    yield relative("l1_loss", [given([3e38] * 3), given([0] * 3)], named(F, "l1_loss"))
    yield relative("cross_entropy", [given([[2e38, 0]] * 3), given([1] * 3, "int64")], named(F, "cross_entropy"))
    times = [given([[10**12 + 1, 10**12 + 5], [2**62, -(2**62)]], "int64")]
    yield relative("std", times, lambda x, axis: x.double().std(axis, correction=0), {"axis": 1})
    huge = [uniform(2e38, 3e38, 1, 2, 19)]
    yield relative("avg_pool1d", huge, named(F, "avg_pool1d"), {"kernel_size": 3})
    padded = {"kernel_size": 3, "padding": 1, "count_include_pad": False}
    yield relative("avg_pool1d", huge, named(F, "avg_pool1d"), padded)
    for size in (1, 4, 18):
        yield relative("adaptive_avg_pool1d", huge, named(F, "adaptive_avg_pool1d"), {"output_size": size})
    halves = partial(given, dtype="float16")
    yield relative("std", [halves([-900, 300, 1000])], lambda x: x.std(correction=0))
    yield relative("atan2", [halves([300, 1e-4]), halves([400, 2e-4])], named(torch, "atan2"))
    for op, values, scale in (("rsqrt", [1e-4], 2**-8), ("atan", [300], 2**10), ("reciprocal", [1e-3], 2**-8)):
        ours, theirs = (partial(lambda f, by, x: f(x) * by, f, scale) for f in (getattr(gl, op), named(torch, op)))
        yield relative(op, [halves(values)], theirs, ours=ours)


def _resampled(x, mode, size=None, scale_factor=None):
    """With positions as exact fractions."""
    length, half = x.shape[-1], Fraction(1, 2)
    step = Fraction(length, size) if size else 1 / Fraction(str(scale_factor))
    places = [(i + half * (mode != "nearest")) * step for i in range(size or math.floor(length * scale_factor))]
    if mode != "linear":
        return x[..., [math.floor(place) for place in places]]
    places = [min(max(place - half, 0), length - 1) for place in places]
    weights = torch.tensor([float(place % 1) for place in places], dtype=x.dtype)
    return torch.lerp(x[..., list(map(math.floor, places))], x[..., list(map(math.ceil, places))], weights)


def _positions():
    for length, arguments in (
        (2, {"size": 41, "mode": "nearest-exact"}),
        (2, {"size": 82, "mode": "nearest"}),
        (30, {"scale_factor": 4.1, "mode": "nearest"}),
        (30, {"scale_factor": 0.82, "mode": "nearest-exact"}),
        (5003, {"size": 701, "mode": "linear"}),
    ):
        yield special("interpolate", [normal(1, 1, length)], _resampled, arguments, label="exact")
    for bounds, dtype in (
        ((0, 1, 0.1), "float32"),
        ((-3e38, 2.5e38, 1e38), "float32"),
        ((2.0**24, 2.0**24 + 4, 1), "int64"),
        ((0, 2**62 + 1, 2**61), "int64"),
        ((2**63 - 1, -(2**63), -(2**62)), "int64"),
    ):
        start, stop, step = bounds
        wanted = np.array([start + i * step for i in range(-int((start - stop) // step))]).astype(dtype)
        yield special(
            "arange",
            [given(0, "int64")],
            partial(lambda values, _, **arguments: torch.tensor(values), wanted),
            {"bounds": bounds, "dtype": dtype},
            ours=lambda x, bounds, dtype: x.context.arange(*bounds, dtype),
            tolerance=0,
        )


def cases():
    return [*_unused_branches(), *_singular_points(), *_ranges(), *_positions()]

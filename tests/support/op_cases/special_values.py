"""NaN, infinities, the ends of float32's range, and the accuracy of functions over all of it."""

from functools import partial

import numpy as np

from .case import F, given, named, normal, row, torch, whole
from .elementwise import ACTIVATIONS, COMPARISONS, UNARY

INF, NAN = np.inf, np.nan
EDGES = [
    NAN,
    INF,
    -INF,
    0.0,
    -0.0,
    1,
    -1,
    0.5,
    -0.5,
    1.5,
    2.5,
    -2,
    3,
    1e-30,
    -1e-30,
    200,
    -200,
    1e30,
    -1e30,
    3e38,
    -3e38,
]
TINY = 1e-31  # With the tolerance, an error may be as large as the smallest normal numbers.
special = partial(row, generic=False)


def _magnitudes(low, high):
    return np.geomspace(low, high, 2001)


def _both_signs(low, high):
    return np.concatenate([_magnitudes(low, high), -_magnitudes(low, high)])


def _accuracy():
    """A relative error of 1e-6 is 8 to 16 units in the last place."""
    near_one = 1 + _both_signs(1e-7, 0.5)
    ranges = {
        "exp": np.concatenate([np.linspace(-104, 88.7, 4001), _both_signs(1e-10, 1)]),
        "expm1": _both_signs(1e-30, 88),
        "log": np.concatenate([_magnitudes(1e-44, 3e38), near_one]),
        "log1p": np.concatenate([_magnitudes(1e-30, 3e38), -_magnitudes(1e-30, 0.999999)]),
        "sqrt": _magnitudes(1e-37, 3e38),
        "rsqrt": _magnitudes(1e-37, 3e38),
        "reciprocal": _both_signs(1e-37, 1e37),
        "tanh": np.concatenate([_both_signs(1e-30, 1e30), np.linspace(-10, 10, 2001)]),
        "erf": np.concatenate([_both_signs(1e-30, 1e30), np.linspace(-5, 5, 2001)]),
        "sigmoid": np.linspace(-85, 85, 4001),
        "atan": _both_signs(1e-30, 1e30),
        "asin": _both_signs(1e-30, 1),
        "acos": _both_signs(1e-30, 1),
        "tan": _both_signs(1e-30, 1.5),
        "sin": _both_signs(1e-30, 3),
    }
    strict = partial(special, label="accuracy", gradients=False, tolerance=1e-6, floor=TINY)
    for op, values in ranges.items():
        yield strict(op, [given(values)], named(torch, op))
    for op in ("sin", "cos"):
        angles = np.concatenate([np.linspace(-100, 100, 4001), _both_signs(1, 1e30)])
        yield strict(op, [given(angles)], named(torch, op), floor=0.2)
    bases, exponents = np.geomspace(1e-4, 1e4, 101)[:, None], np.linspace(-9, 9, 73)
    yield strict("pow", [given(bases), given(exponents)], named(torch, "pow"), tolerance=1e-5)
    yield strict("softplus", [given(np.linspace(-80, 80, 2001))], named(F, "softplus"))
    yield strict("silu", [given(np.linspace(-80, 80, 2001))], named(F, "silu"))


def _edges():
    exact = partial(special, label="edges", gradients=False, floor=TINY)
    for op in (*UNARY, "isnan", "isinf", "isfinite", "logical_not"):
        theirs = (lambda x: torch.where(x.isnan(), x, x.sign())) if op == "sign" else named(torch, op)
        yield exact(op, [given(EDGES * 2)], theirs)
    for op, arguments in ACTIVATIONS:
        yield exact(op, [given([NAN, 0, 200, -200, 1e30, -1e30] * 4)], named(F, op), arguments, floor=1)
        yield special(op, [given([-1e4, -200, -30, 0, 30, 200, 1e4] * 3)], named(F, op), arguments, label="saturated")
    for op in ("sigmoid", "tanh", "erf", "relu", "abs", "atan"):
        yield special(op, [given([-1e30, -200, -30, 0, 30, 200, 1e30] * 3)], named(torch, op), label="saturated")
    pair = [given(np.array(EDGES)[:, None]), given(EDGES)]
    for op in ("add", "subtract", "multiply", "divide", "maximum", "minimum", "pow", "atan2", *COMPARISONS):
        yield exact(op, pair, named(torch, COMPARISONS.get(op, op)))
    yield exact("clip", [given(EDGES)], named(torch, "clip"), {"min": -1, "max": 2})
    yield exact("where", [given([0, 1] * 21, "bool"), given(EDGES * 2), normal(42)], named(torch, "where"))
    yield special("pow", [given([0, 0, 0, 2]), given([0, 1, 2, 0])], named(torch, "pow"), label="at zero")
    roundings = [*EDGES, 65504, 65519, 65520, 6e-8, 2e-8, 1e-6, 1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8]
    for name in ("float16", "bfloat16", "bool"):
        cast = partial(lambda x, dtype: x.to(getattr(torch, dtype)))
        yield exact("astype", [given(roundings)], cast, {"dtype": name}, tolerance=0)


def _nan_in_each_place():
    """Row k has its NaN in column k, so that every lane of a vector, and its tail, gets one."""
    values = np.random.default_rng(0).normal(size=(38, 37))
    np.fill_diagonal(values, NAN)
    poisoned = partial(special, label="NaN", gradients=False)
    theirs = {"max": "amax", "min": "amin"}
    for array, axis in ((values, 1), (values.T, 0)):
        for op in ("max", "min", "sum", "argmax", "argmin", "logsumexp"):
            yield poisoned(op, [given(array)], named(torch, theirs.get(op, op)), {"axis": axis})
        yield poisoned("softmax", [given(array)], lambda x, axis: x.softmax(axis), {"axis": axis})
        yield poisoned("argsort", [given(array)], lambda x, axis: x.argsort(dim=axis, stable=True), {"axis": axis})
    images = given(values[:36, :36].reshape(1, 36, 6, 6))
    for window in ({"kernel_size": 2}, {"kernel_size": 3, "stride": 2, "padding": 1}):
        yield poisoned("max_pool2d", [images], named(F, "max_pool2d"), window)
    yield poisoned("matmul", [given(values), whole(0, 2, 37, 19, dtype="float32")], named(torch, "matmul"))


def _extreme_logits():
    logits = given([[1e8, 1e8, 0], [-INF, 0, 1], [-1e30, 1e30, 0], [-1e4, -1e4 + 1, -1e4], [90, 0, -90]])
    extreme = partial(special, label="extreme")
    yield extreme("softmax", [logits], lambda x: x.softmax(-1))
    yield extreme("log_softmax", [logits], lambda x: x.log_softmax(-1), floor=1)
    yield extreme("cross_entropy", [logits, given([0, 1, 1, 2, 2], "int64")], named(F, "cross_entropy"))
    rows = given([[-INF, -INF], [INF, 0], [-INF, 1], [1e30, 1e30], [-1e4, -1e4]])
    yield extreme("logsumexp", [rows], named(torch, "logsumexp"), {"axis": 1}, gradients=False, floor=1)
    yield extreme(
        "binary_cross_entropy_with_logits",
        [given([-1e4, -200, 0, 200, 1e4] * 2), given([0] * 5 + [1] * 5)],
        named(F, "binary_cross_entropy_with_logits"),
        {"reduction": "none"},
        floor=1,
    )
    yield extreme("max", [given([[-INF] * 19, [-3e38] * 19])], named(torch, "amax"), {"axis": 1}, floor=1)
    yield extreme("argmax", [given([[-INF] * 19, [INF] * 19])], named(torch, "argmax"), {"axis": 1})


def _precision():
    """Sums that lose digits if they are taken in too few bits, or by a formula that cancels."""
    yield special("sum", [given(np.full(300_001, 0.1))], named(torch, "sum"), label="long")
    yield special("mean", [given(np.full((100_001, 3), 0.1))], named(torch, "mean"), {"axis": 0}, label="long")
    offset = partial(special, label="far from zero", tolerance=1e-3)
    yield offset("var", [normal(5, 301, mean=1000)], lambda x, axis: x.var(axis, correction=0), {"axis": 1})
    yield offset("layer_norm", [normal(5, 301, mean=1000)], named(F, "layer_norm"), {"normalized_shape": (301,)})
    for dtype in ("float16", "bfloat16"):
        ones = partial(lambda dtype, *shape: given(np.ones(shape), dtype), dtype)
        exact = partial(special, label="accumulates in float32", gradients=False, tolerance=0)
        yield exact("sum", [ones(4096, 2)], named(torch, "sum"), {"axis": 0})
        yield exact("mean", [ones(131072)], named(torch, "mean"))
        yield exact("matmul", [ones(2, 4096), ones(4096, 3)], named(torch, "matmul"))
        yield exact("conv1d", [ones(1, 2048, 3), ones(2, 2048, 2)], named(F, "conv1d"))
    exact = partial(special, label="2049", tolerance=0)
    yield exact("matmul", [given(np.full((64, 64), 2049)), given(np.eye(64))], named(torch, "matmul"))
    identity = np.pad(np.eye(32)[:, :, None, None], [(0, 0), (0, 0), (1, 1), (1, 1)])
    images = given(np.full((2, 32, 8, 8), 2049))
    yield exact("conv2d", [images, given(identity)], named(F, "conv2d"), {"padding": 1})


def cases():
    return [*_accuracy(), *_edges(), *_nan_in_each_place(), *_extreme_logits(), *_precision()]

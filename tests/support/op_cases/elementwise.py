"""Elementwise ops and casts, on ordinary values."""

import operator
from functools import partial

import gradloom as gl

from .case import DTYPES, FLOATS, F, mask, named, normal, positive, row, sample, torch, uniform, whole

# A scalar, nothing, a vector's tail, vectors and a tail, six axes, and enough for several threads.
SHAPES = [(), (0, 3), (5,), (3, 67), (2, 1, 3, 2, 2, 3), (131, 257)]
PAIRS = [
    ((), ()),
    ((0, 3), (3,)),
    ((3, 67), (3, 67)),
    ((2, 3), (2, 1)),
    ((19,), (4, 19)),
    ((), (35,)),
    ((2, 1, 3, 1, 2, 3), (2, 1, 2, 2, 1)),
    ((131, 257), (257,)),
]
INTEGERS = ("int64", "int32", "uint8")

wide = partial(normal, std=2)
inside_one = partial(uniform, -0.9, 0.9)
UNARY = {
    **dict.fromkeys(["negative", "abs", "sign", "floor", "ceil", "round", "trunc", "square", "relu"], wide),
    **dict.fromkeys(["exp", "expm1", "sin", "cos", "atan", "tanh", "erf", "sigmoid"], wide),
    **dict.fromkeys(["log", "log1p", "sqrt", "rsqrt", "reciprocal"], positive),
    **dict.fromkeys(["tan", "asin", "acos"], inside_one),
}
BINARY = {
    **dict.fromkeys(["add", "subtract", "multiply", "maximum", "minimum"], (normal, normal)),
    "divide": (normal, positive),
    "pow": (positive, normal),
    "atan2": (normal, positive),
}
COMPARISONS = {
    "equal": "eq",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
}
ACTIVATIONS = [
    ("leaky_relu", {}),
    ("leaky_relu", {"negative_slope": 1.5}),
    ("elu", {"alpha": 0.7}),
    ("gelu", {}),
    ("gelu", {"approximate": "tanh"}),
    ("silu", {}),
    ("softplus", {}),
    ("softplus", {"beta": 2.0, "threshold": 3.0}),
]


def _unary():
    for op, draw in UNARY.items():
        for shape in SHAPES:
            yield row(op, [draw(*shape)], named(torch, op), second_derivatives=True)
    for op, arguments in ACTIVATIONS:
        for shape in SHAPES:
            yield row(op, [wide(*shape)], named(F, op), arguments, second_derivatives=True)
    for dtype in INTEGERS:
        for op in ("negative", "abs", "sign", "floor", "ceil", "round", "trunc", "square", "relu"):
            yield row(op, [sample(dtype, 37)], named(torch, op))
        for op in ("exp", "sqrt", "sigmoid", "reciprocal"):
            yield row(op, [whole(1, 9, 37, dtype=dtype)], named(torch, op))
    for dtype in DTYPES:
        for op in ("logical_not", "isnan", "isinf", "isfinite"):
            yield row(op, [sample(dtype, 37)], named(torch, op))
    yield row("stop_gradient", [normal(3, 7)], lambda x: x * x.detach(), ours=lambda x: x * gl.stop_gradient(x))


def _binary():
    for left, right in PAIRS:
        for op, (first, second) in BINARY.items():
            yield row(op, [first(*left), second(*right)], named(torch, op), second_derivatives=True)
        ties = [whole(-3, 4, *shape, dtype="float32") for shape in (left, right)]
        for op, theirs in COMPARISONS.items():
            yield row(op, ties, named(torch, theirs))
        divisible = [whole(-20, 20, *left, dtype="float32"), whole(1, 6, *right, dtype="float32")]
        yield row("remainder", divisible, named(torch, "remainder"))
        yield row("floor_divide", divisible, lambda x, y: torch.div(x, y, rounding_mode="floor"))
        for op in ("logical_and", "logical_or", "logical_xor"):
            yield row(op, [mask(*left), mask(*right)], named(torch, op))
    for op in ("maximum", "minimum"):
        yield row(op, [whole(0, 2, 35, dtype="float32")] * 2, named(torch, op), label="ties")


def _dtypes():
    for dtype in (*INTEGERS, "bool"):
        pair = [sample(dtype, 3, 37), sample(dtype, 37)]
        for op in ("add", "multiply", "maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor", "logical_and"):
            yield row(op, pair, named(torch, op))
        for op, theirs in COMPARISONS.items():
            yield row(op, pair, named(torch, theirs))
        yield row("bitwise_xor", pair[:1], operator.invert, ours=operator.invert, label="invert")
    for dtype in INTEGERS:
        for op in ("subtract", "divide", "floor_divide", "remainder"):
            yield row(op, [sample(dtype, 3, 37), whole(1, 5, 37, dtype=dtype)], named(torch, op))
        yield row("pow", [sample(dtype, 3, 37), whole(0, 4, 37, dtype=dtype)], named(torch, "pow"))
    for op in ("floor_divide", "remainder"):
        yield row(op, [sample("int64", 37), whole(-5, 0, 37)], named(torch, op), label="negative divisor")
    for op in ("add", "subtract", "maximum", "less"):
        yield row(op, [whole(2**60, 2**60 + 9, 37)] * 2, named(torch, op), label="past 53 bits")
    for source in DTYPES:
        for target in DTYPES:
            yield row("add", [sample(source, 2, 19), sample(target, 19)], named(torch, "add"), label="promotes")
            values = uniform(0, 200, 3, 37, dtype=source) if source in FLOATS else sample(source, 3, 37)
            yield row("astype", [values], lambda x, dtype: x.to(getattr(torch, dtype)), {"dtype": target})
    yield row("astype", [wide(131, 257)], lambda x, dtype: x.int(), {"dtype": "int32"})
    yield row("astype", [whole(0, 256, 131, 257, dtype="uint8")], lambda x, dtype: x.double(), {"dtype": "float32"})


def _expressions():
    """Written once for both libraries."""
    with_numbers = {
        "add": lambda x: 2 + x + 0.5,
        "subtract": lambda x: (1 - x) - 3,
        "multiply": lambda x: 3 * x * 0.25 * 1,
        "divide": lambda x: 2 / x / 3,
        "negative": lambda x: -abs(-x) + 0,
        "less": lambda x: (x < 1) | (x >= 1.5) & (x != 2),
    }
    for op, function in with_numbers.items():
        yield row(op, [positive(3, 37)], function, ours=function, label="numbers", second_derivatives=True)
        yield row(op, [whole(1, 9, 37, dtype="int32")], function, ours=function, label="numbers")
    for op, function in {"divide": lambda x: x / 1e5, "multiply": lambda x: x * 1e-8}.items():
        yield row(op, [uniform(1e4, 6e4, 37, dtype="float16")], function, ours=function, floor=1e-4, gradients=False)
    for exponent in (0, 1, 2, 3, -1, -2, 0.5, -0.5, 1.7):
        base = positive(3, 37) if exponent % 1 else uniform(-2, -0.5, 3, 37)
        power = partial(lambda x, exponent: x**exponent)
        yield row("pow", [base], power, {"exponent": exponent}, ours=power, second_derivatives=True)
    yield row("pow", [normal(37)], lambda x: 2**x, ours=lambda x: 2**x, label="of two", second_derivatives=True)


def _selections():
    for left, right in PAIRS:
        operands = [mask(*left), normal(*left), normal(*right)]
        yield row("where", operands, named(torch, "where"), second_derivatives=True)
    for dtype in DTYPES:
        yield row("where", [mask(3, 1), sample(dtype, 3, 37), sample(dtype, 37)], named(torch, "where"))
    for bounds in ({"min": -0.5, "max": 1}, {"min": 0}, {"max": 0.25}, {"min": 1, "max": -1}):
        yield row("clip", [normal(3, 67)], named(torch, "clip"), bounds, second_derivatives=True)
    yield row("clip", [whole(-3, 4, 67, dtype="float32")], named(torch, "clip"), {"min": -1, "max": 2})
    yield row("clip", [sample("int32", 67)], named(torch, "clip"), {"min": -1, "max": 2})
    yield row("clip", [normal(3, 67), uniform(-1, 0, 67), uniform(0, 1, 3, 1)], named(torch, "clip"))


def cases():
    return [*_unary(), *_binary(), *_dtypes(), *_expressions(), *_selections()]

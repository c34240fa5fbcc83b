"""Convolution, pooling and resizing."""

import math

from .case import F, named, normal, row, whole

# The input's shape, output channels, the kernel, and other arguments.
CONVOLUTIONS = [
    ((2, 1, 1, 2), 2, (1, 1), {}),
    ((3, 1, 28, 28), 8, (3, 3), {"padding": 1}),
    ((5, 8, 14, 14), 16, (3, 3), {"padding": "same"}),
    ((2, 3, 17, 19), 16, (5, 5), {"padding": 2}),
    ((3, 16, 9, 7), 20, (5, 5), {"padding": 2}),
    ((2, 20, 8, 8), 20, (5, 5), {"padding": "valid"}),
    ((2, 33, 7, 9), 3, (3, 3), {}),
    ((2, 20, 6, 5), 1, (3, 2), {"padding": "same"}),
    ((1, 3, 37, 35), 33, (7, 7), {"stride": 2, "padding": 3}),
    ((2, 33, 9, 8), 67, (1, 1), {}),
    ((2, 8, 9, 8), 33, (1, 1), {"stride": 2}),
    ((2, 8, 3, 4), 8, (1, 1), {"padding": 2}),
    ((1, 67, 7, 7), 70, (3, 3), {"stride": 2, "padding": 1}),
    ((8, 64, 2, 2), 96, (3, 3), {"padding": 1}),
    ((7, 20, 1, 1), 33, (3, 3), {"padding": 1}),
    ((2, 3, 13, 14), 8, (2, 3), {"stride": (3, 2), "padding": (0, 2)}),
    ((2, 8, 12, 13), 20, (3, 3), {"dilation": (2, 3), "padding": 2}),
    ((2, 3, 12, 13), 3, (3, 2), {"dilation": 2, "stride": 2, "padding": [(0, 1), (3, 0)]}),
    ((2, 8, 8, 8), 8, (3, 3), {"stride": 2, "padding": [(0, 1), (0, 1)]}),
    ((2, 8, 7, 9), 20, (3, 3), {"groups": 4, "padding": 1}),
    ((2, 66, 5, 6), 40, (3, 3), {"groups": 2, "stride": 2}),
    ((2, 33, 9, 11), 33, (3, 3), {"groups": 33, "padding": 1}),
    ((2, 8, 9, 11), 8, (5, 5), {"groups": 8, "padding": 2, "stride": 2}),
    ((2, 3, 9, 11), 6, (3, 3), {"groups": 3, "dilation": 2}),
    ((3, 6, 7), 4, (3, 3), {}),
    ((0, 3, 5, 5), 4, (3, 3), {}),
    ((2, 3, 67), 8, (3,), {"padding": 1}),
    ((3, 20, 35), 33, (4,), {"stride": 2, "dilation": 2, "padding": [(3, 1)]}),
    ((2, 8, 19), 8, (5,), {"groups": 8, "padding": "same"}),
    ((3, 19), 1, (1,), {}),
]
TRANSPOSED = [
    ((2, 3, 5, 6), 8, (3, 3), {}),
    ((2, 20, 5, 6), 33, (4, 4), {"stride": 2, "padding": 1}),
    ((2, 8, 5, 6), 1, (3, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
    ((2, 8, 4, 3), 6, (2, 3), {"stride": (3, 2), "dilation": 2, "groups": 2}),
    ((2, 8, 4, 3), 8, (1, 1), {"stride": 2, "groups": 8, "output_padding": (0, 1)}),
    ((1, 3, 4, 4), 3, (3, 3), {"dilation": 3, "output_padding": 2}),
    ((1, 3, 4, 4), 3, (3, 2), {"dilation": 4, "stride": 2, "padding": (1, 3), "output_padding": 3}),
    ((2, 3, 19), 20, (3,), {"stride": 2, "padding": 1, "output_padding": 1}),
    ((3, 7), 2, (2,), {}),
]
POOLS = [
    ((3, 8, 28, 28), {"kernel_size": 2}),
    ((2, 20, 9, 7), {"kernel_size": 2}),
    ((2, 1, 10, 11), {"kernel_size": 3}),
    ((2, 33, 17, 19), {"kernel_size": 3, "stride": 2, "padding": 1}),
    ((2, 3, 7, 8), {"kernel_size": (2, 3), "stride": 1, "padding": (1, 0)}),
    ((2, 3, 8, 6), {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
    ((2, 3, 5, 5), {"kernel_size": 2, "padding": 1, "ceil_mode": True}),
    ((1, 67, 7, 7), {"kernel_size": 1, "stride": 2}),
    ((1, 3, 17, 18), {"kernel_size": (17, 18)}),
    ((3, 6, 7), {"kernel_size": 2}),
    ((0, 3, 4, 4), {"kernel_size": 2}),
]


def _padded(op, fill=0):
    """PyTorch pads both sides alike, so pairs of widths are added beforehand."""

    def theirs(x, *more, padding=0, **arguments):
        if isinstance(padding, list):
            x, padding = F.pad(x, [width for pair in reversed(padding) for width in pair], value=fill), 0
        return getattr(F, op)(x, *more, padding=padding, **arguments)

    return theirs


def _convolutions():
    for place, (shape, outputs, kernel, arguments) in enumerate(CONVOLUTIONS):
        op, inputs = f"conv{len(kernel)}d", shape[-len(kernel) - 1] // arguments.get("groups", 1)
        operands = [normal(*shape), normal(outputs, inputs, *kernel), normal(outputs)]
        yield row(op, operands[: 3 if place % 3 else 2], _padded(op), arguments, second_derivatives=place % 4 == 3)
    for shape, outputs, kernel, arguments in TRANSPOSED:
        op, each = f"conv_transpose{len(kernel)}d", outputs // arguments.get("groups", 1)
        operands = [normal(*shape), normal(shape[-len(kernel) - 1], each, *kernel), normal(outputs)]
        yield row(op, operands, named(F, op), arguments)


def _pools():
    for op, fill in [("max_pool2d", -math.inf), ("avg_pool2d", 0)]:
        for shape, arguments in [*POOLS, ((2, 8, 8, 8), {"kernel_size": 3, "stride": 2, "padding": [(0, 1), (0, 1)]})]:
            yield row(op, [normal(*shape, mean=-1)], _padded(op, fill), arguments, second_derivatives=len(shape) == 3)
    for _, arguments in POOLS[:5]:
        yield row("max_pool2d", [whole(0, 3, 2, 19, 6, 7, dtype="float32")], named(F, "max_pool2d"), arguments)
    yield row("max_pool2d", [normal(2, 8, 9, 9)], named(F, "max_pool2d"), {"kernel_size": 2, "dilation": (2, 3)})
    for shape, arguments in POOLS[3:7]:
        yield row("avg_pool2d", [normal(*shape)], named(F, "avg_pool2d"), {**arguments, "count_include_pad": False})
    for op in ("max_pool1d", "avg_pool1d"):
        yield row(op, [normal(2, 20, 67)], named(F, op), {"kernel_size": 2})
        yield row(op, [normal(3, 18)], named(F, op), {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True})
    for shape, size in [((2, 3, 8, 4), 3), ((2, 67, 7, 7), 1), ((2, 8, 8, 6), (4, 2)), ((3, 2, 3), (5, 4))]:
        yield row("adaptive_avg_pool2d", [normal(*shape)], named(F, "adaptive_avg_pool2d"), {"output_size": size})
    for size in [(4, 6), (6, 4), (7, 9), (10, 2), (3, 21)]:
        yield row("adaptive_avg_pool2d", [normal(1, 2, 10, 14)], named(F, "adaptive_avg_pool2d"), {"output_size": size})
    for size in (1, 4, 17):
        yield row("adaptive_avg_pool1d", [normal(2, 3, 19)], named(F, "adaptive_avg_pool1d"), {"output_size": size})


def _resizes():
    for target in ({"scale_factor": 2}, {"size": (13, 4)}, {"size": (1, 1)}, {"scale_factor": (1.5, 0.75)}):
        for mode in ("nearest", "nearest-exact", "bilinear"):
            yield row("interpolate", [normal(2, 3, 5, 7)], named(F, "interpolate"), {**target, "mode": mode})
        aligned = {**target, "mode": "bilinear", "align_corners": True}
        yield row("interpolate", [normal(2, 3, 5, 7)], named(F, "interpolate"), aligned)
    for mode in ("nearest", "linear"):
        yield row("interpolate", [normal(2, 3, 19)], named(F, "interpolate"), {"size": 35, "mode": mode})


def cases():
    return [*_convolutions(), *_pools(), *_resizes()]

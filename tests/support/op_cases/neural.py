"""Matrix products, attention, normalizations and losses."""

import gradloom as gl
import numpy as np

from .case import F, Operand, given, mask, named, normal, positive, row, sample, torch, uniform, whole

PRODUCTS = [
    ((5,), (5,)),
    ((19,), (19, 35)),
    ((35, 19), (19,)),
    ((1, 1), (1, 1)),
    ((20, 13), (13, 30)),
    ((5, 20, 13), (13, 30)),
    ((20, 13), (5, 13, 30)),
    ((7,), (2, 7, 3)),
    ((3, 17, 9), (3, 9, 33)),
    ((2, 1, 3, 1, 4, 5), (3, 1, 2, 5, 2)),
    ((0, 3), (3, 4)),
    ((3, 0), (0, 4)),
    ((0, 2, 3), (1, 3, 4)),
    ((67, 1), (1, 65)),
    ((1, 517), (517, 131)),
    ((67, 531), (531, 10)),
    ((131, 67), (67, 257)),
    ((7, 1100), (1100, 49)),
]


def _products():
    for left, right in PRODUCTS:
        yield row("matmul", [normal(*left), normal(*right)], named(torch, "matmul"), second_derivatives=True)
    for dtype in ("int64", "int32"):
        yield row("matmul", [sample(dtype, 2, 5, 19), sample(dtype, 19, 7)], named(torch, "matmul"))
    for rows, inputs, outputs in [((), 5, 3), ((9,), 19, 35), ((2, 3), 33, 1), ((0,), 4, 3), ((70,), 300, 101)]:
        operands = [normal(*rows, inputs), normal(outputs, inputs), normal(outputs)]
        yield row("linear", operands, named(F, "linear"), second_derivatives=True)
        yield row("linear", operands[:2], named(F, "linear"))


def _attention():
    op, qkv = "scaled_dot_product_attention", [normal(2, 3, 5, 8), normal(2, 3, 19, 8), normal(2, 3, 19, 4)]
    for arguments in ({}, {"is_causal": True}, {"scale": 0.2}):
        yield row(op, qkv, named(F, op), arguments)
    yield row(op, [*qkv, mask(2, 1, 5, 19)], named(F, op))
    yield row(op, [*qkv, normal(5, 19)], named(F, op))
    yield row(op, [*qkv, given(np.tri(5, 19, -1), "bool")], named(F, op), label="a row that sees nothing")
    yield row(op, [normal(67, 16)] * 3, named(F, op), {"is_causal": True})
    yield row(op, [normal(2, 150, 8)] * 3, named(F, op), {"is_causal": True})
    for heads, groups, length, keys, width in [
        (6, 2, 5, 19, 8),
        (4, 1, 1, 300, 20),
        (3, 3, 2, 70, 64),
        (9, 3, 77, 77, 5),
    ]:
        grouped = [normal(2, heads, length, width), normal(2, groups, keys, width), normal(1, groups, keys, 7)]
        for is_causal in (False, True):
            arguments = {"enable_gqa": True, "is_causal": is_causal}
            yield row(op, grouped, named(F, op), arguments, second_derivatives=True)
        bounds = [whole(-2, keys // 2, 2, 1, length), whole(keys // 3, keys + 3, length, dtype="int32")]
        for window in (None, 4):
            yield row(op, grouped + bounds, _masked_attention, {"window": window}, ours=_ranged_attention)
    yield row(op, [*grouped, *bounds, mask(77)], _masked_attention, {"window": 9}, ours=_ranged_attention)
    yield row(op, [*grouped, mask(77, 77)], named(F, op), {"enable_gqa": True})
    yield row(
        op,
        [*qkv, given([7, 3, 0, 30, -1], "int64"), given([3] * 5, "int64")],
        _masked_attention,
        {"window": None},
        ours=_ranged_attention,
        label="queries without keys",
        second_derivatives=True,
    )


def _ranged_attention(q, k, v, start, end, allowed=None, *, window):
    return gl.scaled_dot_product_attention(
        q, k, v, allowed, enable_gqa=True, window=window, key_start=start, key_end=end
    )


def _masked_attention(q, k, v, start, end, allowed=True, *, window):
    key, start, end = torch.arange(k.shape[-2]), start[..., None], end[..., None]
    seen = (start <= key) & (key < end) & (key >= end - window if window else True) & allowed
    return F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)


def _rotated(x, cos, sin, interleaved):
    """A product of complex numbers."""
    count = cos.shape[-1]
    pairs = x[..., : 2 * count].unflatten(-1, (count, 2) if interleaved else (2, count))
    axis = -1 if interleaved else -2
    turned = torch.complex(*pairs.double().unbind(axis)) * torch.complex(cos.double(), sin.double())
    return torch.cat([torch.stack([turned.real, turned.imag], axis).flatten(-2).to(x.dtype), x[..., 2 * count :]], -1)


def _rotary():
    for shape, angles in [
        ((2,), (1,)),
        ((2, 5, 3, 64), (5, 1, 32)),
        ((7, 45), (7, 19)),
        ((2, 3, 2, 4, 6), (3, 1, 4, 3)),
        ((0, 4), (2,)),
        ((1, 131, 9, 40), (1, 131, 1, 20)),
    ]:
        for interleaved in (False, True):
            operands = [normal(*shape), normal(*angles), normal(*angles)]
            yield row("rotary_embedding", operands, _rotated, {"interleaved": interleaved}, second_derivatives=True)


def _updates():
    def theirs(x, update, start, axis):
        return x.slice_scatter(update, axis, int(start), int(start) + update.shape[axis])

    for shape, part, start, axis in [
        ((9,), (3,), 6, 0),
        ((2, 3, 19, 5), (2, 3, 1, 5), 7, 2),
        ((4, 67), (4, 67), 0, -1),
        ((4, 3), (0, 3), 4, 0),
        ((3, 300, 40), (3, 100, 40), 17, 1),
    ]:
        operands = [normal(*shape), normal(*part), given(start, "int64")]
        yield row("update_slice", operands, theirs, {"axis": axis}, second_derivatives=True)
    yield row("update_slice", [whole(0, 9, 5, 3), whole(0, 9, 5, 2), given([1], "int32")], theirs, {"axis": 1})


def _norms():
    """Normalizing equal values divides rounding errors by sqrt(eps), so those rows are not generic."""
    for shape in [(9, 5), (4, 3, 19), (3, 20, 5, 7), (8, 33, 9, 11)]:
        channels = shape[1]
        x, affine = normal(*shape, mean=1, std=2), [normal(channels), normal(channels)]
        statistics = [normal(channels, has_gradient=False), positive(channels, has_gradient=False)]
        yield row("batch_norm", [x, *statistics, *affine], named(F, "batch_norm"), {"eps": 1e-3})
        yield row("batch_norm", [x, *statistics], named(F, "batch_norm"))
        yield row(
            "batch_norm",
            [x, *affine],
            lambda x, *affine, training: F.batch_norm(x, None, None, *affine, training),
            {"training": True},
            ours=lambda x, *affine, training: gl.batch_norm(x, None, None, *affine, training),
            generic=False,
            second_derivatives=True,
        )
    for shape, groups in [((3, 6, 5, 7), 3), ((2, 20, 19), 1), ((2, 4, 35), 4), ((5, 8), 2)]:
        yield row(
            "group_norm",
            [normal(*shape), normal(shape[1]), normal(shape[1])],
            lambda x, *affine, groups: F.group_norm(x, groups, *affine),
            {"groups": groups},
            ours=lambda x, *affine, groups: gl.group_norm(x, groups, *affine),
            generic=False,
        )
    for shape, axes in [((5,), 1), ((3, 67), 1), ((2, 3, 4, 5), 2), ((0, 4), 1), ((131, 257), 1)]:
        for op, vectors in [("layer_norm", 0), ("layer_norm", 2), ("rms_norm", 0), ("rms_norm", 1)]:
            yield row(
                op,
                [normal(*shape), *[normal(*shape[-axes:])] * vectors],
                lambda x, *affine, over, op=op: getattr(F, op)(x, over, *affine, eps=1e-5),
                {"over": shape[-axes:]},
                ours=lambda x, *affine, over, op=op: getattr(gl, op)(x, over, *affine, eps=1e-5),
                generic=op == "rms_norm",
            )
    for shape, arguments in [
        ((2, 7, 5, 6), {"size": 5, "alpha": 1e-4, "beta": 0.75, "k": 2.0}),
        ((2, 20, 19), {"size": 4, "alpha": 0.5}),
        ((1, 2, 3, 3), {"size": 5, "alpha": 2.0, "beta": 0.5}),
    ]:
        yield row("local_response_norm", [normal(*shape)], named(F, "local_response_norm"), arguments)


def _probabilities(*shape):
    return Operand(shape, lambda rng: rng.dirichlet(np.ones(shape[1]), shape[0]))


def _losses():
    theirs = named(F, "cross_entropy")
    for shape in [(1, 1), (9, 10), (67, 3), (5, 131), (3, 5, 4, 2), (500, 65)]:
        labels = whole(0, shape[1], shape[0], *shape[2:])
        yield row("cross_entropy", [normal(*shape, std=2), labels], theirs, second_derivatives=True)
    yield row("cross_entropy", [normal(7), whole(0, 7)], theirs)
    yield row("cross_entropy", [normal(0, 7), whole(0, 7, 0)], theirs, {"reduction": "sum"})
    for dtype in ("int32", "uint8"):
        yield row("cross_entropy", [normal(9, 7), whole(0, 7, 9, dtype=dtype)], lambda x, y: theirs(x, y.long()))
    logits, weight = normal(19, 5, std=2), positive(5, has_gradient=False)
    some_ignored = given([0, -100, 4, 2, -100] * 3 + [1] * 4, "int64")
    for reduction in ("mean", "sum", "none"):
        for smoothing in (0.0, 0.1):
            arguments = {"reduction": reduction, "label_smoothing": smoothing}
            for target in (some_ignored, _probabilities(19, 5)):
                yield row("cross_entropy", [logits, target], theirs, arguments)
                yield row("cross_entropy", [logits, target, weight], theirs, arguments)
        yield row("cross_entropy", [logits, given([1, 2] * 9 + [0], "int64")], theirs, {**arguments, "ignore_index": 2})
        for shape in [(), (3, 67)]:
            for op in ("mse_loss", "l1_loss"):
                yield row(op, [normal(*shape)] * 2, named(F, op), {"reduction": reduction}, second_derivatives=True)
            op = "binary_cross_entropy_with_logits"
            yield row(op, [normal(*shape, std=3), uniform(0, 1, *shape)], named(F, op), {"reduction": reduction})
    yield row(
        op,
        [logits, uniform(0, 1, 19, 5), weight, weight],
        lambda x, y, weight, positives: F.binary_cross_entropy_with_logits(x, y, weight, pos_weight=positives),
        ours=lambda x, y, weight, positives: gl.binary_cross_entropy_with_logits(x, y, weight, pos_weight=positives),
    )


def _output_layer_losses():
    def theirs(x, weight, labels, bias=None, **arguments):
        losses = F.cross_entropy(F.linear(x, weight, bias).flatten(0, -2), labels.flatten(), **arguments)
        return losses.reshape(labels.shape) if losses.ndim else losses

    def with_bias(x, weight, labels, bias, **arguments):
        return gl.linear_cross_entropy(x, weight, labels, bias=bias, **arguments)

    operands = [normal(2, 5, 8), normal(33, 8, std=0.5), whole(0, 4, 2, 5)]
    yield row("linear_cross_entropy", operands, theirs, second_derivatives=True, generic=False)
    for reduction in ("mean", "sum", "none"):
        arguments = {"ignore_index": 2, "reduction": reduction}
        yield row("linear_cross_entropy", [*operands, normal(33)], theirs, arguments, ours=with_bias, generic=False)


def _dropout():
    """Masks are random, so these rows hold what does not depend on them."""
    for arguments in ({"p": 0.0}, {"p": 1.0}, {"p": 0.5, "training": False}):
        yield row("dropout", [normal(3, 67)], named(F, "dropout"), arguments)

    def restored(x):
        dropped = gl.dropout(x, 0.75)
        return gl.where(dropped == 0, x, dropped / 4)

    yield row("dropout", [positive(3, 67)], lambda x: x, ours=restored, label="restored")


def cases():
    return [
        *_products(),
        *_attention(),
        *_rotary(),
        *_updates(),
        *_norms(),
        *_losses(),
        *_output_layer_losses(),
        *_dropout(),
    ]

"""The ops of the sweep, each in gradloom and in PyTorch, at sizes that models use."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import gradloom as gl
import torch
from torch.nn import functional


class Indices(NamedTuple):
    shape: tuple[int, ...]
    bound: int


class Normal(NamedTuple):
    """Floats of both signs, as an activation meets them."""

    shape: tuple[int, ...]


class Case(NamedTuple):
    """A plain shape among the operands stands for floats from 0.1 to 0.9."""

    name: str
    operands: tuple[Any, ...]
    ours: Callable[..., Any]
    theirs: Callable[..., Any]


MATRIX, ROW, COLUMN = (1024, 1024), (1024,), (1024, 1)
IMAGES, CHANNELS = (8, 64, 28, 28), (64,)
HEADS = (4, 8, 128, 64)
VOLUMES = (2, 16, 16, 32, 32)


def _namesakes(name: str, *operands: Any, label: str = "", **options: Any) -> Case:
    """An op that has the same name and arguments in both."""
    theirs = getattr(functional, name, None) or getattr(torch, name)
    torch_options = {"dim" if key == "axis" else key: value for key, value in options.items()}
    title = " ".join([name, *filter(None, [label]), *(f"{key}={value}" for key, value in options.items())])
    return Case(
        title, operands, functools.partial(getattr(gl, name), **options), functools.partial(theirs, **torch_options)
    )


def _einsum(equation: str, *operands: Any) -> Case:
    ours, theirs = functools.partial(gl.einsum, equation), functools.partial(torch.einsum, equation)
    return Case(f"einsum {equation}", operands, ours, theirs)


def _alike(name: str, function: Callable[..., Any], *operands: Any) -> Case:
    return Case(name, operands, function, function)


_ON_POSITIVES = ("log", "log1p", "sqrt", "rsqrt", "asin")
_ARITHMETIC = ("negative", "abs", "sign", "floor", "round", "exp", "expm1", "sin", "cos", "tan", "atan", "erf", "tril")
_ACTIVATIONS = ("tanh", "sigmoid", "relu", "leaky_relu", "elu", "gelu", "silu", "softplus")
_BINARY = ("add", "multiply", "divide", "pow", "remainder", "atan2", "maximum", "less", "mse_loss", "l1_loss")

CASES = [
    *(_namesakes(name, MATRIX) for name in (*_ON_POSITIVES, *_ARITHMETIC)),
    *(_namesakes(name, Normal(MATRIX)) for name in _ACTIVATIONS),
    *(_namesakes(name, MATRIX, MATRIX) for name in _BINARY),
    _namesakes("gelu", MATRIX, approximate="tanh"),
    _namesakes("clip", MATRIX, min=0.3, max=0.6),
    _namesakes("dropout", MATRIX, p=0.1),
    _alike("add a row", operator.add, MATRIX, ROW),
    _alike("add a column", operator.add, MATRIX, COLUMN),
    _alike("add transposed", lambda x, y: x + y.T, MATRIX, MATRIX),
    _alike("add int64", operator.add, Indices(MATRIX, 9), Indices(MATRIX, 9)),
    _alike("logic", lambda x, y: (x > 0.5) & (y < 0.5), MATRIX, MATRIX),
    Case("where", (MATRIX, MATRIX), lambda x, y: gl.where(x > 0.5, x, y), lambda x, y: torch.where(x > 0.5, x, y)),
    *(
        Case(
            f"cast to {name}",
            (MATRIX,),
            operator.methodcaller("astype", name),
            operator.methodcaller("to", getattr(torch, name)),
        )
        for name in ("float16", "bfloat16", "int32")
    ),
    *(_namesakes(name, MATRIX) for name in ("sum", "max", "argmax")),
    *(
        _namesakes(name, MATRIX, axis=axis)
        for name in ("sum", "mean", "argmax", "logsumexp", "softmax", "log_softmax")
        for axis in (0, 1)
    ),
    _namesakes("sum", IMAGES, axis=(0, 2, 3)),
    _namesakes("var", MATRIX, axis=0, correction=0),
    _namesakes("var", MATRIX, axis=1, correction=0),
    Case("max axis=0", (MATRIX,), lambda x: x.max(0), lambda x: x.amax(0)),
    Case("max axis=1", (MATRIX,), lambda x: x.max(1), lambda x: x.amax(1)),
    Case("cumulative_sum axis=0", (MATRIX,), lambda x: gl.cumulative_sum(x, 0), lambda x: x.cumsum(0)),
    Case("cumulative_sum axis=1", (MATRIX,), lambda x: gl.cumulative_sum(x, 1), lambda x: x.cumsum(1)),
    Case("top_k", (MATRIX,), lambda x: gl.top_k(x, 5)[0], lambda x: x.topk(5)[0]),
    Case("sort", ((128, 1024),), gl.sort, lambda x: x.sort(stable=True)[0]),
    Case("transpose", (MATRIX,), lambda x: x.T, lambda x: x.T.contiguous()),
    Case("permute", (HEADS,), lambda x: x.transpose(0, 2, 1, 3), lambda x: x.permute(0, 2, 1, 3).contiguous()),
    Case("slice with steps", (MATRIX,), lambda x: x[::2, 1::3], lambda x: x[::2, 1::3].contiguous()),
    Case("broadcast", (ROW,), lambda x: gl.broadcast_to(x, MATRIX), lambda x: x.expand(MATRIX).contiguous()),
    Case("concat", (MATRIX, MATRIX), lambda *x: gl.concat(x, 1), lambda *x: torch.cat(x, 1)),
    Case("stack", (MATRIX, MATRIX), lambda *x: gl.stack(x, 2), lambda *x: torch.stack(x, 2)),
    Case("tile", ((256, 256),), lambda x: gl.tile(x, (4, 4)), lambda x: x.tile(4, 4)),
    Case("flip", (MATRIX,), lambda x: gl.flip(x, 1), lambda x: x.flip(1)),
    Case("pad", (MATRIX,), lambda x: gl.pad(x, 3), lambda x: functional.pad(x, (3, 3, 3, 3))),
    Case("take", (MATRIX, Indices((512,), 1024)), lambda x, i: gl.take(x, i, 1), lambda x, i: x.index_select(1, i)),
    Case("take_along_axis", (MATRIX, Indices((1024, 256), 1024)), gl.take_along_axis, lambda x, i: x.gather(1, i)),
    Case(
        "scatter_add",
        (MATRIX, Indices((256, 1024), 1024), (256, 1024)),
        gl.scatter_add,
        lambda x, i, y: x.scatter_add(0, i, y),
    ),
    _namesakes("embedding", Indices((32, 128), 8000), (8000, 256)),
    Case(
        "one_hot", (Indices((4096,), 256),), lambda i: gl.one_hot(i, 256), lambda i: functional.one_hot(i, 256).float()
    ),
    _namesakes("linear", (256, 512), (512, 512), (512,)),
    _namesakes("matmul", HEADS, (4, 8, 64, 128), label="batched"),
    _namesakes("conv1d", (8, 64, 512), (64, 64, 5), padding=2),
    _namesakes("conv2d", IMAGES, (128, 64, 1, 1), label="1x1"),
    _namesakes("conv2d", IMAGES, (64, 64, 3, 3), padding=1),
    _namesakes("conv2d", IMAGES, (128, 64, 3, 3), stride=2),
    _namesakes("conv2d", IMAGES, (64, 64, 3, 3), dilation=2),
    _namesakes("conv2d", IMAGES, (64, 16, 3, 3), groups=4),
    _namesakes("conv2d", IMAGES, (64, 1, 3, 3), groups=64),
    _namesakes("conv2d", (2, 3, 128, 128), (64, 3, 7, 7), label="stem", stride=2),
    _namesakes("conv_transpose2d", IMAGES, (64, 16, 4, 4), stride=2),
    _namesakes("max_pool2d", IMAGES, kernel_size=2),
    _namesakes("max_pool2d", IMAGES, kernel_size=3, stride=2, padding=1),
    _namesakes("avg_pool2d", IMAGES, kernel_size=2),
    _namesakes("adaptive_avg_pool2d", IMAGES, output_size=1),
    _namesakes("adaptive_avg_pool2d", IMAGES, output_size=5),
    _namesakes("interpolate", IMAGES, scale_factor=2, mode="nearest"),
    _namesakes("interpolate", IMAGES, scale_factor=2, mode="bilinear"),
    _namesakes("batch_norm", IMAGES, CHANNELS, CHANNELS, CHANNELS, CHANNELS),
    _namesakes("batch_norm", IMAGES, running_mean=None, running_var=None, training=True),
    _namesakes("layer_norm", MATRIX, normalized_shape=ROW),
    _namesakes("rms_norm", MATRIX, normalized_shape=ROW),
    _namesakes("group_norm", IMAGES, num_groups=8),
    _namesakes("local_response_norm", IMAGES, size=5),
    _namesakes("scaled_dot_product_attention", HEADS, HEADS, HEADS),
    _namesakes("scaled_dot_product_attention", HEADS, HEADS, HEADS, is_causal=True),
    _namesakes("cross_entropy", MATRIX, Indices(ROW, 1024)),
    _namesakes("cross_entropy", MATRIX, Indices(ROW, 1024), label_smoothing=0.1),
    _namesakes("binary_cross_entropy_with_logits", MATRIX, MATRIX),
    _namesakes("huber_loss", MATRIX, MATRIX),
    _namesakes("kl_div", MATRIX, MATRIX, reduction="batchmean"),
    _namesakes("normalize", MATRIX),
    _namesakes("cosine_similarity", MATRIX, MATRIX),
    _namesakes("grid_sample", IMAGES, (8, 28, 28, 2), align_corners=False),
    _namesakes("conv3d", VOLUMES, (32, 16, 3, 3, 3), padding=1),
    _namesakes("conv_transpose3d", VOLUMES, (16, 8, 2, 2, 2), stride=2),
    _namesakes("max_pool3d", VOLUMES, kernel_size=2),
    _namesakes("avg_pool3d", VOLUMES, kernel_size=2),
    _einsum("bqhd,bkhd->bhqk", (4, 128, 8, 64), (4, 128, 8, 64)),
    _einsum("bi,oij,bj->bo", (256, 64), (32, 64, 64), (256, 64)),
]

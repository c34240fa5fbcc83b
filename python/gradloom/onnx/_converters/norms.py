"""Normalizations and losses."""

from typing import Any, Literal

from ... import _ops as gl
from ..._frontend import Tensor
from .._program import Node
from .activations import log_softmax
from .reductions import scaled_norm
from .registry import Call, Fixed, Ints, Wide, axis_of, converts


def _batch_norm_problem(node: Node) -> str | None:
    return "BatchNormalization in training mode before opset 14" if node.opset < 14 and node.outputs[1:] else None


@converts("BatchNormalization", check=_batch_norm_problem)
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Fixed,
    variance: Fixed,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> tuple[Tensor, ...]:
    if not training_mode:
        return (gl.batch_norm(x, mean, variance, scale, bias, eps=epsilon),)
    axes, wide = [0, *range(2, x.ndim)], x.astype("float32")
    return (
        gl.batch_norm(x, None, None, scale, bias, training=True, eps=epsilon),
        (mean * momentum + wide.mean(axes) * (1 - momentum)).astype(mean.dtype),
        (variance * momentum + gl.var(wide, axes) * (1 - momentum)).astype(variance.dtype),
    )


@converts("Standardize")
def standardize(x: Tensor, *, axes: Ints, epsilon: float) -> Tensor:
    """Not an ONNX op: it replaces the nodes that older exporters write for a layer norm."""
    last = sorted({axis_of(x, axis) for axis in axes})
    order = [axis for axis in range(x.ndim) if axis not in last] + last
    moved = x.transpose(order)
    y = gl.layer_norm(moved, moved.shape[-len(last) :], eps=epsilon)
    return y.transpose([order.index(axis) for axis in range(x.ndim)])


@converts("LayerNormalization")
def layer_norm(
    call: Call, x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5
) -> tuple[Tensor, ...]:
    axes, wide = range(axis_of(x, axis), x.ndim), x.astype("float32")
    y = gl.layer_norm(wide, x.shape[axis:], eps=epsilon) * scale
    y = (y if bias is None else y + bias).astype(x.dtype)
    if call.wants(1) or call.wants(2):
        return y, wide.mean(axes, True), gl.rsqrt(gl.var(wide, axes, True) + epsilon)
    return (y,)


@converts("RMSNormalization")
def rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5) -> Tensor:
    return (gl.rms_norm(x, x.shape[axis_of(x, axis) :], eps=epsilon) * scale).astype(scale.dtype)


@converts("GroupNormalization", "InstanceNormalization")
def group_norm(x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int | None = None, epsilon: float = 1e-5) -> Any:
    if num_groups is None:
        num_groups = x.shape[1]
    elif scale.shape == (num_groups,):  # Before opset 21 there is one scale per group.
        scale, bias = (gl.repeat(vector, x.shape[1] // num_groups) for vector in (scale, bias))
    return gl.group_norm(x, num_groups, scale, bias, epsilon)


@converts("LpNormalization")
def lp_norm(x: Wide, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    length, unit = scaled_norm(x, [axis_of(x, axis)], p)
    return x / unit / gl.where(length == 0, 1, length)


@converts("MeanVarianceNormalization")
def mean_variance_norm(x: Wide, *, axes: Ints | None = None) -> Tensor:
    axes = axes or [0, 2, 3]
    shifted = x - gl.stop_gradient(x.mean(axes, True))  # Equal values then cancel, however their mean rounds.
    return (shifted - shifted.mean(axes, True)) / (gl.std(x, axes, True) + 1e-9)


@converts("LRN")
def local_response_norm(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    if size % 2:
        return gl.local_response_norm(x, size, alpha, beta, bias)
    # An even window reaches further after its channel, where PyTorch's reaches further before it.
    return gl.flip(gl.local_response_norm(gl.flip(x, 1), size, alpha, beta, bias), 1)


@converts("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def likelihood_loss(
    call: Call,
    x: Wide,
    target: Tensor,
    weight: Fixed | None = None,
    *,
    ignore_index: int | None = None,
    reduction: Literal["none", "sum", "mean"] = "mean",
) -> tuple[Tensor, Tensor]:
    logs = log_softmax(x, 1) if call.node.op == "SoftmaxCrossEntropyLoss" else x
    counts = gl.ones_like(target, "bool") if ignore_index is None else target != ignore_index
    labels = gl.where(counts, target, 0)
    weights = gl.where(counts, 1.0 if weight is None else gl.take(weight, labels).astype("float32"), 0.0)
    losses = gl.where(counts, -gl.take_along_axis(logs, gl.expand_dims(labels, 1), 1)[:, 0] * weights, 0)
    if reduction == "mean":
        return losses.mean() / weights.mean(), logs
    return losses.sum() if reduction == "sum" else losses, logs

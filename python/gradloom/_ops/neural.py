"""Products, activations, normalizations and losses, with the arguments of `torch.nn.functional`."""

from __future__ import annotations

from .. import _core
from .._arrays import IntOrInts
from .._frontend.objects import Tensor, TensorLike, beside, call, operands, optional, with_indices

TensorOrNone = TensorLike | None


def matmul(x1: TensorLike, x2: TensorLike) -> Tensor:
    return call(_core.matmul, *operands(x1, x2))


def linear(input: TensorLike, weight: TensorLike, bias: TensorOrNone = None) -> Tensor:
    x, matrix = operands(input, weight)
    return call(_core.linear, x, matrix, optional(x, bias))


def leaky_relu(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    return call(_core.leaky_relu, input, negative_slope)


def elu(input: Tensor, alpha: float = 1.0) -> Tensor:
    return call(_core.elu, input, alpha)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
    return call(_core.gelu, input, approximate == "tanh")


def silu(input: Tensor) -> Tensor:
    return call(_core.silu, input)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return call(_core.softplus, input, beta, threshold)


def softmax(input: Tensor, axis: int = -1) -> Tensor:
    return call(_core.softmax, input, axis)


def log_softmax(input: Tensor, axis: int = -1) -> Tensor:
    return call(_core.log_softmax, input, axis)


def dropout(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """Draws a new mask on every run of a graph."""
    dropped = call(_core.dropout, input, p)
    return dropped if training else input


def scaled_dot_product_attention(
    query: Tensor,
    key: TensorLike,
    value: TensorLike,
    attn_mask: TensorOrNone = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    window: int | None = None,
    key_start: TensorOrNone = None,
    key_end: TensorOrNone = None,
) -> Tensor:
    """A boolean mask is true where a query may attend; a float one is added to the scores.

    Each query sees only the keys from `key_start` up to `key_end`, and of those the last `window`. The bounds are
    integers that broadcast to (batch, 1, queries). Without a mask and dropout, the scores are never stored.
    """
    others = [*operands(query, key, value)[1:], optional(query, attn_mask)]
    bounds = [_core.NO_TENSOR if bound is None else with_indices(query, bound)[1] for bound in (key_start, key_end)]
    settings = dropout_p, is_causal, scale, enable_gqa
    return call(_core.scaled_dot_product_attention, query, *others, *settings, *bounds, window)


def rotary_embedding(input: Tensor, cos: TensorLike, sin: TensorLike, interleaved: bool = False) -> Tensor:
    """Turns pairs of the last axis by n angles: elements i and n + i, or 2i and 2i + 1 if `interleaved`."""
    return call(_core.rotary_embedding, input, beside(input, cos), beside(input, sin), interleaved)


def batch_norm(
    input: Tensor,
    running_mean: TensorOrNone,
    running_var: TensorOrNone,
    weight: TensorOrNone = None,
    bias: TensorOrNone = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    num_batches_tracked: Tensor | None = None,
) -> Tensor:
    """In training, each run of a graph also updates the running statistics, which come from `ctx.state`."""
    vectors = [optional(input, vector) for vector in (running_mean, running_var, weight, bias)]
    return call(_core.batch_norm, input, *vectors, training, momentum, eps, optional(input, num_batches_tracked))


def layer_norm(
    input: Tensor,
    normalized_shape: IntOrInts,
    weight: TensorOrNone = None,
    bias: TensorOrNone = None,
    eps: float = 1e-5,
) -> Tensor:
    return call(_core.layer_norm, input, normalized_shape, optional(input, weight), optional(input, bias), eps)


def rms_norm(
    input: Tensor, normalized_shape: IntOrInts, weight: TensorOrNone = None, eps: float | None = None
) -> Tensor:
    return call(_core.rms_norm, input, normalized_shape, optional(input, weight), eps)


def group_norm(
    input: Tensor, num_groups: int, weight: TensorOrNone = None, bias: TensorOrNone = None, eps: float = 1e-5
) -> Tensor:
    return call(_core.group_norm, input, num_groups, optional(input, weight), optional(input, bias), eps)


def local_response_norm(input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    return call(_core.local_response_norm, input, size, alpha, beta, k)


def cross_entropy(
    input: Tensor,
    target: TensorLike,
    weight: TensorOrNone = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The classes lie along axis 1 of the logits. The target holds class indices, or float probabilities."""
    labels = with_indices(input, target)[1]
    return call(_core.cross_entropy, input, labels, optional(input, weight), ignore_index, reduction, label_smoothing)


def linear_cross_entropy(
    x: Tensor,
    weight: TensorLike,
    labels: TensorLike,
    ignore_index: int = -100,
    reduction: str = "mean",
    *,
    bias: TensorOrNone = None,
) -> Tensor:
    """`cross_entropy` of `linear(x, weight, bias)` along its last axis, with a label for each row of `x`."""
    logits, target = with_indices(linear(x, weight, bias), labels)
    if target.shape != logits.shape[:-1]:
        raise ValueError(f"linear_cross_entropy: {logits._handle} needs a label for each row, not {target._handle}")
    rows = logits.reshape(target.size, logits.shape[-1])
    loss = cross_entropy(rows, target.reshape(target.size), ignore_index=ignore_index, reduction=reduction)
    return loss.reshape(target.shape) if reduction == "none" else loss


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: TensorLike,
    weight: TensorOrNone = None,
    *,
    reduction: str = "mean",
    pos_weight: TensorOrNone = None,
) -> Tensor:
    targets, weights, pos_weights = beside(input, target), optional(input, weight), optional(input, pos_weight)
    return call(_core.binary_cross_entropy_with_logits, input, targets, weights, reduction, pos_weights)


def mse_loss(input: Tensor, target: TensorLike, *, reduction: str = "mean") -> Tensor:
    return call(_core.mse_loss, input, beside(input, target), reduction)


def l1_loss(input: Tensor, target: TensorLike, *, reduction: str = "mean") -> Tensor:
    return call(_core.l1_loss, input, beside(input, target), reduction)

"""The ops that stay whole, because gradloom fuses them or has a faster gradient than their parts would give."""

from __future__ import annotations

from functools import partial
from typing import Any

from ... import _ops as ops
from ..._frontend import Tensor
from ...nn import GRU, LSTM
from .table import TABLE, Converter, Result, converts

_REDUCTIONS = ("none", "mean", "sum")


@converts("linear")
def _linear(out: Result, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    is_usual = weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1])
    return ops.linear(x, weight, bias) if is_usual else NotImplemented


@converts("matmul mm bmm mv dot")
def _matmul(out: Result, left: Tensor, right: Tensor) -> Any:
    return left @ right


@converts("addmm baddbmm")
def _add_product(out: Result, x: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    alpha, beta = (factor if "float" in out.dtype else int(factor) for factor in (alpha, beta))
    product = left @ right if alpha == 1 else left @ right * alpha
    return product if beta == 0 else product + (x if beta == 1 else x * beta)


def _same_arguments(function: Converter, out: Result, *arguments: Any, **options: Any) -> Any:
    return function(*arguments, **options)


def _pool(function: Converter, out: Result, x: Tensor, kernel: Any, stride: Any = (), *settings: Any) -> Any:
    return function(x, kernel, stride or None, *settings)


def _average_pool(function: Converter, out: Result, *arguments: Any) -> Any:
    if len(arguments) > 6 and arguments[6] is not None:
        raise ValueError("gradloom's pools have no divisor_override")
    return _pool(function, out, *arguments[:6])


def _adaptive_max_pool(rank: int, out: Result, x: Tensor, sizes: list[int]) -> Any:
    for axis, count in zip(range(-1, -rank - 1, -1), sizes[::-1], strict=True):
        x, size = ops.moveaxis(x, axis, -1), x.shape[axis]
        windows = [x[..., place * size // count : -(-(place + 1) * size // count)] for place in range(count)]
        x = ops.moveaxis(ops.concat([TABLE["max"](out, window, -1)[0] for window in windows], -1), -1, axis)
    return x


for _rank in (1, 2, 3):
    for _name in (f"conv{_rank}d", f"conv_transpose{_rank}d", f"adaptive_avg_pool{_rank}d"):
        TABLE[_name] = partial(_same_arguments, getattr(ops, _name))
    TABLE[f"max_pool{_rank}d"] = partial(_pool, getattr(ops, f"max_pool{_rank}d"))
    TABLE[f"avg_pool{_rank}d"] = partial(_average_pool, getattr(ops, f"avg_pool{_rank}d"))
    TABLE[f"adaptive_max_pool{_rank}d"] = partial(_adaptive_max_pool, _rank)
for _name in ("scaled_dot_product_attention", "rms_norm", "dropout"):
    TABLE[_name] = partial(_same_arguments, getattr(ops, _name))


@converts("upsample_nearest1d upsample_nearest2d upsample_nearest3d")
def _nearest(out: Result, x: Tensor, *settings: Any) -> Any:
    """At other ratios, gradloom's exact positions can pick another pixel than PyTorch's rounded ones."""
    scales = [scale for setting in settings[1:] for scale in (setting if isinstance(setting, list) else [setting])]
    is_whole = all(new % old == 0 for new, old in zip(out.shape[2:], x.shape[2:], strict=True))
    return ops.interpolate(x, out.shape[2:]) if is_whole and not any(s and s % 1 for s in scales) else NotImplemented


@converts("grid_sampler")
def _grid_sample(out: Result, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Any:
    modes, paddings = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
    return ops.grid_sample(x, grid, modes[mode], paddings[padding], align_corners)


@converts("batch_norm")
def _batch_norm(
    out: Result, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *settings: Any
) -> Any:
    return ops.batch_norm(x, mean, variance, weight, bias, training, *settings[:2])


@converts("layer_norm")
def _layer_norm(out: Result, *arguments: Any) -> Any:
    return ops.layer_norm(*arguments[:5])


@converts("group_norm")
def _group_norm(out: Result, *arguments: Any) -> Any:
    return ops.group_norm(*arguments[:5])


@converts("cross_entropy_loss")
def _cross_entropy(
    out: Result,
    x: Tensor,
    target: Tensor,
    weight: Any = None,
    reduction: int = 1,
    ignored: int = -100,
    smoothing: float = 0,
) -> Any:
    x, target = (x, target) if x.ndim > 1 else (x[None], target.reshape(1, target.shape[: target.size > 1]))
    how = _REDUCTIONS[reduction]
    return ops.cross_entropy(x, target, weight, ignore_index=ignored, reduction=how, label_smoothing=smoothing)


@converts("binary_cross_entropy_with_logits")
def _binary_cross_entropy(
    out: Result, x: Tensor, target: Tensor, weight: Any = None, pos_weight: Any = None, reduction: int = 1
) -> Any:
    how = _REDUCTIONS[reduction]
    return ops.binary_cross_entropy_with_logits(x, target, weight, reduction=how, pos_weight=pos_weight)


def _is_zeros(x: Tensor) -> bool:
    node = x._handle
    while node.op in ("broadcast", "reshape", "stop_gradient"):
        node = node.inputs[0]
    return node.op == "literal" and node.attrs["value"] == 0


def _recurrent(kind: type[LSTM | GRU], out: Result, x: Tensor, state: Any, weights: Any, *settings: Any) -> Any:
    state = state if isinstance(state, list | tuple) else [state]
    if isinstance(settings[0], list | tuple) or state[0].shape != state[-1].shape:  # Packed, or with projections.
        return NotImplemented
    bias, layers, dropout, training, bidirectional, batch_first = settings
    layer = kind._over(weights, layers, bias, batch_first, dropout, bidirectional).train(training)
    outputs, final = layer._unroll(x, () if all(map(_is_zeros, state)) else state)
    return outputs, *final


TABLE.update(lstm=partial(_recurrent, LSTM), gru=partial(_recurrent, GRU))

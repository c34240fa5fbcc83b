"""Arithmetic, comparisons, activations, and tensors from nothing."""

from __future__ import annotations

from functools import partial
from typing import Any

from ... import _ops as ops
from ..._frontend import Tensor
from ..._ops._hyperbolic import HYPERBOLIC
from .table import TABLE, Converter, Result, converts

_SAME_NAMES = """abs sign floor ceil round trunc exp expm1 log log1p sqrt rsqrt sin cos tan asin acos atan tanh erf
    reciprocal sigmoid relu silu leaky_relu softplus remainder floor_divide pow atan2 maximum minimum isnan isinf
    logical_not logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor where"""
_RENAMED = {
    **{"neg": "negative", "sgn": "sign", "eq": "equal", "ne": "not_equal"},
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
}


def _plain(function: Converter, out: Result, *operands: Any, **options: Any) -> Any:
    if options or not any(isinstance(operand, Tensor) for operand in operands):
        return NotImplemented
    return function(*operands)


TABLE.update({name: partial(_plain, getattr(ops, name)) for name in _SAME_NAMES.split()})
TABLE.update({name: partial(_plain, getattr(ops, ours)) for name, ours in _RENAMED.items()})


def _in_float32(function: Converter, out: Result, x: Tensor) -> Any:
    return function(x.astype("float32"))


TABLE.update({name: partial(_in_float32, function) for name, function in HYPERBOLIC.items()})


def _number(out: Result, x: Any) -> Tensor:
    """As a tensor that takes arithmetic."""
    if not isinstance(x, Tensor):
        return out.context.full((), x)
    return x.astype("int32") if x.dtype == bool else x


def _scaled(out: Result, x: Any, factor: float) -> Any:
    x = _number(out, x) if isinstance(x, Tensor) else x
    return x if factor == 1 else x * factor


@converts("add")
def _add(out: Result, x: Any, other: Any, alpha: float = 1) -> Any:
    return _number(out, x) + _scaled(out, other, alpha)


@converts("sub")
def _subtract(out: Result, x: Any, other: Any, alpha: float = 1) -> Any:
    return _number(out, x) - _scaled(out, other, alpha)


@converts("mul")
def _multiply(out: Result, x: Any, other: Any) -> Any:
    return _number(out, x) * other


@converts("div")
def _divide(out: Result, x: Any, other: Any, rounding_mode: str | None = None) -> Any:
    x = _number(out, x)
    if rounding_mode is None:
        return x / other
    if rounding_mode == "floor":
        return x // other
    if "float" in out.dtype:
        return ops.trunc(x / other)
    return ops.where((x < 0) ^ (other < 0), -(abs(x) // abs(other)), abs(x) // abs(other))


@converts("fmod")
def _fmod(out: Result, x: Any, other: Any) -> Any:
    size = abs(x := _number(out, x)) % abs(other)
    return ops.where(x < 0, -size, size)


@converts("bitwise_not")
def _invert(out: Result, x: Tensor) -> Any:
    return ~x


@converts("clamp")
def _clamp(out: Result, x: Tensor, min: Any = None, max: Any = None) -> Any:
    return ops.clip(x.astype(out.dtype), min, max)


@converts("hardtanh")
def _hardtanh(out: Result, x: Tensor, low: float = -1, high: float = 1) -> Any:
    """Unlike `clamp`, it passes no gradient at the bounds."""
    return ops.where(x <= low, low, ops.where(x >= high, high, x))


@converts("gelu")
def _gelu(out: Result, x: Tensor, approximate: str = "none") -> Any:
    return ops.gelu(x, approximate)


@converts("elu")
def _elu(out: Result, x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    return ops.elu(x, alpha) * scale if input_scale == 1 else NotImplemented


@converts("log_sigmoid")
def _log_sigmoid(out: Result, x: Tensor) -> Any:
    """The decomposition has the wrong gradient at zero."""
    return -ops.softplus(-x)


@converts("clone _to_copy lift_fresh_copy convert_element_type")
def _same(out: Result, x: Tensor, *settings: Any, **options: Any) -> Any:
    return x


@converts("copy fill")
def _copy(out: Result, x: Tensor, source: Any, non_blocking: bool = False) -> Any:
    return ops.broadcast_to(source, out.shape) if isinstance(source, Tensor) else out.full(source)


@converts("zeros zeros_like new_zeros empty empty_like new_empty empty_strided empty_permuted new_empty_strided")
def _zeros(out: Result, *sizes: Any, **options: Any) -> Any:
    return out.full(0)


@converts("ones ones_like new_ones")
def _ones(out: Result, *sizes: Any, **options: Any) -> Any:
    return out.full(1)


@converts("full full_like new_full scalar_tensor")
def _full(out: Result, *sizes_and_value: Any, **options: Any) -> Any:
    return out.full(sizes_and_value[-1])


@converts("arange")
def _arange(out: Result, *bounds: float, **options: Any) -> Any:
    values = out.context.arange(*bounds)  # type: ignore[arg-type]
    if values.dtype.kind == "f" and "float" not in out.dtype and any(bound % 1 for bound in bounds):
        raise TypeError("a range of integers needs whole bounds")
    return values


def _draws_by_default(generator: Any) -> None:
    if generator is not None:
        raise ValueError("gradloom cannot draw from a torch.Generator")


@converts("rand rand_like")
def _rand(out: Result, size: Any, generator: Any = None, **options: Any) -> Any:
    _draws_by_default(generator)
    return out.context.random(out.shape)


@converts("randn randn_like")
def _randn(out: Result, size: Any, generator: Any = None, **options: Any) -> Any:
    _draws_by_default(generator)
    return out.context.normal(out.shape)


@converts("uniform")
def _uniform(out: Result, x: Tensor, low: float = 0, high: float = 1, generator: Any = None) -> Any:
    return _rand(out, x, generator) * (high - low) + low


@converts("normal_functional")
def _normal(out: Result, x: Tensor, mean: float = 0, std: float = 1, generator: Any = None) -> Any:
    return _randn(out, x, generator) * std + mean


@converts("bernoulli")
def _bernoulli(out: Result, x: Tensor, p: Any = None, generator: Any = None) -> Any:
    return ops.stop_gradient((_rand(out, x, generator) < (x if p is None else p)).astype(out.dtype))

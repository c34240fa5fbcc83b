"""Activations, softmax and dropout."""

import math
from typing import Any, Literal

from ... import _ops as gl
from ..._frontend import Tensor
from .._values import UnsupportedError
from .registry import Call, Wide, axis_of, converts


@converts("Relu", "Sigmoid", "Softplus", "Erf")
def same_name(call: Call, x: Wide) -> Any:
    return getattr(gl, call.node.op.lower())(x)


@converts("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return gl.leaky_relu(x, alpha)


@converts("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return gl.where(x > 0, x, x * slope)


@converts("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return gl.where(x > alpha, x, 0)


@converts("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return gl.elu(x, alpha)


@converts("Selu")
def selu(x: Wide, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Tensor:
    return gl.elu(x, alpha) * gamma


@converts("Celu")
def celu(x: Wide, *, alpha: float = 1.0) -> Tensor:
    return gl.where(x > 0, x, gl.expm1(gl.clip(x, None, 0) / alpha) * alpha)


@converts("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return gl.gelu(x, approximate)


@converts("Swish")
def swish(x: Wide, *, alpha: float = 1.0) -> Tensor:
    return _gated(x, gl.sigmoid(x * alpha))


@converts("Softsign")
def softsign(x: Wide) -> Tensor:
    return gl.where(gl.isinf(x), gl.sign(x), x / (1 + abs(x)))


@converts("Mish")
def mish(x: Wide) -> Tensor:
    return _gated(x, gl.tanh(gl.softplus(x)))


def _gated(x: Tensor, gate: Tensor) -> Tensor:
    """A closed gate also stops an infinity."""
    return gl.where(gate == 0, 0, x * gate)


@converts("HardSigmoid")
def hard_sigmoid(x: Wide, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return gl.clip(x * alpha + beta, 0, 1)


@converts("HardSwish")
def hard_swish(x: Wide) -> Tensor:
    return _gated(x, hard_sigmoid(x, alpha=1 / 6))


@converts("Shrink")
def shrink(x: Wide, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return gl.where(x < -lambd, x + bias, gl.where(x > lambd, x - bias, 0))


def log_softmax(x: Tensor, axis: int) -> Tensor:
    """The logarithm of a sum near 1 rounds to 0, so a nearly certain class is worked out from the others."""
    logs = gl.log_softmax(x, axis)
    is_certain = logs > -0.01
    others = gl.where(is_certain, 0, gl.exp(logs)).sum(axis, True)
    return gl.where(is_certain, gl.log1p(-gl.clip(others, None, 0.5)), logs)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return gl.moveaxis(gl.one_hot(gl.argmax(x, axis), x.shape[axis], x.dtype), -1, axis)


@converts("Softmax", "LogSoftmax", "Hardmax")
def softmax(call: Call, x: Wide, *, axis: int | None = None) -> Tensor:
    function = gl.softmax if call.node.op == "Softmax" else log_softmax if call.node.op == "LogSoftmax" else _hardmax
    if call.node.opset >= 13:
        return function(x, -1 if axis is None else axis)
    first = axis_of(x, 1 if axis is None else axis)  # Before opset 13 it spans all axes from this one on.
    return function(x.reshape(x.shape[:first], math.prod(x.shape[first:])), -1).reshape(x.shape)


@converts("Dropout")
def dropout(
    call: Call, x: Tensor, ratio: float | None = None, training_mode: int = 0, *, seed: int | None = None
) -> tuple[Tensor, Tensor]:
    ratio = 0.5 if ratio is None else ratio
    if not training_mode or ratio == 0:
        return x, call.context.ones(x.shape, "bool")
    if seed is not None:
        raise UnsupportedError("attribute seed is not supported: random numbers come from the context's seed")
    kept = call.context.random(x.shape) >= ratio
    return gl.where(kept, x * (1 / (1 - ratio)), 0), kept

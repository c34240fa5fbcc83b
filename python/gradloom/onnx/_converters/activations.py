"""Activations, softmax and dropout."""

import math
from typing import Literal

import gradloom as gl

from ..._frontend import Tensor
from .._values import UnsupportedError
from .registry import Call, axis_of, converts


@converts("Relu")
def relu(x: Tensor) -> Tensor:
    return gl.relu(x)


@converts("Sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return gl.sigmoid(x)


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
def selu(x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Tensor:
    return (gl.elu(x.astype("float32"), alpha) * gamma).astype(x.dtype)


@converts("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    wide = x.astype("float32")
    return gl.where(x > 0, wide, gl.expm1(gl.clip(wide, None, 0) / alpha) * alpha).astype(x.dtype)


@converts("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return gl.gelu(x, approximate)


@converts("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * gl.sigmoid(x * alpha)


@converts("Softplus")
def softplus(x: Tensor) -> Tensor:
    return gl.softplus(x)


@converts("Softsign")
def softsign(x: Tensor) -> Tensor:
    return x / (1 + abs(x))


@converts("Mish")
def mish(x: Tensor) -> Tensor:
    return x * gl.tanh(gl.softplus(x))


@converts("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return gl.clip(x * alpha + beta, 0, 1)


@converts("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@converts("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return gl.where(x < -lambd, x + bias, gl.where(x > lambd, x - bias, 0)).astype(x.dtype)


def log_softmax(x: Tensor, axis: int) -> Tensor:
    """The logarithm of a sum near 1 rounds to 0, so a nearly certain class is worked out from the others."""
    logs = gl.log_softmax(x.astype("float32"), axis)
    is_certain = logs > -0.01
    others = gl.where(is_certain, 0, gl.exp(logs)).sum(axis, True)
    return gl.where(is_certain, gl.log1p(-gl.clip(others, None, 0.5)), logs).astype(x.dtype)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return gl.moveaxis(gl.one_hot(gl.argmax(x, axis), x.shape[axis], x.dtype), -1, axis)


@converts("Softmax", "LogSoftmax", "Hardmax")
def softmax(call: Call, x: Tensor, *, axis: int | None = None) -> Tensor:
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

"""Activations, softmax and dropout."""

import math
from typing import Any, Literal

from ... import _ops as gl
from ..._frontend import Tensor
from .._values import UnsupportedError
from .registry import Call, Wide, axis_of, converts, formulas

formulas(
    Tensor,
    Elu=lambda x, *, alpha=1.0: gl.elu(x, alpha),
    LeakyRelu=lambda x, *, alpha=0.01: gl.leaky_relu(x, alpha),
    PRelu=lambda x, slope: gl.where(x > 0, x, x * slope),
    ThresholdedRelu=lambda x, *, alpha=1.0: gl.where(x > alpha, x, 0),
)
formulas(
    Wide,
    Celu=lambda x, *, alpha=1.0: gl.where(x > 0, x, gl.expm1(gl.clip(x, None, 0) / alpha) * alpha),
    Erf=lambda x: gl.erf(x),
    HardSigmoid=lambda x, *, alpha=0.2, beta=0.5: gl.clip(x * alpha + beta, 0, 1),
    HardSwish=lambda x: _gated(x, gl.clip(x * (1 / 6) + 0.5, 0, 1)),
    Mish=lambda x: _gated(x, gl.tanh(gl.softplus(x))),
    Relu=lambda x: gl.relu(x),
    Selu=lambda x, *, alpha=1.6732632423543772, gamma=1.0507009873554805: gl.elu(x, alpha) * gamma,
    Shrink=lambda x, *, bias=0.0, lambd=0.5: gl.where(x < -lambd, x + bias, gl.where(x > lambd, x - bias, 0)),
    Sigmoid=lambda x: gl.sigmoid(x),
    Softplus=lambda x: gl.softplus(x),
    Softsign=lambda x: gl.where(gl.isinf(x), gl.sign(x), x / (1 + abs(x))),
    Swish=lambda x, *, alpha=1.0: _gated(x, gl.sigmoid(x * alpha)),
)


def _gated(x: Tensor, gate: Tensor) -> Tensor:
    """A closed gate also stops an infinity."""
    return gl.where(gate == 0, 0, x * gate)


@converts("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return gl.gelu(x, approximate)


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
def dropout(x: Tensor, ratio: float | None = None, training_mode: int = 0, *, seed: int | None = None) -> Any:
    ratio = 0.5 if ratio is None else ratio
    if not training_mode or ratio == 0:
        return x, x.context.ones(x.shape, "bool")
    if seed is not None:
        raise UnsupportedError("attribute seed is not supported: random numbers come from the context's seed")
    kept = x.context.random(x.shape) >= ratio
    return gl.where(kept, x * (1 / (1 - ratio)), 0), kept

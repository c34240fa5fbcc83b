"""Layers that own no tensors. Each holds the settings of one op."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._arrays import IntOrInts
from .._frontend import Context, Tensor
from .._ops import neural, shapes, windows
from .._ops.elementwise import clip, relu, sigmoid, tanh
from .._ops.windows import Padding
from ._module import Module


class _OptionalContext(type):
    """Lets every layer be written with the context first, although these have no use for it."""

    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        if arguments and isinstance(arguments[0], Context):
            arguments = arguments[1:]
        return super().__call__(*arguments, **options)


class _Stateless(Module, metaclass=_OptionalContext):
    pass


class Identity(_Stateless):
    def forward(self, input: Tensor) -> Tensor:
        return input


class ReLU(_Stateless):
    def forward(self, input: Tensor) -> Tensor:
        return relu(input)


class ReLU6(_Stateless):
    def forward(self, input: Tensor) -> Tensor:
        return clip(input, 0, 6)


class Sigmoid(_Stateless):
    def forward(self, input: Tensor) -> Tensor:
        return sigmoid(input)


class Tanh(_Stateless):
    def forward(self, input: Tensor) -> Tensor:
        return tanh(input)


class SiLU(_Stateless):
    def forward(self, input: Tensor) -> Tensor:
        return neural.silu(input)


@dataclass(eq=False)
class LeakyReLU(_Stateless):
    negative_slope: float = 0.01

    def forward(self, input: Tensor) -> Tensor:
        return neural.leaky_relu(input, self.negative_slope)


@dataclass(eq=False)
class ELU(_Stateless):
    alpha: float = 1.0

    def forward(self, input: Tensor) -> Tensor:
        return neural.elu(input, self.alpha)


@dataclass(eq=False)
class GELU(_Stateless):
    approximate: str = "none"

    def forward(self, input: Tensor) -> Tensor:
        return neural.gelu(input, self.approximate)


@dataclass(eq=False)
class Softplus(_Stateless):
    beta: float = 1.0
    threshold: float = 20.0

    def forward(self, input: Tensor) -> Tensor:
        return neural.softplus(input, self.beta, self.threshold)


@dataclass(eq=False)
class Softmax(_Stateless):
    axis: int = -1

    def forward(self, input: Tensor) -> Tensor:
        return neural.softmax(input, self.axis)


@dataclass(eq=False)
class LogSoftmax(_Stateless):
    axis: int = -1

    def forward(self, input: Tensor) -> Tensor:
        return neural.log_softmax(input, self.axis)


@dataclass(eq=False)
class Dropout(_Stateless):
    p: float = 0.5

    def forward(self, input: Tensor) -> Tensor:
        return neural.dropout(input, self.p, self.training)


@dataclass(eq=False)
class Flatten(_Stateless):
    start_axis: int = 1
    end_axis: int = -1

    def forward(self, input: Tensor) -> Tensor:
        return shapes.flatten(input, self.start_axis, self.end_axis)


@dataclass(eq=False)
class LocalResponseNorm(_Stateless):
    size: int
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 1.0

    def forward(self, input: Tensor) -> Tensor:
        return neural.local_response_norm(input, self.size, self.alpha, self.beta, self.k)


class _Pool(_Stateless):
    _op: staticmethod[..., Tensor]


@dataclass(eq=False)
class _MaxPool(_Pool):
    kernel_size: IntOrInts
    stride: IntOrInts | None = None
    padding: Padding = 0
    dilation: IntOrInts = 1
    ceil_mode: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return self._op(input, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)


@dataclass(eq=False)
class _AvgPool(_Pool):
    kernel_size: IntOrInts
    stride: IntOrInts | None = None
    padding: Padding = 0
    ceil_mode: bool = False
    count_include_pad: bool = True

    def forward(self, input: Tensor) -> Tensor:
        return self._op(input, self.kernel_size, self.stride, self.padding, self.ceil_mode, self.count_include_pad)


@dataclass(eq=False)
class _AdaptiveAvgPool(_Pool):
    output_size: IntOrInts

    def forward(self, input: Tensor) -> Tensor:
        return self._op(input, self.output_size)


class MaxPool1d(_MaxPool):
    _op = staticmethod(windows.max_pool1d)


class MaxPool2d(_MaxPool):
    _op = staticmethod(windows.max_pool2d)


class AvgPool1d(_AvgPool):
    _op = staticmethod(windows.avg_pool1d)


class AvgPool2d(_AvgPool):
    _op = staticmethod(windows.avg_pool2d)


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    _op = staticmethod(windows.adaptive_avg_pool1d)


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    _op = staticmethod(windows.adaptive_avg_pool2d)


@dataclass(eq=False)
class Upsample(_Stateless):
    size: IntOrInts | None = None
    scale_factor: float | Sequence[float] | None = None
    mode: str = "nearest"
    align_corners: bool | None = None

    def forward(self, input: Tensor) -> Tensor:
        return windows.interpolate(input, self.size, self.scale_factor, self.mode, self.align_corners)

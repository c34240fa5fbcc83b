"""Layers that own no tensors. Each holds the settings of one op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass
from functools import partial
from typing import Any, dataclass_transform

from .. import _ops as ops
from .._arrays import IntOrInts
from .._frontend import Context, Tensor
from .._ops.windows import Padding
from ._module import Module


class _OptionalContext(type):
    """Lets every layer be written with the context first, although these have no use for it."""

    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        if arguments and isinstance(arguments[0], Context):
            arguments = arguments[1:]
        return super().__call__(*arguments, **options)


@dataclass_transform(eq_default=False)
class _Stateless(Module, metaclass=_OptionalContext):
    """Those below with fields are dataclasses. One that names an `op` passes it the input and then its fields."""

    def __init_subclass__(cls, op: Callable[..., Tensor] | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__ == __name__ and (cls.__annotations__ or is_dataclass(cls)):
            dataclass(eq=False)(cls)
        if op is not None:
            fields = list(getattr(cls, "__dataclass_fields__", ()))
            cls.forward = lambda self, input: op(input, *(getattr(self, field) for field in fields))


class Identity(_Stateless, op=lambda input: input): ...


class ReLU(_Stateless, op=ops.relu): ...


class ReLU6(_Stateless, op=partial(ops.clip, min=0, max=6)): ...


class Sigmoid(_Stateless, op=ops.sigmoid): ...


class Tanh(_Stateless, op=ops.tanh): ...


class SiLU(_Stateless, op=ops.silu): ...


class LeakyReLU(_Stateless, op=ops.leaky_relu):
    negative_slope: float = 0.01


class ELU(_Stateless, op=ops.elu):
    alpha: float = 1.0


class GELU(_Stateless, op=ops.gelu):
    approximate: str = "none"


class Softplus(_Stateless, op=ops.softplus):
    beta: float = 1.0
    threshold: float = 20.0


class Softmax(_Stateless, op=ops.softmax):
    axis: int = -1


class LogSoftmax(_Stateless, op=ops.log_softmax):
    axis: int = -1


class Dropout(_Stateless):
    p: float = 0.5

    def forward(self, input: Tensor) -> Tensor:
        return ops.dropout(input, self.p, self.training)


class Flatten(_Stateless, op=ops.flatten):
    start_axis: int = 1
    end_axis: int = -1


class LocalResponseNorm(_Stateless, op=ops.local_response_norm):
    size: int
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 1.0


class _Pool(_Stateless):
    kernel_size: IntOrInts
    stride: IntOrInts | None = None
    padding: Padding = 0


class _MaxPool(_Pool):
    dilation: IntOrInts = 1
    ceil_mode: bool = False


class _AvgPool(_Pool):
    ceil_mode: bool = False
    count_include_pad: bool = True


class MaxPool1d(_MaxPool, op=ops.max_pool1d): ...


class MaxPool2d(_MaxPool, op=ops.max_pool2d): ...


class MaxPool3d(_MaxPool, op=ops.max_pool3d): ...


class AvgPool1d(_AvgPool, op=ops.avg_pool1d): ...


class AvgPool2d(_AvgPool, op=ops.avg_pool2d): ...


class AvgPool3d(_AvgPool, op=ops.avg_pool3d): ...


class AdaptiveAvgPool1d(_Stateless, op=ops.adaptive_avg_pool1d):
    output_size: IntOrInts


class AdaptiveAvgPool2d(_Stateless, op=ops.adaptive_avg_pool2d):
    output_size: IntOrInts


class AdaptiveAvgPool3d(_Stateless, op=ops.adaptive_avg_pool3d):
    output_size: IntOrInts


class Upsample(_Stateless, op=ops.interpolate):
    size: IntOrInts | None = None
    scale_factor: float | Sequence[float] | None = None
    mode: str = "nearest"
    align_corners: bool | None = None

"""Layers that are linear in their weight."""

from __future__ import annotations

import math

from .. import init
from .._arrays import IntOrInts, ints
from .._frontend import Context, Tensor, TensorLike
from .._ops import neural, shapes, volumes, windows
from .._ops.windows import Padding
from ._module import OwningModule, frozen_leaf
from ._parameters import uniform, zeros


class Linear(OwningModule):
    def __init__(self, ctx: Context, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.weight = uniform(ctx, (out_features, in_features), in_features)
        self.bias = uniform(ctx, out_features, in_features) if bias else None

    def forward(self, input: TensorLike) -> Tensor:
        return self._adapted("", neural.linear(input, self.weight, self.bias), input)

    @property
    def lora_A(self) -> Linear:
        """Once `gl.nn.lora` has adapted the layer."""
        return self._factor("lora_A")

    @property
    def lora_B(self) -> Linear:
        return self._factor("lora_B")

    def _factor(self, name: str) -> Linear:
        if not self._adapters:
            raise AttributeError(f"this layer has no {name}, as gl.nn.lora has not adapted it")
        factor: Linear = getattr(self._adapters[""], name)
        return factor

    def _linear_weights(self) -> dict[str, Tensor]:
        return {"": self.weight}

    def _merge_adapters(self) -> None:
        self.weight = frozen_leaf(self._merged_weights()[""], self.weight)


class Embedding(OwningModule):
    """The row `padding_idx` starts as zeros and gets no gradient."""

    def __init__(self, ctx: Context, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None) -> None:
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.weight = init.normal(zeros(ctx, (num_embeddings, embedding_dim)))
        if padding_idx is not None:
            if not -num_embeddings <= padding_idx < num_embeddings:
                raise ValueError(f"Embedding: padding_idx {padding_idx} is outside the {num_embeddings} rows")
            padding_idx %= num_embeddings
            self.weight.set([0.0] * embedding_dim, offset=padding_idx * embedding_dim)
        self.padding_idx = padding_idx

    def forward(self, input: TensorLike) -> Tensor:
        return shapes.embedding(input, self.weight, self.padding_idx)


class _Convolution(OwningModule):
    _rank: int
    _is_transposed = False

    def __init__(
        self,
        ctx: Context,
        in_channels: int,
        out_channels: int,
        kernel_size: IntOrInts,
        stride: IntOrInts = 1,
        padding: Padding = 0,
        dilation: IntOrInts = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        layer, kernel = type(self).__name__, tuple(ints(kernel_size))
        kernel *= self._rank if len(kernel) == 1 else 1
        if len(kernel) != self._rank or min(kernel) < 1:
            raise ValueError(f"{layer}: kernel_size must be one positive size, or one per axis, not {kernel_size}")
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(f"{layer}: {in_channels} and {out_channels} channels do not divide into {groups} groups")
        self.in_channels, self.out_channels, self.kernel_size = in_channels, out_channels, kernel
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        rows, columns = (in_channels, out_channels) if self._is_transposed else (out_channels, in_channels)
        fan_in = columns // groups * math.prod(kernel)
        self.weight = uniform(ctx, (rows, columns // groups, *kernel), fan_in)
        self.bias = uniform(ctx, out_channels, fan_in) if bias else None

    def forward(self, input: TensorLike) -> Tensor:
        convolve = (windows.conv1d, windows.conv2d, volumes.conv3d)[self._rank - 1]
        return convolve(input, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


class _TransposedConvolution(_Convolution):
    _is_transposed = True

    def __init__(
        self,
        ctx: Context,
        in_channels: int,
        out_channels: int,
        kernel_size: IntOrInts,
        stride: IntOrInts = 1,
        padding: Padding = 0,
        output_padding: IntOrInts = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: IntOrInts = 1,
    ) -> None:
        super().__init__(ctx, in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias)
        self.output_padding = output_padding

    def forward(self, input: TensorLike) -> Tensor:
        convolve = (windows.conv_transpose1d, windows.conv_transpose2d, volumes.conv_transpose3d)[self._rank - 1]
        return convolve(
            input, self.weight, self.bias, self.stride, self.padding, self.output_padding, self.groups, self.dilation
        )


class Conv1d(_Convolution):
    _rank = 1


class Conv2d(_Convolution):
    _rank = 2


class Conv3d(_Convolution):
    _rank = 3


class ConvTranspose1d(_TransposedConvolution):
    _rank = 1


class ConvTranspose2d(_TransposedConvolution):
    _rank = 2


class ConvTranspose3d(_TransposedConvolution):
    _rank = 3

"""Normalization layers."""

from __future__ import annotations

from .._arrays import IntOrInts, ints
from .._frontend import Context, Tensor, handle_of
from .._ops import neural
from ._module import OwningModule
from ._parameters import ones, zeros


class _BatchNorm(OwningModule):
    _ranks: tuple[int, ...]

    def __init__(
        self,
        ctx: Context,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.weight = ones(ctx, num_features) if affine else None
        self.bias = zeros(ctx, num_features) if affine else None
        self.running_mean = zeros(ctx, num_features, "state") if track_running_stats else None
        self.running_var = ones(ctx, num_features, "state") if track_running_stats else None
        self.num_batches_tracked = zeros(ctx, (), "state", "int64") if track_running_stats else None

    def forward(self, input: Tensor) -> Tensor:
        if len(handle_of(input).shape) not in self._ranks:
            ranks = " or ".join(map(str, self._ranks))
            raise ValueError(f"{type(self).__name__}: expected {ranks} axes, not {input._handle}")
        return neural.batch_norm(
            input,
            self.running_mean,
            self.running_var,
            self.weight,
            self.bias,
            self.training or self.running_mean is None,
            self.momentum,
            self.eps,
            num_batches_tracked=self.num_batches_tracked if self.training else None,
        )


class BatchNorm1d(_BatchNorm):
    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    _ranks = (5,)


class LayerNorm(OwningModule):
    def __init__(
        self,
        ctx: Context,
        normalized_shape: IntOrInts,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        self.normalized_shape, self.eps = tuple(ints(normalized_shape)), eps
        self.weight = ones(ctx, self.normalized_shape) if elementwise_affine else None
        self.bias = zeros(ctx, self.normalized_shape) if elementwise_affine and bias else None

    def forward(self, input: Tensor) -> Tensor:
        return neural.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(OwningModule):
    def __init__(
        self, ctx: Context, normalized_shape: IntOrInts, eps: float | None = None, elementwise_affine: bool = True
    ) -> None:
        self.normalized_shape, self.eps = tuple(ints(normalized_shape)), eps
        self.weight = ones(ctx, self.normalized_shape) if elementwise_affine else None

    def forward(self, input: Tensor) -> Tensor:
        return neural.rms_norm(input, self.normalized_shape, self.weight, self.eps)


class GroupNorm(OwningModule):
    def __init__(
        self, ctx: Context, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(f"GroupNorm: {num_channels} channels do not divide into {num_groups} groups")
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self.weight = ones(ctx, num_channels) if affine else None
        self.bias = zeros(ctx, num_channels) if affine else None

    def forward(self, input: Tensor) -> Tensor:
        return neural.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

"""The built-in optimizers. They are written as a user's would be, but the core has the rules of SGD and AdamW."""

from __future__ import annotations

import math

from .. import _core, _ops as ops
from .._frontend import Tensor
from ._optimizer import Optimizer, Setting
from ._step import Step


def _with_decay(grad: Tensor, weight: Tensor, step: Step) -> Tensor:
    return weight * step.setting("weight_decay") + grad if step.uses("weight_decay") else grad


def _decayed(weight: Tensor, step: Step) -> Tensor:
    return weight * (1 - step.setting("lr") * step.setting("weight_decay")) if step.uses("weight_decay") else weight


class SGD(Optimizer):
    """`l1_decay` adds its multiple of sign(w) to the gradient, as `weight_decay` does of w."""

    momentum = Setting()
    l1_decay = Setting()

    def __init__(
        self, lr: float, momentum: float = 0, weight_decay: float = 0, l1_decay: float = 0, *, max_grad_norm: float = 0
    ) -> None:
        super().__init__(
            False, lr=lr, momentum=momentum, weight_decay=weight_decay, l1_decay=l1_decay, max_grad_norm=max_grad_norm
        )


class AdamW(Optimizer):
    """The decay shrinks the weights, and does not pass through the moments."""

    betas = Setting()
    eps = Setting()

    def __init__(
        self,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        max_grad_norm: float = 0,
    ) -> None:
        super().__init__(True, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, max_grad_norm=max_grad_norm)


class Adam(Optimizer):
    """The decay is added to the gradient."""

    betas = Setting()
    eps = Setting()

    def __init__(
        self,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        max_grad_norm: float = 0,
    ) -> None:
        super().__init__(
            lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, max_grad_norm=max_grad_norm
        )

    def update(self, weight: Tensor, grad: Tensor, step: Step) -> Tensor:
        grad = _with_decay(grad, weight, step)
        mean, square = step.average("exp_avg", grad, "beta1"), step.average("exp_avg_sq", grad * grad, "beta2")
        if step.fixed("amsgrad"):
            square = step.store("max_exp_avg_sq", ops.maximum(step.state("max_exp_avg_sq"), square))
        spread = ops.sqrt(square) * ops.rsqrt(step.bias_correction("beta2")) + step.setting("eps")
        return weight - mean / spread * (step.setting("lr") / step.bias_correction("beta1"))


class RMSprop(Optimizer):
    alpha = Setting()
    eps = Setting()
    momentum = Setting()

    def __init__(
        self,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        max_grad_norm: float = 0,
    ) -> None:
        own = {"alpha": alpha, "eps": eps, "momentum": momentum, "centered": centered}
        super().__init__(None, lr=lr, weight_decay=weight_decay, max_grad_norm=max_grad_norm, **own)

    def update(self, weight: Tensor, grad: Tensor, step: Step) -> Tensor:
        grad = _with_decay(grad, weight, step)
        variance = step.average("square_avg", grad * grad, "alpha")
        if step.fixed("centered"):  # Rounding can take the difference below zero.
            variance = ops.relu(variance - ops.square(step.average("grad_avg", grad, "alpha")))
        change = grad / (ops.sqrt(variance) + step.setting("eps"))
        if step.uses("momentum"):
            change = step.store("momentum_buffer", step.state("momentum_buffer") * step.setting("momentum") + change)
        return weight - change * step.setting("lr")


class Adagrad(Optimizer):
    lr_decay = Setting()
    initial_accumulator_value = Setting()
    eps = Setting()

    def __init__(
        self,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        max_grad_norm: float = 0,
    ) -> None:
        own = {"lr_decay": lr_decay, "initial_accumulator_value": initial_accumulator_value, "eps": eps}
        super().__init__(None, lr=lr, weight_decay=weight_decay, max_grad_norm=max_grad_norm, **own)

    def update(self, weight: Tensor, grad: Tensor, step: Step) -> Tensor:
        grad = _with_decay(grad, weight, step)
        start = ops.where(step.count == 1, step.setting("initial_accumulator_value"), 0)
        total = step.store("sum", grad * grad + (step.state("sum") + start))
        rate = step.setting("lr") / (1 + (step.count - 1) * step.setting("lr_decay"))
        return weight - grad / (ops.sqrt(total) + step.setting("eps")) * rate


class Lion(Optimizer):
    """Moves each weight by the rate, against the sign of its momentum. The decay is as AdamW's."""

    betas = Setting()

    def __init__(
        self,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        max_grad_norm: float = 0,
    ) -> None:
        super().__init__(lr=lr, betas=betas, weight_decay=weight_decay, max_grad_norm=max_grad_norm)

    def update(self, weight: Tensor, grad: Tensor, step: Step) -> Tensor:
        direction = ops.sign(step.state("exp_avg") * step.setting("beta1") + grad * step.complement("beta1"))
        step.average("exp_avg", grad, "beta2")
        return _decayed(weight, step) - direction * step.setting("lr")


class Muon(Optimizer):
    """Steps along the orthogonalized momentum of each matrix. A filter counts as a matrix with a row per output.

    Parameters with fewer axes, and groups with `"use_muon": False`, take AdamW's step with `betas` and `eps`.
    """

    momentum = Setting()
    betas = Setting()
    eps = Setting()

    def __init__(
        self,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        max_grad_norm: float = 0,
    ) -> None:
        if adjust_lr_fn not in (None, "original", "match_rms_adamw"):
            raise ValueError(f"Muon: adjust_lr_fn must be 'original' or 'match_rms_adamw', not {adjust_lr_fn!r}")
        if len(ns_coefficients) != 3:
            raise ValueError(f"Muon: ns_coefficients must be three numbers, not {ns_coefficients!r}")
        self._coefficients, self._matches_adamw = tuple(map(float, ns_coefficients)), adjust_lr_fn == "match_rms_adamw"
        own = {"momentum": momentum, "nesterov": nesterov, "eps": eps, "ns_steps": ns_steps, "use_muon": True}
        super().__init__(None, lr=lr, weight_decay=weight_decay, betas=betas, max_grad_norm=max_grad_norm, **own)

    def update(self, weight: Tensor, grad: Tensor, step: Step) -> Tensor:
        if weight.ndim < 2 or not weight.size or not step.fixed("use_muon"):
            return weight.context._wrap(_core.adamw_update(weight._handle, grad._handle, step._handle))
        direction = step.average("momentum_buffer", grad, "momentum")
        if step.fixed("nesterov"):
            direction = direction * step.setting("momentum") + grad * step.complement("momentum")
        rows, columns = (matrix := ops.flatten(direction, 1)).shape
        matrix = self._orthogonalized(matrix.T, step).T if rows > columns else self._orthogonalized(matrix, step)
        scale = 0.2 * math.sqrt(max(rows, columns)) if self._matches_adamw else math.sqrt(max(1, rows / columns))
        return _decayed(weight, step) - matrix.reshape(weight.shape) * (step.setting("lr") * scale)

    def _orthogonalized(self, wide: Tensor, step: Step) -> Tensor:
        """Newton-Schulz iterations, which take all singular values to about 1."""
        if (steps := step.fixed("ns_steps")) not in range(100):
            raise ValueError(f"Muon: ns_steps must be a whole number from 0 to 99, not {steps:g}")
        a, b, c = self._coefficients
        wide = wide / ops.maximum(ops.sqrt(ops.sum(wide * wide)), step.setting("eps"))
        for _ in range(int(steps)):
            gram = wide @ wide.T
            wide = (gram @ gram * c + gram * b) @ wide + wide * a
        return wide

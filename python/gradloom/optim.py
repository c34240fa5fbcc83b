"""Optimizers, with PyTorch's update rules."""

from __future__ import annotations

from collections.abc import Iterable

from . import _core
from ._graph import Graph
from ._tensor import Tensor, handle_of

__all__ = ["SGD", "AdamW", "Optimizer"]


class _Setting:
    """A number that graphs read from memory, so a change needs no rebuild."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: Optimizer, owner: type | None = None) -> float:
        return self if optimizer is None else float(getattr(optimizer._handle.settings(), self._name))  # type: ignore[return-value]

    def __set__(self, optimizer: Optimizer, value: float) -> None:
        optimizer._change(**{self._name: value})


class Optimizer:
    """Holds the state of the parameters that its graphs update, which must be of one context.

    `max_grad_norm` scales the gradients down until their joint 2-norm is at most that; 0 turns it off. Settings can
    change between runs, but a decay, momentum or norm that is 0 when a graph is built has to stay 0.
    """

    lr = _Setting()
    weight_decay = _Setting()
    max_grad_norm = _Setting()

    def __init__(self, is_adamw: bool, **settings: float) -> None:
        self._handle = _core.Optimizer(is_adamw, _core.OptimizerSettings())
        self._change(**settings)

    def set_weight_decay(self, params: Tensor | Iterable[Tensor], weight_decay: float) -> None:
        """Gives these parameters a decay of their own. Call it before building a graph that updates them."""
        for param in [params] if isinstance(params, Tensor) else params:
            self._handle.set_weight_decay(handle_of(param), weight_decay)

    def step_graph(self, params: Iterable[Tensor]) -> Graph:
        """A graph that only takes one step from each parameter's `grad`, and then clears it."""
        params = list(params)
        handle = _core.step_from_accumulators([handle_of(param) for param in params], self._handle)
        return Graph(params[0].context, handle)

    def reset(self) -> None:
        """Clears all moments and step counts."""
        self._handle.reset()

    def _change(self, **values: float) -> None:
        settings = self._handle.settings()
        for name, value in values.items():
            setattr(settings, name, float(value))
        self._handle.set_settings(settings)


class SGD(Optimizer):
    """`l1_decay` adds its multiple of sign(w) to the gradient, as `weight_decay` does of w."""

    momentum = _Setting()
    l1_decay = _Setting()

    def __init__(
        self, lr: float, momentum: float = 0, weight_decay: float = 0, l1_decay: float = 0, *, max_grad_norm: float = 0
    ) -> None:
        super().__init__(
            False, lr=lr, momentum=momentum, weight_decay=weight_decay, l1_decay=l1_decay, max_grad_norm=max_grad_norm
        )


class AdamW(Optimizer):
    eps = _Setting()

    def __init__(
        self,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        max_grad_norm: float = 0,
    ) -> None:
        super().__init__(True, lr=lr, eps=eps, weight_decay=weight_decay, max_grad_norm=max_grad_norm)
        self.betas = betas

    @property
    def betas(self) -> tuple[float, float]:
        settings = self._handle.settings()
        return settings.beta1, settings.beta2

    @betas.setter
    def betas(self, betas: tuple[float, float]) -> None:
        beta1, beta2 = betas
        self._change(beta1=beta1, beta2=beta2)

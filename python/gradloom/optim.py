"""Optimizers, with PyTorch's update rules."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from . import _core
from ._arrays import Array
from ._frontend import Graph, Tensor, handle_of

__all__ = ["SGD", "AdamW", "Optimizer", "cosine_schedule", "linear_schedule", "step_schedule"]

_SETTINGS = ("lr", "weight_decay", "max_grad_norm", "momentum", "l1_decay", "beta1", "beta2", "eps")


class _Setting:
    """A number that graphs read from memory, so a change needs no rebuild."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: Optimizer, owner: type | None = None) -> float:
        return self if optimizer is None else float(getattr(optimizer._handle.settings(), self._name))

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

    def __new__(cls, *arguments: object, **settings: object) -> Self:
        if cls in (SGD, AdamW) and arguments and isinstance(arguments[0], list | tuple | Iterator):
            raise TypeError(f"{cls.__name__} takes no parameters, as each graph has its own: pass only `lr` and so on")
        return super().__new__(cls)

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

    def state_dict(self, params: Mapping[str, Tensor]) -> dict[str, Array]:
        """The moments and step counts of the named parameters, under keys such as "fc.weight.exp_avg"."""
        state = {}
        for name, param in params.items():
            if moments := self._moments(param):
                state[f"{name}.step"] = np.array(self._handle.steps_of(param._handle), np.int64)
                state |= {f"{name}.{key}": moment.numpy() for key, moment in moments.items()}
        return state

    def load_state_dict(self, params: Mapping[str, Tensor], state: Mapping[str, ArrayLike]) -> None:
        """Takes back what `state_dict` gave. Nothing changes unless all of it fits."""
        stepped = {name: param for name, param in params.items() if f"{name}.step" in state}
        if stepped:
            self.step_graph(stepped.values())  # Building a step is what makes the moments.
        moments = {f"{name}.{key}": m for name, param in stepped.items() for key, m in self._moments(param).items()}
        shapes = {key: moment.shape for key, moment in moments.items()} | {f"{name}.step": () for name in stepped}
        for key in sorted(shapes.keys() | state.keys()):
            if key not in state or key not in shapes:
                raise ValueError(f"the optimizer's state {'lacks' if key in shapes else 'has the unknown entry'} {key}")
            if np.shape(state[key]) != shapes[key]:
                raise ValueError(f"the optimizer's {key} needs the shape {shapes[key]}, not {np.shape(state[key])}")
        for name, param in params.items():
            for key, moment in self._moments(param).items():
                moment.set(state[f"{name}.{key}"] if name in stepped else np.zeros(moment.shape, np.float32))
            if self._moments(param):
                self._handle.set_steps_of(param._handle, int(np.asarray(state.get(f"{name}.step", 0))))

    def _moments(self, param: Tensor) -> dict[str, Tensor]:
        return {key: param.context._wrap(moment) for key, moment in self._handle.state_of(handle_of(param))}

    def _settings(self) -> dict[str, float]:
        settings = self._handle.settings()
        return {name: getattr(settings, name) for name in _SETTINGS}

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


def cosine_schedule(lr: float, steps: int, *, warmup_steps: int = 0, final_lr: float = 0) -> Callable[[int], float]:
    """The rate for each step from 0: it rises to `lr`, then follows half a cosine down to `final_lr` at `steps`."""
    return _annealing(lambda done: (1 + math.cos(math.pi * done)) / 2, lr, steps, warmup_steps, final_lr)


def linear_schedule(lr: float, steps: int, *, warmup_steps: int = 0, final_lr: float = 0) -> Callable[[int], float]:
    """Like `cosine_schedule`, along a straight line."""
    return _annealing(lambda done: 1 - done, lr, steps, warmup_steps, final_lr)


def step_schedule(lr: float, step_size: int, gamma: float = 0.1) -> Callable[[int], float]:
    """Multiplies the rate by `gamma` after every `step_size` steps. With a size of 1, the decay is exponential."""
    if step_size < 1:
        raise ValueError(f"step_size must be at least 1, not {step_size}")
    return lambda step: lr * gamma ** (step // step_size)


def _annealing(
    height: Callable[[float], float], lr: float, steps: int, warmup_steps: int, final_lr: float
) -> Callable[[int], float]:
    if not 0 <= warmup_steps < steps:
        raise ValueError(f"a schedule needs 0 <= warmup_steps < steps, and they are {warmup_steps} and {steps}")

    def rate(step: int) -> float:
        if step < warmup_steps:
            return lr * (step + 1) / warmup_steps
        return final_lr + (lr - final_lr) * height(min((step - warmup_steps) / (steps - warmup_steps), 1))

    return rate

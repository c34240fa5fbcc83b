"""Learning rates as functions of the step."""

import math
from collections.abc import Callable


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

"""Optimizers, with PyTorch's update rules."""

from ._average import EMA
from ._optimizer import Optimizer
from ._rules import SGD, Adagrad, Adam, AdamW, Lion, Muon, RMSprop
from ._schedules import cosine_schedule, linear_schedule, step_schedule
from ._step import Step

__all__ = [
    "EMA",
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Lion",
    "Muon",
    "Optimizer",
    "RMSprop",
    "Step",
    "cosine_schedule",
    "linear_schedule",
    "step_schedule",
]

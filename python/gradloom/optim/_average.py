"""A moving average of the weights, kept as part of an optimizer's state."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

from .._frontend import Tensor, handle_of
from .._ops import where
from ._optimizer import Optimizer
from ._step import Step

Model = TypeVar("Model")


def _follow(updated: Tensor, step: Step) -> None:
    # The first step takes the new value as it is.
    average = step.state("ema") * (step.count > 1).astype("float32")
    share = where(step.count == 1, 1, step.complement("ema_decay"))
    step.store("ema", (updated - average) * share + average)


class EMA:
    """Makes each step of `optimizer` also move an average of the weights, which keeps `decay` of its old value.

    The averages are part of the optimizer's state, so they go wherever that does. Make this before building a graph.
    """

    def __init__(self, optimizer: Optimizer, decay: float = 0.999) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"EMA takes the optimizer whose steps it follows, not a {type(optimizer).__name__}")
        if optimizer._has_graphs or optimizer._follower:
            raise ValueError("EMA: an optimizer takes one average, before any graph is built with it")
        self._optimizer, self.decay = optimizer, decay
        optimizer._follower = _follow

    @property
    def decay(self) -> float:
        return self._optimizer._values.values["ema_decay"]

    @decay.setter
    def decay(self, decay: float) -> None:
        if not 0 <= decay <= 1:
            raise ValueError(f"EMA: decay must be from 0 to 1, not {decay}")
        self._optimizer._values.change({"ema_decay": decay})

    def __getitem__(self, param: Tensor) -> Tensor:
        """The float32 leaf that holds a parameter's average. A frozen parameter that has none is its own."""
        return self._averages([param])[0]

    def averaged(self, model: Model) -> Model:
        """A copy of a module that reads the averages, also after further steps, and shares the module's buffers."""
        module: Any = model
        params = module.parameters()
        shared = {id(buffer): buffer for buffer in module.buffers()}
        return copy.deepcopy(model, shared | dict(zip(map(id, params), self._averages(params), strict=True)))

    def _averages(self, params: list[Tensor]) -> list[Tensor]:
        optimizer = self._optimizer
        if new := [p for p in params if not optimizer._handle.updates(handle_of(p)) and p.requires_grad]:
            optimizer.step_graph(new)  # Building a step is what makes the state.
        averages = [optimizer._moments(param).get("ema", param) for param in params]
        for param, average in zip(params, averages, strict=True):
            if average is not param and not optimizer._handle.steps_of(param._handle):
                average.set(param)
        return averages

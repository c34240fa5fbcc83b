"""What all optimizers share: settings, groups, state, and the call of an update rule."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from .. import _core
from .._arrays import Array
from .._frontend import Context, Graph, Tensor, handle_of
from ._groups import ParamGroup, Settings
from ._step import Step

# The rules that the core has, by `is_adamw`, and the settings that they read.
_CORE_RULES: dict[bool, tuple[Callable[..., _core.Tensor], dict[str, float]]] = {
    False: (_core.sgd_update, {"momentum": 0.0, "l1_decay": 0.0}),
    True: (_core.adamw_update, {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8}),
}


class Setting:
    """Declares the attribute of a setting, for help and for type checkers."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: Optimizer, owner: type | None = None) -> Any:
        return self if optimizer is None else optimizer._values.read(self._name)

    def __set__(self, optimizer: Optimizer, value: Any) -> None:
        optimizer._values.change({self._name: value})


def _listed(params: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [params] if isinstance(params, Tensor) else list(params)


class Optimizer:
    """Holds the state of the parameters that its graphs update, which must be of one context.

    A subclass passes its settings to `__init__` by name, and defines `update`. Each setting is an attribute, and can
    change between runs; but a decay, momentum or norm that is 0 when a graph is built has to stay 0. `max_grad_norm`
    scales the gradients down until their joint 2-norm is at most that; 0 turns it off.
    """

    lr = Setting()
    weight_decay = Setting()
    max_grad_norm = Setting()

    def __new__(cls, *arguments: object, **settings: object) -> Self:
        is_built_in = cls.__module__.startswith("gradloom.")
        if is_built_in and arguments and isinstance(arguments[0], list | tuple | Iterator):
            raise TypeError(
                f"{cls.__name__} takes no parameters, as each graph has its own: pass only `lr` and so on, and use "
                "add_param_group for groups"
            )
        return super().__new__(cls)

    def __init__(self, is_adamw: bool | None = None, **settings: Any) -> None:
        self._core_rule: Callable[..., _core.Tensor] | None
        self._core_rule, defaults = (None, {}) if is_adamw is None else _CORE_RULES[bool(is_adamw)]
        self._values = Settings(defaults | settings)
        self._handle = self._values.handle
        self._groups = [ParamGroup(self._values, 0, [])]
        self._follower: Callable[[Tensor, Step], object] | None = None  # Sees each parameter's next value.
        self._has_graphs = False

    def update(self, weight: Tensor, grad: Tensor, step: Step) -> Tensor:
        """The next value of one parameter, from ordinary ops. It is called when a graph is built, not when it runs."""
        if self._core_rule is None:
            raise NotImplementedError(f"{type(self).__name__} has no update method")
        return weight.context._wrap(self._core_rule(handle_of(weight), handle_of(grad), step._handle))

    @property
    def param_groups(self) -> tuple[ParamGroup, ...]:
        """The first is for all parameters that are in no other, and does not list them."""
        return tuple(self._groups)

    def add_param_group(self, param_group: Mapping[str, Any]) -> ParamGroup:
        """Gives the "params" the other entries as their settings. Call it before building a graph that updates them.

        The group's "lr" keeps its ratio to the optimizer's when that changes, so it follows a schedule.
        """
        if not isinstance(param_group, Mapping) or "params" not in param_group:
            raise TypeError('add_param_group takes a mapping, such as {"params": layer.parameters(), "lr": 1e-4}')
        params = _listed(param_group["params"])
        self._values.add_group(params, {name: value for name, value in param_group.items() if name != "params"})
        self._groups.append(ParamGroup(self._values, len(self._groups), params))
        return self._groups[-1]

    def set_weight_decay(self, params: Tensor | Iterable[Tensor], weight_decay: float) -> None:
        """Gives these parameters a decay that never changes. Call it before building a graph that updates them."""
        for param in _listed(params):
            self._handle.set_weight_decay(handle_of(param), weight_decay)

    def step_graph(self, params: Iterable[Tensor]) -> Graph:
        """A graph that only takes one step from each parameter's `grad`, and then clears it."""
        params = list(params)
        handles = [handle_of(param) for param in params]
        if not params:
            raise ValueError("optimizer: there are no parameters to update")
        context = params[0].context
        return Graph(context, self._handle.step_from_accumulators(handles, partial(self._rule, context)))

    def reset(self) -> None:
        """Clears all moments and step counts."""
        self._handle.reset()

    def state_dict(self, params: Mapping[str, Tensor]) -> dict[str, Array]:
        """The moments and step counts of the named parameters, under keys such as "fc.weight.exp_avg"."""
        return self._state(params, Tensor.numpy)

    def _borrowed_state(self, params: Mapping[str, Tensor]) -> dict[str, Array]:
        """For a checkpoint: copies would double the memory that the state takes. A subclass may have more to save."""
        if type(self).state_dict is not Optimizer.state_dict:
            return self.state_dict(params)
        return self._state(params, lambda moment: moment._handle.borrow())

    def _state(self, params: Mapping[str, Tensor], read: Callable[[Tensor], Array]) -> dict[str, Array]:
        state = {}
        for name, param in params.items():
            moments, steps = self._moments(param), self._handle.steps_of(param._handle)
            if moments or steps:
                state[f"{name}.step"] = np.array(steps, np.int64)
                state |= {f"{name}.{key}": read(moment) for key, moment in moments.items()}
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
            if self._handle.updates(param._handle):
                self._handle.set_steps_of(param._handle, int(np.asarray(state.get(f"{name}.step", 0))))

    def _moments(self, param: Tensor) -> dict[str, Tensor]:
        return {key: param.context._wrap(moment) for key, moment in self._handle.state_of(handle_of(param))}

    if not TYPE_CHECKING:  # Type checkers would accept any attribute.

        def __getattr__(self, name: str) -> Any:
            if "_values" in vars(self) and self._values.has(name):
                return self._values.read(name)
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

        def __setattr__(self, name: str, value: Any) -> None:
            if "_values" in vars(self) and self._values.has(name):
                self._values.change({name: value})
            else:
                super().__setattr__(name, value)

    def _rule(
        self, context: Context, param: _core.Tensor, weight: _core.Tensor, grad: _core.Tensor, step: _core.OptimizerStep
    ) -> _core.Tensor:
        self._has_graphs, own_step = True, Step(context._wrap(param), step)
        updated = self.update(context._wrap(weight), context._wrap(grad), own_step)
        if not isinstance(updated, Tensor):
            raise TypeError(f"{type(self).__name__}.update must return the parameter's next value, not {updated!r}")
        if self._core_rule is None:
            step.count()  # Plain SGD is the only one that does not count.
        if self._follower:
            self._follower(updated, own_step)
        return updated._handle

    def _settings(self) -> dict[str, Any]:
        """As a checkpoint holds them. Those of group 1 are "1/lr" and so on."""
        groups = enumerate(self._values.own)
        return self._values.values | {f"{index}/{name}": value for index, own in groups for name, value in own.items()}

    def _resume_settings(
        self, first: Mapping[str, Any], saved_first: Mapping[str, Any], saved: Mapping[str, Any]
    ) -> None:
        """A setting that the caller now gives differently is meant; the others go on as callbacks left them."""
        values, own = dict(self._values.values), [dict(group) for group in self._values.own]
        for key in (key for key in saved if first.get(key) == saved_first.get(key)):
            group, _, name = key.rpartition("/")
            if group and int(group) >= len(own):
                raise ValueError(f"its optimizer has a parameter group {group}, which has to be added before fit")
            if name in values:
                (own[int(group)] if group else values)[name] = saved[key]
        self._values.replace(values, own)

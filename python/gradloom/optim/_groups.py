"""An optimizer's settings, and the groups of parameters that override them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from .. import _core
from .._frontend import Tensor, handle_of


def _numbers(settings: Mapping[str, Any]) -> dict[str, float]:
    """With `betas` as beta1 and beta2."""
    numbers: dict[str, float] = {}
    for name, given in settings.items():
        try:
            pairs = zip(("beta1", "beta2"), given, strict=True) if name == "betas" else [(name, given)]
            numbers |= {key: float(value) for key, value in pairs}
        except (TypeError, ValueError) as error:
            wanted = "two numbers" if name == "betas" else "a number"
            raise type(error)(f"optimizer: {name} must be {wanted}, not {given!r}") from None
    return numbers


def _in_group(values: dict[str, float], own: dict[str, Any]) -> dict[str, float]:
    if "lr" not in own:
        return values | own
    rate, common_rate = own["lr"]
    return values | own | {"lr": rate * (values["lr"] / common_rate) if common_rate else rate}


class Settings:
    """`own` has each group's overrides. A rate there is a pair: its own, and the optimizer's when that was set."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.values = {"lr": 1e-3, "weight_decay": 0.0, "max_grad_norm": 0.0} | _numbers(given)
        self.own: list[dict[str, Any]] = [{}]
        self.handle = _core.Optimizer(self.values)

    def read(self, name: str, group: int | None = None) -> Any:
        values = self.values if group is None else _in_group(self.values, self.own[group])
        return (values["beta1"], values["beta2"]) if name == "betas" else values[name]

    def has(self, name: str) -> bool:
        return "beta1" in self.values and "beta2" in self.values if name == "betas" else name in self.values

    def change(self, given: Mapping[str, Any]) -> None:
        self.replace(self.values | _numbers(given), self.own)

    def change_group(self, group: int, given: Mapping[str, Any]) -> None:
        changed = self.own[group] | self._overrides(given)
        self.replace(self.values, [*self.own[:group], changed, *self.own[group + 1 :]])

    def add_group(self, params: list[Tensor], given: Mapping[str, Any]) -> None:
        own = self._overrides(given)
        self.handle.add_group([handle_of(param) for param in params], _in_group(self.values, own))
        self.own.append(own)

    def replace(self, values: dict[str, float], own: list[dict[str, Any]]) -> None:
        self.handle.set_values([_in_group(values, overrides) for overrides in own])
        self.values, self.own = values, own

    def _overrides(self, given: Mapping[str, Any]) -> dict[str, Any]:
        for name in given:
            if name == "max_grad_norm":
                raise ValueError("optimizer: max_grad_norm limits all gradients together, so a group has none")
            if not self.has(name):
                raise ValueError(f"optimizer: it has no setting called {name!r}, only {', '.join(self.values)}")
        own: dict[str, Any] = _numbers(given)
        return own | {"lr": [own["lr"], self.values["lr"]]} if "lr" in own else own


class ParamGroup(MutableMapping[str, Any]):
    """The "params" of a group, and its settings. Those that it was not given follow the optimizer's."""

    def __init__(self, settings: Settings, index: int, params: list[Tensor]) -> None:
        self._settings, self._index, self._params = settings, index, tuple(params)

    def __getitem__(self, name: str) -> Any:
        return self._params if name == "params" else self._settings.read(name, self._index)

    def __setitem__(self, name: str, value: Any) -> None:
        self._settings.change_group(self._index, {name: value})

    def __delitem__(self, name: str) -> None:
        raise TypeError("a parameter group keeps all its settings")

    def __iter__(self) -> Iterator[str]:
        names = ["betas" if name == "beta1" and self._settings.has("betas") else name for name in self._settings.values]
        hidden = ("max_grad_norm", "beta2" if "betas" in names else None)
        return iter(["params", *(name for name in names if name not in hidden)])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))

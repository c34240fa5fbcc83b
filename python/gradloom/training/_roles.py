"""Which parts of a sample the model gets, which the loss gets, and as which arguments."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._compile import mapped
from .._frontend import Tensor
from .._samples import Path, holds_numbers, is_group, keys_of, map_parts

Keys = str | int | Sequence[str | int] | None

TARGET_NAMES = ("labels", "label", "targets", "target", "y")


class Parameters:
    """What a function takes. One whose signature is hidden, or no function, takes any arguments by position."""

    def __init__(self, function: Any) -> None:
        try:
            self._signature = inspect.signature(getattr(function, "forward", function))
        except (TypeError, ValueError):
            self._signature = inspect.signature(lambda *arguments: None)
        kinds = self._signature.parameters.values()
        self.required = [p.name for p in kinds if p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty]

    def take(self, count: int = 0, *names: Any) -> bool:
        try:
            self._signature.bind(*range(count), **dict.fromkeys(names))
        except TypeError:
            return False
        return True

    def named_among(self, keys: list[Any]) -> list[Any]:
        """All keys, or else those that are parameters, if they make a call."""
        choices = keys, [key for key in keys if key in self._signature.parameters]
        return next((names for names in choices if self.take(0, *names)), [])


class Roles:
    """Chosen from a first sample or batch. `paths` lead to a batch's arrays: the inputs, and then the targets."""

    def __init__(self, example: Any, inputs: Keys, targets: Keys, model: Parameters, loss: Parameters) -> None:
        self.paths: list[Path] = []
        self._keywords: dict[str, Any] = {}
        if is_group(example):
            input_keys, target_keys = _chosen_keys(example, inputs, targets, loss)
        elif inputs is None and targets in (None, (), []):
            input_keys, target_keys = [], []
        else:
            raise ValueError("inputs and targets choose among the parts of a tuple or dict, and the data has none")

        def place(key: Any) -> Any:
            if isinstance(part := example[key], Mapping):
                part = {name: item for name, item in part.items() if holds_numbers(item)}
            return map_parts(self._add, part, (key,))

        if not input_keys:
            self._inputs = [self._add(example, ())]
        elif inputs is None and isinstance(example, Mapping) and len(input_keys) > 1:
            self._inputs, self._keywords = [], {key: place(key) for key in model.named_among(input_keys)}
            if not self._keywords:
                raise ValueError(
                    f"the data has the inputs {input_keys}, and the model needs {model.required}: list the keys that "
                    "it is to get, in order, as inputs=[...]"
                )
        else:
            self._inputs = _spread(list(map(place, input_keys)))
            if len(self._inputs) == 1 and isinstance(named := self._inputs[0], dict) and model.take(0, *named):
                self._inputs, self._keywords = [], named
        self.input_count = len(self.paths)
        self._targets = _spread(list(map(place, target_keys)))
        if len(self._targets) > 1 and not loss.take(1 + len(self._targets)):
            self._targets = [tuple(self._targets)]

    def name(self, index: int) -> str:
        """As messages call an array."""
        if self.paths[index] and isinstance(key := self.paths[index][-1], str):
            return repr(key)
        is_input, targets = index < self.input_count, len(self.paths) - self.input_count
        letter, count, place = ("x", self.input_count, index) if is_input else ("y", targets, index - self.input_count)
        return f"{letter}[{place}]" if count > 1 else letter

    def call(self, function: Callable[..., Any], batch: Sequence[Tensor]) -> Any:
        """The model or the transform, on the inputs."""
        return function(*mapped(batch.__getitem__, self._inputs), **mapped(batch.__getitem__, self._keywords))

    def targets(self, batch: Sequence[Tensor]) -> list[Any]:
        """The arguments of the loss, and of each metric, after the output."""
        return list(mapped(batch.__getitem__, self._targets))

    def _add(self, part: Any, path: Path) -> int:
        self.paths.append(path)
        return len(self.paths) - 1


def _spread(arguments: list[Any]) -> list[Any]:
    return list(arguments[0]) if len(arguments) == 1 and isinstance(arguments[0], tuple | list) else arguments


def _chosen_keys(example: Any, inputs: Keys, targets: Keys, loss: Parameters) -> tuple[list[Any], list[Any]]:
    keys = keys_of(example)
    input_keys, target_keys = _listed("inputs", inputs, example), _listed("targets", targets, example)
    free = [key for key in keys if key not in input_keys + target_keys and holds_numbers(example[key])]
    wanted = loss.required[1:]
    if targets is None and (wanted or loss.take(2)):
        if not isinstance(example, Mapping):
            spare = len(free) - (inputs is None)
            target_keys = free[len(free) - max(min(len(wanted) or 1, spare), 0) :]
        elif wanted and all(name in keys for name in wanted):
            target_keys = wanted
        else:
            target_keys = [name for name in TARGET_NAMES if name in keys][:1]
        if not target_keys and wanted:
            raise ValueError(f"the loss needs a target, and the data has {_described(example)}: say which as targets=")
    if inputs is None:
        input_keys = [key for key in free if key not in target_keys]
    if not input_keys:
        raise ValueError(f"the data has {_described(example)}, which leaves the model no input of numbers")
    return input_keys, target_keys


def _described(example: Any) -> str:
    kinds = (f"{key!r}{'' if holds_numbers(example[key]) else ' (not numbers)'}" for key in keys_of(example))
    return f"the parts {', '.join(kinds)}"


def _listed(name: str, given: Keys, example: Any) -> list[Any]:
    keys = [] if given is None else [given] if isinstance(given, str | int) else list(given)
    if not isinstance(example, Mapping):
        keys = [key + len(example) if isinstance(key, int) and key < 0 else key for key in keys]
    if unknown := [key for key in keys if key not in keys_of(example)]:
        raise ValueError(f"{name}: the data has {_described(example)}, and not {unknown[0]!r}")
    return keys

"""Modules: trees of named tensors."""

from __future__ import annotations

import itertools
import os
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from .._arrays import Array, exact
from .._frontend import Context, Tensor, TensorLike
from .._frontend.objects import operands
from .._ops.neural import dropout
from .._traces import current_watch


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


# Most attributes are these, and passing over them early makes a large model much quicker to walk.
_SETTINGS = (int, float, str, type(None))


@dataclass(frozen=True)
class Adapter:
    """A low-rank change to a weight. Its factors are Linear layers."""

    lora_A: Any
    lora_B: Any
    alpha: float
    dropout: float

    @property
    def scale(self) -> float:
        return self.alpha / int(self.lora_A.out_features)

    def added(self, result: Tensor, input: TensorLike, training: bool, factor: float = 1) -> Tensor:
        """What the changed weight would give, from the `result` that the weight gives for `input`."""
        x = operands(result, input)[1]
        thin = self.lora_A(dropout(x, self.dropout) if training and self.dropout else x) * (self.scale * factor)
        total: Tensor = result + self.lora_B(thin)
        return total.astype(result.dtype)

    def merged(self, weight: Tensor) -> Tensor:
        total: Tensor = weight + self.lora_B.weight @ (self.lora_A.weight * self.scale)
        return total.astype(weight.dtype)


def dotted(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def frozen_leaf(value: Tensor, like: object) -> Tensor:
    """A leaf that holds `value` as it is now, to take the place of a parameter, a buffer or a constant."""
    role, name = (like._handle.op, like.name) if isinstance(like, Tensor) else (None, None)
    leaf = value.context._filled(role if role in ("param", "state") else "constant", value.numpy(), None, name)
    leaf.requires_grad = False
    return leaf


def _members(name: str, value: object) -> Iterator[tuple[str, Module | Tensor]]:
    """The modules, parameters and state in an attribute, which may be a list, tuple or dict of them."""
    if isinstance(value, Module) or (isinstance(value, Tensor) and value._handle.op in ("param", "state")):
        yield name, value
    elif isinstance(value, (list, tuple, dict)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _members(f"{name}.{key}", item)


def _name_after_place(place: str, member: Module | Tensor) -> None:
    """Makes errors and printed graphs say "fc.weight". A name that the user chose is kept."""
    if isinstance(member, Tensor):
        member.name = member.name or place
        return
    for path, tensor in member._tensors():
        if tensor.name in (None, path):
            tensor.name = f"{place}.{path}"


def _once(pairs: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    seen: set[int] = set()
    for name, tensor in pairs:
        if id(tensor) not in seen:
            seen.add(id(tensor))
            yield name, tensor


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


class Module:
    """Subclasses keep their layers, parameters and state in attributes, and define `forward`."""

    training: bool = True
    forward: Callable[..., Any]
    # By the names in `_linear_weights`. The mapping is replaced and never changed, so that cached graphs notice.
    _adapters: Mapping[str, Adapter] = {}
    # The layers below this module that `lora` leaves out unless it is asked for them.
    _unadapted: tuple[str, ...] = ()

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if not hasattr(self, "forward"):
            raise NotImplementedError(f"{type(self).__name__} has no forward method")
        return self.forward(*arguments, **options)

    if not TYPE_CHECKING:  # Type checkers would accept any attribute.

        def __getattribute__(self, name: str) -> Any:
            if (watch := current_watch.get()) is not None:
                watch.note_read(self, name)
            return super().__getattribute__(name)

    def __setattr__(self, name: str, value: object) -> None:
        if (watch := current_watch.get()) is not None:
            watch.note_write(self, name)
        super().__setattr__(name, value)
        for place, member in _members(name, value):
            _name_after_place(place, member)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return ((name, member) for name, member in self._members() if isinstance(member, Module))

    def children(self) -> Iterator[Module]:
        return (child for _, child in self.named_children())

    def named_modules(self, prefix: str = "") -> Iterator[tuple[str, Module]]:
        """This module, under the name `prefix`, and all those below it."""
        yield prefix, self
        for name, child in self.named_children():
            yield from child.named_modules(f"{prefix}.{name}" if prefix else name)

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """A shared parameter comes once, under its first name."""
        return _once(pair for pair in self._tensors() if pair[1]._handle.op == "param")

    def parameters(self) -> list[Tensor]:
        return [tensor for _, tensor in self.named_parameters()]

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        """The tensors from `ctx.state`, such as running statistics."""
        return _once(pair for pair in self._tensors() if pair[1]._handle.op == "state")

    def buffers(self) -> list[Tensor]:
        return [tensor for _, tensor in self.named_buffers()]

    def train(self, mode: bool = True) -> Self:
        """Sets the mode of later calls. `gl.compile` and `gl.fit` follow it; a graph of your own keeps its mode."""
        self.training = bool(mode)
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Sets whether backward graphs that are built from now on train this module's parameters."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def freeze(self) -> Self:
        return self.requires_grad_(False)

    def unfreeze(self) -> Self:
        return self.requires_grad_(True)

    def state_dict(self) -> dict[str, Array]:
        """Copies of all parameters and state, by name."""
        return {name: tensor.numpy() for name, tensor in self._tensors()}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Copies arrays, or tensors of any context, into the module. If one does not fit, nothing is changed.

        With `strict=False`, names that only one side has are returned instead of raising ValueError.
        """
        if isinstance(state_dict, str | os.PathLike):
            raise TypeError("load_state_dict takes the weights, not a path: pass gl.load(path)")
        for prefix, module in self.named_modules():
            state_dict = module._translate_weights(state_dict, prefix and f"{prefix}.")
        tensors = dict(self._tensors())
        given = {id(tensor) for name, tensor in tensors.items() if name in state_dict}
        # Files hold a shared tensor once, and often leave out batch norm's counter, which affects no result.
        missing = [
            name
            for name, tensor in tensors.items()
            if id(tensor) not in given and name.rpartition(".")[2] != "num_batches_tracked"
        ]
        unexpected = [name for name in state_dict if name not in tensors]
        if strict and missing:
            is_checkpoint = f"model/{missing[0]}" in state_dict
            hint = "; they are a checkpoint, which gl.training.load_weights reads" * is_checkpoint
            raise ValueError(f"the weights lack {_some(missing)}{hint}")
        if strict and unexpected:
            raise ValueError(f"the model has no place for {_some(unexpected)}")
        shared = [name for name in tensors if name in state_dict]
        # Each value is fetched twice so that a mapping which reads lazily never has to be in memory as a whole.
        for name in shared:
            value, tensor = state_dict[name], tensors[name]
            if (shape := tuple(getattr(value, "shape", tensor.shape))) != tensor.shape:
                raise ValueError(f"{name!r} has shape {shape}, but the model needs {tensor.shape}")
            exact(value, tensor._handle)
        for name in shared:
            tensors[name].set(state_dict[name])
        return IncompatibleKeys(missing, unexpected)

    def __repr__(self) -> str:
        if children := [f"({name}): {child!r}\n" for name, child in self.named_children()]:
            return f"{type(self).__name__}(\n{textwrap.indent(''.join(children), '  ')})"
        settings = (
            f"{name}={value.shape if isinstance(value, Tensor) else value!r}"
            for name, value in vars(self).items()
            if name != "training" and not name.startswith("_")
        )
        return f"{type(self).__name__}({', '.join(settings)})"

    def _members(self) -> Iterator[tuple[str, Module | Tensor]]:
        for name, value in vars(self).items():
            if not isinstance(value, _SETTINGS):
                yield from _members(name, value)
        yield from self._adapter_factors()

    def _adapter_factors(self) -> Iterator[tuple[str, Any]]:
        for name, adapter in self._adapters.items():
            yield dotted(name, "lora_A"), adapter.lora_A
            yield dotted(name, "lora_B"), adapter.lora_B

    def _linear_weights(self) -> Mapping[str, Tensor]:
        """The (outputs, inputs) matrices that this module itself can apply adapters to, by the name of their layer."""
        return {}

    def _adapted(self, name: str, result: Tensor, input: TensorLike) -> Tensor:
        adapter = self._adapters.get(name)
        return adapter.added(result, input, self.training) if adapter else result

    def _merged_weights(self) -> dict[str, Tensor]:
        adapters, weights = self._adapters, self._linear_weights()
        return {name: adapters[name].merged(weight) if name in adapters else weight for name, weight in weights.items()}

    def _merge_adapters(self) -> None:
        """Makes `_merged_weights` its own."""

    def _translate_weights(self, weights: Mapping[str, Any], prefix: str) -> Mapping[str, Any]:
        """Lets a module translate other layouts of its weights, whose names start with `prefix`."""
        return weights

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        for prefix, module in self.named_modules():
            for name, member in module._members():
                if isinstance(member, Tensor):
                    yield f"{prefix}.{name}" if prefix else name, member


class OwningModule(Module):
    """A layer of this package that takes a Context first, to make its tensors in."""

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        # Python's own message would name the last argument as the missing one.
        if cls.__module__.startswith("gradloom.") and arguments and not isinstance(arguments[0], Context):
            raise TypeError(f"{cls.__name__} takes a Context first, not {type(arguments[0]).__name__}")
        return super().__new__(cls)


class _Container(Module):
    def __init__(self) -> None:
        self._items: dict[str, Any] = {}

    def append(self, module: Callable[..., Any]) -> Self:
        # A slice keeps the names of its items, so the next number may be taken.
        self._add(next(name for name in map(str, itertools.count(len(self))) if name not in self._items), module)
        return self

    def extend(self, modules: Iterable[Callable[..., Any]]) -> Self:
        for module in modules:
            self.append(module)
        return self

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items.values())

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return list(self)[index]
        part = Sequential() if isinstance(self, Sequential) else ModuleList()
        part._items.update(list(self._items.items())[index])
        part.training = self.training
        return part

    def __setitem__(self, index: int, module: Callable[..., Any]) -> None:
        self._add(list(self._items)[index], module)

    def _add(self, name: str, module: Callable[..., Any]) -> None:
        if isinstance(module, type) or not callable(module):
            raise TypeError(f"{type(self).__name__} holds modules and functions, not {module!r}")
        self._items[name] = module
        if isinstance(module, Module):
            _name_after_place(name, module)

    def _members(self) -> Iterator[tuple[str, Module | Tensor]]:
        yield from ((name, item) for name, item in self._items.items() if isinstance(item, Module))
        yield from (pair for pair in super()._members() if not pair[0].startswith("_items."))


class ModuleList(_Container):
    """Modules named "0", "1" and so on."""

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        super().__init__()
        self.extend(modules)


class Sequential(_Container):
    """Applies modules, or functions such as `gl.relu`, in turn. Pass one mapping to give them names."""

    def __init__(self, *layers: Callable[..., Any] | Mapping[str, Callable[..., Any]]) -> None:
        super().__init__()
        for layer in layers:
            for name, item in layer.items() if isinstance(layer, Mapping) else [(str(len(self)), layer)]:
                self._add(name, item)

    def forward(self, input: Any) -> Any:
        for layer in self:
            input = layer(input)
        return input

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_items", ()):
            return self._items[name]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_items", ()):
            self._add(name, value)
        else:
            super().__setattr__(name, value)

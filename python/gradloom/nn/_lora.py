"""Low-rank adapters (LoRA), with peft's parameter names and initial values."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import TypeVar

from .. import init
from .._arrays import Array
from ._linear import Linear
from ._module import Adapter, Module, dotted

AnyModule = TypeVar("AnyModule", bound=Module)

_MOST_LISTED = 24


def lora(
    module: AnyModule,
    rank: int = 16,
    alpha: float = 32,
    layers: str | Iterable[str] | None = None,
    dropout: float = 0.0,
) -> AnyModule:
    """Freezes `module`, and makes each linear layer add `alpha / rank * lora_B(lora_A(dropout(x)))` to its result.

    `layers` are full names or their last parts, such as "q_proj". By default, all are adapted but a language model's
    output layer.
    """
    _check_module("lora", module)
    if operator.index(rank) < 1:
        raise ValueError(f"lora: rank must be positive, not {rank}")
    if not math.isfinite(alpha):
        raise ValueError(f"lora: alpha must be finite, not {alpha}")
    if not 0 <= dropout < 1:
        raise ValueError(f"lora: dropout must be at least 0 and less than 1, not {dropout}")
    if any(part._adapters for part in module.modules()):
        raise ValueError("lora: the module already has adapters; gl.nn.merge_lora folds them into its weights")
    modules = list(module.named_modules())
    found = {
        dotted(prefix, key): (owner, key, weight)
        for prefix, owner in modules
        for key, weight in owner._linear_weights().items()
    }
    if not found:
        raise ValueError(f"lora: {type(module).__name__} has no linear layers")
    spared = {dotted(prefix, key) for prefix, owner in modules for key in owner._unadapted}
    chosen = found.keys() - spared if layers is None else _matching(layers, list(found))
    module.freeze()
    for name, (owner, key, weight) in found.items():
        if name in chosen and key not in owner._adapters:  # A shared layer has several names.
            outputs, inputs = weight.shape
            down, up = Linear(weight.context, inputs, rank, False), Linear(weight.context, rank, outputs, False)
            init.uniform(up.weight, 0, 0)
            down.weight.name, up.weight.name = (dotted(name, f"lora_{side}.weight") for side in "AB")
            owner._adapters = {**owner._adapters, key: Adapter(down, up, float(alpha), float(dropout))}
    return module


def merge_lora(module: AnyModule) -> AnyModule:
    """Gives each adapted layer a new, frozen weight with its adapter added in, and removes the adapters.

    A quantized weight becomes float32. Whatever shared the old weight keeps it as it was.
    """
    _check_adapted("merge_lora", module)
    for owner in list(module.modules()):
        if owner._adapters:
            owner._merge_adapters()
            del owner._adapters
    return module


def lora_state_dict(module: Module) -> dict[str, Array]:
    """The adapters' part of `state_dict()`. `load_state_dict(adapters, strict=False)` puts it back."""
    _check_adapted("lora_state_dict", module)
    return {
        dotted(prefix, f"{name}.weight"): factor.weight.numpy()
        for prefix, owner in module.named_modules()
        for name, factor in owner._adapter_factors()
    }


def _check_module(function: str, module: Module) -> None:
    if not isinstance(module, Module):
        raise TypeError(f"{function} takes a Module, not {type(module).__name__}")


def _check_adapted(function: str, module: Module) -> None:
    _check_module(function, module)
    if not any(part._adapters for part in module.modules()):
        raise ValueError(f"{function}: the module has no adapters; gl.nn.lora adds them")


def _matching(layers: str | Iterable[str], names: list[str]) -> set[str]:
    chosen: set[str] = set()
    for wanted in [layers] if isinstance(layers, str) else layers:
        if not isinstance(wanted, str):
            raise TypeError(f"lora: layers are given by name, not as {type(wanted).__name__}")
        if not (matches := [name for name in names if f".{name}".endswith(f".{wanted}")]):
            endings = list(dict.fromkeys(name.rpartition(".")[2] for name in names))
            listed = names if len(names) <= _MOST_LISTED else endings
            subject = "they are" if listed is names else f"their names, such as {names[0]!r}, end in"
            raise ValueError(f"lora: no linear layer is called {wanted!r}; {subject} {', '.join(map(repr, listed))}")
        chosen.update(matches)
    if not chosen:
        raise ValueError("lora: layers must name at least one layer")
    return chosen

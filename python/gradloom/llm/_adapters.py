"""Moving an adapter's factors into and out of a model's layers, and folding them into its weights."""

from __future__ import annotations

import numpy as np

from .. import nn
from .._arrays import Array
from ..nn._module import Adapter
from ._adapter_files import Adapters, Factors
from ._decoder import CausalLM, Linear


def attach(model: CausalLM, adapters: Adapters) -> None:
    """They become parameters, as after `gl.nn.lora`, and so can be trained further."""
    layers = dict(model.named_modules())
    for layer, (a, b, alpha) in adapters.items():
        down, up = (
            Linear({f"{name}.weight": model.context.param(values, name=f"{name}.weight")}, name)
            for name, values in ((f"{layer}.lora_A", a), (f"{layer}.lora_B", b))
        )
        layers[layer]._adapters = {"": Adapter(down, up, alpha, 0.0)}


def adapters_of(model: nn.Module) -> Adapters:
    """Not copies: they change as the model trains."""
    return {
        layer: Factors(adapter.lora_A.weight._handle.borrow(), adapter.lora_B.weight._handle.borrow(), adapter.alpha)
        for layer, module in model.named_modules()
        for adapter in module._adapters.values()
    }


def merged(weight: Array, factors: Factors) -> Array:
    result: Array = factors.b @ (factors.a * np.float32(factors.alpha / factors.rank))
    result += weight
    return result

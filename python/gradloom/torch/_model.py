"""A PyTorch module as a tree of gradloom modules."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from .._arrays import Array
from .._frontend import Context, Tensor
from ..nn import Module
from ..nn._module import dotted, frozen_leaf
from ._export import Exporter, hollow_copy, own_tensors
from ._importer import imported
from ._linear_layers import Adapting, LayerFinder
from ._templates import take_apart
from ._tracer import Override
from ._values import DTYPES, UnsupportedError, Weights, to_array

_TORCH_DTYPES = {name: dtype for dtype, name in DTYPES.items()}
_CONTAINERS = (torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict)


class Model(Module):
    """A PyTorch module's parameters, buffers and children, under their names. It takes the module's arguments."""

    _own_context: Context
    _exporter: Exporter
    _unsaved: SimpleNamespace  # The buffers that PyTorch leaves out of `state_dict`.
    _weight_matrices: Mapping[str, bool]  # For each matrix that is a linear layer, whether it is (inputs, outputs).

    @property
    def forward(self) -> Callable[..., Any]:  # type: ignore[override]
        """It has the signature of the module's, by which `gl.fit` picks among the keys of a sample."""
        function = functools.partial(self._applied, None)
        with contextlib.suppress(ValueError):
            vars(function)["__signature__"] = inspect.signature(self._exporter.module.forward)
        return function

    def state_dict(self) -> dict[str, Array]:
        """Copies of all parameters and buffers, as arrays that PyTorch's `load_state_dict` takes too."""
        return {name: array.view(Weights) for name, array in super().state_dict().items()}

    def __repr__(self) -> str:
        return type(self._exporter.module).__name__ + super().__repr__().removeprefix(type(self).__name__)

    def _applied(self, finder: Override | None, /, *arguments: Any, **options: Any) -> Any:
        call, given = take_apart((arguments, options), (Tensor, np.ndarray, torch.Tensor))
        inputs, tensors, adapting = list(map(self._as_tensor, given)), {}, Adapting()
        parts = list(self._parts("", self._exporter.module))
        for path, part in parts:
            tensors.update({dotted(path, name): tensor for name, tensor in part._own_tensors(path, adapting)})
        modes = {id(part._exporter.module): part.training for _, part in parts}
        types = [(x.shape, _TORCH_DTYPES[x.dtype.name]) for x in inputs]
        program = self._exporter.program(call, types, list(modes.values()))
        return imported(self._own_context, program, tensors, inputs, finder or adapting)

    def _as_tensor(self, value: Any) -> Tensor:
        if not isinstance(value, Tensor):
            return self._own_context.constant(to_array(value) if isinstance(value, torch.Tensor) else value)
        if value.context is not self._own_context:
            raise ValueError(f"the input {value._handle} belongs to another context than the model")
        return value

    def _parts(self, path: str, source: torch.nn.Module) -> Iterator[tuple[str, Model]]:
        yield path, self
        for name, child in _children(source):
            part = getattr(self, name, None)
            if not isinstance(part, Model) or part._exporter.module is not child:
                raise ValueError(f"{dotted(path, name)} has been replaced: change the PyTorch module, and then load it")
            yield from part._parts(dotted(path, name), child)

    def _own_tensors(self, path: str, adapting: Adapting) -> Iterator[tuple[str, Tensor]]:
        adapters = self._adapters
        for name, like in own_tensors(self._exporter.module):
            tensor = getattr(self._unsaved if hasattr(self._unsaved, name) else self, name)
            if not isinstance(tensor, Tensor) or tensor.shape != like.shape:
                raise ValueError(f"{dotted(path, name)} must be a tensor of shape {tuple(like.shape)}, not {tensor!r}")
            if name in self._weight_matrices and (adapter := adapters.get(_layer_name(name))):
                tensor = adapting.merged(tensor, adapter, self._weight_matrices[name], self.training)
            yield name, tensor

    def _linear_weights(self) -> dict[str, Tensor]:
        weights = ((name, getattr(self, name), is_transposed) for name, is_transposed in self._weight_matrices.items())
        return {_layer_name(name): weight.T if is_transposed else weight for name, weight, is_transposed in weights}

    def _merge_adapters(self) -> None:
        merged = self._merged_weights()
        for name, is_transposed in self._weight_matrices.items():
            if (layer := _layer_name(name)) in self._adapters:
                setattr(
                    self, name, frozen_leaf(merged[layer].T if is_transposed else merged[layer], getattr(self, name))
                )


class _Container(Model):
    """A Sequential, ModuleList or ModuleDict."""

    def __len__(self) -> int:
        return len(self._exporter.module)

    def __getitem__(self, key: int | str) -> Any:
        names = [name for name, _ in _children(self._exporter.module)]
        if not isinstance(key, int) and key not in names:
            raise KeyError(key)
        return getattr(self, names[key] if isinstance(key, int) else key)


def _children(module: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    """Unlike `named_children`, it gives a child under each of its names."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def _layer_name(parameter: str) -> str:
    return "" if parameter == "weight" else parameter.removesuffix("_weight")


def _leaf(context: Context, tensor: torch.Tensor, name: str) -> Tensor:
    if tensor.is_meta or tensor.layout is not torch.strided or tensor.is_complex() or tensor.is_quantized:
        raise UnsupportedError(f"{name} is not a dense tensor of real values")
    if not isinstance(tensor, torch.nn.Parameter) or not tensor.is_floating_point():
        return context.state(to_array(tensor), name=name)
    parameter = context.param(to_array(tensor), name=name)
    parameter.requires_grad = tensor.requires_grad
    return parameter


def _mirror(context: Context, module: Any, hollow: Any, path: str, made: dict[int, Any]) -> Model:
    """`made` holds what each module and tensor has become, so that shared ones stay shared."""
    if id(module) not in made:
        model = made[id(module)] = _Container() if isinstance(module, _CONTAINERS) else Model()
        attributes = vars(model)
        attributes.update(training=module.training, _own_context=context, _exporter=Exporter(hollow))
        attributes.update(_unsaved=SimpleNamespace(), _weight_matrices={})
        for name in (*module._parameters, *module._buffers, *module._modules):
            if name in attributes or hasattr(Model, name):
                raise UnsupportedError(f"{dotted(path, name)} has a name that gradloom's modules use themselves")
        for name, tensor in own_tensors(module):
            if id(tensor) not in made:
                made[id(tensor)] = _leaf(context, tensor, dotted(path, name))
            owner = model._unsaved if name in module._non_persistent_buffers_set else model
            vars(owner)[name] = made[id(tensor)]
        for name, child in _children(module):
            attributes[name] = _mirror(context, child, hollow._modules[name], dotted(path, name), made)
    return made[id(module)]  # type: ignore[no-any-return]


def _find_layers(model: Model, finder: LayerFinder) -> None:
    for _, part in model._parts("", model._exporter.module):
        source, layers = part._exporter.module, {}
        if not isinstance(source, torch.nn.Embedding):  # Its table may be tied to a layer's weight.
            nodes = {name: getattr(part, name)._handle.id for name, _ in source.named_parameters(recurse=False)}
            layers = {name: finder.is_transposed[node] for name, node in nodes.items() if node in finder.is_transposed}
        if isinstance(source, torch.nn.Linear) and "weight" in source._parameters:
            layers["weight"] = False
        part._weight_matrices = layers


def load(
    context: Context, module: torch.nn.Module, example_inputs: Any = (), example_kwargs: Mapping[str, Any] | None = None
) -> Model:
    """Copies a PyTorch module into `context`, and leaves it as it was.

    `example_inputs` are the arguments of one call: a tuple, a single tensor, or a dict of keyword arguments. The model
    takes other shapes too. What the call needs and gradloom lacks is listed in one UnsupportedError.
    """
    if not isinstance(context, Context):
        raise TypeError(f"load: expected a Context and then a module, not {type(context).__name__}")
    if not isinstance(module, torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise TypeError(f"load: expected a torch.nn.Module that is not scripted, not {type(module).__name__}")
    if isinstance(module, torch._dynamo.OptimizedModule):
        module = module._orig_mod
    if any(map(torch.nn.parameter.is_lazy, module.parameters())):
        raise ValueError("load: the module has lazy parameters; call it once first")
    options = dict(example_kwargs or {})
    if isinstance(example_inputs, Mapping):
        example_inputs, options = (), {**example_inputs, **options}
    arguments = example_inputs if isinstance(example_inputs, tuple | list) else (example_inputs,)
    model, finder = _mirror(context, module, hollow_copy(module, "meta"), "", {}), LayerFinder()
    model._applied(finder, *arguments, **options)
    _find_layers(model, finder)
    return model

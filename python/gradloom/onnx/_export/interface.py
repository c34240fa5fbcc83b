"""A model with its example inputs and dynamic axes, which can be built at any sizes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ... import _core
from ..._arrays import Array, natural_dtype
from ..._frontend import Context, Tensor
from ..._frontend.objects import open_contexts
from ..._frontend.transforms import rolled_loops
from ..._frontend.trees import leaves_of
from ...nn import Module
from .._model import Model
from .._values import DType
from .fitting import Sizes
from .primitives import RULES
from .program import Program, read_program

DynamicAxes = Mapping[str, Mapping[int, str] | Sequence[int]]


class Interface:
    def __init__(self, model: Callable[..., Any], inputs: Any, input_names: Sequence[str] | None) -> None:
        self._model = model
        self._keywords = list(inputs) if isinstance(inputs, Mapping) else []
        given = list(inputs.values() if self._keywords else inputs if isinstance(inputs, tuple | list) else [inputs])
        if not given or not all(isinstance(value, Tensor | np.ndarray) for value in given):
            raise TypeError("export: the example inputs must be a tensor or an array, or a tuple or dict of them")
        self.context = _context_of(model, given)
        self.names = self._names(given, input_names or ())
        self.examples: list[Array] = [
            value.numpy() if isinstance(value, Tensor) else value.astype(natural_dtype(value)) for value in given
        ]
        self.sizes: dict[str, int] = {}  # Of the dynamic axes, in the examples.
        self._axes: dict[str, dict[int, str]] = {}
        self.output_keys: list[str] = []  # If the model returns a dict.

    def declared_axes(self) -> DynamicAxes:
        """An imported model's own dynamic axes, or else the first axis of each input that has the first one's size."""
        if isinstance(self._model, Model):
            shapes = {value.name: value.shape or () for value in self._model.inputs}
            keys = self._keywords or list(shapes)
            found = {
                name: {
                    axis: size or f"{name}_{axis}"
                    for axis, size in enumerate(shapes.get(key, ()))
                    if not isinstance(size, int)
                }
                for name, key in zip(self.names, keys, strict=False)
            }
            if any(found.values()):
                return found
        batch = self.examples[0].shape[:1]
        return {
            name: {0: "batch"}
            for name, x in zip(self.names, self.examples, strict=True)
            if batch and x.shape[:1] == batch
        }

    def choose_axes(self, dynamic_axes: DynamicAxes) -> None:
        for name, example in zip(self.names, self.examples, strict=True):
            self._axes[name] = labels_of(name, dynamic_axes.get(name, {}), example.ndim)
            for axis, label in self._axes[name].items():
                size = example.shape[axis]
                if not size:
                    raise ValueError(f"export: the example of {name!r} is empty along its dynamic axis {label!r}")
                if self.sizes.setdefault(label, size) != size:
                    raise ValueError(f"export: {label!r} has size {size} in {name!r}, and {self.sizes[label]} before")

    def build(self, sizes: Sizes) -> Program:
        inputs = []
        for name, example in zip(self.names, self.examples, strict=True):
            labels = self._axes[name]
            shape = [sizes[labels[axis]] if axis in labels else size for axis, size in enumerate(example.shape)]
            inputs.append(_stand_in(self.context, shape, example.dtype))
        with rolled_loops(bool(sizes)):
            result = (
                self._model(**dict(zip(self._keywords, inputs, strict=True)))
                if self._keywords
                else self._model(*inputs)
            )
        outputs = leaves_of(result)
        if not outputs or not all(isinstance(output, Tensor) for output in outputs):
            raise TypeError("export: the model must return a tensor, or tuples, lists and dicts of tensors")
        is_flat_dict = isinstance(result, dict) and all(isinstance(value, Tensor) for value in result.values())
        self.output_keys = list(map(str, result)) if is_flat_dict else []
        program = read_program([output._handle for output in outputs], RULES, [x._handle for x in inputs])
        for node, name in zip(program.inputs, self.names, strict=False):
            node.name = name
        return program

    def _names(self, given: list[Any], chosen: Sequence[str]) -> list[str]:
        if isinstance(chosen, str) or len(chosen) > len(given):
            raise ValueError(f"export: input_names must list at most {len(given)} names, not {chosen!r}")
        declared = [value.name for value in self._model.inputs] if isinstance(self._model, Model) else []
        names = list(chosen)
        for place in range(len(chosen), len(given)):
            own = [*self._keywords[place:][:1], getattr(given[place], "name", None), *declared[place:][:1]]
            names.append(next(filter(None, own), f"input_{place}" if place else "input"))
        if len(set(names)) < len(names):
            raise ValueError(f"export: the inputs need different names, not {names}")
        return names


def labels_of(name: str, axes: Mapping[int, str] | Sequence[int], rank: int) -> dict[int, str]:
    """A list of axes gets names of its own."""
    if not isinstance(axes, Mapping | list | tuple):
        raise TypeError(f"export: dynamic_axes[{name!r}] must map axes to names, as {{0: 'batch'}} does, not {axes!r}")
    labels = {}
    for axis in axes:
        label = axes[axis] if isinstance(axes, Mapping) else f"{name}_{axis}"
        if not isinstance(axis, int) or not isinstance(label, str) or not label:
            raise TypeError(f"export: dynamic_axes[{name!r}] must map axes to names, not {axis!r} to {label!r}")
        if not -rank <= axis < rank:
            raise ValueError(f"export: dynamic_axes names axis {axis} of {name!r}, which has {rank} axes")
        labels[axis % rank] = label
    return labels


def _stand_in(context: Context, shape: list[int], dtype: DType) -> Tensor:
    """An input that takes no memory. The marker keeps ops from seeing that it repeats one value."""
    repeated = _core.broadcast_to(context.input((), dtype)._handle, shape)
    return context._wrap(_core.stop_gradient(repeated))


def _context_of(model: Callable[..., Any], given: list[Any]) -> Context:
    weights = [*model.parameters(), *model.buffers()] if isinstance(model, Module) else []
    known = [value.context for value in (*given, *weights) if isinstance(value, Tensor)]
    return (known or ([model._context] if isinstance(model, Model) else open_contexts()) or [Context()])[0]

"""Exporting a module for each set of shapes and modes that it is called with."""

from __future__ import annotations

import copy
import pickle
import random
import traceback
import warnings
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from ._templates import Template, take_apart
from ._tracer import source_line
from ._values import UnsupportedError

MOST_PROGRAMS = 32


def own_tensors(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Its parameters and buffers, without those of its children. A tensor comes under each of its names."""
    return ((name, value) for name, value in (module._parameters | module._buffers).items() if value is not None)


def hollow_copy(module: torch.nn.Module, device: str) -> torch.nn.Module:
    """A copy whose parameters and buffers hold no values. None are tied, so a trace tells their uses apart."""

    def blank(tensor: torch.Tensor) -> torch.Tensor:
        empty = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        return torch.nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else empty

    tensors = [tensor for part in module.modules() for _, tensor in own_tensors(part)]
    attributes = (value for part in module.modules() for value in vars(part).values())
    memo = {id(value): value.detach().cpu().clone() for value in attributes if isinstance(value, torch.Tensor)}
    hollow = copy.deepcopy(module, memo | {id(tensor): blank(tensor) for tensor in tensors})
    if len(set(map(id, tensors))) < len(tensors):
        for part in hollow.modules():
            for name, tensor in list(own_tensors(part)):
                setattr(part, name, blank(tensor))
    return hollow


class Program(NamedTuple):
    exported: torch.export.ExportedProgram  # Its parameters and buffers have the prefix "module.".
    result: Template
    assigned: list[str]  # The buffers that forward replaces. Their values are the first outputs.
    problems: list[str]


class _FunctionFinder(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Export follows the forward of a torch.autograd.Function, and would drop its backward without a word."""

    def __init__(self) -> None:
        super().__init__()
        self.problems: list[str] = []

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling() and not torch._C._is_fwd_grad_enabled():
            frames = traceback.extract_stack()
            calls = [place for place, frame in enumerate(frames) if frame.filename == torch.autograd.function.__file__]
            if calls and (line := source_line("".join(traceback.format_list(frames[: calls[-1]])))):
                self.problems.append(f"the backward of a torch.autograd.Function, at {line}")
        return function(*arguments, **(options or {}))


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """Takes and returns only tensors, as export needs."""

    def __init__(self, module: torch.nn.Module, call: Template, found: dict[str, Any]) -> None:
        super().__init__()
        self.module, self._call, self._report = module, call.filled, found.update

    def forward(self, *inputs: torch.Tensor) -> Any:
        arguments, options = self._call(inputs)
        before = dict(self.module.named_buffers(remove_duplicate=False))
        with _FunctionFinder() as finder:
            returned = self.module(*arguments, **options)
        result, outputs = take_apart(returned, torch.Tensor)
        after = dict(self.module.named_buffers(remove_duplicate=False))
        assigned = [name for name in before if name in after and after[name] is not before[name]]
        self._report(result=result, assigned=assigned, problems=finder.problems)
        return [after[name] for name in assigned] + outputs


def _generator_states() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


class Exporter:
    """`module` is hollow, and is never run itself."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self._programs: OrderedDict[Hashable, Program] = OrderedDict()

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Exporter, (self.module,)

    def program(self, call: Template, inputs: Sequence[tuple[Any, Any]], modes: Sequence[bool]) -> Program:
        """`inputs` are shapes and dtypes, and `modes` the `training` of each of `module.modules()`."""
        key = (call, *inputs, *modes)
        if key not in self._programs:
            generators = _generator_states()
            with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
                program = self._export(call, inputs, modes)
            if _generator_states() != generators:  # The numbers that it drew are constants of this program.
                return program
            self._programs[key] = program
            if len(self._programs) > MOST_PROGRAMS:
                self._programs.popitem(last=False)
        self._programs.move_to_end(key)
        return self._programs[key]

    def _export(self, call: Template, inputs: Sequence[tuple[Any, Any]], modes: Sequence[bool]) -> Program:
        # Nothing touches these tensors' pages, so they take no memory.
        module, found = hollow_copy(self.module, "cpu"), dict[str, Any]()
        for part, mode in zip(module.modules(), modes, strict=True):
            part.training = mode
        examples = tuple(torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in inputs)
        try:
            with warnings.catch_warnings():  # PyTorch's own recurrent layers set off this warning.
                warnings.filterwarnings("ignore", r"The tensor attributes? (\S+\._flat_weights\S+ )+were assigned")
                exported = torch.export.export(_Flat(module, call, found), examples, strict=False)
        except Exception as error:
            line = source_line("".join(traceback.format_tb(error.__traceback__)))
            summary = str(error).strip().partition("\n")[0] + f", at {line}" * bool(line)
            if isinstance(error, torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode):
                raise UnsupportedError(f"Python code depends on a tensor's values, at {line}") from error
            shapes = ", ".join(str(shape) for shape, _ in inputs)
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{type(module).__name__} cannot be exported for the shapes {shapes}: {summary}") from error
        return Program(exported, **found)

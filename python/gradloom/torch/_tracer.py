"""Builds gradloom tensors from the ATen ops that PyTorch code dispatches.

The code runs on tensors without data, which give each result's shape, dtype and strides. Autograd is off, so composite
ops such as `linear` and `lstm` arrive whole, and are decomposed only if the table lacks them.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from .. import _ops as ops
from .._frontend import Context, Tensor
from ._aten import DECOMPOSITIONS, TABLE, Result
from ._places import Detached, Place, View
from ._values import UnsupportedError, to_array

# Takes the name of an op in the table, its converter's arguments, and gives the result or NotImplemented.
Override = Callable[..., Any]

_FRAME = re.compile(r'File "(.+)", line (\d+), in .*(?:\n ++(?!File ")(.*))?')


def source_line(stack_trace: str | None) -> str | None:
    """The innermost frame outside PyTorch."""
    for file, number, code in reversed(_FRAME.findall(stack_trace or "")):
        is_generated = file.startswith("<") and not code.strip() and file != "<stdin>"
        if not is_generated and not any(
            Path(file).is_relative_to(Path(own).parent) for own in (torch.__file__, __file__)
        ):
            return f"{file}:{number}" + f": {code.strip()}" * bool(code.strip())
    return None


def _name(op: Any) -> str:
    return str(op.overloadpacket.__name__) if op.namespace in ("aten", "prims") else str(op.overloadpacket)


class Tracer(TorchDispatchMode):  # type: ignore[misc]
    """`dtypes` names the dtype that stands for each of PyTorch's."""

    def __init__(self, context: Context, dtypes: Mapping[Any, str], override: Override | None = None) -> None:
        super().__init__()
        self._context, self._dtypes, self._override = context, dtypes, override
        self._fakes = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self._places: dict[torch.Tensor, Place] = {}  # Not by `id`, which a new tensor may take over from a freed one.
        self._depth = 0

    @contextlib.contextmanager
    def tracing(self, records_gradients: bool) -> Iterator[None]:
        with torch.inference_mode(), torch.set_grad_enabled(records_gradients), self._fakes, self:
            yield

    def dtype_for(self, tensor: torch.Tensor) -> str:
        if tensor.device.type != "cpu" or tensor.layout is not torch.strided or tensor.is_nested:
            raise UnsupportedError("gradloom takes dense tensors on the CPU")
        if tensor.dtype not in self._dtypes:
            raise UnsupportedError(f"gradloom has no {tensor.dtype}")
        return self._dtypes[tensor.dtype]

    def stand_in(self, value: Tensor, dtype: Any, strides: Any = None) -> torch.Tensor:
        """What the traced code gets for `value`."""
        with _disable_current_modes(), self._fakes:
            fake = torch.empty(value.shape, dtype=dtype, device="cpu")
            fake = fake if strides is None else fake.new_empty_strided(value.shape, strides)
        self._places[fake] = Place(value, fake)
        return fake

    def place_of(self, tensor: torch.Tensor) -> Place:
        if tensor not in self._places:  # A literal, such as torch.tensor([1, 2]), has data.
            if isinstance(tensor, FakeTensor):
                raise UnsupportedError("gradloom does not give the positions of a pool's maxima")
            with _disable_current_modes():
                value = self._context.constant(to_array(tensor), self.dtype_for(tensor))
            self._places[tensor] = Place(value, tensor)
        return self._places[tensor]

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if op is torch.ops.prim.device.default:
            return op(*arguments)
        self._depth += 1
        try:
            return self._dispatch(op, arguments, options or {})
        except (DataDependentOutputException, DynamicOutputShapeException):
            reason = "a shape or a Python number depends on a tensor's values"
        except UnsupportedError as error:
            reason = str(error)
        finally:
            self._depth -= 1
        raise UnsupportedError(reason if self._depth else f"{op.overloadpacket}" + f" ({reason})" * bool(reason))

    def _dispatch(self, op: Any, arguments: Any, options: dict[str, Any]) -> Any:
        schema = op._schema
        if not schema.is_mutable and not any("Tensor" in str(result.type) for result in schema.returns):
            return op(*arguments, **options)  # A question about a shape, or an assertion.
        if schema.is_mutable:
            result = self._in_place(op, arguments, options)
        elif _name(op) in TABLE:
            result = (self._view if op.is_view else self._converted)(op, arguments, options)
        else:
            result = NotImplemented
        with self:
            if result is NotImplemented and _name(op) in DECOMPOSITIONS:
                result = DECOMPOSITIONS[_name(op)](*arguments, **options)
            if result is NotImplemented and op._can_decompose():
                result = op.decompose(*arguments, **options)
            if result is NotImplemented and op in decomposition_table:
                result = decomposition_table[op](*arguments, **options)
        if result is NotImplemented:
            raise UnsupportedError
        return result

    def _in_place(self, op: Any, arguments: Any, options: dict[str, Any]) -> Any:
        name = _name(op).removesuffix("_")
        functional = getattr(torch.ops.aten, f"{name}_functional", None) or getattr(torch.ops.aten, name, None)
        if name == _name(op) or functional is None:
            return NotImplemented
        # The dispatcher leaves out defaults, and those of the functional op may differ.
        defaults = [argument.default_value for argument in op._schema.arguments if not argument.kwarg_only]
        target, others = arguments[0], [*arguments[1:], *defaults[len(arguments) :]]
        with self:
            changed = self.place_of(functional(target, *others, **options))
        if torch.Tag.inplace_view in op.tags:
            if not isinstance(changed, View) or not self.place_of(target).is_reshapable:
                raise UnsupportedError
            self.place_of(target).layout = target.detach()
            self._places[op(*arguments, **options)], changed.layout = changed, target
        else:
            place = self.place_of(target)
            place.write(changed.read().astype(place.first.dtype), torch.is_grad_enabled())
            if getattr(target, "constant", None) is not None:  # PyTorch follows the values of small literals.
                op(*arguments, **options)
        return target

    def _view(self, op: Any, arguments: Any, options: dict[str, Any]) -> Any:
        source, *settings = arguments
        parent, fake, records = self.place_of(source), op(*arguments, **options), torch.is_grad_enabled()
        if fake is source:
            return fake

        def select(whole: Tensor) -> Tensor:
            out = Result(self._context, shape, dtype if whole.dtype == parent.first.dtype else whole.dtype.name)
            part = _built(TABLE[_name(op)], out, whole, *settings, **options).reshape(shape)
            return part if records else ops.stop_gradient(part)

        shape, dtype = tuple(fake.shape), self.dtype_for(fake)
        kind = Detached if _name(op) == "detach" else View
        self._places[fake] = kind(parent, fake, select, lambda whole: op(whole, *settings, **options))
        return fake

    def _converted(self, op: Any, arguments: Any, options: dict[str, Any]) -> Any:
        def read(item: Any) -> Any:
            return self.place_of(item).read() if isinstance(item, torch.Tensor) else item

        operands, settings = map_aggregate((arguments, options), read)
        result = op(*arguments, **options)
        if arguments and result is arguments[0]:  # As dropout's is outside training.
            return result
        fakes = list(result) if isinstance(result, list | tuple) else [result]
        out, values = Result(self._context, tuple(fakes[0].shape), self.dtype_for(fakes[0])), NotImplemented
        if self._override:
            values = _built(self._override, _name(op), out, *operands, **settings)
        if values is NotImplemented:
            values = _built(TABLE[_name(op)], out, *operands, **settings)
        if values is NotImplemented:
            return NotImplemented
        for fake, value in zip(fakes, values if isinstance(values, tuple) else (values,), strict=False):
            value = _built(value.astype(self.dtype_for(fake)).reshape, tuple(fake.shape))
            self._places[fake] = Place(value if torch.is_grad_enabled() else ops.stop_gradient(value), fake)
        return result


def _built(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """PyTorch has accepted these arguments, so what gradloom refuses is its own limit."""
    try:
        return function(*arguments, **options)
    except (TypeError, ValueError) as error:
        raise UnsupportedError(str(error)) from None

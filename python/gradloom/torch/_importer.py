"""From an exported program to gradloom tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import InputKind
from torch.fx.node import map_aggregate, map_arg

from .. import _core, _ops as ops
from .._frontend import Context, Tensor
from .._frontend.objects import call
from ._export import Program
from ._tracer import Override, Tracer, source_line
from ._values import DTYPES, UnsupportedError

# As everywhere in gradloom, float64 becomes float32.
_DTYPES = DTYPES | {torch.float64: "float32"}
# Stands for a size or a number that only the data would tell, while the search for unsupported ops goes on.
_UNKNOWN = 2


class _Importer:
    def __init__(self, context: Context, override: Override | None) -> None:
        self.tracer, self._context = Tracer(context, _DTYPES, override), context
        self.problems: list[str] = []

    def run(self, module: torch.fx.GraphModule, arguments: Sequence[Any]) -> Any:
        inputs, values = iter(arguments), dict[Any, Any]()
        for node in module.graph.nodes:
            operands, options = map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return operands[0]
            if node.op == "call_function":
                values[node] = self._attempt(node, operands, options)
            else:
                values[node] = next(inputs) if node.op == "placeholder" else getattr(module, node.target)
        raise AssertionError("a graph ends in its output")

    def _attempt(self, node: torch.fx.Node, operands: Any, options: Any) -> Any:
        try:
            return self._call(node.target, operands, options)
        except UnsupportedError as error:
            self.problems.append(f"{error}{_location(node)}")
        except Exception:
            if not self.problems:  # Otherwise it may only follow from a value that was made up.
                raise
        return map_aggregate(node.meta.get("val"), self._made_up)

    def _call(self, target: Any, operands: Any, options: Any) -> Any:
        if target is torch.ops.higher_order.wrap_with_set_grad_enabled:
            with torch.set_grad_enabled(operands[0]):
                return self.run(operands[1], operands[2:])
        if target is torch.ops.higher_order.wrap_with_autocast:
            with torch.autocast(*operands[:4]):
                return self.run(operands[4], operands[5:])
        if target is torch.ops.higher_order.cond and isinstance(choice := operands[0], torch.Tensor):
            branches = zip(*(self.run(branch, operands[3]) for branch in operands[1:3]), strict=True)
            return [torch.where(choice.reshape(()).bool(), *pair) for pair in branches]
        if isinstance(target, torch._ops.HigherOrderOperator):
            raise UnsupportedError(f"torch.ops.higher_order.{target.name()}")
        return target(*operands, **options)

    def _made_up(self, like: Any) -> Any:
        if not isinstance(like, torch.Tensor):
            return _UNKNOWN
        shape = [size if isinstance(size, int) else _UNKNOWN for size in like.shape]
        dtype = like.dtype if like.dtype in _DTYPES else torch.float32
        return self.tracer.stand_in(self._context.input(shape, _DTYPES[dtype]), dtype)


def _location(node: torch.fx.Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path.startswith("module.")]
    line = source_line(node.meta.get("stack_trace"))
    return (f" in {paths[-1].removeprefix('module.')}" if paths else "") + f", at {line}" * bool(line)


def _updating(value: Tensor, state: Tensor, keep: float, addend: Tensor) -> Tensor:
    """`value`, in a graph that then also sets `state` to `keep * state + addend`."""
    return call(_core.updating_state, value, state, keep, addend)


def _with_write(outputs: list[Tensor], state: Tensor, value: Tensor) -> list[Tensor]:
    """Makes a graph write `value` once, whichever of the outputs it has. Counters add up over several calls."""
    keep, addend = (1, value - state) if state.dtype.kind == "i" else (0, value)
    nothing = _updating(ops.zeros_like(state), state, keep, addend)
    return [_updating(output, state, 1, nothing) for output in outputs]


def imported(
    context: Context,
    program: Program,
    tensors: Mapping[str, Tensor],
    inputs: Sequence[Tensor],
    override: Override | None,
) -> Any:
    """The program's result for `inputs`, with `tensors` as its parameters and buffers."""
    importer, exported, given = _Importer(context, override), program.exported, iter(inputs)
    tracer, arguments, stored = importer.tracer, [], {}
    placeholders = exported.graph.find_nodes(op="placeholder")
    with torch.autocast("cpu", enabled=False), tracer.tracing(records_gradients=True):
        for spec, node in zip(exported.graph_signature.input_specs, placeholders, strict=True):
            if spec.kind is InputKind.USER_INPUT:
                arguments.append(tracer.stand_in(next(given), node.meta["val"].dtype))
            elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
                name = spec.target.removeprefix("module.")
                arguments.append(tracer.stand_in(tensors[name], node.meta["val"].dtype))
                stored[name] = tracer.place_of(arguments[-1])
            else:
                arguments.append(exported.constants[spec.target])
        results = importer.run(exported.graph_module, arguments)
        problems = program.problems + importer.problems
        outputs = [] if problems else [tracer.place_of(result).read() for result in results]
    values = {name: place.read() for name, place in stored.items()} | dict(zip(program.assigned, outputs, strict=False))
    outputs = outputs[len(program.assigned) :]
    for name, value in values.items():
        if value is (state := tensors[name]):
            continue
        if state._handle.op != "state":
            problems.append(f"a write to the parameter {name}")
        elif (value.shape, value.dtype) != (state.shape, state.dtype):
            problems.append(f"a new shape or dtype for the buffer {name}")
        elif not np.isfinite(state.numpy()).all():
            problems.append(f"a write to the buffer {name}, which holds values that are not finite")
        else:
            outputs = _with_write(outputs, state, value)
    if problems:
        raise UnsupportedError(
            "\n  ".join(["gradloom cannot run these parts of the module:", *dict.fromkeys(problems)])
        )
    return program.result.filled(outputs)

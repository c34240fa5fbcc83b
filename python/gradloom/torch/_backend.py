"""The backend of `torch.compile`.

A Dynamo graph runs as stages: gradloom takes nodes for as long as it can, PyTorch takes the one that it cannot, and so
on. Stages are built from the values at hand, so every size is known, even one that depends on data.
"""

from __future__ import annotations

import threading
import warnings
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch._dynamo
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from ._stages import Stage, Trace, Values, evaluate
from ._tracer import source_line
from ._values import UnsupportedError

# Of shapes, modes and sets of parameters, for each stage. PyTorch runs any further ones.
MOST_VARIANTS = 128
_MOST_LISTED = 12

# Dynamo would keep LSTM and GRU from every backend, and has no way to ask for them for only one.
torch._dynamo.config.allow_rnn = True


class FallbackWarning(UserWarning):
    """Part of a compiled module runs in PyTorch."""


class _Variant(NamedTuple):
    """What runs the nodes up to `end`, if the `checked` ones have this signature. No stage means PyTorch."""

    checked: list[Node]
    signature: list[Any]
    stage: Stage | None
    end: int


def _described(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        if value.layout is not torch.strided or value.is_nested:
            return value.layout
        return type(value), value.shape, value.stride(), value.dtype, value.requires_grad, value.is_cpu
    return list(map(_described, value)) if isinstance(value, tuple | list) else (type(value), value)


def _signature(reads: Sequence[Node], values: Values) -> list[Any]:
    autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    modes = torch.is_grad_enabled(), autocast, torch.get_num_threads(), torch._C._are_functorch_transforms_active()
    return [modes, *(_described(values[node]) for node in reads)]


def _is_guarded(node: Node) -> bool:
    """Whether Dynamo has already checked all that a signature would say of it."""
    example = node.meta.get("example_value")
    if node.op != "placeholder" or not isinstance(example, torch.Tensor) or example.layout is not torch.strided:
        return False
    return not example.is_nested and all(type(size) is int for size in (*example.shape, *example.stride()))


def _variant(reads: Sequence[Node], values: Values, stage: Stage | None, end: int) -> _Variant:
    checked = [node for node in reads if not _is_guarded(node)]
    return _Variant(checked, _signature(checked, values), stage, end)


def _changes_a_mode(node: Node) -> bool:
    """As entering `no_grad` or `autocast` does. Dynamo gives an example of every tensor and symbolic number."""
    return not any("example_value" in other.meta for other in (node, *node.all_input_nodes))


def _reads_a_float(node: Node) -> bool:
    """Dynamo passes a Python float that changes as a tensor, and unpacks it where it is used."""
    source = node.args[0] if node.op == "call_method" and node.target == "item" else None
    return bool(source and getattr(source.meta.get("grapharg"), "pass_arg_as_tensor", False))


class _CompiledGraph:
    def __init__(self, module: GraphModule, warned: set[str]) -> None:
        graph, self._module, self._warned = module.graph, module, warned
        self._inputs, (self._output,) = graph.find_nodes(op="placeholder"), graph.find_nodes(op="output")
        attributes = graph.find_nodes(op="get_attr")
        self._attributes = {node: torch.fx.graph_module._get_attr(module, node.target) for node in attributes}
        self._floats = list(filter(_reads_a_float, graph.nodes))
        calls = [node for node in graph.nodes if node.op.startswith("call") and not _reads_a_float(node)]
        self._nodes = [node for node in calls if node.target is not torch._C._log_api_usage_once]
        self._mode_changes = {place for place, node in enumerate(self._nodes) if _changes_a_mode(node)}
        users = [*self._nodes, self._output]
        self._last_use = {source: place for place, node in enumerate(users) for source in node.all_input_nodes}
        self._variants: defaultdict[int, list[_Variant]] = defaultdict(list)  # The one that ran last comes first.
        self._moving: set[Node] = set()  # Parameters that are copied, because their memory has been replaced.
        self._lock = threading.RLock()

    def __call__(self, *inputs: Any) -> Any:
        values = dict(zip(self._inputs, inputs, strict=True)) | self._attributes
        for node in self._floats:
            values[node] = evaluate(node, values)
        start, problems = 0, list[str]()
        while start < len(self._nodes):
            if start in self._mode_changes:
                values[self._nodes[start]] = evaluate(self._nodes[start], values)
                start += 1
                continue
            with self._lock:
                variant, tensors = self._find(start, values) or self._add(start, values, problems)
            if variant.stage:
                variant.stage.run(tensors, values)
            else:
                for node in self._nodes[start : variant.end]:
                    values[node] = evaluate(node, values)
            start = variant.end
            if start < len(self._nodes):
                for node in (*variant.checked, self._nodes[start - 1]):
                    if self._last_use.get(node, 0) < start:
                        values.pop(node, None)
        if problems:
            self._warn(problems)
        return map_arg(self._output.args[0], values.__getitem__)

    def _find(self, start: int, values: Values) -> tuple[_Variant, list[torch.Tensor]] | None:
        variants, checked, signature = self._variants[start], None, None
        for variant in list(variants):
            if variant.checked != checked:
                checked, signature = variant.checked, _signature(variant.checked, values)
            if variant.signature != signature:
                continue
            if not variant.stage:
                return variant, []
            tensors = variant.stage.arguments(values)
            pairs = zip(variant.stage.inputs, tensors, strict=True)
            others = [(given.shared, x) for given, x in pairs if given.shared and given.shared.address != x.data_ptr()]
            if not others:
                self._put_first(start, variant)
                return variant, tensors
            if moved := {id(tensor) for shared, tensor in others if shared.owner() is tensor}:
                self._moving.update(node for node in variant.stage.reads if id(values[node]) in moved)
                self._variants[start] = [other for other in self._variants[start] if other is not variant]
        return None

    def _add(self, start: int, values: Values, problems: list[str]) -> tuple[_Variant, list[torch.Tensor]]:
        if len(self._variants[start]) >= MOST_VARIANTS:
            problems.append(f"each new shape or number after the first {MOST_VARIANTS}{_location(self._nodes[start])}")
            return _Variant([], [], None, len(self._nodes)), []
        end, trace = self._traced(start, len(self._nodes), values, problems)
        if end == start:
            reads = self._nodes[start].all_input_nodes
            self._put_first(start, variant := _variant(reads, values, None, start + 1))
            return variant, []
        trace = trace or self._traced(start, end, values, problems)[1]
        assert trace
        stage = trace.stage([node for node in self._nodes[start:end] if self._last_use.get(node, 0) >= end])
        self._put_first(start, variant := _variant(stage.reads, values, stage, end))
        tensors = stage.arguments(values)
        if shared := [tensor for given, tensor in zip(stage.inputs, tensors, strict=True) if given.shared]:
            # Dynamo keeps its graphs for good, and this would keep a dropped model's memory.
            weakref.finalize(shared[0], _drop_orphans, weakref.ref(self), start).atexit = False
        return variant, tensors

    def _traced(self, start: int, end: int, values: Values, problems: list[str]) -> tuple[int, Trace | None]:
        """How far gradloom gets. There is no trace if a node failed, which may have left a part of itself behind."""
        trace = Trace(values, self._moving)
        for place, node in enumerate(self._nodes[start:end], start):
            if place in self._mode_changes:
                return place, trace
            try:
                trace.add(node)
            except Exception as error:  # If the mistake is the program's, PyTorch will raise it.
                name = getattr(node.target, "__name__", node.target)
                reason = (
                    error if isinstance(error, UnsupportedError) else f"{name} ({str(error).partition(chr(10))[0]})"
                )
                problems.append(f"{reason}{_location(node)}")
                return place, None
        return end, trace

    def _put_first(self, start: int, variant: _Variant) -> None:
        variants = self._variants[start]
        if not variants or variants[0] is not variant:
            for idle in variants[1:2]:  # Two may take turns, as training and evaluation do, and keep their memory.
                if idle is not variant and idle.stage and idle.stage.function:
                    idle.stage.function.rest()
            self._variants[start] = [variant, *(other for other in variants if other is not variant)]

    def _warn(self, problems: list[str]) -> None:
        if new := [problem for problem in dict.fromkeys(problems) if problem not in self._warned]:
            self._warned.update(new)
            lines = new[:_MOST_LISTED] + [f"and {len(new) - _MOST_LISTED} more"] * (len(new) > _MOST_LISTED)
            warnings.warn("\n  ".join(["gradloom leaves these parts to PyTorch:", *lines]), FallbackWarning, 2)


def _drop_orphans(reference: weakref.ref[_CompiledGraph], start: int) -> None:
    def is_orphan(stage: Stage | None) -> bool:
        return bool(stage and any(given.shared and given.shared.owner() is None for given in stage.inputs))

    if graph := reference():
        graph._variants[start] = [variant for variant in graph._variants[start] if not is_orphan(variant.stage)]


def _location(node: Node) -> str:
    line = source_line(node.meta.get("stack_trace"))
    return f", at {line}" * bool(line)


class _Backend:
    """What `torch.compile(module, backend="gradloom")` names."""

    __name__ = "gradloom"

    def __init__(self) -> None:
        self._warned: set[str] = set()

    def __call__(self, module: GraphModule, example_inputs: Sequence[Any]) -> _CompiledGraph:
        return _CompiledGraph(module, self._warned)

    def reset(self) -> None:
        """`torch.compiler.reset` calls it."""
        self._warned.clear()


backend = _Backend()

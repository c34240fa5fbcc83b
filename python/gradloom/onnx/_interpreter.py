"""Building a program's nodes as tensors, and finding beforehand everything that cannot be built."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import defs

from .._frontend import Context
from ._converters import CONVERTERS, Call
from ._program import Node, Program
from ._readings import Readings
from ._values import NeedsStages, UnsupportedError, settled

OLDEST_OPSET = 11
NEWEST_OPSET = 29  # The converters were written against the ops of this opset.


# Given a node, its inputs and its results, gives the results to go on with.
Amend = Callable[[Node, list[Any], list[Any]], list[Any]]


@dataclass
class Interpreter:
    context: Context
    values: dict[str, Any]  # Subgraphs share these, as all names are unique.
    readings: Readings
    amend: Amend | None = None

    def run(self, program: Program, inputs: Sequence[Any]) -> list[Any]:
        self.values.update(program.bound(inputs))
        for node in program.nodes:
            self.build(node)
        return [self.values[name] if name else None for name in program.outputs]

    def build(self, node: Node) -> None:
        inputs = [self.values[name] if name else None for name in node.inputs]
        for name, result in self.results(node, inputs).items():
            self.values[name] = settled(self.context, result)

    def results(self, node: Node, inputs: list[Any], execute: Callable[..., list[Any]] | None = None) -> dict[str, Any]:
        """With `execute`, which runs a subgraph on arrays, the node is computed now instead of being built."""
        call = Call(self.context, node, self.readings, self.run, self._run_apart, execute)
        try:
            with np.errstate(all="ignore"):
                results = CONVERTERS[node.op](call, inputs)
            results = self.amend(node, inputs, results) if self.amend else results
            if any(node.outputs[len(results) :]):
                raise ValueError(f"it gives {len(results)} outputs, not {len(node.outputs)}")
        except (ValueError, TypeError, IndexError, ArithmeticError) as error:
            kinds = (NeedsStages, UnsupportedError, TypeError, *([IndexError] if execute else []))
            raise next((kind for kind in kinds if isinstance(error, kind)), ValueError)(f"{node}: {error}") from error
        return {name: result for name, result in zip(node.outputs, results, strict=False) if name}

    def _run_apart(self, program: Program, constants: dict[str, Any], inputs: Sequence[Any]) -> list[Any]:
        check_supported(program, [])
        return replace(self, values=constants, amend=None).run(program, inputs)


def check_supported(program: Program, other_problems: list[str]) -> None:
    problems = {problem for node in program.all_nodes() for problem in _problems(node)}
    if problems or other_problems:
        raise UnsupportedError("not supported: " + "; ".join([*sorted(problems), *other_problems]))


def _problems(node: Node) -> Iterator[str]:
    if node.op not in CONVERTERS or not 0 < node.opset < 2**31 or not defs.has(node.op, node.opset):
        yield f"op {node.op}" + (f" in opset {node.opset}" if node.op in CONVERTERS else "")
        return
    schema = defs.get_schema(node.op, node.opset)
    if node.opset > defs.onnx_opset_version():
        yield f"opset {node.opset}, which is newer than the installed onnx package"
    elif schema.since_version > NEWEST_OPSET:
        yield f"op {node.op} in opset {node.opset}"
    elif node.opset < OLDEST_OPSET and schema.since_version != defs.get_schema(node.op, OLDEST_OPSET).since_version:
        yield f"opset {node.opset} (onnx.version_converter can raise it to {OLDEST_OPSET})"
    else:
        _check_well_formed(node, schema)
        for name in node.attributes.keys() - schema.attributes.keys():
            yield f"{node.op} attribute {name}"
        yield from CONVERTERS[node.op].problems(node)


def _check_well_formed(node: Node, schema: defs.OpSchema) -> None:
    if not schema.min_input <= len(node.inputs) <= schema.max_input or len(node.outputs) > schema.max_output:
        raise ValueError(f"the {node} cannot have {len(node.inputs)} inputs and {len(node.outputs)} outputs")
    for formal, name in zip(schema.inputs, node.inputs, strict=False):
        # Exporters leave out the unused inputs of Resize even in opset 11, which asks for empty tensors.
        if not name and formal.option == formal.option.Single and node.op != "Resize":
            raise ValueError(f"the {node} lacks its input {formal.name}")
    attributes: dict[str, Any] = dict(schema.attributes)  # onnx's type stubs lack the members of their types.
    for name, attribute in attributes.items():
        if attribute.required and name not in node.attributes:
            raise ValueError(f"the {node} lacks its attribute {name}")
        if node.attribute_types.get(name, int(attribute.type)) != int(attribute.type):
            raise ValueError(f"the attribute {name} of the {node} must have type {attribute.type.name}")

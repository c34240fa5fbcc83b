"""Building a program's nodes as tensors, and finding beforehand everything that cannot be built."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx import defs

from .._frontend import Context
from ._converters import CONVERTERS, Call
from ._program import Node, Program
from ._values import UnsupportedError, settled

OLDEST_OPSET = 11
NEWEST_OPSET = 29  # The converters were written against the ops of this opset.


# Given a node, its inputs and its results, gives the results to go on with.
Amend = Callable[[Node, list[Any], list[Any]], list[Any]]


def run(
    context: Context, values: dict[str, Any], program: Program, inputs: Sequence[Any], amend: Amend | None = None
) -> list[Any]:
    """Adds to `values`, which subgraphs share, as all names are unique."""
    if len(inputs) != len(program.inputs):
        raise ValueError(f"a subgraph with {len(program.inputs)} inputs is given {len(inputs)}")
    values.update(zip(program.inputs, inputs, strict=True))
    for node in program.nodes:
        call = Call(context, node, partial(run, context, values, amend=amend), partial(_run_apart, context))
        try:
            with np.errstate(all="ignore"):
                results = CONVERTERS[node.op](call, given := [values[name] if name else None for name in node.inputs])
            results = amend(node, given, results) if amend else results
            if any(node.outputs[len(results) :]):
                raise ValueError(f"it gives {len(results)} outputs, not {len(node.outputs)}")
            for name, result in zip(node.outputs, results, strict=False):
                if name:
                    values[name] = result if isinstance(result, list) else settled(context, result)
        except (ValueError, TypeError, IndexError, ArithmeticError) as error:
            kind = next((kind for kind in (UnsupportedError, TypeError) if isinstance(error, kind)), ValueError)
            raise kind(f"{node}: {error}") from error
    return [values[name] if name else None for name in program.outputs]


def _run_apart(context: Context, program: Program, constants: dict[str, Any], inputs: Sequence[Any]) -> list[Any]:
    check_supported(program, [])
    return run(context, constants, program, inputs)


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

"""Building a program's nodes as tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._frontend import Context
from ._converters import CONVERTERS, Call
from ._program import Program
from ._support import check_supported
from ._values import UnsupportedError, settled


class Interpreter:
    """Holds the values of one call of a model. Subgraphs share them, as all names are unique."""

    def __init__(self, context: Context, stored: dict[str, Any]) -> None:
        self._context = context
        self._values: dict[str, Any] = {**stored, "": None}

    def run(self, program: Program, inputs: Sequence[Any]) -> list[Any]:
        if len(inputs) != len(program.inputs):
            raise ValueError(f"a subgraph with {len(program.inputs)} inputs is given {len(inputs)}")
        self._values.update((name, value) for name, value in zip(program.inputs, inputs, strict=True) if name)
        for node in program.nodes:
            try:
                with np.errstate(all="ignore"):
                    results = CONVERTERS[node.op](
                        Call(self._context, node, self.run, self._run_apart),
                        [self._values[name] for name in node.inputs],
                    )
                if any(node.outputs[len(results) :]):
                    raise ValueError(f"it gives {len(results)} outputs, not {len(node.outputs)}")
                for name, result in zip(node.outputs, results, strict=False):
                    if name:
                        self._values[name] = result if isinstance(result, list) else settled(self._context, result)
            except (ValueError, TypeError, IndexError, ArithmeticError) as error:
                kind = next((kind for kind in (UnsupportedError, TypeError) if isinstance(error, kind)), ValueError)
                raise kind(f"{node}: {error}") from error
        return [self._values[name] for name in program.outputs]

    def _run_apart(self, program: Program, constants: dict[str, Any], inputs: Sequence[Any]) -> list[Any]:
        check_supported(program, [])
        return Interpreter(self._context, constants).run(program, inputs)

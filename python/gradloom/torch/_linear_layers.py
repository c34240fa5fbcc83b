"""The products with a parameter, which adapters treat as linear layers."""

from __future__ import annotations

from typing import Any

from .. import _core
from .._frontend import Tensor
from ..nn._module import Adapter
from ._aten import TABLE, Result

# The position of each product's weight. Its input comes just before.
_WEIGHT_POSITIONS = {"linear": 1, "matmul": 1, "mm": 1, "addmm": 2}


class LayerFinder:
    """An override that changes nothing. It notes, by node, whether each matrix is stored as (inputs, outputs)."""

    def __init__(self) -> None:
        self.is_transposed: dict[int, bool] = {}

    def __call__(self, op: str, out: Result, *operands: Any, **options: Any) -> Any:
        if op in _WEIGHT_POSITIONS:
            node: _core.Tensor = operands[_WEIGHT_POSITIONS[op]]._handle
            is_transposed = op != "linear"
            while node.op in ("permute", "slice") and len(node.shape) == 2:
                is_transposed ^= node.attrs.get("axes") == [1, 0]
                node = node.inputs[0]
            if len(node.shape) == 2:
                self.is_transposed.setdefault(node.id, is_transposed)
        return NotImplemented


class Adapting:
    """An override for a trace that gets each adapted weight with its adapter merged in, which suits any use of it.

    A plain product with such a weight is computed without merging, which costs less and has the adapter's dropout.
    """

    def __init__(self) -> None:
        self._layers: dict[Tensor, tuple[Tensor, Adapter, bool, bool]] = {}

    def merged(self, weight: Tensor, adapter: Adapter, is_transposed: bool, training: bool) -> Tensor:
        merged = adapter.merged(weight.T).T if is_transposed else adapter.merged(weight)
        self._layers[merged] = weight, adapter, is_transposed, training
        return merged

    def __call__(self, op: str, out: Result, *operands: Any, **options: Any) -> Any:
        position = _WEIGHT_POSITIONS.get(op, 0)
        if not position or options or operands[position] not in self._layers:
            return NotImplemented
        weight, adapter, is_transposed, training = self._layers[operands[position]]
        if is_transposed != (op != "linear"):
            return NotImplemented
        result = TABLE[op](out, *operands[:position], weight, *operands[position + 1 :])
        return result if result is NotImplemented else adapter.added(result, operands[position - 1], training)

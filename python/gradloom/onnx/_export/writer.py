"""Collects ONNX nodes. A value is its name."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import NodeProto, helper, numpy_helper

from ... import _core
from ..._arrays import Array

Handle = _core.Tensor


class Writer:
    def __init__(self, places: Mapping[int, Any]) -> None:
        self.places = places  # By node id; each has the `axis` that the batch lies on.
        self.nodes: list[NodeProto] = []
        self.names: dict[int, str] = {}  # By node id.
        self.batch_input: Handle | None = None
        self._batch = ""
        self._taken: set[str] = set()
        self._numbers: dict[tuple[Any, ...], str] = {}

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """Adds a node. Python floats among the inputs become float32 constants, and integers int64."""
        return self.several(1, op, *inputs, **attributes)[0]

    def several(self, count: int, op: str, *inputs: Any, **attributes: Any) -> list[str]:
        names = [value if isinstance(value, str) else self.number(value) for value in inputs]
        outputs = [self.unique(op.lower()) for _ in range(count)]
        self.nodes.append(helper.make_node(op, names, outputs, **attributes))
        return outputs

    def unique(self, wish: str) -> str:
        name, number = wish, len(self._taken)
        while name in self._taken:
            name, number = f"{wish}_{number}", number + 1
        self._taken.add(name)
        return name

    def constant(self, array: Array) -> str:
        return self("Constant", value=numpy_helper.from_array(array))

    def number(self, value: Any, dtype: DTypeLike | None = None) -> str:
        """A constant for a number or a short list, written once."""
        array = np.asarray(value)
        array = array.astype(dtype or ("float32" if array.dtype.kind == "f" and array.size else "int64"))
        key = (array.dtype.name, array.shape, array.tobytes())
        if key not in self._numbers:
            self._numbers[key] = self.constant(array)
        return self._numbers[key]

    def cast(self, value: str, source: DTypeLike, target: DTypeLike) -> str:
        if np.dtype(source) == np.dtype(target):
            return value
        return self("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(target)))

    def shape(self, node: Handle, sizes: Sequence[int] | None = None) -> str:
        """The shape of `node` at the batch size that the model is run with. `sizes` may differ on its other axes."""
        sizes = list(node.shape if sizes is None else sizes)
        if node.id not in self.places:
            return self.number(sizes)
        axis = self.places[node.id].axis
        parts = sizes[:axis], self.extent(node, axis, sizes[axis]), sizes[axis + 1 :]
        return self("Concat", *filter(None, parts), axis=0)

    def extent(self, node: Handle, axis: int, size: int) -> str:
        """A size or position along an axis of `node`, as a list of one. It grows with the batch if that lies there."""
        if self.batch_input is None or node.id not in self.places or self.places[node.id].axis != axis:
            return self.number([size])
        self._batch = self._batch or self("Shape", self.names[self.batch_input.id], end=1)
        multiple = size // self.batch_input.shape[0]
        return self._batch if multiple == 1 else self("Mul", self._batch, multiple)

    def filled(self, node: Handle, value: float, sizes: Sequence[int] | None = None) -> str:
        """A tensor of one value, with the dtype of `node` and its shape, or `sizes`."""
        carrier = np.dtype("float32") if node.dtype.name == "bfloat16" else node.dtype
        fill = numpy_helper.from_array(np.array([value], carrier))
        return self.cast(self("ConstantOfShape", self.shape(node, sizes), value=fill), carrier, node.dtype)

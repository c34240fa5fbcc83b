"""Finding where the batch lies in each tensor of a graph that was built for one batch size.

The batch spreads from the inputs through each op, and also backwards into tensors that only repeat a value along it,
such as an RNN's first state. If every op then treats the samples one by one, the graph holds for any batch size.
This is all that a finished graph can show. A model can be built again, and `probing` does that for any axis.
"""

import math
from collections import defaultdict
from typing import NamedTuple

from .elementwise import ELEMENTWISE
from .program import Handle, Program, operands
from .terms import Size, axis_named


class Place(NamedTuple):
    """After a reshape an axis may hold more than the batch: it then runs over (outer, batch, inner)."""

    axis: int
    outer: int = 1


class FixedBatchError(Exception):
    def __init__(self, node: Handle) -> None:
        super().__init__(f"the {node.op} {node} ties the graph to one batch size")


def free_batch(program: Program) -> None:
    """Replaces the sizes and positions that grow with the batch by terms."""
    places = _places(*([node.source for node in part] for part in (program.nodes, program.inputs, program.outputs)))
    batch, size = axis_named("batch"), program.inputs[0].shape[0]

    def grown(number: int) -> Size:
        return batch * (number // size) if number else 0

    for node in program.nodes:
        if place := places.get(node.source.id):
            node.shape = tuple(grown(count) if axis == place.axis else count for axis, count in enumerate(node.shape))
            if node.op == "slice" and node.attrs["axis"] == place.axis:
                node.attrs |= {key: grown(node.attrs[key]) for key in ("start", "end")}
            elif node.op == "assemble" and node.attrs["axis"] == place.axis:
                node.attrs["gaps"] = list(map(grown, node.attrs["gaps"]))


def _places(nodes: list[Handle], inputs: list[Handle], outputs: list[Handle]) -> dict[int, Place]:
    """By node id. The batch is axis 0 of the first input, and of each other that has its size there, if that works."""
    if not inputs or not inputs[0].shape or not inputs[0].shape[0]:
        raise FixedBatchError((inputs or outputs)[0])
    size = inputs[0].shape[0]
    try:
        return _Spread(nodes, size).over([x for x in inputs if x.shape[:1] == (size,)], inputs + outputs)
    except FixedBatchError:
        return _Spread(nodes, size).over(inputs[:1], inputs + outputs)


class _Spread:
    def __init__(self, nodes: list[Handle], size: int) -> None:
        self._nodes, self._size = nodes, size
        self._places: dict[int, Place] = {}
        self._readers: defaultdict[int, list[tuple[Handle, int]]] = defaultdict(list)
        for node in nodes:
            for slot, operand in enumerate(operands(node)):
                self._readers[operand.id].append((node, slot))

    def over(self, seeds: list[Handle], ends: list[Handle]) -> dict[int, Place]:
        pending = [(seed, Place(0)) for seed in seeds]
        while pending:
            node, place = pending.pop()
            if node.id in self._places:
                if self._places[node.id] != place:
                    raise FixedBatchError(node)
                continue
            self._places[node.id] = place
            pending += [(reader, self._forward(reader, slot, place)) for reader, slot in self._readers[node.id]]
            pending += self._backward(node, place)
        for node in self._nodes:
            # With a batch of one, an operand that repeats along the batch looks like one that has it.
            is_lost = node.op in ELEMENTWISE and not any(x.id in self._places for x in node.inputs)
            if node.id in self._places and is_lost:
                raise FixedBatchError(node)
        for node in ends:
            if node.id in self._places and node.shape[self._places[node.id].axis] != self._size:
                raise FixedBatchError(node)
        return self._places

    def _forward(self, node: Handle, slot: int, place: Place) -> Place:
        operand = node.inputs[slot]
        if node.op == "reshape":
            return self._reshaped(node, operand.shape, place, node.shape)
        if node.op in ("slice", "assemble") and node.attrs["axis"] == place.axis:
            return _in_blocks(node, operand.shape[place.axis] // place.outer, node)
        for axis, source in _axis_sources(node, slot).items():
            if source == place.axis and node.shape[axis] == operand.shape[source]:
                return Place(axis, place.outer)
        raise FixedBatchError(node)

    def _backward(self, node: Handle, place: Place) -> list[tuple[Handle, Place]]:
        if node.op in ("input", "random"):
            return []
        if node.op == "reshape":
            source = node.inputs[0]
            if self._size == 1 and source.id in self._places:  # Which of several axes of size 1 is already settled.
                return []
            return [(source, self._reshaped(node, node.shape, place, source.shape))]
        if node.op in ("slice", "assemble") and node.attrs["axis"] == place.axis:
            return [(x, _in_blocks(node, node.shape[place.axis] // place.outer, x)) for x in node.inputs]
        sources = [(operand, _axis_sources(node, slot).get(place.axis)) for slot, operand in enumerate(operands(node))]
        if node.op in ELEMENTWISE or node.op == "broadcast":
            sources = [(x, axis) for x, axis in sources if axis is not None and x.shape[axis] != 1]
        elif all(axis is None for _, axis in sources):
            raise FixedBatchError(node)
        return [(operand, Place(axis, place.outer)) for operand, axis in sources if axis is not None]

    def _reshaped(self, node: Handle, shape: tuple[int, ...], place: Place, target: tuple[int, ...]) -> Place:
        outer = math.prod(shape[: place.axis]) * place.outer
        for axis in range(len(target) if math.prod(target) else 0):
            before = math.prod(target[:axis])
            if outer % before == 0 and before * target[axis] % (outer * self._size) == 0:
                is_before_own_axis = outer // before == target[axis] > 1 and target[axis + 1 : axis + 2] == (1,)
                return Place(axis + 1) if is_before_own_axis else Place(axis, outer // before)
        raise FixedBatchError(node)


def _in_blocks(node: Handle, block: int, tensor: Handle) -> Place:
    """The place in `tensor`, where `node` cuts or joins between whole batches, as an RNN does between its steps."""
    attrs, axis = node.attrs, node.attrs["axis"]
    marks = [attrs.get("start", 0), *attrs.get("starts", ()), *(x.shape[axis] for x in (node, *node.inputs))]
    if any(mark % block for mark in marks) or attrs.get("step", 1) != 1 or not tensor.shape[axis]:
        raise FixedBatchError(node)
    return Place(axis, tensor.shape[axis] // block)


def _axis_sources(node: Handle, slot: int) -> dict[int, int]:
    """For each axis along which the op treats elements one by one, that axis in the operand at `slot`."""
    return {axis: inputs[slot] for inputs, axis in node.divisions if axis >= 0 and inputs[slot] >= 0}

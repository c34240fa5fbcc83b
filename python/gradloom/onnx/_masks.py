"""Recognizing assignments through a mask, such as `y[y < 0] = 0` and `y[y < 0] *= 2`.

Exporters write them with NonZero, whose size depends on data. Computed for all elements, they fit in one graph.
"""

from collections.abc import Mapping
from dataclasses import replace

from .._arrays import Array
from ._program import Node, Program

# These work on each element alone, and no value makes them raise.
_ELEMENTWISE = {
    *("Abs", "Add", "Cast", "Ceil", "Clip", "Cos", "Div", "Erf", "Exp", "Floor", "Identity", "Log", "Max", "Min"),
    *("Mul", "Neg", "Reciprocal", "Relu", "Round", "Sigmoid", "Sign", "Sin", "Sqrt", "Sub", "Tanh"),
}
_MAX_DEPTH = 20


def with_dense_assignments(program: Program, constants: Mapping[str, Array]) -> Program:
    program = program.with_bodies(lambda body: with_dense_assignments(body, constants))
    producers = {name: node for node in program.nodes for name in node.outputs if name}

    def made_by(name: str, op: str) -> Node | None:
        return node if (node := producers.get(name)) and node.op == op else None

    def mask_of(indices: str) -> str | None:
        flip = made_by(indices, "Transpose")
        search = flip and flip.attributes.get("perm", [1, 0]) == [1, 0] and made_by(flip.inputs[0], "NonZero")
        return search.inputs[0] if search else None

    def before_fitting(updates: str) -> str:
        """Exporters broadcast the values to the number of places, flatten them, and may cut them to that number."""
        if (cut := made_by(updates, "Slice")) and not any(cut.inputs[4:]) and made_by(cut.inputs[0], "Reshape"):
            starts = constants.get(cut.inputs[1])
            updates = cut.inputs[0] if starts is not None and not starts.any() else updates
        for op in ("Reshape", "Expand"):
            updates = node.inputs[0] if (node := made_by(updates, op)) else updates
        return updates

    def is_number(name: str) -> bool:
        sources = layout.inputs if (layout := made_by(name, "Apply")) else [name]
        return len(sources) == 1 and sources[0] in constants and constants[sources[0]].size == 1

    def dense(name: str, mask: str, write: Node, nodes: dict[str, Node], depth: int = 0) -> str | None:
        """A value that has the elements of `name` at the mask's places. Its nodes are added to `nodes`."""
        own, node = f"{name}#for {write.outputs[0]}", producers.get(name)
        if not name or own in nodes:
            return name and own
        is_read = (
            node and node.op == "GatherND" and not node.attributes.get("batch_dims") and mask_of(node.inputs[1]) == mask
        )
        if is_read or is_number(name):
            inputs = [node.inputs[0] if node and is_read else name, mask, write.inputs[0]]
            nodes[own] = replace(write, op="MaskedRead", inputs=inputs, outputs=[own], attributes={})
            return own
        if not node or node.op not in _ELEMENTWISE or depth > _MAX_DEPTH:
            return None
        if node.op == "Div" and not is_number(node.inputs[1]):  # An integer outside the mask may be zero.
            return None
        inputs = []
        for source in node.inputs:
            if (found := dense(source, mask, write, nodes, depth + 1)) is None:
                return None
            inputs.append(found)
        nodes[own] = replace(node, inputs=inputs, outputs=[own])
        return own

    def rewritten(node: Node) -> list[Node]:
        is_plain = node.op == "ScatterND" and node.attributes.get("reduction", "none") == "none"
        if not is_plain or not (mask := mask_of(node.inputs[1])):
            return [node]
        # PyTorch's older exporter writes through a broadcast of the mask that it reads through.
        for read_mask in (mask, *(spread.inputs[:1] if (spread := made_by(mask, "Expand")) else ())):
            nodes: dict[str, Node] = {}
            if values := dense(before_fitting(node.inputs[2]), read_mask, node, nodes):
                inputs = [node.inputs[0], mask, values, read_mask]
                return [*nodes.values(), replace(node, op="MaskedWrite", inputs=inputs, attributes={})]
        return [node]

    return replace(program, nodes=[new for node in program.nodes for new in rewritten(node)]).pruned()

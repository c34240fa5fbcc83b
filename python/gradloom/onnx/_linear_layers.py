"""Finding the products with a weight, which adapters treat as linear layers."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace

from ._program import Node, Program

# What may lie between a stored weight and its product.
_PREPARING_OPS = ("Identity", "Transpose", "Cast", "DequantizeLinear")


@dataclass
class LinearLayer:
    """The products that take one weight in the same way."""

    source: str  # The stored value.
    preparation: Program  # From that to the products' operand.
    is_transposed: bool  # The operand is (outputs, inputs).
    nodes: list[Node] = field(default_factory=list)

    @property
    def is_flipped_on_the_way(self) -> bool:
        orders = [node.attributes.get("perm", [1, 0]) for node in self.preparation.nodes if node.op == "Transpose"]
        return orders.count([1, 0]) % 2 == 1


def linear_layers(program: Program, stored: Container[str]) -> dict[str, LinearLayer]:
    producers = {name: node for node in program.all_nodes() for name in node.outputs if name}
    layers: dict[tuple[object, ...], LinearLayer] = {}
    for node in program.all_nodes():
        if node.op not in ("MatMul", "Gemm"):
            continue
        source, chain = node.inputs[1], list[Node]()
        while (producer := producers.get(source)) and producer.op in _PREPARING_OPS:
            chain.insert(0, producer)
            source = producer.inputs[0]
        if source in stored and all(name in stored for step in chain for name in step.inputs[1:] if name):
            layer = LinearLayer(source, Program([], chain, [node.inputs[1]]), bool(node.attributes.get("transB")))
            way = (source, layer.is_transposed, *((step.op, *step.inputs[1:], str(step.attributes)) for step in chain))
            layers.setdefault(way, layer).nodes.append(node)
    named: dict[str, LinearLayer] = {}
    for layer in layers.values():
        named[next(name for name in _names(layer) if name and name not in named)] = layer
    return named


def _names(layer: LinearLayer) -> Iterator[str]:
    """PyTorch's older exporter numbers a MatMul's weight, but calls the node "/encoder/layer.0/query/MatMul"."""
    node = layer.nodes[0]
    if layer.source.endswith(".weight"):
        yield layer.source.removesuffix(".weight")
    if node.name.startswith("/"):
        scopes = node.name.split("/")[1:-1]
        yield ".".join(
            scope for scope, inner in zip(scopes, [*scopes[1:], ""], strict=False) if not inner.startswith(f"{scope}.")
        )
    yield layer.source
    yield f"{layer.source}.{node.outputs[0]}"


def rewired(program: Program, layer: LinearLayer, weight: str, is_transposed: bool) -> Program:
    """With the layer's products reading the stored value `weight`, or its transpose."""
    results, nodes = {node.outputs[0] for node in layer.nodes}, []
    for node in program.nodes:
        bodies = {key: body for key, body in node.attributes.items() if isinstance(body, Program)}
        attributes = node.attributes | {
            key: rewired(body, layer, weight, is_transposed) for key, body in bodies.items()
        }
        inputs = list(node.inputs)
        if node.outputs[0] in results:
            inputs[1] = f"{node.outputs[0]}#weight" if is_transposed else weight
            nodes += [Node("Transpose", [weight], [inputs[1]], node.opset)] * is_transposed
        nodes.append(replace(node, inputs=inputs, attributes=attributes))
    return replace(program, nodes=nodes).pruned()

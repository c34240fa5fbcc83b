"""Reading a scalar loss from its graph: which terms it adds up, and how each combines across parts of a batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from .. import _core
from .._frontend import Tensor, elementwise

Node = _core.Tensor

_LINEAR = {"sum", "reshape", "permute", "broadcast", "slice", "assemble", "cast", "add", "subtract", "negative"}
_ALONG_LAST_AXIS = {"softmax", "log_softmax", "standardize", "rms_norm", "cumulative_sum", "argsort"}
_UNSPLITTABLE = (
    "the loss is not a sum or a mean over the samples, as its {} joins them, so the parts of a batch do not add up "
    "to it: run whole batches, without physical_batch_size and on one rank, or let the loss return a value per sample"
)


class Term(NamedTuple):
    """`weight` is what the data makes a weighted mean divide by, such as the number of labels that count."""

    value: Tensor
    core: Node  # The value without its factors and its divisor.
    weight: Tensor | None = None


def ancestors(*tensors: Tensor | Node) -> list[Node]:
    return _core.topological_order([tensor._handle if isinstance(tensor, Tensor) else tensor for tensor in tensors])


def under(node: Node, *ops: str) -> Node:
    while (node := _plain(node)).op in ops:
        node = node.inputs[0]
    return node


def _plain(node: Node) -> Node:
    """For a `mean`, the sum over the count, without the detour that it takes when that sum overflows."""
    if node.op == "custom_gradient" and (choice := node.inputs[0]).op == "where" and choice.inputs[1].op == "divide":
        return choice.inputs[1]
    return node


def _operands(node: Node) -> list[Node]:
    """A layer with a gradient of its own, such as batch norm, counts as one op on each sample."""
    is_layer = node.op == "custom_gradient" and len(node.inputs) > 1 and node.shape == node.inputs[1].shape
    return list(map(_plain, node.inputs[:1] if node.op == "update_state" else node.inputs[is_layer:]))


def _plain_ancestors(root: Node) -> list[Node]:
    needed, nodes = {_plain(root).id}, []
    for node in reversed(ancestors(root)):
        if node.id in needed:
            needed.update(other.id for other in _operands(node))
            nodes.append(node)
    return nodes[::-1]


def depends(node: Node, sources: Iterable[Tensor]) -> bool:
    return node.id in descendants(ancestors(node), sources)


def descendants(nodes: list[Node], sources: Iterable[Tensor]) -> set[int]:
    ids = {source._handle.id for source in sources}
    for node in nodes:
        if any(other.id in ids for other in node.inputs):
            ids.add(node.id)
    return ids


def nonzero(divisor: Tensor) -> Tensor:
    return elementwise("where", divisor == 0, 1, divisor)


def terms_of(loss: Tensor, batch: list[Tensor], count: int) -> list[Term]:
    """Terms that add up to the loss of `count` samples, except that a mean over nothing is 0."""
    varying, terms = descendants(ancestors(loss), batch), []

    def tensor(node: Node) -> Tensor:
        return loss.context._wrap(node).astype("float32").reshape(())

    pending: list[tuple[Node, tuple[tuple[str, Any], ...]]] = [(loss._handle, ())]
    while pending:
        node, factors = pending.pop()
        node = under(node, "cast")
        op, inputs, varies = node.op, node.inputs, [other.id in varying for other in node.inputs]
        negated = (("multiply", -1), *factors)
        if op in ("add", "subtract", "negative") and any(varies):
            pending += [(inputs[0], negated if op == "negative" else factors)]
            pending += [(other, negated if op == "subtract" else factors) for other in inputs[1:]]
        elif (op == "multiply" and sum(varies) == 1) or (op == "divide" and varies == [True, False]):
            pending.append((inputs[varies.index(True)], ((op, tensor(inputs[varies.index(False)])), *factors)))
        elif op in ("reshape", "sum") and (stacked := _stacked_scalars(under(inputs[0], "divide", "sum"))):
            pending += [(other, factors) for other in (stacked if op == "sum" else inputs)]
        else:
            total = _data_total(inputs[1], varying, count) if op == "divide" and varies[1] else None
            value = tensor(inputs[0]) / nonzero(tensor(inputs[1])) if total else tensor(node)
            for name, factor in factors:
                value = elementwise(name, value, factor)
            terms.append(Term(value, inputs[0], tensor(total)) if total else Term(value, node))
    return terms


def _stacked_scalars(node: Node) -> list[Node]:
    is_stack = all(piece.op == "reshape" and not piece.inputs[0].shape for piece in node.inputs)
    return [piece.inputs[0] for piece in node.inputs] if node.op == "assemble" and is_stack else []


def _data_total(divisor: Node, varying: set[int], count: int) -> Node | None:
    """The sum that a divisor is, but for factors and guards against zero, if the data alone decides it."""
    while (divisor := under(divisor, "cast")).op != "sum":
        if divisor.op == "reshape":
            if count == 1 and under(divisor.inputs[0], "divide").op != "sum":  # A sum of one number has no node.
                break
            divisor = divisor.inputs[0]
            continue
        operands = divisor.inputs[divisor.op == "where" :]
        if len(operands) != 2 or (operands[0].id in varying) == (operands[1].id in varying):
            return None
        inner, other = operands if operands[0].id in varying else operands[::-1]
        guard = under(other, "cast").attrs["value"] if under(other, "cast").op == "literal" else math.inf
        is_factor = divisor.op == "multiply" or (divisor.op == "divide" and operands[0].id in varying)
        if not is_factor and guard > {"maximum": 1, "where": 1, "add": 1e-4}.get(divisor.op, -math.inf):
            return None
        divisor = inner
    is_data = not any(node.trainable or node.op in ("random", "update_state") for node in ancestors(divisor))
    return divisor if is_data else None


def find_sums(
    terms: list[Term], batch: list[Tensor], loss_of: Callable[[int, list[Tensor]], Tensor], is_split: bool
) -> list[tuple[Term, bool]]:
    """Tells which terms are sums over the samples, by what changes between the losses of 4 and of 8 stand-ins.

    `loss_of` adds its stand-ins to a list. A whole batch's sum needs no telling from a mean.
    """
    samples: list[Tensor] = []
    try:
        small, large = loss_of(4, samples), loss_of(8, samples)
    except Exception:  # It is written for one batch size.
        return [(term, False) for term in terms]
    few, many = terms_of(small, batch + samples, 4), terms_of(large, batch + samples, 8)
    if not len(terms) == len(few) == len(many):  # A loop over the samples.
        varying = descendants(ancestors(small, large), samples)
        marks = [{_size_marks(node) for node in ancestors(loss) if node.id not in varying} for loss in (small, large)]
        return [(Term(term.value, term.core), is_split and marks[0] == marks[1]) for term in terms]
    if is_split and any(a.weight is None and b.weight is not None for a, b in zip(terms, few, strict=True)):
        raise ValueError(_UNSPLITTABLE.format("divide"))  # The divisor depends on the model, which stand-ins hide.
    return [(term, is_split and _is_sum(a, b, samples)) for term, a, b in zip(terms, few, many, strict=True)]


def _is_sum(few: Term, many: Term, samples: list[Tensor]) -> bool:
    """Raises ValueError for a term that the parts of a batch do not add up to."""
    nodes, twins = _plain_ancestors(few.value._handle), _plain_ancestors(many.value._handle)
    if [node.op for node in nodes] != [twin.op for twin in twins]:
        return False
    varying, in_core = descendants(ancestors(few.value), samples), {node.id for node in ancestors(few.core)}
    pooled: set[int] = set()  # The nodes that hold something of all samples.
    depends_on_size = False
    for node, twin in zip(nodes, twins, strict=True):
        if node.id not in varying:
            depends_on_size |= node.id != twin.id and _size_marks(node) != _size_marks(twin)
        elif node.id in in_core:
            pools = [other.id in pooled for other in _operands(node)]
            if node.shape != twin.shape:
                mixes = any(pools) or (node.op in _ALONG_LAST_AXIS and node.shape[-1] != twin.shape[-1])
                is_linear = math.prod(twin.shape) == 2 * math.prod(node.shape) and not mixes
            elif node.op in ("host_call", "custom_gradient"):
                return False
            else:
                pooled.add(node.id)
                is_scaled = sum(pools) == 1 and (
                    node.op in ("multiply", "matmul") or (node.op == "divide" and pools[0])
                )
                is_linear = node.op in _LINEAR or is_scaled if any(pools) else node.op in ("sum", "matmul")
            if not is_linear:
                raise ValueError(_UNSPLITTABLE.format(node.op))
    return few.core.id in varying and few.weight is None and not depends_on_size


def _size_marks(node: Node) -> object:
    """What shows the batch size in a node that does not depend on the samples."""
    if node.op == "constant" and 0 not in node.shape and (not node.shape or node.dtype.kind not in "biu"):
        return node.read_part(0, 1).tobytes()
    if node.op == "literal" and node.dtype.kind not in "biu":  # Integers are for indexing.
        return repr(node.attrs)
    return node.inputs[0].shape if node.op == "sum" else None

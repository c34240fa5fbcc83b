"""A run of a Dynamo graph's nodes that gradloom computes as one function."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves, tree_map_only

from .._frontend import Tensor
from ._function import Function, Input
from ._memory import Order, shared_parameter
from ._places import Place, View
from ._split import nodes_of
from ._threads import shared_context
from ._tracer import Tracer
from ._values import DTYPES, UnsupportedError

Values = dict[Node, Any]


def evaluate(node: Node, values: Mapping[Node, Any]) -> Any:
    arguments, options = map_arg((node.args, node.kwargs), values.__getitem__)
    if node.op == "call_method":
        return getattr(arguments[0], node.target)(*arguments[1:], **options)
    function = node.graph.owning_module.get_submodule(node.target) if node.op == "call_module" else node.target
    return function(*arguments, **options)


def tensors_in(values: Sequence[Any]) -> list[torch.Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        else:
            tensors += [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]
    return tensors


@dataclass(frozen=True)
class _Output:
    """An input or a result of the function, and the views to take of it. Outputs thus alias as PyTorch's would."""

    base: int
    views: list[Any]

    def of(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        tensor = tensors[self.base]
        for view in self.views:
            tensor = view(tensor)
        return tensor


class Trace:
    """Follows nodes from the `real` values that they start with. It copies the parameters that `moving` nodes hold."""

    def __init__(self, real: Values, moving: Collection[Node]) -> None:
        self._real, self._moving, self._context = real, moving, shared_context()
        self._tracer, self._records = Tracer(self._context, DTYPES), torch.is_grad_enabled()
        self._fakes: dict[torch.Tensor, torch.Tensor] = {}
        self._values: Values = {}
        self._inputs: list[tuple[int, Input, Place]] = []  # Each with its position among the tensors that are read.
        self._count = 0
        dense = {id(x): x for x in tensors_in(list(real.values())) if _is_plain(x) and x.numel()}
        self._owners = Counter(tensor.untyped_storage().data_ptr() for tensor in dense.values())
        self.reads: list[Node] = []

    def add(self, node: Node) -> None:
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            raise UnsupportedError(f"torch.ops.higher_order.{node.target.name()}")
        for source in node.all_input_nodes:
            if source not in self._values:
                self.reads.append(source)
                stand_in = partial(self._stand_in, may_share=source not in self._moving)
                self._values[source] = tree_map_only(torch.Tensor, stand_in, self._real[source])
        with self._tracer.tracing(self._records):
            self._values[node] = evaluate(node, self._values)

    def _stand_in(self, tensor: torch.Tensor, may_share: bool) -> torch.Tensor:
        self._count += 1
        if tensor in self._fakes:
            return self._fakes[tensor]
        dtype = self._tracer.dtype_for(tensor)
        if not _is_plain(tensor):
            raise UnsupportedError(f"a {type(tensor).__name__} that has its own dispatch")
        order, needs_gradient = Order(tensor.stride()), tensor.requires_grad and self._records
        is_parameter = may_share and isinstance(tensor, torch.nn.Parameter)
        shared = shared_parameter(self._context, tensor) if is_parameter else None
        leaf = shared.leaf if shared else order.leaf(self._context, tensor.shape, dtype)
        fake = self._tracer.stand_in(leaf if shared else order.logical(leaf), tensor.dtype, tensor.stride())
        place, self._fakes[tensor] = self._tracer.place_of(fake), fake
        # The function reads each input as it was before the call, and a write goes back by a copy.
        is_aliased = self._owners[tensor.untyped_storage().data_ptr()] > 1
        place.is_reshapable = False
        place.is_writable = not (is_parameter or is_aliased or (tensor.requires_grad and tensor.is_leaf))
        self._inputs.append((self._count - 1, Input(leaf, order, shared, needs_gradient), place))
        return fake

    def stage(self, wanted: Sequence[Node]) -> Stage:
        """What gives the values of the `wanted` nodes, and makes the writes to its inputs."""
        bases = {id(place): number for number, (_, _, place) in enumerate(self._inputs)}
        results: list[tuple[Tensor, Order]] = []

        def output(fake: torch.Tensor) -> _Output:
            place, views = self._tracer.place_of(fake), list[Any]()
            while isinstance(place, View) and not place.has_history:
                views.insert(0, place.replay)
                place = place.parent
            if id(place) not in bases:
                bases[id(place)] = len(self._inputs) + len(results)
                results.append((place.read(), Order(place.layout.stride())))
            return _Output(bases[id(place)], views)

        outputs = {node: tree_map_only(torch.Tensor, output, self._values[node]) for node in wanted}
        changed = self._changed_inputs([value for value, _ in results])
        writes = {number: len(self._inputs) + len(results) + offset for offset, number in enumerate(changed)}
        results += [(value, self._inputs[number][1].order) for number, value in changed.items()]
        inputs = [given for _, given, _ in self._inputs]
        function = Function(inputs, *zip(*results, strict=True)) if results else None
        return Stage(self.reads, [position for position, _, _ in self._inputs], inputs, function, writes, outputs)

    def _changed_inputs(self, results: list[Tensor]) -> dict[int, Tensor]:
        places = [place for _, _, place in self._inputs]
        changed = {number: place.read() for number, place in enumerate(places) if place.read() is not place.first}
        numbers = {place.first._handle.id: number for number, place in enumerate(places)}
        statistics = [node for node in nodes_of([*results, *changed.values()]) if node.op == "update_state"]
        for node in sorted(statistics, key=lambda node: node.id):
            _, state, addend = map(self._context._wrap, node.inputs)
            number = numbers[state._handle.id]
            changed[number] = (changed.get(number, state) * node.attrs["keep"] + addend).astype(state.dtype)
        return changed


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_dense and not is_wrapped


class Stage(NamedTuple):
    reads: list[Node]
    positions: list[int]  # Of each input, among the tensors that the nodes hold.
    inputs: list[Input]
    function: Function | None
    writes: dict[int, int]  # Inputs that change, and the results that they become.
    outputs: dict[Node, Any]

    def arguments(self, values: Values) -> list[torch.Tensor]:
        tensors = tensors_in([values[node] for node in self.reads])
        return [tensors[position] for position in self.positions]

    def run(self, tensors: list[torch.Tensor], values: Values) -> None:
        if self.function:
            tensors = [*tensors, *self.function(tensors)]
        for target, source in self.writes.items():
            tensors[target].copy_(tensors[source])
        for node, nest in self.outputs.items():
            is_one = isinstance(nest, _Output)
            values[node] = nest.of(tensors) if is_one else tree_map_only(_Output, lambda x: x.of(tensors), nest)

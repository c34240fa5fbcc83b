"""Gradloom graphs as one node of PyTorch's autograd."""

from __future__ import annotations

import functools
import itertools
import operator
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .._arrays import Array
from .._frontend import Context, Graph, Tensor, grad
from ._memory import Order, SharedParameter
from ._split import arrange_filters, nodes_of, split

# Functions share the memory of gradients, and their runs would take turns in the context anyway.
_lock = threading.Lock()


class Input(NamedTuple):
    """`leaf` is fed in `order`, unless the tensor's memory is shared."""

    leaf: Tensor
    order: Order
    shared: SharedParameter | None
    needs_gradient: bool


def _dependence(outputs: Sequence[Tensor], inputs: Sequence[Input]) -> list[int]:
    """For each output, a bit for each input that its gradient reaches."""
    bits = {given.leaf._handle.id: 1 << place for place, given in enumerate(inputs) if given.needs_gradient}
    for node in nodes_of(outputs) if bits else ():
        if node.inputs and node.op != "stop_gradient" and node.dtype.kind not in "biu":
            bits[node.id] = functools.reduce(operator.or_, (bits.get(operand.id, 0) for operand in node.inputs))
    return [bits.get(output._handle.id, 0) for output in outputs]


def _graph(context: Context, outputs: Sequence[Tensor], kept: dict[Tensor, Tensor]) -> Graph:
    """It computes each value of `kept` straight into the memory of its leaf."""
    pairs = [(leaf._handle, value._handle) for leaf, value in kept.items()]
    return Graph(context, context.graph(*outputs)._handle.keeping(pairs))


def _run(graph: Graph, feeds: dict[Tensor, Array]) -> tuple[Array, ...]:
    results = graph.run(feeds)
    return results if isinstance(results, tuple) else (results,)


class Function:
    """From PyTorch tensors to new ones, which lie in the given orders.

    The leaves hold what the backward graph needs of one call. If another call comes first, that is copied aside, for
    as long as autograd keeps the first call's ticket.
    """

    def __init__(self, inputs: Sequence[Input], outputs: Sequence[Tensor], orders: Sequence[Order]) -> None:
        self._inputs, self._orders, self._context = inputs, orders, outputs[0].context
        stored = [order.stored(output) for order, output in zip(orders, outputs, strict=True)]
        self._reach = _dependence(stored, inputs)
        reached = functools.reduce(operator.or_, self._reach)
        self._trained = [place for place in range(len(inputs)) if reached >> place & 1]
        self._incoming = {
            place: self._context.input(output.shape, output.dtype)
            for place, output in enumerate(stored)
            if self._reach[place]
        }
        products = [(stored[place] * leaf).astype("float32").sum() for place, leaf in self._incoming.items()]
        gradients = grad(sum(products[1:], products[0]), [inputs[i].leaf for i in self._trained]) if products else []
        stored, saved, self._gradients = split(stored, list(self._incoming.values()), gradients)
        read = {node.id for node in nodes_of(self._gradients)}
        filters = [given.leaf for given in inputs if given.shared and given.leaf._handle.id in read]
        self._filters, (stored, values, self._gradients) = arrange_filters(
            filters, [stored, list(saved.values()), self._gradients]
        )
        self._arranging = _graph(self._context, [], self._filters) if self._filters else None
        self._forward = _graph(self._context, stored, dict(zip(saved, values, strict=True)))
        self._backward: dict[bool, Graph] = {}
        self._lenders = [shared for place in self._trained if (shared := inputs[place].shared)]

        self._fed = [(place, given) for place, given in enumerate(inputs) if not given.shared]
        self._kept = [*saved, *(given.leaf for _, given in self._fed if given.leaf._handle.id in read)]
        self._checked = [place for place, given in enumerate(inputs) if given.shared and given.leaf._handle.id in read]
        self._draws = any(node.op == "random" for node in nodes_of(stored))
        self._calls = itertools.count()
        self._resident: int | None = None  # The call whose values are in the leaves, while its ticket lives.
        self._aside: dict[int, list[Array]] = {}

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        if self._trained:
            return Gradloom.apply(self, *tensors)  # type: ignore[no-any-return]
        with _lock:
            return self._outputs(tensors)

    def rest(self) -> None:
        """Gives back the memory of its leaves until the next call."""
        with _lock:
            if self._resident is None and not self._aside:
                fed = (given.leaf for _, given in self._fed)
                for leaf in (*self._kept, *self._filters, *self._incoming.values(), *fed):
                    leaf._handle.discard()

    def forward(self, node: Any, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        with _lock:
            self._set_aside()
            outputs = self._outputs(tensors)
            self._resident = call = next(self._calls)
        weakref.finalize(ticket := np.array([call]), self._forget, call)
        # Saving the parameters has autograd check that they are unchanged by the time of the backward pass.
        node.save_for_backward(torch.from_numpy(ticket), *(tensors[place] for place in self._checked))
        if not all(self._reach):
            node.mark_non_differentiable(*(x for x, bits in zip(outputs, self._reach, strict=True) if not bits))
        node.set_materialize_grads(False)
        return outputs

    def backward(self, call: int, incoming: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        feeds, reached = {}, 0
        with _lock:
            self._bring_back(call)
            for place, leaf in self._incoming.items():
                if (gradient := incoming[place]) is None:
                    feeds[leaf] = np.zeros(leaf.shape, leaf.dtype)
                else:
                    feeds[leaf], reached = self._orders[place].array(gradient), reached | self._reach[place]
            lends = not any(map(SharedParameter.is_gradient_lent, self._lenders))
            arrays = iter(_run(self._backward_graph(lends), feeds))
            gradients: list[torch.Tensor | None] = [None] * len(self._inputs)
            for place in self._trained:
                _, order, shared, _ = self._inputs[place]
                gradient = shared.lend_gradient() if shared and lends else order.tensor(next(arrays))
                gradients[place] = gradient if reached >> place & 1 else None
        return gradients

    def _backward_graph(self, lends: bool) -> Graph:
        """If it `lends`, it writes the parameters' gradients where PyTorch takes them without a copy."""
        if lends not in self._backward:
            outputs, writes = [], {}
            for place, gradient in zip(self._trained, self._gradients, strict=True):
                _, order, shared, _ = self._inputs[place]
                if shared and lends:
                    writes[shared.gradient_leaf()] = order.stored(gradient)
                else:
                    outputs.append(order.stored(gradient) if shared else gradient)
            self._backward[lends] = _graph(self._context, outputs, writes)
        return self._backward[lends]

    def _outputs(self, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        feeds = {given.leaf: given.order.array(tensors[place]) for place, given in self._fed}
        if self._draws:  # PyTorch's generator then decides the draws, so its seed and its saved states apply.
            feeds[self._context._wrap(self._context._handle.random_state())] = torch.randint(2**62, (2,)).numpy()
        if self._arranging:
            self._arranging.run()
        return tuple(map(Order.tensor, self._orders, _run(self._forward, feeds)))

    def _set_aside(self) -> None:
        if (call := self._resident) is not None and call not in self._aside:
            self._aside[call] = [leaf.numpy() for leaf in self._kept]
        self._resident = None

    def _bring_back(self, call: int) -> None:
        if call != self._resident:
            if call not in self._aside:
                raise RuntimeError("the gradloom backend cannot work under hooks that replace saved tensors by copies")
            self._set_aside()
            for leaf, value in zip(self._kept, self._aside[call], strict=True):
                leaf.set(value)
            self._resident = call

    def _forget(self, call: int) -> None:
        self._aside.pop(call, None)
        if self._resident == call:
            self._resident = None


class Gradloom(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(node: Any, function: Function, *tensors: torch.Tensor) -> Any:
        node.function = function
        return function.forward(node, tensors)

    @staticmethod
    def backward(node: Any, *incoming: torch.Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("the gradloom backend has no second derivatives, which create_graph=True asks for")
        saved = node.saved_tensors
        return None, *node.function.backward(int(saved[0]), incoming)

"""Functions of tensors as functions of arrays, with one cached graph per set of shapes."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np

from . import _core
from ._arrays import Array, natural_dtype
from ._frontend import Context, Graph, Tensor, open_contexts
from ._traces import Traces, Watch

if TYPE_CHECKING:
    from .optim import Optimizer

_MOST_IDLE_BYTES = 8 << 20
_PLAN_BYTES_PER_NODE = 600


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Tuples, lists and dicts like `tree`, with `function` of all that they hold."""
    if isinstance(tree, dict):
        return {key: mapped(function, value) for key, value in tree.items()}
    if isinstance(tree, (tuple, list)):
        items = [mapped(function, item) for item in tree]
        return getattr(tree, "_make", type(tree))(items)
    return function(tree)


def _signature(value: Any, arrays: list[Array | Tensor]) -> tuple[Hashable, Any]:
    """What the graph depends on, and the value with `_Place`s in place of the data, which is added to `arrays`."""
    if isinstance(value, np.ndarray):  # First, as this runs on every call.
        arrays.append(np.asarray(value))
        return (value.shape, natural_dtype(value)), _Place(len(arrays) - 1)
    if isinstance(value, dict):
        signature, items = _signature(tuple(value.values()), arrays)
        return (tuple(value), signature), dict(zip(value, items, strict=True))
    if isinstance(value, tuple) or (isinstance(value, list) and not _is_numbers(value)):
        pairs = [_signature(item, arrays) for item in value]
        rebuilt = getattr(value, "_make", type(value))([item for _, item in pairs])
        return (type(value), *(signature for signature, _ in pairs)), rebuilt
    if isinstance(value, Tensor):
        arrays.append(value)
        return None, value
    if isinstance(value, float | list) or hasattr(value, "__array__"):
        return _signature(np.asarray(value), arrays)
    if not isinstance(value, Hashable):
        raise TypeError(
            f"compile: an argument must be an array or be hashable, and a {type(value).__name__} is neither"
        )
    return (type(value), value), value


def _is_numbers(items: list[Any]) -> bool:
    return all(_is_numbers(item) if isinstance(item, list) else isinstance(item, int | float) for item in items)


class _Place(int):
    """Stands for an input or an output of a graph."""


def _filled(tree: Any, values: Any) -> Any:
    return mapped(lambda item: values[item] if isinstance(item, _Place) else item, tree)


class _Entry(NamedTuple):
    graph: Graph
    inputs: list[Tensor]
    idle_bytes: int
    output_count: int
    result: Any


class Compiled:
    """What `gl.compile` returns."""

    def __init__(
        self, function: Callable[..., Any], ctx: Context | None, optimizer: Optimizer | None, max_graphs: int
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._context, self._optimizer = function, ctx, optimizer
        self._entries: Traces[_Entry] = Traces([function], max_graphs)
        self._latest = -1
        self._lock = threading.RLock()

    @property
    def graphs(self) -> list[Graph]:
        """The cached graphs, the one that ran last at the end."""
        with self._lock:
            return [entry.graph for entry in self._entries.values()]

    def clear(self) -> None:
        """Forgets all graphs, so that a change in what the function reads from Python takes effect."""
        with self._lock:
            self._entries.clear()

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        arrays: list[Any] = []
        signature, call = _signature((arguments, keywords or None), arrays)
        if any(isinstance(array, Tensor) for array in arrays):
            if self._optimizer is None:
                return self._function(*arguments, **keywords)
            return self(*mapped(_read, arguments), **mapped(_read, keywords))
        entry = self._entry(signature, call, arrays)
        outputs = entry.graph.run(dict(zip(entry.inputs, arrays, strict=True)))
        return _filled(entry.result, [outputs] if entry.output_count == 1 else outputs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, such as that in a copy of a module, builds graphs of its own."""
        return Compiled, (self._function, self._context, self._optimizer, self._entries._limit)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def _entry(self, signature: Hashable, call: Any, arrays: list[Array]) -> _Entry:
        with self._lock:
            trace = functools.partial(self._trace_where_it_fits, call, arrays)
            entry = self._entries.get(signature, trace)
            if entry.graph.context._handle.closed:
                self._entries.clear()
                entry = self._entries.get(signature, trace)
            if id(entry) != self._latest:
                self._latest = id(entry)
                self._rest_idle_graphs()
            return entry

    def _rest_idle_graphs(self) -> None:
        """Every call feeds all inputs, so the graphs that ran long ago need no memory for them, nor for their plans."""
        idle_bytes = 0
        for entry in reversed(self._entries.values()[:-1]):
            idle_bytes += entry.idle_bytes
            if idle_bytes > _MOST_IDLE_BYTES and not entry.graph.context._handle.closed:
                entry.graph._handle.rest()
                for tensor in entry.inputs:
                    tensor._handle.discard()

    def _trace_where_it_fits(self, call: Any, arrays: list[Array], watch: Watch) -> _Entry:
        """Only tracing shows which context the function's own tensors are in."""
        candidates = [self._context] if self._context else open_contexts() or [Context()]
        used = [graph.context for graph in self.graphs]
        candidates.sort(key=lambda context: context not in used)
        for context in candidates[:-1]:
            with contextlib.suppress(_core.ContextMismatchError):
                return self._trace(context, call, arrays, watch)
        return self._trace(candidates[-1], call, arrays, watch)

    def _trace(self, context: Context, call: Any, arrays: list[Array], watch: Watch) -> _Entry:
        start = context.zeros(())
        inputs = [context.input(array.shape, natural_dtype(array)) for array in arrays]
        arguments, keywords = _filled(call, inputs)
        returned = self._function(*arguments, **keywords or {})
        outputs: list[Tensor] = []

        def place(item: object) -> object:
            if not isinstance(item, Tensor):
                return item
            outputs.append(item)
            return _Place(len(outputs) - 1)

        if isinstance(returned, Graph):
            graph, result = returned, mapped(place, returned.outputs)
            result = result[0] if len(result) == 1 else result
            if graph.context is not context:
                raise _core.ContextMismatchError("compile: the function returned a graph of a different context")
        else:
            result = mapped(place, returned)
            if not outputs:
                raise TypeError(f"compile: the function must return tensors or a graph, not {type(returned).__name__}")
            graph = context.graph(*outputs)
        watch.note_parameters(nodes := graph._handle.nodes(), start._handle, bool(self._optimizer) or graph is returned)
        # A model that is frozen whole after some steps stands still. One that starts so is a mistake, and is refused.
        if self._optimizer is not None and (not self.graphs or any(node.trainable for node in nodes)):
            graph = graph.backward(outputs[0]).optimize(self._optimizer)
        plan_bytes = _PLAN_BYTES_PER_NODE * len(graph._handle.nodes())
        return _Entry(graph, inputs, plan_bytes + sum(x.size * x.dtype.itemsize for x in inputs), len(outputs), result)


def _read(value: object) -> object:
    return value.numpy() if isinstance(value, Tensor) else value


@overload
def compile(
    fn: Callable[..., Any], *, ctx: Context | None = None, optimizer: Optimizer | None = None, max_graphs: int = 64
) -> Compiled: ...
@overload
def compile(
    *, ctx: Context | None = None, optimizer: Optimizer | None = None, max_graphs: int = 64
) -> Callable[[Callable[..., Any]], Compiled]: ...
def compile(
    fn: Callable[..., Any] | None = None,
    *,
    ctx: Context | None = None,
    optimizer: Optimizer | None = None,
    max_graphs: int = 64,
) -> Any:
    """Turns a function of tensors into one of arrays, which builds a graph for each new set of shapes and dtypes.

    Arrays, lists of numbers and floats become inputs; any other argument is passed as it is and selects a graph.
    Tuples, lists and dicts may nest both. `fn` returns tensors, or a graph to run. With an `optimizer`, the first
    tensor is a loss, and every call takes one step. `ctx` defaults to the context of the tensors that `fn` uses.
    """
    if fn is None:
        return functools.partial(compile, ctx=ctx, optimizer=optimizer, max_graphs=max_graphs)
    if not callable(fn):
        raise TypeError(f"compile: fn must be callable, not {type(fn).__name__}")
    if ctx is not None and not isinstance(ctx, Context):
        raise TypeError(f"compile: ctx must be a Context, not {type(ctx).__name__}")
    if max_graphs < 1:
        raise ValueError(f"compile: max_graphs must be at least 1, not {max_graphs}")
    return Compiled(fn, ctx, optimizer, max_graphs)

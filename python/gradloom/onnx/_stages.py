"""Running a program on arrays, as a chain of cached graphs.

A stage goes on until a node needs values that only a run gives. After it, either that node is computed on arrays, or
the values that it needs become settings. Settings select the next stage by their values, and all other arrays by their
shapes, so a stage that is found is always right for what it is given.
"""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._arrays import Array
from .._frontend import Context, Tensor
from ._converters import CONVERTERS, SELECTING_OPS
from ._interpreter import Amend, Interpreter
from ._program import Node, Program
from ._readings import Readings
from ._values import DType, NeedsStages, Typed, as_array, as_tensor, carrier_of, carrying, each, fits_a_tensor, settled

_MOST_STAGES = 512
_MOST_BYTES = 64 << 20  # The stages of the latest run stay even if they are larger.
_PLAN_BYTES_PER_NODE = 600

Arrays = dict[str, Any]  # Each is an array, a list of them, or None.


class _Output(NamedTuple):
    place: int
    dtype: DType


class _Stage:
    """One graph, and what is left to do after it."""

    def __init__(self, interpreter: Interpreter, program: Program, live: Arrays, settings: frozenset[str]) -> None:
        context, values = interpreter.context, interpreter.values
        start = context.zeros(())._handle.id
        self._inputs: list[Tensor | None] = []
        for name, value in live.items():
            values[name] = settled(context, value) if name in settings else each(partial(self._input, context), value)
        blocked, self.rest = _build(interpreter, program)
        reads = self.rest.reads()
        self._kept = [name for name in live if name in reads]
        made = [name for node in program.nodes[: len(program.nodes) - len(self.rest.nodes)] for name in node.outputs]
        outputs: list[Tensor] = []
        self._made = {
            name: each(partial(_output, context, outputs), values[name]) for name in made if name and name in reads
        }
        self.settings = (settings & reads) | {name for name, x in self._made.items() if isinstance(x, np.ndarray)}
        self.between: Node | None = None  # A node to compute on arrays before the next stage.
        if blocked:
            self._get_past(blocked)
        self._graph = context.graph(*outputs) if outputs else None
        nodes = self._graph.nodes if self._graph else []
        leaves = {node for node in nodes if node._handle.id > start and node._handle.op in ("input", "constant")}
        self._inputs = [tensor if tensor in leaves else None for tensor in self._inputs]
        self._fed: dict[Tensor, weakref.ref[Array]] = {}
        held: list[Typed] = [*leaves, *(x for name in settings for x in _items(live[name]))]
        held += [x for value in self._made.values() for x in _items(value) if isinstance(x, np.ndarray)]
        self.bytes = _PLAN_BYTES_PER_NODE * len(nodes) + sum(x.size * x.dtype.itemsize for x in held)

    def run(self, live: Arrays, settings: frozenset[str]) -> Arrays:
        results: Sequence[Array] = ()
        if self._graph:
            data = [array for name, value in live.items() if name not in settings for array in _items(value)]
            for tensor, array in zip(self._inputs, data, strict=True):
                # No array is ever written to, so a loop need not copy in again what all its steps read.
                if tensor is not None and (tensor not in self._fed or self._fed[tensor]() is not array):
                    tensor.set(array if array.dtype == tensor.dtype else array.astype(tensor.dtype))
                    self._fed[tensor] = weakref.ref(array)
            results = result if isinstance(result := self._graph.run(), tuple) else [result]

        def filled(item: _Output | Array) -> Array:
            return results[item.place].astype(item.dtype, copy=False) if isinstance(item, _Output) else item

        return {name: live[name] for name in self._kept} | {name: each(filled, x) for name, x in self._made.items()}

    def _input(self, context: Context, array: Array) -> Typed:
        tensor = context.input(array.shape, carrier_of(array.dtype)) if fits_a_tensor(array.dtype) else None
        self._inputs.append(tensor)
        return array if tensor is None else carrying(tensor, array.dtype)

    def _get_past(self, blocked: NeedsStages) -> None:
        node, *others = self.rest.nodes
        if node.bodies or node.op in SELECTING_OPS:
            self.between, self.rest = node, replace(self.rest, nodes=others)
            return
        data = {*self._kept, *self._made} - self.settings
        named = {name for place, name in enumerate(node.inputs) if CONVERTERS[node.op].takes_setting(place)}
        if not (needed := data & named or data & set(node.inputs)):
            raise blocked
        self.settings |= needed


def _build(interpreter: Interpreter, program: Program) -> tuple[NeedsStages | None, Program]:
    """Builds as many nodes as one graph can hold. Gives what stopped it, and the other nodes."""
    for place, node in enumerate(program.nodes):
        try:
            interpreter.build(node)
        except NeedsStages as error:
            return NeedsStages(str(error)), replace(program, nodes=program.nodes[place:])
    return None, replace(program, nodes=[])


def _output(context: Context, outputs: list[Tensor], value: Typed) -> _Output | Array:
    if isinstance(value, np.ndarray):
        return value
    outputs.append(as_tensor(context, value))
    return _Output(len(outputs) - 1, value.dtype)


def _items(value: Any) -> list[Array]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _signature(value: Any, is_setting: bool) -> Hashable:
    if not isinstance(value, np.ndarray):
        return None if value is None else tuple(_signature(item, is_setting) for item in value)
    return value.shape, value.dtype, value.tobytes() if is_setting or not fits_a_tensor(value.dtype) else None


class StageCache:
    """The stages that one model has used last."""

    def __init__(self) -> None:
        self._stages: OrderedDict[Hashable, tuple[_Stage, int]] = OrderedDict()  # With the last run that used each.
        self._basis: Sequence[object] = ()
        self._runs = 0
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a model has other weights, so it builds its own stages."""
        return StageCache, ()

    @contextmanager
    def one_run(self, basis: Sequence[object]) -> Iterator[None]:
        """`basis` is all that the stages are built from. They are dropped when any of it is replaced."""
        with self._lock:
            if list(map(id, basis)) != list(map(id, self._basis)):
                self._stages.clear()
            self._basis, self._runs = basis, self._runs + 1
            yield

    def get(self, key: Hashable, build: Callable[[], _Stage]) -> _Stage:
        found = self._stages.pop(key, None)
        stage = found[0] if found else build()
        self._stages[key] = stage, self._runs
        size = 0 if found else sum(other.bytes for other, _ in self._stages.values())
        while size > _MOST_BYTES or len(self._stages) > _MOST_STAGES:
            oldest, run = next(iter(self._stages.values()))
            if run == self._runs and len(self._stages) <= _MOST_STAGES:
                break
            self._stages.popitem(last=False)
            size -= oldest.bytes
        return stage


@dataclass
class StagedRun:
    context: Context
    stored: dict[str, Typed]
    amend: Amend | None
    cache: StageCache

    def results(self, program: Program, live: Arrays, settings: frozenset[str] = frozenset()) -> list[Any]:
        """`live` holds what the program reads besides the stored values. Nobody may write to its arrays."""
        while program.nodes:
            # Names are unique in the whole model, so these tell the place in it.
            place = (len(program.nodes), *program.nodes[0].outputs, *program.outputs)
            signature = tuple((name, _signature(value, name in settings)) for name, value in live.items())
            stage = self.cache.get((place, settings, signature), partial(self._stage, program, live, settings))
            program, live, settings = stage.rest, stage.run(live, settings), stage.settings
            if node := stage.between:
                inputs = [self._array(name, live) for name in node.inputs]
                execute = partial(self._subgraph, live, settings)
                live = live | self._interpreter(live).results(node, inputs, execute)
        return [self._array(name, live) for name in program.outputs]

    def _subgraph(self, outer: Arrays, settings: frozenset[str], body: Program, inputs: Sequence[Any]) -> list[Any]:
        reads = body.reads()
        live = {name: value for name, value in (outer | body.bound(inputs)).items() if name and name in reads}
        return self.results(body, live, settings & reads)

    def _stage(self, program: Program, live: Arrays, settings: frozenset[str]) -> _Stage:
        return _Stage(self._interpreter({}), program, live, settings)

    def _interpreter(self, live: Arrays) -> Interpreter:
        return Interpreter(self.context, self.stored | live, Readings(takes_chances=False), self.amend)

    def _array(self, name: str, live: Arrays) -> Any:
        return live[name] if name in live else each(as_array, self.stored[name] if name else None)

"""A cache of traced graphs that follows the state which each trace has read."""

from __future__ import annotations

import contextlib
import dataclasses
import dis
import gc
import itertools
import operator
import pickle
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Generic, TypeVar

import numpy as np

from . import _core
from ._frontend import Context, Graph, Tensor

T = TypeVar("T")

# Of a longer list or dict, such as a vocabulary, only the length is followed.
MAX_FOLLOWED_ITEMS = 1024
MAX_SEARCHED_OBJECTS = 20_000
_LIBRARIES = {"gradloom", "numpy", *sys.stdlib_module_names}
_GENERATORS = ("default_rng", "RandomState", "Random", "SystemRandom")
_EMPTY = CellType()

current_watch: ContextVar[Watch | None] = ContextVar("current_watch", default=None)


class Watch:
    """What one trace has read, as probes that read it again and the values that they gave."""

    def __init__(self, evaluates_modules: bool = False, follows_variables: bool = False) -> None:
        self.modules: dict[int, Any] = {}
        self.is_volatile = False  # The trace gives another graph each time.
        self._evaluates_modules, self._follows_variables = evaluates_modules, follows_variables
        self._modes_before: list[tuple[dict[str, Any], bool]] = []
        self._made_parameters = False
        self._seen: set[Hashable] = set()
        self._probes: list[Callable[[], object]] = []
        self._values: list[object] = []

    def note_read(self, module: Any, name: str) -> None:
        attributes = object.__getattribute__(module, "__dict__")
        if id(module) not in self.modules:
            self.modules[id(module)] = module
            if self._evaluates_modules:
                self._modes_before.append((attributes, module.training))
                attributes["training"] = False
        if (id(module), name) not in self._seen:
            self._seen.add((id(module), name))
            if name == "__dict__":
                self._follow(partial(len, attributes))
                for key in list(attributes):
                    self.note_read(module, key)
            elif name != "__class__":
                self._follow(partial(attributes.get, name, getattr(type(module), name, None)))

    def note_write(self, module: Any, name: str) -> None:
        """What a trace stores before it reads it, such as an activation, is its own."""
        self._seen.add((id(module), name))

    def note_parameters(self, nodes: Iterable[_core.Tensor], start: _core.Tensor, trains: bool) -> None:
        """`start` is a tensor that was made as the trace began."""
        for node in (node for node in nodes if node.op == "param"):
            self._made_parameters |= node.id > start.id
            if trains:
                self._follow(partial(getattr, node, "trainable"))

    @contextlib.contextmanager
    def recording(self, sources: list[object]) -> Iterator[None]:
        for source in sources:
            self._follow_variables(source)
        generators = _generators_in_reach(sources)
        before, token = pickle.dumps(generators), current_watch.set(self)
        try:
            yield
        finally:
            current_watch.reset(token)
            for attributes, was_training in self._modes_before:
                attributes["training"] = was_training
        # Numbers that went into new parameters were meant to be drawn once.
        has_drawn = pickle.dumps(generators) != before or any(map(_makes_unseeded_generator, sources))
        self.is_volatile |= has_drawn and not self._made_parameters
        # What the trace itself changes, such as a count of its calls, is a result and not a setting.
        kept = list(map(_is_unchanged, self._probes, self._values))
        self._probes = list(itertools.compress(self._probes, kept))
        self._values = list(itertools.compress(self._values, kept))

    def holds(self) -> bool:
        """Whether tracing again would give the same graph."""
        return not self.is_volatile and self.is_current()

    def is_current(self) -> bool:
        try:
            if all(map(operator.is_, map(operator.call, self._probes), self._values)):
                return True
        except (IndexError, ValueError):
            return False
        return all(map(_is_unchanged, self._probes, self._values))

    def may_hold_again(self) -> bool:
        """Whether it differs only in switches, such as `training`, and so keeps no dropped layer alive."""
        pairs = zip(self._probes, self._values, strict=True)
        return not self.is_volatile and all(type(value) is bool or _is_unchanged(read, value) for read, value in pairs)

    def _follow(self, probe: Callable[[], object]) -> None:
        self._probes.append(probe)
        self._values.append(value := probe())
        self._follow_variables(value)
        if isinstance(value, list | tuple | dict):
            self._follow_items(value)
        elif type(value) is SimpleNamespace or (
            dataclasses.is_dataclass(type(value)) and not callable(value) and hasattr(value, "__dict__")
        ):
            self._follow_items(vars(value))

    def _follow_items(self, items: list[Any] | tuple[Any, ...] | dict[Any, Any]) -> None:
        if id(items) in self._seen:
            return
        self._seen.add(id(items))
        self._follow(partial(len, items))
        if len(items) <= MAX_FOLLOWED_ITEMS:
            read: Any = items.get if isinstance(items, dict) else items.__getitem__
            for key in list(items) if isinstance(items, dict) else range(len(items)):
                self._follow(partial(read, key))

    def _follow_variables(self, value: Any, names: frozenset[Any] = frozenset()) -> None:
        """What a user's function reads from outside: variables, and in those the entries that its code `names`."""
        if not self._follows_variables or (id(value), names) in self._seen:
            return
        self._seen.add((id(value), names))
        function, owner = (value.__func__, value.__self__) if type(value) is MethodType else (value, value)
        function = type(value).__call__ if callable(value) and type(function) is not FunctionType else function
        probes: list[Callable[[], object]] = []
        if type(function) is FunctionType and not _is_library(function):
            steps = [step for code in _codes(function) for step in dis.get_instructions(code) if "LOAD" in step.opname]
            names = frozenset(step.argval for step in steps if type(step.argval) in (str, int))
            probes += [partial(function.__globals__.get, step.argval) for step in steps if "GLOBAL" in step.opname]
            probes += [partial(getattr, cell, "cell_contents") for cell in function.__closure__ or () if cell != _EMPTY]
        if type(owner) is list:
            probes += [partial(owner.__getitem__, i) for i in names if type(i) is int and -len(owner) <= i < len(owner)]
        elif not isinstance(type(owner).__getattribute__, FunctionType):  # A module reports its own reads.
            entries = owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})
            probes += [partial(entries.get, name) for name in names if name in entries]
        for probe in probes:
            self._probes.append(probe)
            self._values.append(probe())
            self._follow_variables(self._values[-1], names)


def _is_library(item: Any) -> bool:
    return str(item.__module__).partition(".")[0] in _LIBRARIES


def _codes(function: FunctionType) -> list[CodeType]:
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return codes


def _makes_unseeded_generator(function: Any) -> bool:
    codes = _codes(function) if hasattr(function, "__code__") else []
    pairs = itertools.pairwise(step for code in codes for step in dis.get_instructions(code) if step.arg is not None)
    return any(name.argval in _GENERATORS and "CALL" in call.opname and not call.arg for name, call in pairs)


def _is_unchanged(probe: Callable[[], object], value: object) -> bool:
    try:
        now = probe()
    except (IndexError, ValueError):
        return False
    return now is value or (type(now) is type(value) and isinstance(value, int | float | str) and now == value)


def _generators_in_reach(sources: Iterable[object]) -> list[Any]:
    """The global generators, and those that the sources hold or name. A draw leaves no other mark than in them."""
    found: list[Any] = [np.random.random.__self__, random.random.__self__]  # type: ignore[attr-defined]
    numpy_states = (np.random.Generator, np.random.BitGenerator, np.random.RandomState, np.random.SeedSequence)
    pending: deque[Any] = deque(sources)
    seen: dict[int, object] = {}
    while pending and len(seen) < MAX_SEARCHED_OBJECTS:
        if id(item := pending.popleft()) in seen:
            continue
        seen[id(item)] = item
        kind = type(item)
        if issubclass(kind, numpy_states) or kind is random.Random:
            found.append(item)
        elif issubclass(kind, FunctionType | type) and _is_library(item):
            pending += [item.__closure__] if kind is FunctionType else []
        elif kind is FunctionType:
            pending += [item.__closure__, item.__defaults__, item.__kwdefaults__, *_named_globals(item)]
        elif not issubclass(kind, ModuleType | Tensor | Context | Graph):
            pending += filter(gc.is_tracked, gc.get_referents(item)[:MAX_FOLLOWED_ITEMS])
    return found


def _named_globals(function: FunctionType) -> list[object]:
    """The values of the global names in a function, and of `module.name` for modules that are not installed."""
    scopes, values = [function.__globals__], []
    names = {name for code in _codes(function) for name in code.co_names}
    for scope in scopes:
        for value in [scope[name] for name in names if name in scope]:
            values.append(value)
            is_own = type(value) is ModuleType and "site-packages" not in str(vars(value).get("__file__"))
            if is_own and not any(vars(value) is known for known in scopes):
                scopes.append(vars(value))
    return values


class Traces(Generic[T]):
    """Keeps the last `limit` results of tracing `functions`, each for as long as what it read stays the same."""

    def __init__(self, functions: list[Any], limit: int, new_watch: Callable[[], Watch] = Watch) -> None:
        self._functions, self._limit, self._new_watch = functions, limit, new_watch
        self.clear()

    def get(self, key: Hashable, trace: Callable[[Watch], T]) -> T:
        watch = next(filter(Watch.holds, self._watches.get(key, ())), None) or self._add(key, trace)
        self._results.move_to_end(watch)
        return self._results[watch]

    def values(self) -> list[T]:
        """The one that was used last comes last."""
        return list(self._results.values())

    def clear(self) -> None:
        self._watches: dict[Hashable, list[Watch]] = {}
        self._results: OrderedDict[Watch, T] = OrderedDict()

    def _add(self, key: Hashable, trace: Callable[[Watch], T]) -> Watch:
        with (watch := self._new_watch()).recording([*self._functions, key]):
            result = trace(watch)
        kept = [(other, old) for other, old in self._results.items() if other.may_hold_again()]
        self._results = OrderedDict([*kept, (watch, result)][-self._limit :])
        self._watches.setdefault(key, []).append(watch)
        live = {key: [w for w in watches if w in self._results] for key, watches in self._watches.items()}
        self._watches = {key: watches for key, watches in live.items() if watches}
        return watch

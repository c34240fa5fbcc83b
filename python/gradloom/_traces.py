"""A cache of traced graphs that follows the state which each trace has read."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import itertools
import operator
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, Generic, TypeVar

import numpy as np

from . import _core
from ._frontend import Context, Graph, Tensor

T = TypeVar("T")

# Of a longer list or dict, such as a vocabulary, only the length is followed.
MAX_FOLLOWED_ITEMS = 1024
MAX_SEARCHED_OBJECTS = 20_000
_LIBRARIES = {"gradloom", "numpy", *sys.stdlib_module_names}

current_watch: ContextVar[Watch | None] = ContextVar("current_watch", default=None)


class Watch:
    """What one trace has read, as probes that read it again and the values that they gave."""

    def __init__(self, evaluates_modules: bool) -> None:
        self.modules: dict[int, Any] = {}
        self.is_volatile = False  # The trace gives another graph each time.
        self._evaluates_modules = evaluates_modules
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
            else:
                self._follow(partial(attributes.get, name, getattr(type(module), name, None)))

    def note_write(self, module: Any, name: str) -> None:
        """What a trace stores before it reads it, such as an activation, is its own."""
        self._seen.add((id(module), name))

    def note_parameters(self, nodes: Iterable[_core.Tensor], start: _core.Tensor) -> None:
        """`start` is a tensor that was made as the trace began."""
        for node in nodes:
            if node.op == "param":
                self._follow(partial(getattr, node, "trainable"))
                self._made_parameters |= node.id > start.id

    @contextlib.contextmanager
    def recording(self, sources: Iterable[object]) -> Iterator[None]:
        generators = _generators_in_reach(sources)
        before, token = pickle.dumps(generators), current_watch.set(self)
        try:
            yield
        finally:
            current_watch.reset(token)
            for attributes, was_training in self._modes_before:
                attributes["training"] = was_training
        # Numbers that went into new parameters were meant to be drawn once.
        self.is_volatile |= pickle.dumps(generators) != before and not self._made_parameters
        # What the trace itself changes, such as a count of its calls, is a result and not a setting.
        kept = list(map(_is_unchanged, self._probes, self._values))
        self._probes = list(itertools.compress(self._probes, kept))
        self._values = list(itertools.compress(self._values, kept))

    def holds(self) -> bool:
        """Whether tracing again would give the same graph."""
        if self.is_volatile:
            return False
        try:
            if all(map(operator.is_, map(operator.call, self._probes), self._values)):
                return True
        except IndexError:
            return False
        return all(map(_is_unchanged, self._probes, self._values))

    def may_hold_again(self) -> bool:
        """Whether it differs only in switches, such as `training`, and so keeps no dropped layer alive."""
        pairs = zip(self._probes, self._values, strict=True)
        return not self.is_volatile and all(type(value) is bool or _is_unchanged(read, value) for read, value in pairs)

    def _follow(self, probe: Callable[[], object]) -> None:
        self._probes.append(probe)
        self._values.append(value := probe())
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


def _is_unchanged(probe: Callable[[], object], value: object) -> bool:
    try:
        now = probe()
    except IndexError:
        return False
    return now is value or (type(now) is type(value) and isinstance(value, int | float | str) and now == value)


def _generators_in_reach(sources: Iterable[object]) -> list[Any]:
    """The global generators, and those that the sources hold or name. A draw leaves no other mark than in them."""
    found: list[Any] = [np.random.random.__self__, random.random.__self__]  # type: ignore[attr-defined]
    pending: deque[Any] = deque(sources)
    seen: dict[int, object] = {}
    while pending and len(seen) < MAX_SEARCHED_OBJECTS:
        if id(item := pending.popleft()) in seen:
            continue
        seen[id(item)] = item
        kind = type(item)
        if issubclass(kind, np.random.Generator | np.random.RandomState) or kind is random.Random:
            found.append(item)
        elif issubclass(kind, FunctionType | type) and str(item.__module__).partition(".")[0] in _LIBRARIES:
            pending += [item.__closure__] if kind is FunctionType else []
        elif kind is FunctionType:
            pending += [item.__closure__, item.__defaults__, item.__kwdefaults__, *_named_globals(item)]
        elif not issubclass(kind, ModuleType | Tensor | Context | Graph):
            pending += filter(gc.is_tracked, gc.get_referents(item)[:MAX_FOLLOWED_ITEMS])
    return found


def _named_globals(function: FunctionType) -> list[object]:
    """The values of the global names in a function, and of those like `module.name`."""
    codes, scopes, values = [function.__code__], [function.__globals__], []
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    names = {name for code in codes for name in code.co_names}
    for scope in scopes:
        for value in [scope[name] for name in names if name in scope]:
            values.append(value)
            if type(value) is ModuleType and not any(vars(value) is known for known in scopes):
                scopes.append(vars(value))
    return values


@dataclasses.dataclass
class _Entry(Generic[T]):
    watch: Watch
    value: T
    last_use: int = 0


class Traces(Generic[T]):
    """Keeps the last `limit` results of tracing `functions`, each for as long as what it read stays the same."""

    def __init__(self, functions: list[Any], limit: int, evaluates_modules: bool = False) -> None:
        self._functions, self._limit, self._evaluates_modules = functions, limit, evaluates_modules
        self._entries: dict[Hashable, list[_Entry[T]]] = {}
        self._clock = itertools.count()

    def get(self, key: Hashable, trace: Callable[[Watch], T]) -> T:
        for entry in self._entries.get(key, ()):
            if entry.watch.holds():
                break
        else:
            entry = self._add(key, trace)
        entry.last_use = next(self._clock)
        return entry.value

    def values(self) -> list[T]:
        """The one that was used last comes last."""
        return [entry.value for _, entry in self._by_age()]

    def clear(self) -> None:
        self._entries = {}

    def _by_age(self) -> list[tuple[Hashable, _Entry[T]]]:
        pairs = [(key, entry) for key, entries in self._entries.items() for entry in entries]
        return sorted(pairs, key=lambda pair: pair[1].last_use)

    def _add(self, key: Hashable, trace: Callable[[Watch], T]) -> _Entry[T]:
        watch = Watch(self._evaluates_modules)
        with watch.recording([*self._functions, key]):
            added = _Entry(watch, trace(watch))
        kept = [
            (other, entry)
            for other, entry in self._by_age()
            if entry.watch.may_hold_again() and not (other == key and entry.watch.holds())
        ]
        self._entries = {}
        for other, entry in [*kept, (key, added)][-self._limit :]:
            self._entries.setdefault(other, []).append(entry)
        return added

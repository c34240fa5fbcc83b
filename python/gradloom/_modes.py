"""Tells a compiled function which modules it calls, since their mode decides what graph they build."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Protocol


class HasMode(Protocol):
    training: bool


# By their ids. It is set while a compiled function is traced.
called_modules: ContextVar[dict[int, HasMode] | None] = ContextVar("called_modules", default=None)


def note_call(module: HasMode) -> None:
    if (modules := called_modules.get()) is not None:
        modules[id(module)] = module

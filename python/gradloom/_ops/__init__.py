"""Typed wrappers of the core's ops, by family. Every public function that a family defines is part of `gradloom`."""

# ruff: noqa: F403
from typing import TYPE_CHECKING

from .elementwise import *
from .neural import *
from .reductions import *
from .shapes import *
from .windows import *

if not TYPE_CHECKING:  # Type checkers follow the imports above.
    __all__ = [name for name, op in globals().items() if getattr(op, "__module__", "").startswith(__name__)]

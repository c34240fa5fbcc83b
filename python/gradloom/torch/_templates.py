"""Taking the tensors out of any nest of objects, such as a model's own class of results, and putting others in."""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple


class Template(NamedTuple):
    """Two nests that differ only in their tensors have equal templates. Pickle does the walking, in memory."""

    form: bytes
    kept: tuple[Any, ...]  # Classes and functions, which need not be importable.

    def filled(self, tensors: Sequence[Any]) -> Any:
        kept = self.kept

        class Reader(pickle.Unpickler):
            def persistent_load(self, place: Any) -> Any:
                return tensors[place] if place >= 0 else kept[~place]

        return Reader(io.BytesIO(self.form)).load()


def take_apart(nest: Any, tensor_types: Any) -> tuple[Template, list[Any]]:
    tensors: list[Any] = []
    kept: list[Any] = []

    class Writer(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if isinstance(item, tensor_types):
                tensors.append(item)
                return len(tensors) - 1
            if isinstance(item, type | FunctionType | ModuleType):
                kept.append(item)
                return -len(kept)
            return None

    Writer(form := io.BytesIO()).dump(nest)
    return Template(form.getvalue(), tuple(kept)), tensors

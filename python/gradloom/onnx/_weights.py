"""Telling a model's weights from the other tensors that it stores."""

import difflib
import fnmatch
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from .._arrays import Array
from ._converters import CONVERTERS, SELECTING_OPS, Fixed
from ._program import Node, Program
from ._values import FLOAT_DTYPES

Trainable = str | Iterable[str] | Callable[[str, Array], bool]

_SHAPE_OPS = ("Shape", "Size")
_MASKING_LEVEL = -1e4  # BERT's; later models use lower values.


def chosen_weights(trainable: Trainable, arrays: Mapping[str, Array], likely: set[str]) -> set[str]:
    """A full name picks any of the arrays. A pattern or a function picks among the likely weights."""
    if callable(trainable):
        return {name for name in arrays if name in likely and trainable(name, arrays[name])}
    chosen: set[str] = set()
    for pattern in [trainable] if isinstance(trainable, str) else trainable:
        if not (found := [pattern] if pattern in arrays else fnmatch.filter(likely, pattern)):
            raise ValueError(
                f"trainable: no float tensor that can be trained matches {pattern!r}{hint(pattern, arrays)}"
            )
        chosen.update(found)
    return chosen


def hint(name: str, names: Iterable[str]) -> str:
    near = difflib.get_close_matches(name, list(names))
    return f"; the nearest names are {near}" if near else ""


def untrained_values(program: Program) -> tuple[set[str], set[str]]:
    """The values that decide shapes or settings, and those that an op takes as fixed, such as running statistics."""
    settings: set[str] = set()
    fixed: set[str] = set()
    nodes = list(program.all_nodes())
    data = _data_values(program, nodes)
    for node in reversed(nodes):
        converter = CONVERTERS[node.op]
        # A size that is worked out from data does not make settings of the weights that the data went through.
        is_setting = node.op not in _SHAPE_OPS and any(
            name in settings and name not in data for name in node.outputs if name
        )
        for place, name in enumerate(node.inputs):
            if converter.takes_setting(place) or (is_setting and (node.op, place) != ("CastLike", 1)):
                settings.add(name)
            elif converter.takes(place, Fixed):
                fixed.add(name)
    return settings, fixed


def _data_values(program: Program, nodes: list[Node]) -> set[str]:
    """What depends on the values of an input, other than of one that serves only as a setting."""
    programs = [program, *(body for node in nodes for body in node.bodies)]
    computed = {name for each in programs for name in each.outputs}
    for node in reversed(nodes):
        if node.op not in _SHAPE_OPS and not computed.isdisjoint(filter(None, node.outputs)):
            is_setting = CONVERTERS[node.op].takes_setting
            computed.update(x for i, x in enumerate(node.inputs) if node.op in SELECTING_OPS or not is_setting(i))
    data = computed & {name for each in programs for name in each.inputs}
    for node in nodes:
        if node.op not in _SHAPE_OPS and not data.isdisjoint(node.reads()):
            data.update(filter(None, node.outputs))
    return data


def weight_like(program: Program, arrays: Mapping[str, Array], takes_all: bool) -> set[str]:
    """The float arrays that the program computes with: all of them, or those that look like weights."""
    names = (program.reads() & arrays.keys()) - untrained_values(program)[0]
    return {
        name for name in names if arrays[name].dtype.name in FLOAT_DTYPES and (takes_all or _is_plausible(arrays[name]))
    }


def _is_plausible(array: Array) -> bool:
    """Exporters store the numbers in a formula as scalars, and attention masks as zeros and one very low value."""
    if array.ndim == 0 or array.size == 0:
        return False
    low, high = float(array.min()), float(array.max())
    is_mask = low <= _MASKING_LEVEL * 0.99 and bool(((array == low) | (array == 0)).all())  # bfloat16 rounds it.
    return bool(np.isfinite([low, high]).all()) and not is_mask

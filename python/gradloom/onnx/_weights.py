"""Telling a model's weights from the other tensors that it stores."""

from dataclasses import replace

import numpy as np

from .._arrays import Array
from ._converters import CONVERTERS
from ._program import Parser, Program
from ._values import FLOAT_DTYPES

_MASKING_LEVEL = -1e4  # BERT's; later models use lower values.


def untied(program: Program, parser: Parser) -> Program:
    """PyTorch stores weights that happen to be equal once, and gives the others as Identity nodes. Training must
    move them apart again."""
    initializers, nodes = set(parser.initializers), []
    for node in program.nodes:
        if node.op == "Identity" and node.inputs[0] in initializers:
            parser.constants[node.outputs[0]] = parser.constants[node.inputs[0]]
            parser.initializers.append(node.outputs[0])
        else:
            nodes.append(node)
    return replace(program, nodes=nodes)


def untrained_values(program: Program) -> tuple[set[str], set[str]]:
    """The values that decide shapes or settings, and those that an op takes as fixed, such as running statistics."""
    settings: set[str] = set()
    fixed: set[str] = set()
    for node in reversed(list(program.all_nodes())):
        converter = CONVERTERS[node.op]
        is_setting = not settings.isdisjoint(filter(None, node.outputs)) and node.op not in ("Shape", "Size")
        for place, name in enumerate(node.inputs):
            if converter.takes_setting(place) or (is_setting and (node.op, place) != ("CastLike", 1)):
                settings.add(name)
            elif converter.takes_fixed(place):
                fixed.add(name)
    return settings, fixed


def looks_like_weight(array: Array) -> bool:
    """Exporters store the numbers in a formula as scalars, and attention masks as zeros and one very low value."""
    if array.dtype.name not in FLOAT_DTYPES or array.ndim == 0 or array.size == 0:
        return False
    low, high = float(array.min()), float(array.max())
    is_mask = low <= _MASKING_LEVEL * 0.99 and bool(((array == low) | (array == 0)).all())  # bfloat16 rounds it.
    return bool(np.isfinite([low, high]).all()) and not is_mask

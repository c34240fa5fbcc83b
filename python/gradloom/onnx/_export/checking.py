"""Running a program for all sizes against one that was built for the sizes at hand."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..._arrays import Array
from ..._frontend import Context
from .._model import load
from .._values import FLOAT_DTYPES
from .primitives import RULES
from .program import Node, Program
from .proto import model_of

_RULES = RULES | {"random": lambda w, node: w.filled(node, 0.5)}  # So that both draw the same.


class Checker:
    """Both programs run as files, which take their weights as inputs so that none is copied."""

    def __init__(self, context: Context, examples: Sequence[Array]) -> None:
        self._context, self._examples = context, examples
        self._random = np.random.default_rng(0)
        self._files: dict[Program, _File] = {}

    def agrees(self, general: Program, built: Program) -> bool:
        count, failures = len(self._examples), 0
        if general not in self._files:
            self._files[general] = _File(self._context, general, count)
        special = _File(self._context, built, count)
        for feeds in self._feeds(built.inputs[:count]):
            try:
                wanted = special.run(feeds)
            except IndexError:  # These values are no indices for these sizes.
                continue
            try:
                got = self._files[general].run(feeds)
            except (ValueError, IndexError):
                return False
            if len(got) == len(wanted) and all(map(_are_close, got, wanted)):
                if any(np.isfinite(value.astype("float32")).any() for value in wanted):
                    return True
            # An argmax or a comparison may flip by a rounding, but hardly twice.
            elif (failures := failures + 1) == 2 or any(value.dtype.name in FLOAT_DTYPES for value in wanted):
                return False
        return not failures

    def _feeds(self, inputs: Sequence[Node]) -> Iterator[list[Array]]:
        """Values like the examples' come first, and then those that nearly any model takes."""
        for least, most in ((-1, 1), (-1, 1), (0, 1), (1, 1), (0, 0)):
            feeds = []
            for node, example in zip(inputs, self._examples, strict=True):
                if least < 0 and example.size and (example != example.flat[0]).any():
                    values = self._random.choice(example.ravel(), node.shape)
                elif node.dtype.name in FLOAT_DTYPES:
                    values = self._random.uniform(least, most, node.shape)
                else:
                    values = self._random.integers(max(least, 0), most + 1, node.shape)
                feeds.append(np.asarray(values).astype(node.dtype))
            yield feeds


class _File:
    def __init__(self, context: Context, program: Program, fed: int) -> None:
        stored = [node for node in program.nodes if _is_stored(node)]
        self._context = context
        self._others = [context._wrap(node.source) for node in (*program.inputs[fed:], *stored)]
        model = model_of(replace(program, inputs=[*program.inputs, *stored]), rules=_RULES)
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "check.onnx")).write_bytes(model.SerializeToString())
            self._model = load(context, path)

    def run(self, feeds: Sequence[Array]) -> list[Array]:
        inputs = [self._context.input(array.shape, array.dtype) for array in feeds]
        for tensor, array in zip(inputs, feeds, strict=True):
            tensor.set(array)
        outputs = self._model(*inputs, *self._others)
        if isinstance(outputs, tuple):
            return list(self._context.graph(*outputs).run())
        return [self._context.graph(outputs).run()]


def _is_stored(node: Node) -> bool:
    return node.op in ("param", "state", "dequantize") or (node.op == "constant" and math.prod(node.shape) > 1024)


def _are_close(got: Array, wanted: Array) -> bool:
    if got.shape != wanted.shape or got.dtype != wanted.dtype:
        return False
    if wanted.dtype.name not in FLOAT_DTYPES:
        return bool(np.array_equal(got, wanted))
    tolerance = 1e-4 if wanted.dtype == np.float32 else 2e-2
    got, wanted = got.astype("float64"), wanted.astype("float64")
    scale = np.median(np.abs(finite)) if (finite := wanted[np.isfinite(wanted)]).size else 0
    return bool(np.allclose(got, wanted, tolerance, tolerance * (scale or 1), equal_nan=True))

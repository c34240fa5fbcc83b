"""An imported model."""

import difflib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import ValueInfoProto

from .._arrays import converted, natural_dtype
from .._frontend import Context, Tensor, TensorLike
from ..nn import Module
from ._interpreter import Interpreter
from ._patterns import with_fused_layers
from ._program import Parser, Program
from ._reader import read_model
from ._support import check_supported
from ._values import FLOAT_DTYPES, TENSOR_DTYPES, DType, UnsupportedError, Value, as_tensor, dtype_of, settled
from ._weights import looks_like_weight, untied, untrained_values


class ValueInfo(NamedTuple):
    """A size is a number, the name of a symbolic dimension, or None. What the file does not declare is None."""

    name: str
    shape: tuple[int | str | None, ...] | None
    dtype: DType | None


class Model(Module):
    """Call it with tensors, by position or name. It returns a tensor, or a tuple if it has several outputs."""

    def __init__(
        self, context: Context, path: str | os.PathLike[str], outputs: str | Sequence[str] | None = None
    ) -> None:
        self._context, self._path = context, os.fspath(path)
        self._stored: dict[str, Value] = {}
        proto = read_model(path)
        self.metadata = {entry.key: entry.value for entry in proto.metadata_props}
        try:
            parser = Parser(Path(path), proto.functions)
            program, names = parser.model(proto.graph, proto.opset_import)
            self.value_names = tuple(name for name, unique in names.items() if unique not in parser.constants)
            wanted = [value.name for value in proto.graph.output] if outputs is None else _chosen(outputs, names)
            program = replace(program, outputs=[names[name] for name in wanted]).pruned()
            reads = program.reads()
            taken = [value.name for value in proto.graph.input if names[value.name] in program.inputs]
            taken = [name for name in taken if outputs is None or names[name] in reads]
            program = replace(program, inputs=[names[name] for name in taken])
            declared = {v.name: v for v in (*proto.graph.value_info, *proto.graph.output, *proto.graph.input)}
            problems = [problem for name in taken + wanted for problem in _type_problems(declared.get(name))]
            check_supported(program, problems)
            self.inputs = tuple(_described(name, declared.get(name)) for name in taken)
            self.outputs = tuple(_described(name, declared.get(name)) for name in wanted)
        except ValueError as error:
            raise (UnsupportedError if isinstance(error, UnsupportedError) else ValueError)(
                f"{path}: {error}"
            ) from None
        producer = proto.producer_name
        del proto, declared  # Frees the file's copy of the weights before the context makes its own.
        self._program = with_fused_layers(
            untied(program, parser) if producer == "pytorch" else program, parser.constants
        )
        self._store(self._program, parser, stores_only_weights=producer == "gradloom")

    def forward(self, /, *positional: TensorLike, **named: TensorLike) -> Any:
        names = [value.name for value in self.inputs]
        given = dict(zip(names, positional, strict=False)) | named
        if len(positional) + len(named) != len(names) or given.keys() != set(names):
            got = f"{len(positional)} by position" + (f" and {list(named)} by name" if named else "")
            raise TypeError(f"{self._path}: the model takes the inputs {names}, and was given {got}")
        sizes: dict[str, int] = {}
        inputs = [self._checked(value, given[value.name], sizes) for value in self.inputs]
        results = Interpreter(self._context, self._stored).run(self._program, inputs)
        if any(isinstance(result, list) for result in results):
            raise UnsupportedError(f"{self._path}: a sequence as an output is not supported")
        tensors = tuple(as_tensor(self._context, result) for result in results)
        return tensors[0] if len(tensors) == 1 else tensors

    def __repr__(self) -> str:
        inputs, outputs = ([value.name for value in values] for values in (self.inputs, self.outputs))
        return f"Model({self._path!r}, inputs={inputs}, outputs={outputs})"

    def _members(self) -> Iterator[tuple[str, Module | Tensor]]:
        for name, value in self._stored.items():
            if isinstance(value, Tensor) and value._handle.op in ("param", "state"):
                yield name, value
        yield from (pair for pair in super()._members() if not pair[0].startswith("_stored."))

    def _store(self, program: Program, parser: Parser, stores_only_weights: bool) -> None:
        settings, fixed = untrained_values(program)
        reads, initializers = program.reads(), set(parser.initializers)
        for name in [name for name in parser.constants if name in reads]:
            array = parser.constants.pop(name)
            may_train = name in initializers and name not in settings and array.dtype.name in FLOAT_DTYPES
            if may_train and (stores_only_weights or looks_like_weight(array)):
                is_state = name in fixed and not stores_only_weights
                self._stored[name] = (self._context.state if is_state else self._context.param)(array, name=name)
            else:  # Copied, so that no mapping of the external data outlives the load.
                value = settled(self._context, array)
                self._stored[name] = value if isinstance(value, Tensor) else value.copy()

    def _checked(self, declared: ValueInfo, given: TensorLike, sizes: dict[str, int]) -> Tensor:
        """`sizes` holds the symbolic dimensions that earlier inputs have bound."""
        subject = f"{self._path}: input {declared.name!r}"
        if not isinstance(given, Tensor):
            array = np.asarray(given)
            like = self._context.input((), natural_dtype(array) if declared.dtype is None else declared.dtype)
            try:
                given = self._context.constant(converted(array, like._handle))
            except TypeError:
                raise TypeError(f"{subject} must be {like.dtype}, not {array.dtype}") from None
        if given.context is not self._context:
            raise ValueError(f"{subject} belongs to another context than the model")
        if declared.dtype is not None and given.dtype != declared.dtype:
            raise TypeError(f"{subject} must be {declared.dtype}, not {given.dtype}")
        if declared.shape is None:
            return given
        pairs = list(zip(declared.shape, given.shape, strict=False))
        if given.ndim != len(declared.shape) or any(isinstance(size, int) and size != got for size, got in pairs):
            raise ValueError(f"{subject} must have shape {declared.shape}, not {given.shape}")
        for size, got in pairs:
            if isinstance(size, str) and sizes.setdefault(size, got) != got:
                raise ValueError(f"{subject} has shape {given.shape}, and {size!r} is already {sizes[size]}")
        return given


def load(context: Context, path: str | os.PathLike[str], outputs: str | Sequence[str] | None = None) -> Model:
    """Reads a model, whose float weights become parameters of `context`.

    `outputs` picks values from `model.value_names` to return instead of the file's outputs. What they do not depend
    on is left out.
    """
    if not isinstance(context, Context):
        raise TypeError(f"load: expected a Context and then a path, not {type(context).__name__}")
    return Model(context, path, outputs)


def _chosen(outputs: str | Sequence[str], names: dict[str, str]) -> list[str]:
    wanted = [outputs] if isinstance(outputs, str) else list(outputs)
    if not wanted:
        raise ValueError("outputs must name at least one value")
    for name in wanted:
        if name not in names:
            near = difflib.get_close_matches(name, list(names))
            raise ValueError(f"there is no value {name!r}" + (f"; the nearest names are {near}" if near else ""))
    return wanted


def _type_problems(value: ValueInfoProto | None) -> Iterator[str]:
    if value is None:
        return
    if (kind := value.type.WhichOneof("value")) not in (None, "tensor_type"):
        yield f"{kind.removesuffix('_type')} as an input or output ({value.name!r})"
    elif (dtype := _described(value.name, value).dtype) is not None and dtype.name not in TENSOR_DTYPES:
        yield f"dtype {'string' if dtype.kind == 'O' else dtype.name} ({value.name!r})"


def _described(name: str, value: ValueInfoProto | None) -> ValueInfo:
    if value is None:
        return ValueInfo(name, None, None)
    tensor = value.type.tensor_type
    shape = tuple(
        # Converters write -1, "?" or "None" for sizes that are unknown and need not be equal.
        size.dim_value
        if size.HasField("dim_value") and size.dim_value >= 0
        else None
        if size.dim_param in ("", "?", "-1", "None")
        else size.dim_param
        for size in tensor.shape.dim
    )
    dtype = dtype_of(tensor.elem_type) if tensor.elem_type else None
    return ValueInfo(name, shape if tensor.HasField("shape") else None, dtype)

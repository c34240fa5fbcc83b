"""An imported model."""

import os
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ValueInfoProto

from .._frontend import Context, Tensor, TensorLike
from ..nn import Module
from ..nn._module import frozen_leaf
from ._interpreter import Amend, Interpreter, check_supported
from ._linear_layers import linear_layers, rewired
from ._masks import with_dense_assignments
from ._patterns import with_fused_layers
from ._program import Node, Parser, Program
from ._pytorch import Origins, Recovery, without_copies
from ._reader import read_model
from ._readings import Readings
from ._runtime_ops import with_standard_ops
from ._signature import Arguments, containers_of, described, type_problems
from ._stages import StageCache, StagedRun
from ._values import Typed, UnsupportedError, as_tensor, each, is_float, settled
from ._weights import Trainable, chosen_weights, hint, untrained_values, weight_like


class Model(Module):
    """Call it with tensors, by position or name. It returns a tensor, or a tuple if it has several outputs."""

    _program: Program

    def __init__(
        self,
        context: Context,
        path: str | os.PathLike[str],
        outputs: str | Sequence[str] | None = None,
        *,
        trainable: Trainable | None = None,
        as_stored: bool = False,
    ) -> None:
        self._context, self._path = context, os.fspath(path)
        self._stored: dict[str, Typed] = {}
        self._stage_cache = StageCache()
        proto = read_model(path)
        self.metadata = {entry.key: entry.value for entry in proto.metadata_props}
        try:
            parser = Parser(Path(path), proto.functions)
            program, names = parser.model(proto.graph, proto.opset_import)
            self.value_names = tuple(name for name, unique in names.items() if unique not in parser.constants)
            wanted = [value.name for value in proto.graph.output] if outputs is None else _chosen(outputs, names)
            program = with_standard_ops(replace(program, outputs=[names[name] for name in wanted]), parser.unique)
            pruned = program.pruned()
            reads = pruned.reads()
            listed = [value.name for value in proto.graph.input if outputs is None or names[value.name] in reads]
            taken = [name for name in listed if names[name] in program.inputs]
            infos = (*proto.graph.value_info, *proto.graph.output, *proto.graph.input)
            declared = defaultdict(ValueInfoProto, {info.name: info for info in infos})
            check_supported(pruned, [p for name in taken + wanted for p in type_problems(declared[name])])
            self._listed = {name: described(name, declared[name]) for name in listed}
            self._containers = {name: containers_of(declared[name]) for name in listed}
            self.inputs = tuple(self._listed[name] for name in taken)
            self.optional_inputs = tuple(value for value in self._listed.values() if value not in self.inputs)
            self.outputs = tuple(described(name, declared[name]) for name in wanted)
            program = replace(program, inputs=[names[name] for name in taken])
            producer, recovery = proto.producer_name, Recovery(proto.graph, parser)
            del proto, infos, declared, pruned  # Frees the file's copy of the weights before the context makes its own.
            self._store(program, parser, producer, None if as_stored or not recovery.applies else recovery, trainable)
        except ValueError as error:
            kind = UnsupportedError if isinstance(error, UnsupportedError) else ValueError
            raise kind(f"{path}: {error}") from None

    def forward(self, /, *positional: TensorLike, **named: TensorLike) -> Any:
        fed, readings = self._arguments(positional, named, self._context), Readings(takes_chances=True)
        interpreter = Interpreter(self._context, self._stored | fed, readings, self._adapting())
        results = interpreter.run(self._program, [fed[name] for name in self._program.inputs])
        tensors = tuple(each(lambda x: readings.guarded(as_tensor(self._context, x)), result) for result in results)
        return tensors[0] if len(tensors) == 1 else tensors

    def run(self, /, *positional: Any, **named: Any) -> Any:
        """Computes the outputs now, as arrays of the file's dtypes. Takes arrays by position, by name, or in a dict.

        Sizes, branches and loops may depend on the data. The graphs that this builds are kept for later calls.
        """
        if len(positional) == 1 and isinstance(positional[0], Mapping) and not named:
            named, positional = dict(positional[0]), ()
        fed, cache = self._arguments(positional, named, None), self._stage_cache
        with cache.one_run((self._program, self._stored, self._adapters, bool(self._adapters) and self.training)):
            results = StagedRun(self._context, self._stored, self._adapting(), cache).results(self._program, fed)
        arrays = tuple(each(np.array, result) for result in results)
        return arrays[0] if len(arrays) == 1 else arrays

    def __repr__(self) -> str:
        inputs, outputs = ([value.name for value in values] for values in (self.inputs, self.outputs))
        return f"Model({self._path!r}, inputs={inputs}, outputs={outputs})"

    def _members(self) -> Iterator[tuple[str, Module | Tensor]]:
        for name, value in self._stored.items():
            if isinstance(value, Tensor) and value._handle.op in ("param", "state"):
                yield name, value
        yield from (pair for pair in super()._members() if not pair[0].startswith("_stored."))

    def _linear_weights(self) -> dict[str, Tensor]:
        weights = {}
        for name, layer in linear_layers(self._program, self._stored).items():
            interpreter = Interpreter(self._context, dict(self._stored), Readings(takes_chances=False))
            (operand,) = interpreter.run(layer.preparation, [])
            if operand.ndim == 2 and is_float(operand):
                matrix = as_tensor(self._context, operand)
                weights[name] = matrix if layer.is_transposed else matrix.T
        return weights

    def _adapting(self) -> Amend | None:
        if not self._adapters:
            return None
        layers = linear_layers(self._program, self._stored)
        adapters = {node.outputs[0]: adapter for name, adapter in self._adapters.items() for node in layers[name].nodes}

        def amend(node: Node, inputs: list[Any], results: list[Any]) -> list[Any]:
            if (adapter := adapters.get(node.outputs[0])) is None:
                return results
            x = as_tensor(self._context, inputs[0])
            x = x.mT if node.attributes.get("transA") and x.ndim > 1 else x
            return [adapter.added(results[0], x, self.training, node.attributes.get("alpha", 1))]

        return amend

    def _merge_adapters(self) -> None:
        """A merged weight keeps the name and the orientation of the stored one, unless something else reads that."""
        layers, merged, stored = linear_layers(self._program, self._stored), self._merged_weights(), self._stored
        for name in self._adapters:
            layer, spare = layers[name], f"{name}.merged_weight"
            flips = layer.is_flipped_on_the_way
            key = spare if layer.source in rewired(self._program, layer, spare, flips).reads() else layer.source
            self._program = rewired(self._program, layer, key, flips)
            weight = merged[name] if layer.is_transposed != flips else merged[name].T
            stored = stored | {key: (leaf := frozen_leaf(weight, stored[layer.source]))}
            leaf.name = key
        self._stored = stored

    def _translate_weights(self, weights: Mapping[str, Any], prefix: str) -> Mapping[str, Any]:
        """Also takes weights as the file stores them, and PyTorch's, which lack the exporter's own constants."""
        own = dict(self._tensors())
        given = {name for name in own.keys() | self._as_stored if prefix + name in weights}
        if given != self._as_stored or given == own.keys() or not self._origins:
            return ChainMap(weights, {prefix + name: own[name] for name in self._optional})  # type: ignore[arg-type]
        found = {key: weights[key] for key in weights.keys() - {prefix + name for name in given}}
        for name in own:
            takes = self._origins.get(name, {})
            values = [takes[key](np.asarray(weights[prefix + key])) for key in takes.keys() & given]
            found[prefix + name] = values[0] if values else self._unstored.get(name, own[name])
            if not all(np.array_equal(value, values[0]) for value in values[1:]):
                raise ValueError(
                    f"{list(takes)} are one parameter, and differ in these weights; load the model with as_stored=True"
                )
        return found

    def _store(
        self, program: Program, parser: Parser, producer: str, recovery: Recovery | None, trainable: Trainable | None
    ) -> None:
        """Settles the program, and makes its constants into parameters, buffers and plain values."""
        arrays, initializers, plain = parser.constants, set(parser.initializers), program.pruned()
        stored = dict(arrays) if recovery else arrays
        plain = without_copies(plain, stored, initializers) if producer == "pytorch" else plain
        weights = weight_like(plain, stored, takes_all=producer == "gradloom")
        named = self._as_stored = weights & initializers
        del stored
        program = recovery.restored(program).pruned() if recovery else plain
        # What a call may replace cannot be built into a fused layer.
        constants = {name: array for name, array in arrays.items() if name not in self._listed}
        self._program = with_dense_assignments(with_fused_layers(program, constants), constants)
        del constants
        floats, fixed = weight_like(self._program, arrays, takes_all=True), untrained_values(self._program)[1]
        self._origins: Origins = recovery.origins if recovery else {}
        if recovery:
            trained = likely = floats & recovery.parameters.keys()
            derived = {name for name in floats if not named.isdisjoint(self._origins.get(name, ()))}
            self._unstored = {
                name: arrays[name].copy() for name in (trained | floats & recovery.paths.keys()) - derived
            }
            named = derived | self._unstored.keys()
        else:
            trained, likely = (named, named) if producer == "gradloom" else (named - fixed, weights - fixed)
        self._optional = named - trained - recovery.paths.keys() if recovery else set()
        if trainable is not None:
            trained = chosen_weights(trainable, {name: arrays[name] for name in floats}, likely & floats)
        for name in arrays.keys() - self._program.reads():
            del arrays[name]
        for name in dict.fromkeys(name for name in (*(recovery.paths if recovery else ()), *arrays) if name in arrays):
            array = arrays.pop(name)
            if name in trained or name in named:
                self._stored[name] = (self._context.param if name in trained else self._context.state)(array, name=name)
            else:  # Copied, so that no mapping of the external data outlives the load.
                value = settled(self._context, array)
                self._stored[name] = value.copy() if isinstance(value, np.ndarray) else value

    def _arguments(
        self, positional: Sequence[Any], named: Mapping[str, Any], context: Context | None
    ) -> dict[str, Any]:
        names = [value.name for value in self.inputs]
        given = dict(zip(names if len(positional) <= len(names) else self._listed, positional, strict=False)) | {
            **named
        }
        if len(positional) + len(named) != len(given) or not set(names) <= given.keys() <= self._listed.keys():
            got = f"{len(positional)} by position" + (f" and {list(named)} by name" if named else "")
            optional = f" and may take {[value.name for value in self.optional_inputs]}" * bool(self.optional_inputs)
            raise TypeError(f"{self._path}: the model takes the inputs {names}{optional}, and was given {got}")
        arguments = Arguments(self._path, context)
        fed = {
            name: arguments.checked(value, self._containers[name], given[name])
            for name, value in self._listed.items()
            if name in given
        }
        fed |= {name: takes[key](fed[key]) for name, takes in self._origins.items() for key in takes.keys() & fed}
        return fed | self._program.bound([fed[name] for name in names])


def load(
    context: Context,
    path: str | os.PathLike[str],
    outputs: str | Sequence[str] | None = None,
    *,
    trainable: Trainable | None = None,
    as_stored: bool = False,
) -> Model:
    """Reads a model, whose float weights become parameters of `context`.

    `outputs` picks values from `model.value_names` to return instead of the file's outputs. What they do not depend
    on is left out. `trainable` picks the parameters, also among Constant nodes: names, patterns such as "*", or a
    function of a name and an array. `as_stored` ignores what PyTorch's metadata says about the initializers.
    """
    if not isinstance(context, Context):
        raise TypeError(f"load: expected a Context and then a path, not {type(context).__name__}")
    return Model(context, path, outputs, trainable=trainable, as_stored=as_stored)


def _chosen(outputs: str | Sequence[str], names: dict[str, str]) -> list[str]:
    wanted = [outputs] if isinstance(outputs, str) else list(outputs)
    if not wanted:
        raise ValueError("outputs must name at least one value")
    for name in wanted:
        if name not in names:
            raise ValueError(f"there is no value {name!r}{hint(name, names)}")
    return wanted

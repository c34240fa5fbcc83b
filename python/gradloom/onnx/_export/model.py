"""`save` writes a finished graph, and `export` a model that it can build at other sizes."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ... import _core
from ..._frontend import Graph
from .._model import Model
from .._values import UnsupportedError
from .batch import FixedBatchError, free_batch
from .checking import Checker
from .file import write_file
from .fitting import FixedAxisError
from .interface import DynamicAxes, Interface, labels_of
from .primitives import RULES
from .probing import Bounds, Probes
from .program import Program, read_program
from .proto import model_of, output_name


def save(
    path: str | os.PathLike[str],
    graph: Graph,
    metadata: Mapping[str, str] | None = None,
    *,
    any_batch: bool | None = None,
    external_data: bool | None = None,
) -> None:
    """Writes a forward graph with the weights that it has now. Inputs are listed in the order they were made.

    The file takes any batch size if the graph treats its samples one by one, and a warning says if it does not.
    `any_batch=True` insists on that, and False keeps the graph's size. Other axes are fixed; `export` can free them.
    `external_data` puts the weights in PATH.data, by default only near 2 GiB.
    """
    if not isinstance(graph, Graph):
        raise TypeError(
            f"save: expected a path and then a forward graph, from ctx.graph, not {type(graph).__name__}; "
            "gl.onnx.export takes a model"
        )
    if graph._handle.params or not graph.outputs:
        raise ValueError("save: expected a forward graph with outputs, not one that computes gradients or trains")
    _check_metadata("save", metadata)
    with _named("save"):
        program = read_program(graph._handle.outputs, RULES)
    if any_batch is not False and (doubt := _free_batch(program, bool(any_batch))):
        warnings.warn(f"save: {doubt}. gl.onnx.export builds the model at other sizes", stacklevel=2)
    write_file(path, model_of(program), metadata, external_data)


def export(
    model: Callable[..., Any],
    inputs: Any,
    path: str | os.PathLike[str],
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_axes: DynamicAxes | None = None,
    size_ranges: Mapping[str, Bounds] | None = None,
    metadata: Mapping[str, str] | None = None,
    external_data: bool | None = None,
) -> None:
    """Writes a model, which is any function of tensors, as a file that takes other sizes than the example's.

    `inputs` is an example: a tensor or an array, a tuple of them, or a dict to pass as keywords. `dynamic_axes`, such
    as {"ids": {0: "batch", 1: "sequence"}}, is by default the batch, or an imported model's own. `size_ranges`, such as
    {"sequence": (1, 2048)}, limits an axis, which otherwise takes what the model does. The model is called many times.
    An axis that cannot be dynamic raises ValueError, naming the op in the way.
    """
    if not callable(model):
        raise TypeError(f"export: expected a model, its example inputs and a path, not {type(model).__name__} first")
    _check_metadata("export", metadata)
    interface = Interface(model, inputs, input_names)
    axes = interface.declared_axes() if dynamic_axes is None else dynamic_axes
    if not isinstance(axes, Mapping):
        raise TypeError(f"export: dynamic_axes must be a dict with the names of inputs as its keys, not {axes!r}")
    interface.choose_axes(axes)
    bounds = _checked_bounds(size_ranges or {}, interface.sizes)
    with _named("export"):
        program = interface.build(interface.sizes)
    own = [value.name for value in model.outputs] if isinstance(model, Model) else interface.output_keys
    names = _output_names(program, own, output_names or ())
    if unknown := axes.keys() - {*interface.names, *names}:
        raise ValueError(f"export: dynamic_axes names {sorted(unknown)}, and the model has {interface.names + names}")
    labels = {}
    for name, node in zip(names, program.outputs, strict=True):
        # An input's name for an axis goes only to one of the same size, as a runtime relies on that.
        asked = labels_of(name, axes.get(name, {}), len(node.shape))
        labels[name] = {axis: label for axis, label in asked.items() if label not in interface.sizes}
    if interface.sizes:
        with _named("export"):
            probes = Probes(interface.build, interface.sizes, bounds)
            program = probes.program(Checker(interface.context, interface.examples).agrees)
    write_file(path, model_of(program, names, labels), metadata, external_data)


def _free_batch(program: Program, insists: bool) -> str | None:
    """Returns what the user may not expect of the file."""
    batch = program.inputs[0].shape[:1] if program.inputs else ()
    try:
        free_batch(program)
    except FixedBatchError as error:
        if insists:
            raise ValueError(f"save: {error}; gl.onnx.export builds the model at other sizes") from None
        return f"{error}, which the file keeps (any_batch=False says so)" if batch else None
    if batch == (1,) and not insists:
        return "a batch of one cannot show if the model mixes samples; the file assumes not (any_batch=True says so)"
    return None


def _output_names(program: Program, own: Sequence[str], chosen: Sequence[str]) -> list[str]:
    count = len(program.outputs)
    if isinstance(chosen, str) or len(chosen) > count:
        raise ValueError(f"export: output_names must list at most {count} names, not {chosen!r}")
    names = [*chosen, *(own or [output_name(node) for node in program.outputs])[len(chosen) :]]
    return [f"{name}_{place}" if name in names[:place] else name for place, name in enumerate(names)]


def _checked_bounds(size_ranges: Mapping[str, Bounds], sizes: Mapping[str, int]) -> dict[str, Bounds]:
    checked = {}
    for name, pair in size_ranges.items():
        if name not in sizes:
            raise ValueError(f"export: size_ranges names {name!r}, and the dynamic axes are {list(sizes)}")
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"export: size_ranges[{name!r}] must be a pair (least, greatest), not {pair!r}")
        low, high = checked[name] = (_bound(pair[0]), _bound(pair[1]))
        if not 1 <= (1 if low is None else low) <= sizes[name] <= (sizes[name] if high is None else high):
            raise ValueError(f"export: size_ranges[{name!r}] must be positive and hold the example's {sizes[name]}")
    return checked


def _bound(given: int | None) -> int | None:
    return None if given is None else _core.integer(given)


def _check_metadata(caller: str, metadata: Mapping[str, str] | None) -> None:
    if not all(isinstance(text, str) for entry in (metadata or {}).items() for text in entry):
        raise TypeError(f"{caller}: ONNX metadata maps strings to strings")


@contextmanager
def _named(caller: str) -> Iterator[None]:
    try:
        yield
    except (UnsupportedError, FixedAxisError) as error:
        raise UnsupportedError(f"{caller}: {error}") from error.__cause__

"""The `gradloom` command."""

from __future__ import annotations

import argparse
import math
import os
import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import _core, _files
from .._arrays import Array, natural_dtype
from .._files._npy import read_array, write_array
from .._files._weights import FLOATS, QUANTIZED
from .._frontend import Context, Graph, Tensor, backends, load_graph
from .._version import __version__
from . import _finetune, _language
from ._output import complain, printable

if TYPE_CHECKING:
    from ..onnx import Model

_GRAPH_LINES = ("gradloom.graph.nodes", "gradloom.graph.statements")
_FAILURES = (OSError, ValueError, TypeError, IndexError, MemoryError, ImportError, RuntimeError, FloatingPointError)


def _print_table(title: str, rows: Iterable[Sequence[object]]) -> None:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    if cells:
        print(title)
    for row in cells:
        print("  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _brief(value: object) -> str:
    if isinstance(value, list) and len(value) > 8:
        return f"[{', '.join(map(_brief, value[:4]))}, ...] ({len(value):,} items)"
    text = repr(value)
    return text if len(text) <= 120 else text[:117] + "..."


def _print_contents(metadata: Mapping[str, Any], tensors: list[tuple[str, str, tuple[int, ...]]]) -> None:
    _print_table("metadata:", [(key, _brief(value)) for key, value in metadata.items()])
    _print_table("tensors:", tensors)
    print(f"{len(tensors):,} tensors, {sum(math.prod(shape) for _, _, shape in tensors):,} values")


def _info(_: argparse.Namespace) -> None:
    print(f"gradloom {__version__}")
    print(f"backends: {', '.join(backends.backends())}")
    print(f"instruction set: {_core.default_isa()} (available: {', '.join(_core.available_isas())})")
    print(f"threads: {_core.default_thread_count()}")


def _inspect_onnx(path: str) -> None:
    from ..onnx._reader import read_model
    from ..onnx._values import dtype_of

    model = read_model(path)
    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer}

    def described(value: Any) -> tuple[str, str, str]:
        kind = value.type.tensor_type
        sizes = [
            str(axis.dim_value) if axis.HasField("dim_value") else axis.dim_param or "?" for axis in kind.shape.dim
        ]
        shape = f"({', '.join(sizes)})" if kind.HasField("shape") else "?"
        return value.name, dtype_of(kind.elem_type).name if kind.elem_type else "?", shape

    _print_table("opsets:", [(opset.domain or "ai.onnx", opset.version) for opset in model.opset_import])
    _print_table("inputs:", [described(value) for value in graph.input if value.name not in weights])
    _print_table("outputs:", map(described, graph.output))
    ops = Counter(f"{node.domain}.{node.op_type}" if node.domain else node.op_type for node in graph.node)
    _print_table("ops:", ops.most_common())
    tensors = [(tensor.name, dtype_of(tensor.data_type).name, tuple(tensor.dims)) for tensor in graph.initializer]
    _print_contents({entry.key: entry.value for entry in model.metadata_props}, tensors)


def _outputs_of(graph: Graph) -> dict[str, Tensor]:
    """By name, or by position where that does not tell them apart."""
    uses = Counter(output.name for output in graph.outputs)
    return {y.name if y.name and uses[y.name] == 1 else f"output.{i}": y for i, y in enumerate(graph.outputs)}


def _inspect_graph(path: str) -> None:
    graph = load_graph(Context("reference"), path)
    _print_table("inputs:", [(x.name, x.dtype, x.shape) for x in graph.inputs])
    _print_table("outputs:", [(name, y.dtype, y.shape) for name, y in _outputs_of(graph).items()])
    _print_table("ops:", Counter(node._handle.op for node in graph.nodes if node._handle.inputs).most_common())


def _inspect(arguments: argparse.Namespace) -> None:
    path = arguments.file
    if Path(path).suffix.lower() == ".onnx":
        with _files.naming(path):
            _inspect_onnx(path)
    else:
        weights = _files.load(path)
        if Path(path).suffix.lower() == ".gguf" and "gradloom.graph.version" in weights.metadata:
            _inspect_graph(path)
        metadata = {key: value for key, value in weights.metadata.items() if key not in _GRAPH_LINES}
        _print_contents(metadata, [(name, e.type_name, e.shape) for name, e in weights._entries.items()])


def _convert(arguments: argparse.Namespace) -> None:
    from ..llm._convert import convert, converts

    if arguments.adapter is not None or converts(arguments.source, arguments.destination, arguments.type):
        convert(arguments.source, arguments.destination, arguments.type, arguments.adapter)
    else:
        weights = _files.load(arguments.source)
        _files.save(arguments.destination, weights, weights.metadata, type=arguments.type)
    written = _files.format_of(arguments.destination).read(Path(arguments.destination))
    types = Counter(entry.type_name for entry in written._entries.values())
    listing = ", ".join(f"{count:,} {name}" for name, count in types.most_common())
    print(f"wrote {len(written):,} tensors to {arguments.destination}" + (f": {listing}" if types else ""))


def _read_inputs(given: list[str], required: list[str], optional: Sequence[str] = ()) -> dict[str, Array]:
    """`NAME=FILE` goes to that input, and bare files go to the others that have no default, in order."""
    paths, bare, names = {}, [], [*required, *optional]
    for argument in given:
        name, equals, path = argument.partition("=")
        if not equals or (name not in names and os.path.exists(argument)):
            bare.append(argument)
        elif name in paths:
            raise ValueError(f"the input {name!r} is given twice")
        elif name not in names:
            raise ValueError(f"the model has no input named {name!r}; its inputs are {', '.join(names)}")
        else:
            paths[name] = path
    others = [name for name in required if name not in paths]
    if len(bare) != len(others):
        listing = ", ".join(required)
        raise ValueError(f"the model takes one .npy file for each of its inputs ({listing}); got {len(given)}")
    paths.update(zip(others, bare, strict=True))
    return {name: read_array(Path(path)) for name, path in paths.items()}


def _graph_of(ctx: Context, model: Model, arrays: dict[str, Array]) -> Graph:
    """The arrays go in as inputs where they can: work on constants is done once, and a profile would miss it."""
    inputs = {}
    for declared in model.inputs + model.optional_inputs:
        if (array := arrays.get(declared.name)) is None:
            continue
        dtype = natural_dtype(array if declared.dtype is None else np.empty(0, declared.dtype))
        inputs[declared.name] = ctx.input(array.shape, dtype, declared.name)
        inputs[declared.name].set(array)
    try:
        outputs = model(**inputs)
    except ValueError:
        # An input may decide a shape or an axis, and then has to be known now. Any other fault is raised again.
        outputs = model(**inputs | {name: array for name, array in arrays.items() if array.ndim <= 1})
    return ctx.graph(*outputs) if isinstance(outputs, tuple) else ctx.graph(outputs)


def _fed_onnx_model(ctx: Context, path: str, given: list[str]) -> tuple[Graph, list[str]]:
    """The graph, and the names of its outputs."""
    from .. import onnx

    model = onnx.load(ctx, path)
    arrays = _read_inputs(given, [x.name for x in model.inputs], [x.name for x in model.optional_inputs])
    return _graph_of(ctx, model, arrays), [y.name for y in model.outputs]


def _fed_saved_graph(ctx: Context, path: str, given: list[str]) -> tuple[Graph, list[str]]:
    graph = load_graph(ctx, path)
    inputs = {str(x.name): x for x in graph.inputs}
    for name, array in _read_inputs(given, list(inputs)).items():
        inputs[name].set(array)
    return graph, list(_outputs_of(graph))


def _run(arguments: argparse.Namespace) -> None:
    ctx = Context(arguments.backend, arguments.threads, fast_math=arguments.fast_math)
    fed = _fed_saved_graph if Path(arguments.model).suffix.lower() == ".gguf" else _fed_onnx_model
    graph, names = fed(ctx, arguments.model, arguments.inputs)
    outputs = dict(zip(names, [graph.run()] if len(names) == 1 else graph.run(), strict=True))
    for name, array in outputs.items():
        print(f"{printable(name)}: {array.dtype} {array.shape}")
        if not arguments.output:
            print(np.array2string(array, threshold=200))
    if arguments.output:
        _save_outputs(arguments.output, outputs)
    if arguments.profile:
        print(graph.profile())


def _save_outputs(path: str, outputs: dict[str, Array]) -> None:
    if Path(path).suffix.lower() != ".npy":
        _files.save(path, outputs)
        return
    if len(outputs) != 1:
        raise ValueError(f"{path}: a .npy file holds one array and the model has {len(outputs)} outputs; use .npz")
    with _files.replacing(path) as temporary, temporary.open("wb") as file:
        write_array(file, *outputs.values())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gradloom", description="Inspect, convert and run models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, action: Any, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        subparser.set_defaults(action=action)
        return subparser

    command("info", _info, "show the backends, the instruction set and the thread count")

    inspect = command("inspect", _inspect, "list a file's tensors, metadata and ops")
    inspect.add_argument("file", metavar="FILE", help=".gguf, .safetensors, .npz, .npy, .onnx or a folder of .npy")

    convert = command("convert", _convert, "copy weights, or a language model, into another format or type")
    convert.add_argument(
        "source", metavar="IN", help="a weight file or any part of one, a folder, or a Hugging Face name"
    )
    convert.add_argument(
        "destination", metavar="OUT", help=".gguf, .safetensors, .npz or a folder of .npy; it may be IN"
    )
    convert.add_argument(
        "--type",
        help=f"store floats as {', '.join(FLOATS)} or, in GGUF, {', '.join(QUANTIZED)}; "
        "for a language model also q4_k_s, q4_k_m, q5_k_s or q5_k_m",
    )
    convert.add_argument("--adapter", metavar="FILE", help="merge a GGUF adapter or a peft folder into the model")

    run = command("run", _run, "run an ONNX model or a saved graph on .npy files")
    run.add_argument("model", metavar="MODEL", help="an .onnx file, or a .gguf from Graph.save")
    run.add_argument("inputs", metavar="[NAME=]FILE.npy", nargs="*", help="the inputs, in order or by name")
    run.add_argument("-o", "--output", metavar="FILE", help="save the outputs in a weight format, or one as .npy")
    run.add_argument("--profile", action="store_true", help="print the time of each step")
    run.add_argument("--backend", default="cpu", help="cpu (the default), reference, cuda or cuda:N")
    run.add_argument("--threads", type=int, help="default: the cores that this process may use")
    run.add_argument("--fast-math", action="store_true", help="allow Winograd convolution and TF32")

    _language.add_commands(command)
    _finetune.add_command(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    # argparse stops collecting a command's positional arguments at its first flag.
    if rest and (arguments.action is not _run or any(argument.startswith("-") for argument in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        arguments.inputs += rest
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: complain(message)
            arguments.action(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python complains again as it exits.
        return 141
    except KeyboardInterrupt:
        return 130
    except _FAILURES as error:
        complain(error)
        return 1
    return 0

"""Records what the installed release promises, in a new folder of tests/fixtures.

Run `python -m support.promises` in tests/ once for each release. A release's folder is never written again.
"""

import argparse
import dis
import importlib.metadata
import inspect
import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import gradloom as gl
import ml_dtypes
import numpy as np

from . import FIXTURES

MODULES = ["data", "init", "nn", "onnx", "optim", "training"]
UNPROMISED = {f"__{name}__" for name in ("getattr", "setattr", "delattr", "new", "init", "post_init", "getnewargs")}
DTYPES = "float64 float32 float16 int64 int32 int16 int8 uint64 uint32 uint16 uint8 bool".split()  # noqa: SIM905


class Named(str):
    """A default that has no literal."""

    __repr__ = str.__str__


def signature(function):
    def bare(parameter):
        default = parameter.default
        if default is not parameter.empty and not isinstance(default, str | int | float | tuple | None):
            default = Named(getattr(default, "__name__", type(default).__name__))
        return parameter.replace(default=default, annotation=parameter.empty)

    return str(inspect.Signature([bare(parameter) for parameter in inspect.signature(function).parameters.values()]))


def members(kind):
    """Each is a signature, "read" or "read write"."""
    found = {}
    for base in reversed([base for base in kind.__mro__ if base.__module__.startswith("gradloom")]):
        attributes = list(vars(base).get("__annotations__", ()))
        if inspect.isfunction(init := vars(base).get("__init__")):
            attributes += [step.argval for step in dis.get_instructions(init) if step.opname == "STORE_ATTR"]
        found |= {name: "read write" for name in attributes if not name.startswith("_")}
        for name, value in vars(base).items():
            is_method = inspect.isfunction(value) or isinstance(value, classmethod | staticmethod)
            if name.startswith("_") and name != "__call__":
                if is_method and name.endswith("__") and name not in UNPROMISED:
                    found[name] = "read"  # Python passes an operator's arguments by position.
            elif is_method:
                found[name] = signature(getattr(kind, name))
            elif hasattr(value, "__set__"):
                found[name] = "read write" if getattr(value, "fset", True) else "read"
            else:
                found.setdefault(name, "read")
    return found


def returned_classes():
    """Those that a caller gets but cannot import."""
    ctx = gl.Context("reference")
    with tempfile.TemporaryDirectory() as folder:
        gl.save(f"{folder}/empty.npz", {})
        weights = gl.load(f"{folder}/empty.npz")
    return {
        "load()": type(weights),
        "compile()": type(gl.compile(gl.relu)),
        "Graph.profile()": type(ctx.graph(ctx.param([1.0]) + 1).profile()),
        "nn.Module.load_state_dict()": type(gl.nn.ReLU().load_state_dict({})),
    }


def python_api():
    api = {}
    for prefix, module in {"": gl, **{f"{name}.": getattr(gl, name) for name in MODULES}}.items():
        for name in module.__all__:
            value = getattr(module, name)
            is_class = inspect.isclass(value) and not issubclass(value, Exception)
            api[prefix + name] = signature(value) if is_class or inspect.isfunction(value) else "read"
            if is_class:
                api |= {f"{prefix}{name}.{member}": kind for member, kind in members(value).items()}
    for name, kind in returned_classes().items():
        api |= {f"{name}.{member}": value for member, value in members(kind).items()}
    return dict(sorted(api.items()))


def arguments(parser):
    """Flags by their spelling, and the others by their position."""
    found, positions = {}, (f"#{number}" for number in range(1, 99))
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for subparser in action.choices.values():
                found |= arguments(subparser)
            continue
        facts = {"values": action.nargs, "default": str(action.default), "required": action.required}
        if action.choices:
            facts["choices"] = list(action.choices)
        found |= {f"{parser.prog} {name}": facts for name in action.option_strings or [next(positions)]}
    return found


def commands():
    found = {}
    for command in importlib.metadata.distribution("gradloom").entry_points.select(group="console_scripts"):
        with mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as shown, suppress(SystemExit):
            command.load()(["--help"])
        found |= arguments(shown.call_args.args[0])
    return found


def tensors():
    dtypes = [*map(np.dtype, DTYPES), np.dtype(ml_dtypes.bfloat16)]
    found = {dtype.name: (np.arange(6).reshape(2, 3) * 51).astype(dtype) for dtype in dtypes}
    return found | {
        "scalar": np.array(-1.5, "float32"),
        "empty": np.zeros((2, 0), "float32"),
        "largest": np.array([2**64 - 1], "uint64"),
        "four axes": np.arange(12, dtype="float32").reshape(1, 2, 3, 2),
        ".odd/50%": np.float32([7]),
    }


def blocks():
    """Values that every `type` holds exactly."""
    whole = np.arange(-8, 8, dtype="float32").repeat(2)
    return {
        "f16": {"matrix": np.stack([whole, 2 * whole]), "vector": whole},
        "bf16": {"matrix": np.stack([whole, 2 * whole]), "vector": whole},
        "q4_0": {"matrix": np.stack([whole, 2 * whole]), "vector": whole},
        "q8_0": {"matrix": np.float32([[127, *range(-15, 16)]]), "vector": whole},
    }


def metadata(suffix, release=gl.__version__):
    found = {"general.architecture": "net", "text": "é 猫\n", "blank": "", "digits": "12", "yes": True, "no": False}
    found |= {"count": 3, "below": -3, "huge": 2**63, "exact": 0.5, "inexact": 0.1, "none": []}
    found |= {"integers": [1, -2], "floats": [0.5, 0.1], "words": ["a", ""], "flags": [True], "rows": [[1, 2], [3]]}
    found |= {name: np.ones((), name)[()] for name in DTYPES if name != "float16"}
    if release == "0.1.0":  # It copied a part's keys to a file that is whole.
        found |= {"split.no": 0, "split.count": 3}
    return found if suffix == ".gguf" else found | {"nothing": None, "table": {"a": [1, {"b": 2}]}}


def network(ctx):
    return gl.nn.Sequential(gl.nn.Linear(ctx, 3, 4), gl.nn.BatchNorm1d(ctx, 4), gl.nn.ReLU(), gl.nn.Linear(ctx, 4, 2))


def samples():
    return np.linspace(-1, 1, 24, dtype="float32").reshape(8, 3), np.arange(8) % 2


def write_files():
    for suffix in (".gguf", ".safetensors", ".npz", ""):
        gl.save(f"tensors{suffix}", tensors(), metadata(suffix))
    for kind, values in blocks().items():
        gl.save(f"{kind}.gguf", values, type=kind)

    ctx = gl.Context("reference")
    model, (inputs, labels) = network(ctx), samples()
    gl.fit(ctx, model, gl.Dataset(inputs, labels), gl.optim.AdamW(), epochs=1, batch_size=4, checkpoint="run.ckpt")
    np.savez("state.npz", **model.state_dict())
    graph = ctx.graph(model.eval()(ctx.input(inputs.shape, name="x")))
    gl.onnx.save("network.onnx", graph)
    np.save("inputs.npy", inputs)
    entry_points = importlib.metadata.distribution("gradloom").entry_points
    entry_points["gradloom"].load()(["run", "network.onnx", "inputs.npy", "--output", "outputs.npy"])
    Path("text.txt").write_text("abc " * 30)
    options = ["--hidden=8", "--window=6", "--steps=60", "--lr=0.05", "--chars=0"]
    entry_points["char-rnn"].load()(["text.txt", *options, "--output=char-rnn.gguf"])
    os.remove("text.txt")


def write_table(name, table):
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
    Path(name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    folder = FIXTURES / gl.__version__
    folder.mkdir()
    os.chdir(folder)
    write_table("api.json", python_api())
    write_table("commands.json", commands())
    write_files()

"""gradloom: a small tensor library that compiles a whole training step as one graph."""

# `name as name` tells type checkers that a name is public.
import importlib
from typing import TYPE_CHECKING

from . import init as init, optim as optim
from ._frontend import Context as Context, Graph as Graph, Tensor as Tensor, grad as grad, load_graph as load_graph
from ._frontend.backends import backends as backends
from ._ops import *  # noqa: F403
from ._quantized import QuantizedArray as QuantizedArray, quantize as quantize
from ._version import __version__ as __version__

if TYPE_CHECKING:
    from . import data as data, llm as llm, nn as nn, onnx as onnx, torch as torch, training as training
    from ._compile import compile as compile
    from ._files import load as load, save as save
    from ._frontend.custom import custom_op as custom_op, numpy_op as numpy_op
    from ._frontend.from_dlpack import from_dlpack as from_dlpack
    from ._frontend.transforms import (
        custom_gradient as custom_gradient,
        hessian as hessian,
        jacobian as jacobian,
        jvp as jvp,
        scan as scan,
        vmap as vmap,
    )
    from .data import Dataset as Dataset, read_idx as read_idx
    from .training import evaluate as evaluate, fit as fit
else:
    # Imported on first use, so that `import gradloom` stays instant.
    _LATE_MODULES = ("data", "llm", "nn", "onnx", "torch", "training")
    _LATE_NAMES = {
        "compile": "_compile",
        "custom_op": "_frontend.custom",
        "numpy_op": "_frontend.custom",
        "from_dlpack": "_frontend.from_dlpack",
        **dict.fromkeys(("custom_gradient", "hessian", "jacobian", "jvp", "scan", "vmap"), "_frontend.transforms"),
        "load": "_files",
        "save": "_files",
        "Dataset": "data",
        "read_idx": "data",
        "evaluate": "training",
        "fit": "training",
    }
    _imported = {name for name in globals() if not name.startswith("_")} - {"TYPE_CHECKING", "importlib"}
    # `from gradloom import *` must neither load PyTorch nor take its name.
    __all__ = sorted({*_imported, *_LATE_MODULES, *_LATE_NAMES} - {"torch"})

    def __getattr__(name: str) -> object:
        if name in _LATE_MODULES:
            return importlib.import_module(f".{name}", __name__)
        if name in _LATE_NAMES:
            return getattr(importlib.import_module(f".{_LATE_NAMES[name]}", __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]

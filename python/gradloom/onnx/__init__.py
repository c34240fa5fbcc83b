"""ONNX models in and out. Needs the `onnx` package."""

try:
    import onnx as _onnx  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("ONNX files need the onnx package: pip install 'gradloom[onnx]'", name="onnx") from error

from ._export.model import export, save
from ._model import Model, load
from ._signature import ValueInfo
from ._values import UnsupportedError

__all__ = ["Model", "UnsupportedError", "ValueInfo", "export", "load", "save"]

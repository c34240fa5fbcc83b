"""One function per ONNX op, by family. Importing a family registers its ops."""

from . import (  # noqa: F401
    activations,
    control,
    elementwise,
    functions,
    indexing,
    norms,
    products,
    quantization,
    recurrent,
    reductions,
    resampling,
    shapes,
    signal,
    sources,
    windows,
)
from .registry import CONVERTERS, Call, Fixed

__all__ = ["CONVERTERS", "Call", "Fixed"]

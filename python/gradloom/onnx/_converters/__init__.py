"""One function per ONNX op, by family. Importing a family registers its ops."""

from . import (  # noqa: F401
    activations,
    casts,
    control,
    elementwise,
    functions,
    indexing,
    loops,
    norms,
    products,
    quantization,
    recurrent,
    reductions,
    resampling,
    selection,
    shapes,
    signal,
    sources,
    windows,
)
from .registry import CONVERTERS, Call, Fixed
from .selection import SELECTING_OPS

__all__ = ["CONVERTERS", "SELECTING_OPS", "Call", "Fixed"]

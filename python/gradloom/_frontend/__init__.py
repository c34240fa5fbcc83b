"""Contexts, tensors and graphs: the Python face of the core, on which the ops, layers and training are built."""

from .blame import blames_arguments, variant
from .objects import (
    Axes,
    Context,
    Graph,
    Tensor,
    TensorLike,
    axes_list,
    call,
    elementwise,
    grad,
    handle_of,
    open_contexts,
    operands,
    optional,
    with_indices,
)

__all__ = [
    "Axes",
    "Context",
    "Graph",
    "Tensor",
    "TensorLike",
    "axes_list",
    "blames_arguments",
    "call",
    "elementwise",
    "grad",
    "handle_of",
    "open_contexts",
    "operands",
    "optional",
    "variant",
    "with_indices",
]

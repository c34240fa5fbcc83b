"""Contexts, tensors and graphs: the Python face of the core, on which the ops, layers and training are built."""

from .blame import blames_arguments as blames_arguments
from .objects import (
    Context as Context,
    Graph as Graph,
    Tensor as Tensor,
    TensorLike as TensorLike,
    elementwise as elementwise,
    grad as grad,
    handle_of as handle_of,
    load_graph as load_graph,
    open_contexts as open_contexts,
)

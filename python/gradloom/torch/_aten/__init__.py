"""The ATen ops that gradloom builds itself. PyTorch's decompositions reduce the others to these."""

from . import elementwise, neural, reductions, shapes  # noqa: F401
from .decompositions import DECOMPOSITIONS as DECOMPOSITIONS
from .table import TABLE as TABLE, Result as Result

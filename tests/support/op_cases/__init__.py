"""The one table of op cases, which drives every check of every backend.

`run_case(case, ctx)` gives a case's outputs and gradients as arrays, `run_torch(case)` gives PyTorch's in float64, and
`assert_same(case, got, wanted)` compares two such results. Only `run_torch` imports PyTorch.
"""

import gradloom as gl

from . import composites, elementwise, limits, neural, reductions, shapes, special_values, windows
from .case import Case
from .harness import HALF_DTYPES, LAYOUTS, assert_close, assert_same, run_case, run_torch

CASES: list[Case] = [
    case
    for family in (elementwise, special_values, limits, reductions, shapes, neural, windows, composites)
    for case in family.cases()
]
# The names of the ops that gradloom exports.
OPS = [name for name in gl.__all__ if getattr(vars(gl).get(name), "__module__", "").startswith("gradloom._ops")]

__all__ = ["CASES", "HALF_DTYPES", "LAYOUTS", "OPS", "Case", "assert_close", "assert_same", "run_case", "run_torch"]

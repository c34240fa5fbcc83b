"""Matrix products."""

from ... import _ops as gl
from ..._frontend import Tensor
from .registry import Wide, converts, formulas, widened

formulas(Tensor, MatMul=lambda a, b: a @ b)


@converts("Gemm")
def gemm(
    a: Wide, b: Tensor, c: Tensor | None = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Tensor:
    if b.ndim != 2:
        raise ValueError(f"its second input must be a matrix, not of shape {b.shape}")
    y = (a.mT if transA and a.ndim > 1 else a) @ (b.T if transB else b)
    y = y if alpha == 1 else y * alpha
    if c is not None and beta != 0:
        y = y + (c if beta == 1 else widened(c) * beta)
    return y


@converts("Einsum")
def einsum(*inputs: Wide, equation: str) -> Tensor:
    return gl.einsum(equation, *inputs)

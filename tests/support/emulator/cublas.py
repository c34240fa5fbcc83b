"""The few functions of cuBLAS that the backend calls, with its argument checks, behind real C function pointers."""

import ctypes

import numpy as np
from gradloom._cuda.driver import CUBLAS_SIGNATURES

from .streams import BY_HANDLE

INVALID_VALUE = 7


def _matrices(address, rows, columns, leading, stride, count):
    floats = (count - 1) * stride + (columns - 1) * leading + rows
    flat = np.ctypeslib.as_array((ctypes.c_float * floats).from_address(address))
    return np.lib.stride_tricks.as_strided(flat, (count, rows, columns), (4 * stride, 4, 4 * leading))


def _tf32(array):
    return ((array.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)


class Cublas:
    def __init__(self):
        self.products = 0
        self.stream, self.has_workspace, self.tf32 = None, False, False
        for name, arguments in CUBLAS_SIGNATURES.items():
            setattr(self, name, ctypes.CFUNCTYPE(ctypes.c_int, *arguments)(getattr(self, name)))

    def cublasCreate_v2(self, handle):
        handle[0] = 1
        return 0

    def cublasSetStream_v2(self, handle, stream):
        self.stream, self.has_workspace = BY_HANDLE[stream], False
        return 0

    def cublasSetWorkspace_v2(self, handle, workspace, size):
        self.has_workspace = True
        return INVALID_VALUE if workspace % 256 else 0

    def cublasSetMathMode(self, handle, mode):
        self.tf32 = mode == 3
        return 0

    def cublasSgemm_v2(self, handle, ta, tb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
        return self._gemm(ta, tb, m, n, k, alpha[0], (a, lda, 0), (b, ldb, 0), beta[0], (c, ldc, 0), 1)

    def cublasSgemmStridedBatched(
        self, handle, ta, tb, m, n, k, alpha, a, lda, sa, b, ldb, sb, beta, c, ldc, sc, count
    ):
        return self._gemm(ta, tb, m, n, k, alpha[0], (a, lda, sa), (b, ldb, sb), beta[0], (c, ldc, sc), count)

    def _gemm(self, ta, tb, m, n, k, alpha, a, b, beta, c, count):
        shapes = (k, m) if ta else (m, k), (n, k) if tb else (k, n), (m, n)
        operands = list(zip((a, b, c), shapes, strict=True))
        if not self.has_workspace or any(leading < shape[0] for (_, leading, _), shape in operands):
            return INVALID_VALUE
        a, b, c = (_matrices(address, *shape, *rest, count) for (address, *rest), shape in operands)
        rounded = _tf32 if self.tf32 else np.asarray

        def work():
            self.products += 1
            c[...] = alpha * (rounded(a.mT if ta else a) @ rounded(b.mT if tb else b)) + (beta * c if beta else 0)

        self.stream.submit(work)
        return 0

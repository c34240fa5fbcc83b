// Matrix products.
#pragma once

#include "gradloom/core/tensor.h"

namespace gradloom {

// float32 (..., m, k) by (..., k, n), with equal batch axes.
extern const OpDef kMatmul;

// NumPy's rules: batch axes broadcast, and a vector counts as a row on the left and a column on the right.
Tensor matmul(const Tensor& a, const Tensor& b);
// x @ weight.T + bias. The bias may be undefined.
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});

}  // namespace gradloom

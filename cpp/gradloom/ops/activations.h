// Activations and dropout: composites that compute in float32 whatever the input's float type.
#pragma once

#include "gradloom/core/tensor.h"

namespace gradloom {

Tensor leaky_relu(const Tensor& x, double negative_slope = 0.01);
Tensor elu(const Tensor& x, double alpha = 1);
Tensor gelu(const Tensor& x, bool tanh_approximation = false);
Tensor silu(const Tensor& x);
Tensor softplus(const Tensor& x, double beta = 1, double threshold = 20);
Tensor dropout(const Tensor& x, double probability);

}  // namespace gradloom

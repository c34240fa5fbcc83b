// Reverse-mode differentiation. Gradients are ordinary tensors, so they can be differentiated again.
#pragma once

#include "gradloom/core/graph.h"

namespace gradloom {

// The gradient of a one-element tensor with respect to each float tensor; zeros where it does not depend on one.
Tensors grad(const Tensor& scalar, const Tensors& tensors);

// `forward`, which then also stores or adds the gradient of every trainable parameter that `loss` depends on.
// With a budget, it and the graphs derived from it recompute values so that their arena has at most that many bytes.
Graph backward(const Graph& forward, const Tensor& loss, bool accumulate = false,
               std::optional<int64_t> memory_budget = {});

}  // namespace gradloom

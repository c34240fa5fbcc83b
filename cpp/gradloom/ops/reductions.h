// Reductions over any axes; no axes means all. Floats accumulate in float32 and integers in int64.
#pragma once

#include "gradloom/core/tensor.h"

namespace gradloom {

extern const OpDef kSum, kProd, kMax, kMin;
using Axes = std::optional<Ints>;

Tensor sum(const Tensor& x, const Axes& axes = {}, bool keepdims = false);
Tensor prod(const Tensor& x, const Axes& axes = {}, bool keepdims = false);
// Ties share the gradient evenly.
Tensor max(const Tensor& x, const Axes& axes = {}, bool keepdims = false);
Tensor min(const Tensor& x, const Axes& axes = {}, bool keepdims = false);
Tensor any(const Tensor& x, const Axes& axes = {}, bool keepdims = false);
Tensor all(const Tensor& x, const Axes& axes = {}, bool keepdims = false);
Tensor mean(const Tensor& x, const Axes& axes = {}, bool keepdims = false);
Tensor var(const Tensor& x, const Axes& axes = {}, bool keepdims = false, double correction = 0);
Tensor logsumexp(const Tensor& x, const Axes& axes = {}, bool keepdims = false);

// Undoes a broadcast from `shape`, by summing.
Tensor sum_to(const Tensor& x, const Shape& shape);

}  // namespace gradloom

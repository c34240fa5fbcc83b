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
Tensor standard_deviation(const Tensor& x, const Axes& axes = {}, bool keepdims = false, double correction = 0);
Tensor logsumexp(const Tensor& x, const Axes& axes = {}, bool keepdims = false);

// A power of two that keeps a sum of `count` floats in range, if each is multiplied by it first.
double headroom(int64_t count);
// The sum of factor * x, keeping the axes, for a second try at sums that left the range. The factor is shaped like the
// result, and where it is 0, so is the sum. The cpu backend skips the work if all are.
Tensor sum_if(const Tensor& factor, const Tensor& x, const Ints& axes);

// Undoes a broadcast from `shape`, by summing.
Tensor sum_to(const Tensor& x, const Shape& shape);

}  // namespace gradloom

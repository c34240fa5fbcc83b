// Ops along one axis. Their kernels work on the last axis of a row-major operand.
#pragma once

#include "gradloom/core/tensor.h"

namespace gradloom {

extern const OpDef kSoftmax, kLogSoftmax, kStandardize, kCumulativeSum, kArgExtreme, kArgSort;

Tensor softmax(const Tensor& x, int64_t axis = -1);
Tensor log_softmax(const Tensor& x, int64_t axis = -1);
// (x - mean) / sqrt(variance + epsilon) along the last axis of a float32 tensor.
Tensor standardize(const Tensor& x, double epsilon);
Tensor cumulative_sum(const Tensor& x, int64_t axis);
// The first of equal elements wins, and NaN beats every number. Several axes count as one, in row-major order.
Tensor argmax(const Tensor& x, const std::optional<Ints>& axes, bool keepdims = false);
Tensor argmin(const Tensor& x, const std::optional<Ints>& axes, bool keepdims = false);
// The indices of the first `count` elements in sorted order, or of all. Stable; NaN is the largest value.
Tensor argsort(const Tensor& x, int64_t axis, bool descending, std::optional<int64_t> count = {});

}  // namespace gradloom

// Ops that pick or place elements by index. An index out of range throws IndexError when the graph runs.
#pragma once

#include "gradloom/core/tensor.h"

namespace gradloom {

// Both work along the middle of three axes, with int64 indices shaped like the gathered values. With "wraps", a
// negative index counts from the end.
extern const OpDef kGather, kScatterAdd;

Tensor take(const Tensor& x, const Tensor& indices, int64_t axis);
Tensor take_along_axis(const Tensor& x, const Tensor& indices, int64_t axis);
// x, plus each update at the place that take_along_axis would read.
Tensor scatter_add(const Tensor& x, const Tensor& indices, const Tensor& updates, int64_t axis);
// The row `padding_index`, if given, gets no gradient.
Tensor embedding(const Tensor& indices, const Tensor& weight, std::optional<int64_t> padding_index = {});
Tensor one_hot(const Tensor& indices, int64_t classes, DType dtype);
// Zeros what lies above (tril) or below (triu) the k-th diagonal of the last two axes.
Tensor tril(const Tensor& x, int64_t k = 0);
Tensor triu(const Tensor& x, int64_t k = 0);

// The error of a kernel that meets a bad index.
[[noreturn]] void fail_index(std::string_view op, int64_t index, int64_t size);

}  // namespace gradloom

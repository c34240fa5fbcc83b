// Tensors made from nothing.
#pragma once

#include "gradloom/core/tensor.h"

namespace gradloom {

extern const OpDef kLiteral, kIota, kRandom;

Tensor literal(const ContextPtr& context, Scalar value, DType dtype);
// A number that is to meet `like`, and takes its dtype where that can hold it.
Tensor real_like(const Tensor& like, double value);
Tensor integer_like(const Tensor& like, int64_t value);
Tensor full(const ContextPtr& context, const Shape& shape, Scalar value, DType dtype);
Tensor full_like(const Tensor& like, double value);
// int64 0, 1, ..., count - 1.
Tensor iota(const ContextPtr& context, int64_t count);
Tensor arange(const ContextPtr& context, Scalar start, Scalar stop, Scalar step, bool integral, DType dtype);
// float32 in [0, 1), drawn anew on every run.
Tensor random_uniform(const ContextPtr& context, const Shape& shape);

// The value of a literal, seen through any views.
std::optional<Scalar> literal_value(const Tensor& tensor);

}  // namespace gradloom

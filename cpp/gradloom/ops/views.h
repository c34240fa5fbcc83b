// Ops that show the same elements in another shape. They cost nothing unless a consumer needs another layout.
#pragma once

#include "gradloom/core/tensor.h"

namespace gradloom {

extern const OpDef kReshape, kPermute, kBroadcast, kSlice;

// One size may be -1.
Tensor reshape(const Tensor& x, Shape shape);
Tensor flatten(const Tensor& x, int64_t first_axis, int64_t last_axis);
Tensor expand_dims(const Tensor& x, const Ints& axes);
// Without axes, drops every axis of size 1.
Tensor squeeze(const Tensor& x, const std::optional<Ints>& axes);
Tensor permute_dims(const Tensor& x, Ints axes);
Tensor moveaxis(const Tensor& x, int64_t source, int64_t destination);
Tensor swapaxes(const Tensor& x, int64_t a, int64_t b);
// Swaps the last two axes, and undoes an earlier swap instead of stacking another on it.
Tensor transposed(const Tensor& x);
Tensor broadcast_to(const Tensor& x, const Shape& shape);
// `count` elements along `axis`, from `start` on, `step` apart. The step may be negative.
Tensor slice(const Tensor& x, int64_t axis, int64_t start, int64_t count, int64_t step = 1);
Tensor flip(const Tensor& x, const std::optional<Ints>& axes);
Tensor tile(const Tensor& x, Ints repetitions);
Tensor repeat(const Tensor& x, int64_t repeats, int64_t axis);
Tensors split(const Tensor& x, const Ints& sizes, int64_t axis);
// A vector, shaped to broadcast along `axis` of a tensor with `rank` axes.
Tensor along_axis(const Tensor& vector, int64_t axis, int64_t rank);

}  // namespace gradloom

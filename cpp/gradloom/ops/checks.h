// Argument checks that the op families share. Each names `op` in its error.
#pragma once

#include "gradloom/core/tensor.h"

namespace gradloom {

// Counts a negative axis from the end. `added` allows for axes that the op is about to insert.
int64_t checked_axis(std::string_view op, const Tensor& x, int64_t axis, int64_t added = 0);
// Sorted, without repeats. Nothing means every axis.
Ints checked_axes(std::string_view op, const Tensor& x, const std::optional<Ints>& axes, int64_t added = 0);
void check_float(std::string_view op, const Tensor& x);
void check_integer(std::string_view op, const Tensor& x);
// Passes an undefined tensor. `role` is what the op calls it, such as "bias".
void check_companion(std::string_view op, std::string_view role, const Tensor& tensor, const Shape& wanted,
                     const Tensor& x);

// The axis rule of an op whose operands all have the batch on axis 0.
Divisions along_batch(const Shapes& inputs, const Shape& output, const Attrs&);
// The axis rule of an op that works along "axis" alone.
Divisions across_axis(const Shapes& inputs, const Shape& output, const Attrs& attrs);
// The shape rule of ops whose output is typed like their first input.
TensorType same_type(const OpDef&, const Tensors& inputs, const Attrs&);

// For `accepts` rules.
bool one_input(const OpDef&, const Tensors& inputs, const Attrs&);
bool has_type(const Tensor& x, DType dtype, const Shape& shape);
bool has_rank(const Tensor& x, DType dtype, int64_t rank);
// float32 or int64.
inline bool is_wide(const Tensor& x) { return x.dtype() == accumulator_of(x.dtype()); }
inline bool is_axis(int64_t axis, const Tensor& x) { return axis >= 0 && axis < x.rank(); }
// Whether the two have one type but for their sizes along `axis`.
bool differ_only_along(int64_t axis, const Tensor& a, const Tensor& b);

}  // namespace gradloom

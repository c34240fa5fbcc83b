#include "gradloom/ops/checks.h"

#include <algorithm>

namespace gradloom {

int64_t checked_axis(std::string_view op, const Tensor& x, int64_t axis, int64_t added) {
  const int64_t rank = x.rank() + added;
  if (axis < -rank || axis >= rank) fail(op, ": axis ", axis, " is out of range for ", x);
  return axis < 0 ? axis + rank : axis;
}

Ints checked_axes(std::string_view op, const Tensor& x, const std::optional<Ints>& axes, int64_t added) {
  if (!axes) return first_axes(x.rank());
  Ints result;
  for (int64_t axis : *axes) result.push_back(checked_axis(op, x, axis, added));
  std::ranges::sort(result);
  if (std::ranges::adjacent_find(result) != result.end()) fail(op, ": axes ", show(*axes), " repeat an axis of ", x);
  return result;
}

void check_float(std::string_view op, const Tensor& x) {
  if (!is_float(x.dtype())) fail<TypeError>(op, ": needs floats, not ", x, "; convert it with astype");
}

void check_integer(std::string_view op, const Tensor& x) {
  if (!is_integer(x.dtype())) fail<TypeError>(op, ": indices must be integers, not ", x);
}

void check_companion(std::string_view op, std::string_view role, const Tensor& tensor, const Shape& wanted,
                     const Tensor& x) {
  if (!tensor) return;
  check_same_context(op, x, tensor);
  check_float(op, tensor);
  if (tensor.shape() != wanted)
    fail(op, ": for ", x, " the ", role, " must have shape ", show(wanted), ", and it is ", tensor);
}

Divisions along_batch(const Shapes& inputs, const Shape&, const Attrs&) { return {{Ints(inputs.size()), 0}}; }

Divisions across_axis(const Shapes& inputs, const Shape& output, const Attrs& attrs) {
  return along_all_but({attrs.one("axis")}, inputs, output);
}

TensorType same_type(const OpDef&, const Tensors& inputs, const Attrs&) { return inputs[0].type(); }

bool one_input(const OpDef&, const Tensors& inputs, const Attrs&) { return inputs.size() == 1; }

bool has_type(const Tensor& x, DType dtype, const Shape& shape) { return x.dtype() == dtype && x.shape() == shape; }

bool has_rank(const Tensor& x, DType dtype, int64_t rank) { return x.dtype() == dtype && x.rank() == rank; }

bool differ_only_along(int64_t axis, const Tensor& a, const Tensor& b) {
  if (!is_axis(axis, a) || a.rank() != b.rank()) return false;
  TensorType type = a.type();
  type.shape[axis] = b.size(axis);
  return type == b.type();
}

}  // namespace gradloom

#include "gradloom/ops/indexing.h"

#include "gradloom/ops/checks.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/markers.h"
#include "gradloom/ops/sources.h"
#include "gradloom/ops/views.h"

namespace gradloom {
namespace {

// What lies before `axis`, along it and after it.
Shape three_axes(const Shape& shape, int64_t axis) {
  return {element_count({shape.begin(), shape.begin() + axis}), shape[axis],
          element_count({shape.begin() + axis + 1, shape.end()})};
}

Tensor in_three_axes(const Tensor& x, int64_t axis) { return reshape(x, three_axes(x.shape(), axis)); }

Tensor scatter_into_zeros(const Tensor& updates, const Tensor& indices, int64_t size, const Attrs& attrs) {
  return apply_op(kScatterAdd, {astype(updates, accumulator_of(updates.dtype())), indices}, attrs.with("size", {size}));
}

Tensor take_checked(std::string_view op, const Tensor& x, const Tensor& indices, int64_t axis, bool wraps) {
  check_same_context(op, x, indices);
  check_integer(op, indices);
  axis = checked_axis(op, x, axis);
  Shape shape = x.shape(), picked = three_axes(shape, axis);
  shape.erase(shape.begin() + axis);
  shape.insert(shape.begin() + axis, indices.shape());
  check_shape(op, shape);
  picked[1] = indices.count();
  const Tensor spread = broadcast_to(reshape(astype(indices, DType::Int64), {indices.count(), 1}), picked);
  return reshape(apply_op(kGather, {in_three_axes(x, axis), spread}, {{{"wraps", {wraps}}}}), shape);
}

// The shape that x and the indices broadcast to, but for `axis`, where it has the indices' size.
Shape shape_along_axis(std::string_view op, const Tensor& x, const Tensor& indices, int64_t axis) {
  check_same_context(op, x, indices);
  check_integer(op, indices);
  Shape others = x.shape();
  others[axis] = 1;
  const auto shape = broadcast_shapes(others, indices.shape());
  if (indices.rank() != x.rank() || !shape)
    fail(op, ": ", x, " and the indices ", indices, " may differ only along axis ", axis);
  return *shape;
}

Tensor index_operand(const Tensor& indices, const Shape& shape, int64_t axis) {
  return in_three_axes(broadcast_to(astype(indices, DType::Int64), shape), axis);
}

Tensor keep_triangle(std::string_view op, const Tensor& x, int64_t k, std::string_view comparison) {
  if (x.rank() < 2) fail(op, ": needs at least two axes, not ", x);
  const Tensor diagonal = iota(x.context(), x.size(-1)) - expand_dims(iota(x.context(), x.size(-2)), {1});
  return where(binary(comparison, diagonal, integer_like(diagonal, k)), x, literal(x.context(), {}, x.dtype()));
}

}  // namespace

const OpDef kGather{
    .name = "gather",
    .infer = [](const OpDef&, const Tensors& inputs,
                const Attrs&) { return TensorType{inputs[0].dtype(), inputs[1].shape()}; },
    .gradient =
        [](const Tensor& y, const Tensor& g) {
          return Tensors{scatter_into_zeros(g, y.input(1), y.input(0).size(1), y.attrs().with("rechecks", {})), {}};
        },
    .input_arrangements = {Arrangement::RowMajor, Arrangement::Strided},
    .batching = Batching::Independent,
    .may_fail = true};

const OpDef kScatterAdd{
    .name = "scatter_add",
    .infer =
        [](const OpDef&, const Tensors& inputs, const Attrs& attrs) {
          return TensorType{inputs[0].dtype(), {inputs[0].size(0), attrs.one("size"), inputs[0].size(2)}};
        },
    .gradient =
        [](const Tensor& y, const Tensor& g) {
          return Tensors{apply_op(kGather, {g, y.input(1)}, {{{"wraps", y.attrs().list("wraps")}, {"rechecks", {}}}}),
                         {}};
        },
    .input_arrangements = {Arrangement::RowMajor, Arrangement::Strided},
    .batching = Batching::Independent,
    .may_fail = true};

Tensor take(const Tensor& x, const Tensor& indices, int64_t axis) {
  return take_checked("take", x, indices, axis, true);
}

Tensor take_along_axis(const Tensor& x, const Tensor& indices, int64_t axis) {
  axis = checked_axis("take_along_axis", x, axis);
  const Shape shape = shape_along_axis("take_along_axis", x, indices, axis);
  Shape source = shape;
  source[axis] = x.size(axis);
  const Tensors operands{in_three_axes(broadcast_to(x, source), axis), index_operand(indices, shape, axis)};
  return reshape(apply_op(kGather, operands, {{{"wraps", {1}}}}), shape);
}

Tensor scatter_add(const Tensor& x, const Tensor& indices, const Tensor& updates, int64_t axis) {
  axis = checked_axis("scatter_add", x, axis);
  check_same_context("scatter_add", x, updates);
  const Shape shape = shape_along_axis("scatter_add", x, indices, axis);
  Shape target = shape;
  target[axis] = x.size(axis);
  if (target != x.shape() || broadcast_shapes(shape, updates.shape()) != shape) {
    fail("scatter_add: the indices ", indices, " and updates ", updates, " do not fit ", x, " along axis ", axis);
  }
  const Tensor sums = scatter_into_zeros(in_three_axes(broadcast_to(updates, shape), axis),
                                         index_operand(indices, shape, axis), x.size(axis), {{{"wraps", {1}}}});
  return astype(x + reshape(sums, x.shape()), promote(x.dtype(), updates.dtype()));
}

Tensor embedding(const Tensor& indices, const Tensor& weight, std::optional<int64_t> padding_index) {
  if (weight.rank() != 2) fail("embedding: the weight must be a matrix, not ", weight);
  const Tensor rows = take_checked("embedding", weight, indices, 0, false);
  if (!padding_index) return rows;
  const int64_t count = weight.size(0), padding = *padding_index < 0 ? *padding_index + count : *padding_index;
  if (padding < 0 || padding >= count) fail("embedding: padding_idx ", *padding_index, " is not a row of ", weight);
  return where(expand_dims(equal(indices, integer_like(indices, padding)), {-1}), stop_gradient(rows), rows);
}

Tensor one_hot(const Tensor& indices, int64_t classes, DType dtype) {
  check_shape("one_hot", {classes});
  const Tensor all_classes = iota(indices.context(), classes);
  const Tensor checked = take_checked("one_hot", all_classes, indices, 0, false);
  return astype(equal(expand_dims(checked, {-1}), all_classes), dtype);
}

Tensor tril(const Tensor& x, int64_t k) { return keep_triangle("tril", x, k, "less_equal"); }
Tensor triu(const Tensor& x, int64_t k) { return keep_triangle("triu", x, k, "greater_equal"); }

void fail_index(std::string_view op, int64_t index, int64_t size) {
  fail<IndexError>(op, ": index ", index, " is out of range for an axis of size ", size);
}

}  // namespace gradloom

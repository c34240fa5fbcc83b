#include "gradloom/ops/indexing.h"

#include <algorithm>
#include <cmath>

#include "gradloom/ops/checks.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/markers.h"
#include "gradloom/ops/quantized.h"
#include "gradloom/ops/reductions.h"
#include "gradloom/ops/reference_loop.h"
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

Ints indexed(std::string_view op, const ReferenceCall& call, const Ints& at, int64_t size) {
  const int64_t given = call.in[1].get(at).integer,
                index = given < 0 && call.attrs.flag("wraps") ? given + size : given;
  if (index < 0 || index >= size) fail_index(op, given, size);
  return {at[0], index, at[2]};
}

void gather_loop(const ReferenceCall& call) {
  for_each_index(call.out[0].layout.shape, [&](const Ints& at) {
    call.out[0].set(at, call.in[0].get(indexed("gather", call, at, call.in[0].size(1))));
  });
}

void scatter_loop(const ReferenceCall& call) {
  Totals totals(call.out[0]);
  for_each_index(call.in[0].layout.shape, [&](const Ints& at) {
    Scalar& total = totals[offset_of(call.out[0].layout, indexed("scatter_add", call, at, call.out[0].size(1)))];
    total = plus(call.out[0].dtype, total, call.in[0].get(at));
  });
  totals.store();
}

Attrs indexing_attrs(bool wraps, bool rechecks = false) { return {{"wraps", wraps}, {"rechecks", rechecks}}; }

Tensor scatter_into_zeros(const Tensor& updates, const Tensor& indices, int64_t size, const Attrs& attrs) {
  return apply_op(kScatterAdd, {astype(updates, accumulator_of(updates.dtype())), indices}, attrs.with("size", size));
}

// Converts the few elements that are picked, and not the whole table.
Tensor gather_before_cast(const Tensor& y) {
  if (const Tensor rows = gather_of_blocks(y)) return rows;
  const Tensor &table = y.input(0), &cast = table.made_by(kReshape) ? table.input(0) : table;
  if (!cast.made_by(kCast) || y.count() >= table.count()) return {};
  return astype(apply_op(kGather, {reshape(cast.input(0), table.shape()), y.input(1)}, y.attrs()), y.dtype());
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
  return reshape(apply_op(kGather, {in_three_axes(x, axis), spread}, indexing_attrs(wraps)), shape);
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

Tensor keep_triangle(std::string_view op, const Tensor& x, int64_t k, bool is_lower) {
  if (x.rank() < 2) fail(op, ": needs at least two axes, not ", x);
  // Floats compare faster, and they hold every position up to 2^24.
  const int64_t rows = x.size(-2), columns = x.size(-1), offset = std::clamp(k, -rows, columns) + (is_lower ? 1 : -1);
  const DType dtype = rows + columns <= 1 << 24 ? DType::Float32 : DType::Int64;
  const Tensor row = expand_dims(iota(x.context(), rows), {1}), column = astype(iota(x.context(), columns), dtype);
  const Tensor first_dropped = astype(row + integer_like(row, offset), dtype);
  return where(is_lower ? less(column, first_dropped) : less(first_dropped, column), x,
               literal(x.context(), {}, x.dtype()));
}

Tensors comparable(Tensors inputs) {
  if (inputs.at(0).rank() != 1) fail("searchsorted: the sorted tensor must have one axis, and it is ", inputs[0]);
  const DType dtype = accumulator_of(promote(inputs[0].dtype(), inputs.at(1).dtype()));
  return {astype(inputs[0], dtype), astype(inputs[1], dtype)};
}

void searchsorted_loop(const ReferenceCall& call) {
  const Row sorted = row_at(call.in[0], {0});
  const auto is_less = [&](Scalar a, Scalar b) {
    return is_float(call.in[0].dtype) ? a.real < b.real || (std::isnan(b.real) && !std::isnan(a.real))
                                      : a.integer < b.integer;
  };
  for_each_index(call.out[0].layout.shape, [&](const Ints& at) {
    const Scalar value = call.in[1].get(at);
    const auto comes_before = [&](Scalar x) {
      return call.attrs.flag("right") ? !is_less(value, x) : is_less(x, value);
    };
    call.out[0].set(at, Scalar::of_integer(std::ranges::count_if(sorted, comes_before)));
  });
}

Tensors decomposed_searchsorted(const Tensors& inputs, const Attrs& attrs) {
  const auto is_less = [](const Tensor& a, const Tensor& b) { return where(equal(b, b), less(a, b), equal(a, a)); };
  const Tensor &sorted = inputs[0], values = expand_dims(inputs[1], {-1});
  return {sum(attrs.flag("right") ? unary("logical_not", is_less(values, sorted)) : is_less(sorted, values), Ints{-1})};
}

bool accepts_searchsorted(const OpDef&, const Tensors& inputs, const Attrs&) {
  return inputs.size() == 2 && is_wide(inputs[1]) && has_rank(inputs[0], inputs[1].dtype(), 1);
}

bool accepts_gather(const OpDef&, const Tensors& inputs, const Attrs&) {
  return inputs.size() == 2 && inputs[0].rank() == 3 && has_rank(inputs[1], DType::Int64, 3) &&
         inputs[0].size(0) == inputs[1].size(0) && inputs[0].size(2) == inputs[1].size(2);
}

bool accepts_scatter(const OpDef& op, const Tensors& inputs, const Attrs& attrs) {
  return accepts_gather(op, inputs, attrs) && is_wide(inputs[0]) && inputs[0].shape() == inputs[1].shape();
}

// (sorted, values): how many of the sorted elements come before each value. NaN is the largest.
const OpDef kSearchSorted{.name = "searchsorted",
                          .attributes = {{"right", AttrType::Flag}},
                          .prepare = comparable,
                          .infer = [](const OpDef&, const Tensors& inputs,
                                      const Attrs&) { return TensorType{DType::Int64, inputs[1].shape()}; },
                          .accepts = accepts_searchsorted,
                          .divisions = [](const Shapes&, const Shape& output,
                                          const Attrs&) { return along_all_but({}, {{}, output}, output); },
                          .reference = searchsorted_loop,
                          .decompose = decomposed_searchsorted};

}  // namespace

const OpDef kGather{
    .name = "gather",
    .attributes = {{"wraps", AttrType::Flag}, {"rechecks", AttrType::Flag}},
    .infer = [](const OpDef&, const Tensors& inputs,
                const Attrs&) { return TensorType{inputs[0].dtype(), inputs[1].shape()}; },
    .accepts = accepts_gather,
    .gradient =
        [](const Tensor& y, const Tensor& g) {
          return Tensors{scatter_into_zeros(g, y.input(1), y.input(0).size(1), y.attrs().with("rechecks", true)), {}};
        },
    .simplify = gather_before_cast,
    .divisions = [](const Shapes&, const Shape&,
                    const Attrs&) { return Divisions{{{0, 0}, 0}, {{Division::kWhole, 1}, 1}, {{2, 2}, 2}}; },
    .reference = gather_loop,
    .input_arrangements = {Arrangement::RowMajor, Arrangement::Strided},
    .may_fail = true};

const OpDef kScatterAdd{
    .name = "scatter_add",
    .attributes = {{"wraps", AttrType::Flag}, {"rechecks", AttrType::Flag}, {"size", AttrType::Integer}},
    .infer =
        [](const OpDef&, const Tensors& inputs, const Attrs& attrs) {
          return TensorType{inputs[0].dtype(), {inputs[0].size(0), attrs.one("size"), inputs[0].size(2)}};
        },
    .accepts = accepts_scatter,
    .gradient =
        [](const Tensor& y, const Tensor& g) {
          return Tensors{apply_op(kGather, {g, y.input(1)}, indexing_attrs(y.attrs().flag("wraps"), true)), {}};
        },
    .divisions = [](const Shapes&, const Shape&,
                    const Attrs&) { return Divisions{{{0, 0}, 0}, {{1, 1}, Division::kWhole}, {{2, 2}, 2}}; },
    .reference = scatter_loop,
    .input_arrangements = {Arrangement::RowMajor, Arrangement::Strided},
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
  return reshape(apply_op(kGather, operands, indexing_attrs(true)), shape);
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
                                         index_operand(indices, shape, axis), x.size(axis), indexing_attrs(true));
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

Tensor tril(const Tensor& x, int64_t k) { return keep_triangle("tril", x, k, true); }
Tensor triu(const Tensor& x, int64_t k) { return keep_triangle("triu", x, k, false); }

void fail_index(std::string_view op, int64_t index, int64_t size) {
  fail<IndexError>(op, ": index ", index, " is out of range for an axis of size ", size);
}

OpList indexing_ops() { return {&kGather, &kScatterAdd, &kSearchSorted}; }

}  // namespace gradloom

#include "gradloom/ops/rows.h"

#include <algorithm>
#include <cmath>

#include "gradloom/ops/checks.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/markers.h"
#include "gradloom/ops/reductions.h"
#include "gradloom/ops/reference_loop.h"
#include "gradloom/ops/views.h"

namespace gradloom {
namespace {

const Ints kLastAxis{-1};

// Applies `op` with `axis` moved last and the elements widened to float32 or int64.
Tensor along(const OpDef& op, const Tensor& x, int64_t axis, const Attrs& attrs = {}) {
  axis = checked_axis(op.name, x, axis);
  return moveaxis(apply_op(op, {astype(moveaxis(x, axis, -1), accumulator_of(x.dtype()))}, attrs), -1, axis);
}

Tensor normalized_along(const OpDef& op, const Tensor& x, int64_t axis) {
  check_float(op.name, x);
  if (x.rank() == 0) return reshape(normalized_along(op, reshape(x, {1}), axis), {});
  return astype(along(op, x, axis), x.dtype());
}

TensorType infer_indices(const OpDef&, const Tensors& inputs, const Attrs& attrs) {
  Shape shape = inputs[0].shape();
  shape.back() = attrs.one("count");
  return {DType::Int64, shape};
}

// 1 / sqrt(variance + epsilon), with no squares of x, which could overflow. The mean of x * y is variance * scale, so
// the scale solves epsilon * scale^2 + mean(x * y) * scale = 1.
Tensor scale_without_squares(const Tensor& y) {
  const Tensor& x = y.input(0);
  const double epsilon = y.attrs().real("epsilon"), shrink = headroom(x.size(-1));
  // Any shift will do, as y sums to zero. This one keeps the terms small.
  const Tensor shift = stop_gradient(slice(x, x.rank() - 1, 0, 1)) * -shrink;
  const Tensor moment = sum((x * shrink + shift) * y, kLastAxis, true) / (static_cast<double>(x.size(-1)) * shrink);
  const Tensor unit = stop_gradient(binary("maximum", moment, std::sqrt(std::abs(epsilon)))), ratio = moment / unit;
  return 2 / unit / (ratio + unary("sqrt", ratio * ratio + 4 * epsilon / unit / unit));
}

Tensor standardizing_scale(const Tensor& y) {
  const auto count = static_cast<double>(y.size(-1));
  const Tensor centered = y.input(0) - sum(y.input(0), kLastAxis, true) / count;
  const Tensor spread = sum(centered * centered, kLastAxis, true) / count + y.attrs().real("epsilon");
  return where(both(less(0x1p-100, spread), less(spread, INFINITY)), unary("rsqrt", spread), scale_without_squares(y));
}

Tensors standardize_gradient(const Tensor& y, const Tensor& g) {
  if (y.count() == 0) return {g};
  const auto count = static_cast<double>(y.size(-1));
  const Tensor g_mean = sum(g, kLastAxis, true) / count, along_y = sum(chain(g, y), kLastAxis, true) / count;
  return {chain(g - g_mean - chain(along_y, y), standardizing_scale(y))};
}

Tensor arg_extreme(std::string_view name, const Tensor& x, const std::optional<Ints>& chosen, bool keepdims,
                   bool largest) {
  const Ints axes = checked_axes(name, x, chosen);
  Ints order;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    if (!std::ranges::binary_search(axes, axis)) order.push_back(axis);
  }
  const Shape kept = permuted(x.shape(), order);
  Shape rows = kept;
  rows.push_back(element_count(permuted(x.shape(), axes)));
  if (rows.back() == 0) fail(name, ": axes ", show(axes), " of ", x, " hold no elements");
  order.insert(order.end(), axes.begin(), axes.end());
  const Tensor indices =
      along(kArgExtreme, reshape(permute_dims(x, order), rows), -1, {{"largest", largest}, {"count", 1}});
  return keepdims ? expand_dims(reshape(indices, kept), axes) : reshape(indices, kept);
}

// `transform` turns an input row into the output row, and may leave more elements after those.
template <void (*transform)(Row&, const ReferenceCall&)>
void each_row(const ReferenceCall& call) {
  Shape starts = call.out[0].layout.shape;
  starts.back() = 1;
  for_each_index(starts, [&](Ints index) {
    Row row = row_at(call.in[0], index);
    transform(row, call);
    for (; index.back() < call.out[0].size(-1); ++index.back()) call.out[0].set(index, row[index.back()]);
  });
}

void softmax_row(Row& row, const ReferenceCall& call) {
  log_softmax_row(row, call);
  for (Scalar& x : row) x.real = std::exp(x.real);
}

void standardize_row(Row& row, const ReferenceCall& call) {
  double mean = 0, variance = 0;
  for (const Scalar& x : row) mean += x.real;
  mean /= static_cast<double>(row.size());
  for (const Scalar& x : row) variance += (x.real - mean) * (x.real - mean) / static_cast<double>(row.size());
  for (Scalar& x : row) x.real = (x.real - mean) / std::sqrt(variance + call.attrs.real("epsilon"));
}

void cumulative_sum_row(Row& row, const ReferenceCall& call) {
  for (size_t i = 1; i < row.size(); ++i) row[i] = plus(call.in[0].dtype, row[i - 1], row[i]);
}

template <bool kNanFirst>
void sorted_indices_row(Row& row, const ReferenceCall& call) {
  const bool largest = call.attrs.flag("largest"), real = is_float(call.in[0].dtype);
  Ints order = first_axes(row.size());
  std::ranges::stable_sort(order, [&](int64_t i, int64_t j) {
    const Scalar &a = row[i], &b = row[j];
    if (std::isnan(a.real) || std::isnan(b.real))
      return std::isnan(a.real) != std::isnan(b.real) && std::isnan(a.real) == (kNanFirst || largest);
    return real ? (largest ? a.real > b.real : a.real < b.real)
                : (largest ? a.integer > b.integer : a.integer < b.integer);
  });
  std::ranges::transform(order, row.begin(), Scalar::of_integer);
}

Divisions row_by_row(const Shapes& inputs, const Shape& output, const Attrs&) {
  return along_all_but({std::ssize(output) - 1}, inputs, output);
}

Tensor less_its_peak(const Tensor& x) { return x.count() > 0 ? x - max(x, kLastAxis, true) : x; }

Tensors decomposed_softmax(const Tensors& inputs, const Attrs&) {
  const Tensor powers = unary("exp", less_its_peak(inputs[0]));
  return {powers / sum(powers, kLastAxis, true)};
}

Tensors decomposed_log_softmax(const Tensors& inputs, const Attrs&) {
  const Tensor shifted = less_its_peak(inputs[0]);
  return {shifted - unary("log", sum(unary("exp", shifted), kLastAxis, true))};
}

Tensors decomposed_standardize(const Tensors& inputs, const Attrs& attrs) {
  const Tensor& x = inputs[0];
  return {(x - mean(x, kLastAxis, true)) * unary("rsqrt", var(x, kLastAxis, true, 0) + attrs.real("epsilon"))};
}

bool accepts_rows(const OpDef&, const Tensors& inputs, const Attrs&) {
  return inputs.size() == 1 && inputs[0].rank() > 0 && is_wide(inputs[0]);
}

bool accepts_float_rows(const OpDef& op, const Tensors& inputs, const Attrs& attrs) {
  return accepts_rows(op, inputs, attrs) && is_float(inputs[0].dtype());
}

bool accepts_ordering(const OpDef& op, const Tensors& inputs, const Attrs& attrs) {
  const int64_t count = attrs.one("count");
  return accepts_rows(op, inputs, attrs) && count <= inputs[0].size(-1) && (count == 1 || &op == &kArgSort);
}

const AttrSpecs kOrderAttributes{{"largest", AttrType::Flag}, {"count", AttrType::Integer}};

}  // namespace

const OpDef kSoftmax{
    .name = "softmax",
    .infer = same_type,
    .accepts = accepts_float_rows,
    .gradient = [](const Tensor& y,
                   const Tensor& g) { return Tensors{chain(g - sum(chain(g, y), kLastAxis, true), y)}; },
    .divisions = row_by_row,
    .reference = each_row<softmax_row>,
    .decompose = decomposed_softmax};
const OpDef kLogSoftmax{
    .name = "log_softmax",
    .infer = same_type,
    .accepts = accepts_float_rows,
    .gradient = [](const Tensor& y,
                   const Tensor& g) { return Tensors{g - chain(sum(g, kLastAxis, true), unary("exp", y))}; },
    .divisions = row_by_row,
    .reference = each_row<log_softmax_row>,
    .decompose = decomposed_log_softmax};
const OpDef kStandardize{.name = "standardize",
                         .attributes = {{"epsilon", AttrType::Real}},
                         .infer = same_type,
                         .accepts = accepts_float_rows,
                         .gradient = standardize_gradient,
                         .divisions = row_by_row,
                         .reference = each_row<standardize_row>,
                         .decompose = decomposed_standardize};
const OpDef kCumulativeSum{
    .name = "cumulative_sum",
    .infer = same_type,
    .accepts = accepts_rows,
    .gradient = [](const Tensor&,
                   const Tensor& g) { return Tensors{flip(cumulative_sum(flip(g, kLastAxis), -1), kLastAxis)}; },
    .divisions = row_by_row,
    .reference = each_row<cumulative_sum_row>};
const OpDef kArgExtreme{.name = "arg_extreme",
                        .attributes = kOrderAttributes,
                        .infer = infer_indices,
                        .accepts = accepts_ordering,
                        .divisions = row_by_row,
                        .reference = each_row<sorted_indices_row<true>>};
const OpDef kArgSort{.name = "argsort",
                     .attributes = kOrderAttributes,
                     .infer = infer_indices,
                     .accepts = accepts_ordering,
                     .divisions = row_by_row,
                     .reference = each_row<sorted_indices_row<false>>};

Tensor softmax(const Tensor& x, int64_t axis) { return normalized_along(kSoftmax, x, axis); }
Tensor log_softmax(const Tensor& x, int64_t axis) { return normalized_along(kLogSoftmax, x, axis); }

Tensor standardize(const Tensor& x, double epsilon) { return along(kStandardize, x, -1, {{"epsilon", epsilon}}); }

Tensor cumulative_sum(const Tensor& x, int64_t axis) {
  const Tensor sums = along(kCumulativeSum, x, axis);
  return is_float(x.dtype()) ? astype(sums, x.dtype()) : sums;
}

Tensor argmax(const Tensor& x, const std::optional<Ints>& axes, bool keepdims) {
  return arg_extreme("argmax", x, axes, keepdims, true);
}
Tensor argmin(const Tensor& x, const std::optional<Ints>& axes, bool keepdims) {
  return arg_extreme("argmin", x, axes, keepdims, false);
}

Tensor argsort(const Tensor& x, int64_t axis, bool descending, std::optional<int64_t> count) {
  const int64_t size = x.size(checked_axis(count ? "top_k" : "argsort", x, axis));
  if (count && (*count < 0 || *count > size))
    fail("top_k: cannot take ", *count, " elements along axis ", axis, " of ", x);
  return along(kArgSort, x, axis, {{"largest", descending}, {"count", count.value_or(size)}});
}

OpList row_ops() { return {&kSoftmax, &kLogSoftmax, &kStandardize, &kCumulativeSum, &kArgExtreme, &kArgSort}; }

}  // namespace gradloom

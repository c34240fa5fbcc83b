#include "gradloom/ops/rows.h"

#include <algorithm>
#include <cmath>

#include "gradloom/ops/checks.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/markers.h"
#include "gradloom/ops/reductions.h"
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
Tensor standardizing_scale(const Tensor& y) {
  const Tensor& x = y.input(0);
  const double epsilon = y.attrs().scalar.real, shrink = headroom(x.size(-1));
  // Any shift will do, as y sums to zero. This one keeps the terms small.
  const Tensor shift = stop_gradient(slice(x, x.rank() - 1, 0, 1)) * -shrink;
  const Tensor moment = sum((x * shrink + shift) * y, kLastAxis, true) / (static_cast<double>(x.size(-1)) * shrink);
  const Tensor unit = stop_gradient(binary("maximum", moment, std::sqrt(std::abs(epsilon)))), ratio = moment / unit;
  return 2 / unit / (ratio + unary("sqrt", ratio * ratio + 4 * epsilon / unit / unit));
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
      along(kArgExtreme, reshape(permute_dims(x, order), rows), -1, {{{"largest", {largest}}, {"count", {1}}}});
  return keepdims ? expand_dims(reshape(indices, kept), axes) : reshape(indices, kept);
}

}  // namespace

const OpDef kSoftmax{
    .name = "softmax",
    .infer = same_type,
    .gradient = [](const Tensor& y,
                   const Tensor& g) { return Tensors{chain(g - sum(chain(g, y), kLastAxis, true), y)}; },
    .batching = Batching::Rows};
const OpDef kLogSoftmax{
    .name = "log_softmax",
    .infer = same_type,
    .gradient = [](const Tensor& y,
                   const Tensor& g) { return Tensors{g - chain(sum(g, kLastAxis, true), unary("exp", y))}; },
    .batching = Batching::Rows};
const OpDef kStandardize{
    .name = "standardize", .infer = same_type, .gradient = standardize_gradient, .batching = Batching::Rows};
const OpDef kCumulativeSum{
    .name = "cumulative_sum",
    .infer = same_type,
    .gradient = [](const Tensor&,
                   const Tensor& g) { return Tensors{flip(cumulative_sum(flip(g, kLastAxis), -1), kLastAxis)}; },
    .batching = Batching::Rows};
const OpDef kArgExtreme{.name = "arg_extreme", .infer = infer_indices, .batching = Batching::Rows};
const OpDef kArgSort{.name = "argsort", .infer = infer_indices, .batching = Batching::Rows};

Tensor softmax(const Tensor& x, int64_t axis) { return normalized_along(kSoftmax, x, axis); }
Tensor log_softmax(const Tensor& x, int64_t axis) { return normalized_along(kLogSoftmax, x, axis); }

Tensor standardize(const Tensor& x, double epsilon) {
  return along(kStandardize, x, -1, {.scalar = Scalar::of_real(epsilon)});
}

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
  return along(kArgSort, x, axis, {{{"largest", {descending}}, {"count", {count.value_or(size)}}}});
}

}  // namespace gradloom

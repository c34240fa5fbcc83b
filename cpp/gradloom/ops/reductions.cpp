#include "gradloom/ops/reductions.h"

#include <cmath>

#include "gradloom/ops/checks.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/markers.h"
#include "gradloom/ops/views.h"

namespace gradloom {
namespace {

TensorType infer_reduction(const OpDef&, const Tensors& inputs, const Attrs& attrs) {
  TensorType type = inputs[0].type();
  for (int64_t axis : attrs.list("axes")) type.shape[axis] = 1;
  return type;
}

Tensors extreme_gradient(const Tensor& y, const Tensor& g) {
  const Tensor winners = as_float32(equal(y.input(0), y));
  return {winners * (g / sum(winners, y.attrs().list("axes"), true))};
}

// Each element's gradient is the product of the others, so a zero cannot be divided out.
Tensors product_gradient(const Tensor& y, const Tensor& g) {
  const Ints& axes = y.attrs().list("axes");
  const Tensor &x = y.input(0), zero = equal(x, 0), nonzero = where(zero, 1, x);
  const Tensor other_zeros = sum(as_float32(zero), axes, true) - as_float32(zero);
  // A lone other zero stays in as a factor, which keeps the second derivative right.
  const Tensor lone = sum(where(zero, x, 0), axes, true) - where(zero, x, 0);
  const Tensor factor = where(equal(other_zeros, 0), 1, where(equal(other_zeros, 1), lone, 0));
  return {g * prod(nonzero, axes, true) / nonzero * factor};
}

int64_t reduced_count(const Tensor& x, const Ints& axes) { return element_count(permuted(x.shape(), axes)); }

Tensor reduce(const OpDef& op, const Tensor& x, const Axes& chosen, bool keepdims, DType result_dtype) {
  const Ints axes = checked_axes(op.name, x, chosen);
  const int64_t count = reduced_count(x, axes);
  if (count == 0 && std::isinf(op.neutral)) fail(op.name, ": axes ", show(axes), " of ", x, " hold no elements");
  Tensor result = astype(x, accumulator_of(x.dtype()));
  if (count != 1) result = apply_op(op, {result}, {{{"axes", axes}}});
  return astype(keepdims ? result : squeeze(result, axes), result_dtype);
}

DType total_dtype(const Tensor& x) { return is_float(x.dtype()) ? x.dtype() : DType::Int64; }
DType average_dtype(const Tensor& x) { return is_float(x.dtype()) ? x.dtype() : DType::Float32; }

}  // namespace

const OpDef kSum{
    .name = "sum",
    .kind = OpKind::Reduction,
    .infer = infer_reduction,
    .gradient = [](const Tensor& y, const Tensor& g) { return Tensors{broadcast_to(g, y.input(0).shape())}; },
    .combine = "add"};
const OpDef kProd{.name = "prod",
                  .kind = OpKind::Reduction,
                  .infer = infer_reduction,
                  .gradient = product_gradient,
                  .combine = "multiply",
                  .neutral = 1};
const OpDef kMax{.name = "max",
                 .kind = OpKind::Reduction,
                 .infer = infer_reduction,
                 .gradient = extreme_gradient,
                 .combine = "maximum",
                 .neutral = -INFINITY};
const OpDef kMin{.name = "min",
                 .kind = OpKind::Reduction,
                 .infer = infer_reduction,
                 .gradient = extreme_gradient,
                 .combine = "minimum",
                 .neutral = INFINITY};

Tensor sum(const Tensor& x, const Axes& axes, bool keepdims) { return reduce(kSum, x, axes, keepdims, total_dtype(x)); }
Tensor prod(const Tensor& x, const Axes& axes, bool keepdims) {
  return reduce(kProd, x, axes, keepdims, total_dtype(x));
}
Tensor max(const Tensor& x, const Axes& axes, bool keepdims) { return reduce(kMax, x, axes, keepdims, x.dtype()); }
Tensor min(const Tensor& x, const Axes& axes, bool keepdims) { return reduce(kMin, x, axes, keepdims, x.dtype()); }

Tensor any(const Tensor& x, const Axes& axes, bool keepdims) {
  return reduce(kSum, as_float32(astype(x, DType::Bool)), checked_axes("any", x, axes), keepdims, DType::Bool);
}

Tensor all(const Tensor& x, const Axes& axes, bool keepdims) {
  return unary("logical_not", any(unary("logical_not", x), checked_axes("all", x, axes), keepdims));
}

Tensor mean(const Tensor& x, const Axes& chosen, bool keepdims) {
  const Ints axes = checked_axes("mean", x, chosen);
  return astype(sum(as_float32(x), axes, keepdims) / static_cast<double>(reduced_count(x, axes)), average_dtype(x));
}

Tensor var(const Tensor& x, const Axes& chosen, bool keepdims, double correction) {
  const Ints axes = checked_axes("var", x, chosen);
  const Tensor wide = as_float32(x), centered = wide - mean(wide, axes, true);
  const double freedom = std::max(static_cast<double>(reduced_count(x, axes)) - correction, 0.0);
  return astype(sum(centered * centered, axes, keepdims) / freedom, average_dtype(x));
}

Tensor logsumexp(const Tensor& x, const Axes& chosen, bool keepdims) {
  const Ints axes = checked_axes("logsumexp", x, chosen);
  const Tensor wide = as_float32(x);
  const Tensor peak = stop_gradient(reduced_count(x, axes) > 0 ? max(wide, axes, true) : sum(wide, axes, true));
  const Tensor shift = where(less(unary("abs", peak), INFINITY), peak, 0);
  const Tensor result = unary("log", sum(unary("exp", wide - shift), axes, true)) + shift;
  return astype(keepdims ? result : squeeze(result, axes), average_dtype(x));
}

Tensor sum_to(const Tensor& x, const Shape& shape) {
  if (x.shape() == shape) return x;
  const int64_t added = x.rank() - std::ssize(shape);
  if (broadcast_shapes(shape, x.shape()) != x.shape()) fail("a gradient ", x, " does not fit shape ", show(shape));
  Ints axes;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    if (axis < added || shape[axis - added] != x.size(axis)) axes.push_back(axis);
  }
  return reshape(sum(x, axes, true), shape);
}

}  // namespace gradloom

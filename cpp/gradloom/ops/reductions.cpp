#include "gradloom/ops/reductions.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "gradloom/ops/assembly.h"
#include "gradloom/ops/checks.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/markers.h"
#include "gradloom/ops/sources.h"
#include "gradloom/ops/views.h"

namespace gradloom {
namespace {

TensorType infer_reduction(const OpDef&, const Tensors& inputs, const Attrs& attrs) {
  TensorType type = inputs[0].type();
  for (int64_t axis : attrs.list("axes")) type.shape[axis] = 1;
  return type;
}

int64_t reduced_count(const Tensor& x, const Ints& axes) { return element_count(permuted(x.shape(), axes)); }

bool accepts_reduction(const OpDef& op, const Tensors& inputs, const Attrs& attrs) {
  const Ints& axes = attrs.list("axes");
  return inputs.size() == 1 && is_wide(inputs[0]) && checked_axes(op.name, inputs[0], axes) == axes &&
         reduced_count(inputs[0], axes) != 1;
}

OpDef reduction_op(std::string_view name, std::string_view combine, double neutral,
                   decltype(OpDef::gradient) gradient) {
  return {.name = name,
          .kind = OpKind::Reduction,
          .attributes = {{"axes", AttrType::List}},
          .infer = infer_reduction,
          .accepts = accepts_reduction,
          .gradient = gradient,
          .divisions = [](const Shapes& inputs, const Shape& output,
                          const Attrs& attrs) { return along_all_but(attrs.list("axes"), inputs, output); },
          .combine = combine,
          .neutral = neutral};
}

Tensors sum_gradient(const Tensor& y, const Tensor& g) { return {broadcast_to(g, y.input(0).shape())}; }

Tensors extreme_gradient(const Tensor& y, const Tensor& g) {
  const Tensor winners = as_float32(equal(y.input(0), y));
  return {chain(g, winners * (1 / sum(winners, y.attrs().list("axes"), true)))};
}

// `g` times the product of all other elements, by multiplying halves together. Nothing is divided out, so zeros,
// infinities and a total that underflows do no harm.
Tensor times_others(const Tensor& g, const Tensor& x, const Ints& axes) {
  const auto axis = std::ranges::find_if(axes, [&](int64_t candidate) { return x.size(candidate) > 1; });
  if (axis == axes.end()) return g;
  const int64_t half = x.size(*axis) / 2;
  const Tensor left = slice(x, *axis, 0, half), right = slice(x, *axis, half, half);
  const int64_t odd = x.size(*axis) % 2;
  const Tensor others = times_others(g, concat({left * right, slice(x, *axis, 2 * half, odd)}, *axis), axes);
  const Tensor paired = slice(others, *axis, 0, half);
  return concat({chain(paired, right), chain(paired, left), slice(others, *axis, half, odd)}, *axis);
}

Tensors product_gradient(const Tensor& y, const Tensor& g) {
  const Tensor& x = y.input(0);
  return {x.count() == 0 ? full_like(x, 0) : times_others(g, x, y.attrs().list("axes"))};
}

Tensor reduce(const OpDef& op, const Tensor& x, const Axes& chosen, bool keepdims, DType result_dtype) {
  const Ints axes = checked_axes(op.name, x, chosen);
  const int64_t count = reduced_count(x, axes);
  if (count == 0 && std::isinf(op.neutral)) fail(op.name, ": axes ", show(axes), " of ", x, " hold no elements");
  Tensor result = astype(x, accumulator_of(x.dtype()));
  if (count != 1) result = apply_op(op, {result}, {{"axes", axes}});
  return astype(keepdims ? result : squeeze(result, axes), result_dtype);
}

DType total_dtype(const Tensor& x) { return is_float(x.dtype()) ? x.dtype() : DType::Int64; }
DType average_dtype(const Tensor& x) { return is_float(x.dtype()) ? x.dtype() : DType::Float32; }

Tensor as_average(const Tensor& result, const Tensor& x, const Ints& axes, bool keepdims) {
  return astype(keepdims ? result : squeeze(result, axes), average_dtype(x));
}

Tensor first_along(Tensor x, const Ints& axes) {
  for (int64_t axis : axes) x = slice(x, axis, 0, std::min<int64_t>(x.size(axis), 1));
  return x;
}

// Floats with the spread of x. Large integers that lie close together, such as times, would round to one float.
Tensor with_same_spread(const Tensor& x, const Ints& axes) {
  if (!is_integer(x.dtype())) return as_float32(x);
  const Tensor first = first_along(x, axes), rough = as_float32(x) - as_float32(first);
  return where(less(unary("abs", rough), 0x1p62), as_float32(astype(x, DType::Int64) - first), rough);
}

// The deviations from the mean and their variance, in multiples of `unit`. That is 1 unless the squares would leave
// float32's range, and then a power of two, which divides exactly.
struct Spread {
  Spread(const Tensor& x, const Ints& axes, double correction) {
    const auto count = static_cast<double>(reduced_count(x, axes));
    freedom = std::max(count - correction, 0.0);
    const Tensor plain_mean = sum(x, axes, true) / count, centered = x - plain_mean;
    const Tensor plain = sum(centered * centered, axes, true) / freedom;
    // Also redone is a spread that may be just the mean's rounding. Measured from the first element, equal values have
    // none at all.
    const Tensor noise = plain_mean * 0x1p-14, is_finite = less(plain, INFINITY);
    const Tensor fits = both(is_finite, less(noise * noise + 0x1p-100, plain)), is_redone = where(fits, 0, 1);
    const Tensor shrink = where(is_finite, 1, 0x1p-90), growth = where(less(plain, 0x1p-100), 0x1p90, 1);
    const Tensor origin = where(fits, 0, stop_gradient(first_along(x, axes))) * shrink;
    const Tensor mean = where(fits, plain_mean, sum_if(is_redone * growth, x * shrink - origin, axes) / count);
    unit = 1 / (shrink * growth);
    // The product is written the other way round, or the two passes would share it through memory.
    deviations = (shrink * x - origin) * growth - mean;
    variance = where(fits, plain, sum_if(is_redone, deviations * deviations, axes) / freedom);
  }

  Tensor unit, deviations, variance;
  double freedom;
};

// `value` and `slope` take a Spread. Gradients go by the slope, since the way back through the unit could overflow.
template <class Value, class Slope>
Tensor from_spread(const std::string& op, const Tensor& x, const Axes& chosen, bool keepdims, double correction,
                   Value value, Slope slope) {
  const Ints axes = checked_axes(op, x, chosen);
  const Tensor wide = with_same_spread(x, axes);
  const auto rule = [=](const Tensor& g, const Tensor&, const Tensors& arguments) {
    return Tensors{chain(g, slope(Spread(arguments[0], axes, correction)))};
  };
  return as_average(custom_gradient(op, value(Spread(wide, axes, correction)), {wide}, rule), x, axes, keepdims);
}

}  // namespace

const OpDef kSum = reduction_op("sum", "add", 0, sum_gradient);
const OpDef kProd = reduction_op("prod", "multiply", 1, product_gradient);
const OpDef kMax = reduction_op("max", "maximum", -INFINITY, extreme_gradient);
const OpDef kMin = reduction_op("min", "minimum", INFINITY, extreme_gradient);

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
  const int64_t count = reduced_count(x, axes);
  const auto divisor = static_cast<double>(count);
  const Tensor wide = as_float32(x), plain = sum(wide, axes, true) / divisor;
  if (x.dtype() < DType::BFloat16 || count < 2) return as_average(plain, x, axes, keepdims);
  // Scaling first would lose tiny values, so it is kept for sums that overflow.
  const Tensor fits = less(unary("abs", plain), INFINITY);
  const Tensor scaled = sum_if(where(fits, 0, headroom(count)), wide, axes) / (divisor * headroom(count));
  const auto rule = [=](const Tensor& g, const Tensor&, const Tensors& arguments) {
    return Tensors{broadcast_to(g / divisor, arguments[0].shape())};
  };
  return as_average(custom_gradient("mean", where(fits, plain, scaled), {wide}, rule), x, axes, keepdims);
}

Tensor var(const Tensor& x, const Axes& axes, bool keepdims, double correction) {
  return from_spread(
      "var", x, axes, keepdims, correction, [](const Spread& s) { return s.variance * s.unit * s.unit; },
      [](const Spread& s) { return s.deviations * (2 / s.freedom) * s.unit; });
}

Tensor standard_deviation(const Tensor& x, const Axes& axes, bool keepdims, double correction) {
  return from_spread(
      "std", x, axes, keepdims, correction, [](const Spread& s) { return unary("sqrt", s.variance) * s.unit; },
      [](const Spread& s) {
        return s.deviations * where(equal(s.variance, 0), 0, unary("rsqrt", s.variance) / s.freedom);
      });
}

Tensor logsumexp(const Tensor& x, const Axes& chosen, bool keepdims) {
  const Ints axes = checked_axes("logsumexp", x, chosen);
  const Tensor wide = as_float32(x);
  const Tensor peak = reduced_count(x, axes) > 0 ? max(wide, axes, true) : sum(wide, axes, true);
  const Tensor shift = where(less(unary("abs", peak), INFINITY), stop_gradient(peak), 0);
  const Tensor result = unary("log", sum(unary("exp", wide - shift), axes, true)) + shift;
  // Infinite elements share the gradient, as the largest do in the limit.
  return as_average(where(equal(peak, INFINITY), peak, result), x, axes, keepdims);
}

double headroom(int64_t count) { return 0.5 / static_cast<double>(std::bit_ceil(static_cast<uint64_t>(count))); }

Tensor sum_if(const Tensor& factor, const Tensor& x, const Ints& axes) { return sum(chain(factor, x), axes, true); }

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

OpList reduction_ops() { return {&kSum, &kProd, &kMax, &kMin}; }

}  // namespace gradloom

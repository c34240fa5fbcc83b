#include "gradloom/ops/resize.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "gradloom/ops/checks.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/indexing.h"
#include "gradloom/ops/sources.h"
#include "gradloom/ops/views.h"

namespace gradloom {
namespace {

// Positions are fractions of integers. In floats, one that lies on the border of two pixels may fall to the wrong side.
struct Fraction {
  int64_t numerator, denominator;
};

constexpr double kLargestProduct = 0x1p61;

// 1 / factor, taking the factor as the simple fraction that rounds to it: 1.1 is 11 / 10.
Fraction step_for(double factor, int64_t count) {
  Fraction earlier{1, 0}, step{0, 1};
  for (long double rest = factor;; rest = 1 / (rest - std::floor(rest))) {  // A continued fraction.
    const long double term = std::floor(rest);
    const long double numerator = term * step.numerator + earlier.numerator;
    const long double denominator = term * step.denominator + earlier.denominator;
    if (!(numerator * count < kLargestProduct && denominator < kLargestProduct)) return step;
    earlier = std::exchange(step, {static_cast<int64_t>(numerator), static_cast<int64_t>(denominator)});
    if (static_cast<double>(denominator) / static_cast<double>(numerator) == factor) return step;
  }
}

// `step` is how far apart two output positions are in the input.
Tensor resize_axis(const Tensor& x, int64_t axis, int64_t count, Fraction step, const std::string& mode,
                   bool align_corners) {
  const int64_t last = x.size(axis) - 1;
  if (align_corners) step = {last, std::max<int64_t>(count - 1, 1)};
  if (static_cast<double>(step.numerator) * static_cast<double>(count) > kLargestProduct)
    fail("interpolate: axis ", axis, " of ", x, " is too long to resize to ", count);
  const Tensor index = iota(x.context(), count);
  const auto whole = [&](int64_t value) { return integer_like(index, value); };
  const auto pick = [&](const Tensor& position) { return take(x, binary("minimum", position, whole(last)), axis); };
  // Output i starts at i * step and has its centre half a step later. Blends count from the first pixel's centre.
  const int64_t offset = mode == "nearest" || align_corners ? 0
                         : mode == "nearest-exact"          ? step.numerator
                                                            : step.numerator - step.denominator;
  const Tensor position = relu(index * whole(2 * step.numerator) + whole(offset)), pixel = whole(2 * step.denominator);
  const Tensor below = binary("floor_divide", position, pixel);
  if (mode.starts_with("nearest")) return pick(below);
  const Tensor weight = along_axis((position - below * pixel) / pixel, axis, x.rank());
  return pick(below) * (1 - weight) + pick(below + 1) * weight;
}

}  // namespace

Tensor interpolate(const Tensor& x, const Ints& size, const std::vector<double>& scale_factor, const std::string& mode,
                   bool align_corners) {
  const bool blends = mode == "linear" || mode == "bilinear";
  if (!blends && mode != "nearest" && mode != "nearest-exact") {
    fail("interpolate: mode '", mode, "' is not one of 'nearest', 'nearest-exact', 'linear' and 'bilinear'");
  }
  if (blends) check_float("interpolate", x);
  if (!blends && align_corners) fail("interpolate: align_corners needs mode 'linear' or 'bilinear'");
  if (size.empty() == scale_factor.empty()) fail("interpolate: give either size or scale_factor");
  const int64_t dims = x.rank() - 2, given = std::ssize(size) + std::ssize(scale_factor);
  if (dims < 1 || (given != 1 && given != dims)) {
    fail("interpolate: ", given, " sizes or factors do not fit the axes after the batch and channels of ", x);
  }
  Tensor result = x;
  for (int64_t axis = x.rank() - 1; axis >= 2; --axis) {
    const size_t i = given == 1 ? 0 : axis - 2;
    const auto extent = static_cast<double>(x.size(axis));
    const int64_t count = size.empty() ? to_integer(std::floor(extent * scale_factor[i])) : size[i];
    if (count < 1 || count > kMaxElements || extent == 0)
      fail("interpolate: cannot resize axis ", axis, " of ", x, " to ", count);
    if (count == x.size(axis)) continue;
    const Fraction step = size.empty() ? step_for(scale_factor[i], count) : Fraction{x.size(axis), count};
    result = resize_axis(result, axis, count, step, mode, align_corners);
  }
  return astype(result, x.dtype());
}

}  // namespace gradloom

#include "gradloom/ops/resize.h"

#include <algorithm>
#include <cmath>

#include "gradloom/ops/checks.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/indexing.h"
#include "gradloom/ops/sources.h"
#include "gradloom/ops/views.h"

namespace gradloom {
namespace {

// `step` is how far apart two output positions are in the input.
Tensor resize_axis(const Tensor& x, int64_t axis, int64_t count, double step, const std::string& mode,
                   bool align_corners) {
  const auto last = static_cast<double>(x.size(axis) - 1);
  const Tensor index = as_float32(iota(x.context(), count));
  const auto pick = [&](const Tensor& position) {
    return take(x, binary("minimum", astype(position, DType::Int64), last), axis);
  };
  if (mode == "nearest") return pick(index * step);
  if (mode == "nearest-exact") return pick((index + 0.5) * step);
  const Tensor position = align_corners ? index * (count > 1 ? last / static_cast<double>(count - 1) : 0)
                                        : relu((index + 0.5) * step - 0.5);
  const Tensor below = unary("floor", position), weight = along_axis(position - below, axis, x.rank());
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
    result = resize_axis(result, axis, count, size.empty() ? 1 / scale_factor[i] : extent / static_cast<double>(count),
                         mode, align_corners);
  }
  return astype(result, x.dtype());
}

}  // namespace gradloom

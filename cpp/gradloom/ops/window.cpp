#include "gradloom/ops/window.h"

#include "gradloom/ops/checks.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/views.h"

namespace gradloom {
namespace {

constexpr int64_t kMaxWindowSetting = int64_t{1} << 30;

Ints added_axes(const Tensor& x, int64_t dims) {
  Ints axes;
  if (x.rank() == dims + 1) axes.push_back(0);
  if (dims == 1) axes.push_back(2);
  return axes;
}

}  // namespace

Window::Pair spatial_pair(std::string_view op, std::string_view what, int64_t dims, const Ints& values, int64_t least,
                          int64_t fill) {
  if (values.size() != 1 && std::ssize(values) != dims)
    fail(op, ": ", what, " ", show(values), " must have 1 or ", dims, " values");
  for (int64_t value : values) {
    if (value < least || value > kMaxWindowSetting)
      fail(op, ": ", what, " ", show(values), " must be from ", least, " to 2**30");
  }
  return {dims == 1 ? fill : values[0], values.back()};
}

Window Window::of(const Attrs& attrs) {
  const auto pair = [&](std::string_view key) { return Pair{attrs.list(key)[0], attrs.list(key)[1]}; };
  return {pair("kernel"), pair("stride"), pair("dilation"), pair("before"), pair("after")};
}

Shape Window::checked_output(std::string_view op, const Attrs& attrs, const Shape& images) {
  for (const auto& [name, type] : attributes()) {
    if (attrs.list(name).size() != 2) fail(op, ": ", name, " must have 2 values");
    spatial_pair(op, name, 2, attrs.list(name), name == "before" || name == "after" ? 0 : 1, 0);
  }
  check_shape(op, images);
  if (images.size() != 4) fail(op, ": images have 4 axes, not the shape ", show(images));
  const Window window = of(attrs);
  Shape padded = images;
  for (int axis = 0; axis < 2; ++axis) {
    padded[2 + axis] += window.before[axis] + window.after[axis];
    if (padded[2 + axis] < window.span(axis)) fail(op, ": the window does not fit images of shape ", show(images));
  }
  check_shape(op, padded);
  return window.output_shape(images, images[1]);
}

Attrs Window::attrs() const {
  const auto list = [](const Pair& pair) { return Ints{pair[0], pair[1]}; };
  return {{"kernel", list(kernel)},
          {"stride", list(stride)},
          {"dilation", list(dilation)},
          {"before", list(before)},
          {"after", list(after)}};
}

AttrSpecs Window::attributes(AttrSpecs more) {
  for (const char* name : {"kernel", "stride", "dilation", "before", "after"}) more.push_back({name, AttrType::List});
  return more;
}

Window Window::checked(std::string_view op, int64_t dims, const Tensor& images, const Ints& kernel,
                       const WindowOptions& options) {
  const Ints& padding = options.padding;
  const bool two_sided = std::ssize(padding) == 2 * dims;
  Window window{
      spatial_pair(op, "kernel size", dims, kernel, 1, 1), spatial_pair(op, "stride", dims, options.stride, 1, 1),
      spatial_pair(op, "dilation", dims, options.dilation, 1, 1),
      spatial_pair(op, "padding", dims, two_sided ? Ints(padding.begin(), padding.begin() + dims) : padding, 0, 0),
      spatial_pair(op, "padding", dims, two_sided ? Ints(padding.begin() + dims, padding.end()) : padding, 0, 0)};
  for (int axis = 0; options.same_padding && axis < 2; ++axis) {
    const int64_t size = images.size(2 + axis), stride = window.stride[axis];
    const int64_t total = std::max<int64_t>((ceil_div(size, stride) - 1) * stride + window.span(axis) - size, 0);
    window.before[axis] = total / 2;
    window.after[axis] = total - total / 2;
  }
  return window;
}

void Window::check_fits(std::string_view op, const Tensor& x, const Shape& images) const {
  for (int axis = 0; axis < 2; ++axis) {
    const int64_t padded = images[2 + axis] + before[axis] + after[axis];
    if (padded < span(axis))
      fail(op, ": a window that spans ", span(axis), " does not fit ", x, ", which padded spans ", padded);
  }
  check_shape(op, {images[0], images[1], images[2] + before[0] + after[0], images[3] + before[1] + after[1]});
}

Tensor as_images(std::string_view op, const Tensor& x, int64_t dims) {
  check_float(op, x);
  if (x.rank() != dims + 1 && x.rank() != dims + 2) {
    fail(op, ": the input must be shaped (batch, channels, ", dims == 1 ? "length" : "height, width", "), and it is ",
         x);
  }
  return expand_dims(as_float32(x), added_axes(x, dims));
}

Tensor from_images(const Tensor& images, const Tensor& x, int64_t dims, DType dtype) {
  return astype(squeeze(images, added_axes(x, dims)), dtype);
}

}  // namespace gradloom

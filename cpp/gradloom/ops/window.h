// The sliding window that convolution and pooling share.
#pragma once

#include "gradloom/core/tensor.h"

namespace gradloom {

// As a caller gives them: one number for every spatial axis, or one for each.
struct WindowOptions {
  Ints stride{1};
  Ints padding{0};  // May also list what goes before each axis, then what goes after each.
  Ints dilation{1};
  bool same_padding = false;  // Pads until the output is the input over the stride; an odd one goes after.
};

// Over height and width. A one-dimensional op has a height of 1.
struct Window {
  using Pair = std::array<int64_t, 2>;
  Pair kernel, stride, dilation, before, after;

  static Window of(const Attrs& attrs);
  // Checks the options of `op`, which has `dims` spatial axes, for the NCHW tensor `images`.
  static Window checked(std::string_view op, int64_t dims, const Tensor& images, const Ints& kernel,
                        const WindowOptions& options);
  // The shape that the window of `attrs` gives for `images`, after checking both. Throws.
  static Shape checked_output(std::string_view op, const Attrs& attrs, const Shape& images);
  Attrs attrs() const;
  // Those of attrs(), and `more`.
  static AttrSpecs attributes(AttrSpecs more = {});

  int64_t span(int axis) const { return (kernel[axis] - 1) * dilation[axis] + 1; }
  int64_t output_size(int axis, int64_t input_size) const {
    return (input_size + before[axis] + after[axis] - span(axis)) / stride[axis] + 1;
  }
  Shape output_shape(const Shape& images, int64_t channels) const {
    return {images[0], channels, output_size(0, images[2]), output_size(1, images[3])};
  }
  // The input position under tap `tap` of output position `position`; it may lie in the padding.
  int64_t source(int axis, int64_t position, int64_t tap) const {
    return position * stride[axis] - before[axis] + tap * dilation[axis];
  }
  // Calls `tap(row, column, kernel row, kernel column)` for each tap that lies inside `images` of the window at
  // `position`.
  template <class Tap>
  void for_each_tap(const Shape& images, const Ints& position, Tap tap) const {
    for (int64_t i = 0; i < kernel[0]; ++i) {
      for (int64_t j = 0; j < kernel[1]; ++j) {
        const int64_t h = source(0, position[2], i), w = source(1, position[3], j);
        if (h >= 0 && h < images[2] && w >= 0 && w < images[3]) tap(h, w, i, j);
      }
    }
  }
  void check_fits(std::string_view op, const Tensor& x, const Shape& images) const;
};

// One value per spatial axis, with `fill` as the height of a one-dimensional op.
Window::Pair spatial_pair(std::string_view op, std::string_view what, int64_t dims, const Ints& values, int64_t least,
                          int64_t fill);
// float32 NCHW from a tensor with `dims` spatial axes, with or without a batch axis.
Tensor as_images(std::string_view op, const Tensor& x, int64_t dims);
// Undoes as_images, for a result computed from `x`.
Tensor from_images(const Tensor& images, const Tensor& x, int64_t dims, DType dtype);

}  // namespace gradloom

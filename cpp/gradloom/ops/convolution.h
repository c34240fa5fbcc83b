// Convolution over one or two spatial axes (`dims`), and its transpose.
#pragma once

#include "gradloom/ops/window.h"

namespace gradloom {

// With inputs (images, filter), (output gradient, filter) and (images, output gradient). All three carry the forward
// convolution's Window and "groups", and their own output's "shape".
extern const OpDef kConv, kConvInputGrad, kConvFilterGrad;

// The weight is (outputs, inputs / groups, kernel...). The bias may be undefined.
Tensor conv(int64_t dims, const Tensor& x, const Tensor& weight, const Tensor& bias = {},
            const WindowOptions& options = {}, int64_t groups = 1);
// The weight is (inputs, outputs / groups, kernel...).
Tensor conv_transpose(int64_t dims, const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                      const WindowOptions& options = {}, int64_t groups = 1, const Ints& output_padding = {0});

}  // namespace gradloom

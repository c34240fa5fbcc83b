// Resampling of the axes after the batch and channels.
#pragma once

#include "gradloom/core/tensor.h"

namespace gradloom {

// As PyTorch's: give `size` or `scale_factor`, with one value for every spatial axis or one for each. The modes are
// "nearest", "nearest-exact", "linear" and "bilinear".
Tensor interpolate(const Tensor& x, const Ints& size, const std::vector<double>& scale_factor, const std::string& mode,
                   bool align_corners = false);

}  // namespace gradloom

// Pooling over one or two spatial axes (`dims`).
#pragma once

#include "gradloom/ops/window.h"

namespace gradloom {

// A window's winner is its first largest element or, if it holds NaNs, the last of them. Padding never wins.
extern const OpDef kMaxPool;      // (images): each window's winner.
extern const OpDef kMaxPoolGrad;  // (pooled, images): each pooled value, added at its window's winner.
extern const OpDef kMaxPoolPick;  // (values, images): the value at each window's winner.
// Each window's sum times "scale", and the transpose of that, whose output has the size "size".
extern const OpDef kSumPool, kSumPoolGrad;

Tensor max_pool(int64_t dims, const Tensor& x, const Ints& kernel, const WindowOptions& options,
                bool ceil_mode = false);
Tensor avg_pool(int64_t dims, const Tensor& x, const Ints& kernel, const WindowOptions& options, bool ceil_mode = false,
                bool count_include_pad = true);
Tensor adaptive_avg_pool(int64_t dims, const Tensor& x, const Ints& output_size);

}  // namespace gradloom

// Ops that put tensors side by side.
#pragma once

#include "gradloom/core/tensor.h"

namespace gradloom {

extern const OpDef kAssemble;

// Zeros of `size` along `axis`, with each piece at its start. The pieces are in order and do not overlap.
Tensor assemble(Tensors pieces, int64_t axis, const Ints& starts, int64_t size);
Tensor concat(Tensors pieces, int64_t axis);
Tensor stack(Tensors pieces, int64_t axis);
// `before` and `after` have one width per axis; a negative one crops. The modes are NumPy's "constant", "reflect",
// "edge" and "wrap".
Tensor pad(const Tensor& x, const Ints& before, const Ints& after, const std::string& mode, Scalar value);

}  // namespace gradloom

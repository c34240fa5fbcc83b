// The gradient of a scan, which is another scan in the opposite direction.
#pragma once

#include "gradloom/core/tensor.h"

namespace gradloom {

// As `OpDef::joint_gradient`, but only for the inputs that vary, since the body may have no gradient for the others.
Tensors scan_gradient(const Tensors& outputs, const Tensors& incoming, const TensorTest& varies);

}  // namespace gradloom

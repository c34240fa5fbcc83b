// Reading a tensor without building a graph.
#pragma once

#include "gradloom/core/tensor.h"

namespace gradloom {

// Copies out any tensor's value, computing it if it is not a leaf. No leaf changes, and nor does the random state.
void read_tensor(const Tensor& tensor, void* destination);

}  // namespace gradloom

// Adding up the gradients that reach one tensor from its several uses.
#pragma once

#include "gradloom/core/tensor.h"

namespace gradloom {

// The sum of tensors of one type. A tensor used in many slices or as the weight of many products, as in an unrolled
// recurrence, gets one assembly or one product instead of a chain of full-size additions.
Tensor sum_contributions(const Tensors& contributions);

}  // namespace gradloom

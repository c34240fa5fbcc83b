// The first order of the steps.
#pragma once

#include "gradloom/passes/steps.h"

namespace gradloom {

// Keeps the steps that the `wanted` buffers need, depth first, so that a value is used soon after it is made. A step
// that writes a leaf follows every step that reads it.
void order_steps(Schedule& schedule, const Indices& wanted);

}  // namespace gradloom

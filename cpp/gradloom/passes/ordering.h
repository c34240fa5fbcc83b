// The first order of the steps.
#pragma once

#include <functional>

#include "gradloom/passes/steps.h"

namespace gradloom {

// Keeps the steps that the `results` and the `written` leaves need, depth first, so that a value is used soon after it
// is made. A step that writes a leaf follows every step that reads it, and every one for which `may_fail` holds.
void order_steps(Schedule& schedule, const Indices& results, const Indices& written,
                 const std::function<bool(const KernelStep&)>& may_fail);

}  // namespace gradloom

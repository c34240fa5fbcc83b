// Which job runs each step.
#pragma once

#include "gradloom/backends/cpu/runtime/job.h"

namespace gradloom::cpu {

bool has_kernel(const OpDef& op);
// Not for a region.
JobPtr job_for(const Step& step, const Setting& setting);

}  // namespace gradloom::cpu

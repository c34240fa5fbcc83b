// Runs a map tile by tile, and folds its reductions.
#pragma once

#include "gradloom/backends/cpu/runtime/job.h"

namespace gradloom::cpu {

JobPtr map_job(const MapStep& step, const Setting& setting);

}  // namespace gradloom::cpu

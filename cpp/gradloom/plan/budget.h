// Fits a plan into a limited arena.
#pragma once

#include "gradloom/plan/plan.h"

namespace gradloom {

// A plan of these steps, some of them repeated, whose arena has at most `budget` bytes. If there is none, BudgetError
// gives the smallest budget that has one, or `known_bytes` if that is smaller.
Plan plan_within(Schedule schedule, int64_t budget, int64_t known_bytes);

}  // namespace gradloom

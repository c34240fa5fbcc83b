#pragma once

#include "gradloom/plan/plan.h"

namespace gradloom::reference {

void run_step(const Plan& plan, const Step& step);

}  // namespace gradloom::reference

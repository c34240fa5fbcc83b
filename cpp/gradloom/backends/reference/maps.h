// A map, one element at a time.
#pragma once

#include "gradloom/ops/reference_loop.h"
#include "gradloom/passes/steps.h"

namespace gradloom::reference {

void run_map(const MapStep& step, const ReferenceCall& call);

}  // namespace gradloom::reference

// A plan's steps as a backend that is written in Python sees them.
#pragma once

#include "gradloom/bindings/bindings.h"
#include "gradloom/plan/plan.h"

namespace gradloom::bindings {

// A MapStep or a KernelStep. Without a plan, as when a pass asks a question, every operand is aligned and in the arena.
py::object step_to_python(const Step& step, const Plan* plan);
void bind_steps(py::module_& module);

}  // namespace gradloom::bindings

// Calls back into the user's code.
#include "gradloom/backends/cpu/primitives/primitives.h"
#include "gradloom/backends/cpu/runtime/subnormals.h"
#include "gradloom/ops/markers.h"

namespace gradloom::cpu {

JobPtr host_call_job(const KernelStep& step, const Setting&) {
  auto inputs = std::make_shared<std::vector<const void*>>(step.inputs.size());
  auto outputs = std::make_shared<std::vector<void*>>(step.outputs.size());
  return make_job([inputs, outputs, attrs = step.attrs](const Frame& frame) {
    std::copy_n(frame.operands, inputs->size(), inputs->begin());
    std::copy_n(frame.operands + inputs->size(), outputs->size(), outputs->begin());
    const FlushScope as_usual(false);
    host_function(attrs)(*inputs, *outputs);
  });
}

}  // namespace gradloom::cpu

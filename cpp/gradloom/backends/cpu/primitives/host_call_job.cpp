// Calls back into the user's code.
#include "gradloom/backends/cpu/primitives/primitives.h"
#include "gradloom/ops/markers.h"

namespace gradloom::cpu {

JobPtr host_call_job(const KernelStep& step, const Setting&) {
  auto inputs = std::make_shared<std::vector<const void*>>(step.inputs.size());
  return make_job([inputs, attrs = step.attrs](const Frame& frame) {
    std::copy_n(frame.operands, inputs->size(), inputs->begin());
    host_function(attrs)(*inputs, frame.operands[inputs->size()]);
  });
}

}  // namespace gradloom::cpu

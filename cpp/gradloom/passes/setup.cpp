#include <algorithm>

#include "gradloom/core/leaves.h"
#include "gradloom/passes/passes.h"

namespace gradloom {

void mark_setup(Schedule& schedule) {
  auto& buffers = schedule.buffers;
  for (BufferInfo& buffer : buffers) {
    if (buffer.place != Place::Leaf) buffer.is_invariant = !buffer.is_output;
  }
  for (const Step& step : schedule.steps) {
    const bool varies = step.kernel && (step.kernel->is_random || step.kernel->is_opaque);
    if (varies || !std::ranges::all_of(step.reads(), [&](int buffer) { return buffers[buffer].is_invariant; })) {
      buffers[step.outputs[0].buffer].is_invariant = false;
    }
  }
  for (Step& step : schedule.steps) step.is_setup = buffers[step.outputs[0].buffer].is_invariant;
}

void snapshot_leaves(Schedule& schedule) {
  std::vector<int> copy_of(schedule.buffers.size(), -1);
  std::vector<Step> copies;
  const auto redirect = [&](Operand& operand) {
    const BufferInfo source = schedule.buffers[operand.buffer];
    if (source.place != Place::Leaf || !source.is_invariant || source.leaf.made_by(kConstant) || source.bytes == 0)
      return;
    if (copy_of[operand.buffer] < 0) {
      const Layout flat = Layout::row_major({source.leaf.count()});
      const Operand copy = schedule.new_operand(operand.dtype, flat);
      copies.push_back(copy_step({operand.buffer, operand.dtype, flat}, copy));
      copies.back().is_setup = true;
      copy_of[operand.buffer] = copy.buffer;
    }
    operand.buffer = copy_of[operand.buffer];
  };
  for (Step& step : schedule.steps) {
    if (step.is_setup) continue;
    std::ranges::for_each(step.inputs, redirect);
    if (step.epilogue) std::ranges::for_each(step.epilogue->inputs, redirect);
  }
  for (SlicedRun& run : schedule.sliced_runs) run.first += copies.size();
  schedule.steps.insert(schedule.steps.begin(), copies.begin(), copies.end());
}

}  // namespace gradloom

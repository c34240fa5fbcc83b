#include <algorithm>
#include <numeric>

#include "gradloom/passes/passes.h"

namespace gradloom {
namespace {

// A result of up to this size is always worth keeping: computing it on every run would cost a step.
constexpr int64_t kNegligibleBytes = 256 << 10;

// Marks what depends on invariant leaves alone. Gives for each such buffer the most that it is worth keeping: a result
// of maps, such as a conversion or a mask, is quickly made again, so it may not outgrow the leaves and the costly
// results behind it.
std::vector<int64_t> mark_invariant_buffers(Schedule& schedule) {
  auto& buffers = schedule.buffers;
  std::vector<int64_t> worth(buffers.size());
  for (size_t buffer = 0; buffer < buffers.size(); ++buffer) {
    if (buffers[buffer].place == Place::Leaf)
      worth[buffer] = buffers[buffer].bytes;
    else
      buffers[buffer].is_invariant = !buffers[buffer].is_output && !buffers[buffer].is_milestone;
  }
  for (const Step& step : schedule.steps) {
    const auto* kernel = step.as<KernelStep>();
    const Indices reads = step.reads(), writes = step.writes();
    const auto is_invariant = [&](int buffer) { return buffers[buffer].is_invariant; };
    const bool varies = (kernel && (kernel->op->is_random || kernel->op->is_opaque)) ||
                        !std::ranges::all_of(reads, is_invariant) || !std::ranges::all_of(writes, is_invariant);
    const bool is_costly = kernel ? !reads.empty() : step.as<MapStep>()->reduces();
    for (int output : writes) {
      if (varies) buffers[output].is_invariant = false;
      for (int input : reads) worth[output] = std::min(worth[output] + worth[input], kMaxElements);
      // A lookup is only a copy, and of another part of its table for each length of a sequence.
      if (is_costly) worth[output] = kernel && kernel->op->may_fail ? 0 : buffers[output].bytes;
    }
  }
  return worth;
}

}  // namespace

void hoist_setup(Schedule& schedule) {
  auto& buffers = schedule.buffers;
  const std::vector<int64_t> worth = mark_invariant_buffers(schedule);
  // A wasteful result that the setup also needs is made twice, and the setup's copy gets a buffer of its own.
  std::vector<int> in_setup(buffers.size());
  std::iota(in_setup.begin(), in_setup.end(), 0);
  std::vector<bool> is_read_by_setup(buffers.size()), is_read_by_run(buffers.size());
  // Last step first, as one that stays in the run would need its own inputs kept instead.
  for (auto step = schedule.steps.rbegin(); step != schedule.steps.rend(); ++step) {
    const Indices writes = step->writes();
    const int output = writes[0];
    // A step with several outputs stays in the setup, where the readers of its other outputs may be.
    if (writes.size() == 1 && buffers[output].is_invariant && is_read_by_run[output] &&
        buffers[output].bytes > std::max(worth[output], kNegligibleBytes)) {
      if (is_read_by_setup[output]) {
        in_setup[output] = static_cast<int>(buffers.size());
        buffers.push_back(buffers[output]);
      }
      buffers[output].is_invariant = false;
    }
    const bool runs = !buffers[output].is_invariant, sets_up = buffers[in_setup[output]].is_invariant;
    for (int buffer : step->reads()) {
      if (runs) is_read_by_run[buffer] = true;
      if (sets_up) is_read_by_setup[buffer] = true;
    }
    if (sets_up) schedule.setup.push_back(*step);
  }
  std::ranges::reverse(schedule.setup);
  for (Step& step : schedule.setup) {
    for (auto* operands : {&step.computation()->inputs, &step.computation()->outputs}) {
      for (Operand& operand : *operands) operand.buffer = in_setup[operand.buffer];
    }
  }
  std::erase_if(schedule.steps, [&](const Step& step) { return buffers[step.writes()[0]].is_invariant; });
}

}  // namespace gradloom

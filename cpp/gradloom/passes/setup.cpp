#include <algorithm>

#include "gradloom/passes/passes.h"

namespace gradloom {
namespace {

// A result of up to this size is always worth keeping: computing it on every run would cost a step.
constexpr int64_t kNegligibleBytes = 256 << 10;

// Marks what depends on invariant leaves alone. Gives for each such buffer the most that it is worth keeping: a result
// of maps, such as a conversion or a mask, is quickly made again, so it may not outgrow the leaves behind it.
std::vector<int64_t> mark_invariant_buffers(Schedule& schedule) {
  auto& buffers = schedule.buffers;
  std::vector<int64_t> worth(buffers.size());
  for (size_t buffer = 0; buffer < buffers.size(); ++buffer) {
    if (buffers[buffer].place == Place::Leaf)
      worth[buffer] = buffers[buffer].bytes;
    else
      buffers[buffer].is_invariant = !buffers[buffer].is_output;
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
      if (is_costly) worth[output] = kMaxElements;
      for (int input : reads) worth[output] = std::min(worth[output] + worth[input], kMaxElements);
    }
  }
  return worth;
}

}  // namespace

void hoist_setup(Schedule& schedule) {
  auto& buffers = schedule.buffers;
  const std::vector<int64_t> worth = mark_invariant_buffers(schedule);
  const auto is_hoisted = [&](const Step& step) { return buffers[step.writes()[0]].is_invariant; };
  // Last step first, as one that stays in the run would need its own inputs kept instead.
  std::vector<bool> is_read_by_setup(buffers.size());
  for (auto step = schedule.steps.rbegin(); step != schedule.steps.rend(); ++step) {
    const Indices writes = step->writes();
    const auto is_wasteful = [&](int output) {
      return buffers[output].bytes > std::max(worth[output], kNegligibleBytes);
    };
    if (std::ranges::any_of(writes, is_wasteful) &&
        std::ranges::none_of(writes, [&](int output) { return is_read_by_setup[output]; })) {
      for (int output : writes) buffers[output].is_invariant = false;
    }
    if (!is_hoisted(*step)) continue;
    for (int buffer : step->reads()) is_read_by_setup[buffer] = true;
  }
  std::erase_if(schedule.steps, [&](const Step& step) {
    if (is_hoisted(step)) schedule.setup.push_back(step);
    return is_hoisted(step);
  });
}

}  // namespace gradloom

#include "gradloom/passes/ordering.h"

namespace gradloom {
namespace {

using Lists = std::vector<Indices>;

// The steps reached from the writers of `wanted`. Nodes from `step_count` on stand for whole buffers, which keeps the
// edges linear in number when a buffer has many writers and many readers.
Indices depth_first(const Lists& needs, const Indices& wanted, int step_count) {
  Indices order;
  std::vector<bool> seen(needs.size());
  std::vector<std::pair<int, size_t>> path;
  const auto enter = [&](int node) {
    if (!seen[node]) path.emplace_back(node, 0);
    seen[node] = true;
  };
  for (int buffer : wanted) {
    enter(step_count + buffer);
    while (!path.empty()) {
      auto& [node, next] = path.back();
      if (next < needs[node].size()) {
        enter(needs[node][next++]);
        continue;
      }
      if (node < step_count) order.push_back(node);
      path.pop_back();
    }
  }
  return order;
}

}  // namespace

void order_steps(Schedule& schedule, const Indices& results, const Indices& written,
                 const std::function<bool(const KernelStep&)>& may_fail) {
  const int step_count = static_cast<int>(schedule.steps.size());
  const auto is_leaf = [&](int buffer) { return schedule.buffers[buffer].is_read_before_written(); };
  Lists needs(step_count + schedule.buffers.size());
  for (int step = 0; step < step_count; ++step) {
    for (int buffer : schedule.steps[step].writes()) needs[step_count + buffer].push_back(step);
    for (int buffer : schedule.steps[step].reads()) {
      if (!is_leaf(buffer)) needs[step].push_back(step_count + buffer);
    }
  }
  // Only live steps hold up a write.
  Indices wanted = results, checks;
  wanted.insert(wanted.end(), written);
  for (int reader : depth_first(needs, wanted, step_count)) {
    if (const auto* kernel = schedule.steps[reader].as<KernelStep>(); kernel && may_fail(*kernel))
      checks.push_back(kernel->outputs[0].buffer);
    for (int buffer : schedule.steps[reader].reads()) {
      if (is_leaf(buffer) && !needs[step_count + buffer].empty())
        needs[needs[step_count + buffer][0]].push_back(reader);
    }
  }
  wanted.insert(wanted.begin() + results.size(), checks);
  Steps ordered;
  ordered.reserve(step_count);
  for (int step : depth_first(needs, wanted, step_count)) ordered.push_back(std::move(schedule.steps[step]));
  schedule.steps = std::move(ordered);
}

}  // namespace gradloom

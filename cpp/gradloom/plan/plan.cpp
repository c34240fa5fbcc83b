#include "gradloom/plan/plan.h"

#include <algorithm>

#include "gradloom/passes/passes.h"

namespace gradloom {
namespace {

bool has_images(const Graph& graph) {
  return std::ranges::any_of(topological_order(graph.roots()), [](const Tensor& node) {
    return node.op().output_arrangement == Arrangement::ChannelsLast;
  });
}

Schedule schedule_of(const Graph& source, const Target& target) {
  Graph graph = with_explicit_writes(source);

  if (target.optimizes) {
    verify(graph = simplify(graph), "simplify");
    if (has_images(graph)) {
      verify(graph = shrink_pool_gradients(graph), "shrink pool gradients");
      verify(graph = fold_scales(graph), "fold scales");
    }
  } else {
    verify(graph, "explicit writes");
  }
  Schedule schedule = lower(graph);
  verify(schedule, "lower");
  const auto run = [&](std::string_view name, auto pass, const auto&... arguments) {
    pass(schedule, arguments...);
    verify(schedule, name);
  };
  if (target.optimizes) {
    mark_setup(schedule);
    run("fuse maps", fuse_maps);
    run("slice batches", slice_batches, target);
    run("fuse epilogues", fuse_epilogues, target);
    run("pack weights", pack_weights, target);
  }
  if (graph.frozen) run("snapshot leaves", snapshot_leaves);
  return schedule;
}

}  // namespace

Plan make_plan(const Graph& graph, const Target& target) {
  Schedule schedule = schedule_of(graph, target);
  Plan plan;
  plan.buffers = std::move(schedule.buffers);
  plan.outputs = std::move(schedule.outputs);
  auto run = schedule.sliced_runs.begin();
  for (size_t position = 0; position < schedule.steps.size(); ++position) {
    if (run != schedule.sliced_runs.end() && run->first == position)
      plan.sliced_runs.emplace_back(*run++).first = plan.steps.size();
    Step& step = schedule.steps[position];
    (step.is_setup ? plan.setup : plan.steps).push_back(std::move(step));
  }
  plan_memory(plan, target.arena_slack);
  return plan;
}

}  // namespace gradloom

#include "gradloom/plan/plan.h"

#include <algorithm>

#include "gradloom/ops/quantized.h"
#include "gradloom/passes/passes.h"
#include "gradloom/plan/budget.h"
#include "gradloom/plan/loops.h"

namespace gradloom {
namespace {

// Under a budget, larger weights are packed by each product, piece by piece, and not into the arena.
constexpr int64_t kSmallPackBytes = 4 << 20;

Graph optimized(Graph graph, const Target& target) {
  verify(graph = simplify(graph), "simplify");
  const Tensors nodes = topological_order(graph.roots());
  const auto has = [&](const auto& test) { return std::ranges::any_of(nodes, test, &Tensor::op); };
  if (has([](const OpDef& op) { return &op == &kQuantizedMatmul; }))
    verify(graph = decompose(join_quantized_products(graph), target), "join quantized products");
  if (has([](const OpDef& op) { return op.output_arrangement == Arrangement::ChannelsLast; })) {
    verify(graph = shrink_pool_gradients(graph), "shrink pool gradients");
    verify(graph = fold_scales(graph), "fold scales");
  }
  return graph;
}

template <class Pass, class... Arguments>
void run(std::string_view name, Pass pass, Schedule& schedule, const Arguments&... arguments) {
  pass(schedule, arguments...);
  verify(schedule, name);
}

Graph prepared(const Graph& source, const Target& target) {
  Graph graph = decompose(with_explicit_writes(source), target);
  if (target.optimizes) return optimized(std::move(graph), target);
  verify(graph, "decompose");
  return graph;
}

Schedule fused(const Graph& graph, const Target& target) {
  Schedule schedule = lower(target.optimizes ? chunk_logits(graph) : graph, target);
  verify(schedule, "lower");
  if (!target.optimizes) return schedule;
  hoist_setup(schedule);
  run("fuse maps", fuse_maps, schedule);
  run("slice batches", slice_batches, schedule, target);
  run("fuse epilogues", fuse_epilogues, schedule, target);
  return schedule;
}

Schedule finished(Schedule schedule, const Graph& graph, const Target& target, int64_t most_pack_bytes) {
  if (target.optimizes) run("pack weights", pack_weights, schedule, target, most_pack_bytes);
  snapshot_leaves(schedule, graph.frozen);
  if (graph.frozen) verify(schedule, "snapshot leaves");
  return schedule;
}

Plan planned(const Graph& graph, const Target& target) {
  Schedule schedule = fused(graph, target);
  Plan plan{finished(graph.memory_budget ? schedule : std::exchange(schedule, {}), graph, target, INT64_MAX)};
  plan_memory(plan, target.arena_slack);
  if (plan.arena_bytes <= graph.memory_budget.value_or(INT64_MAX)) return plan;
  return plan_within(finished(std::move(schedule), graph, target, kSmallPackBytes), *graph.memory_budget,
                     plan.arena_bytes);
}

// A program may keep dozens of plans, and the passes leave their lists half empty.
void trim(Steps& steps) {
  steps.shrink_to_fit();
  for (Step& step : steps) {
    if (auto* region = step.as<Region>()) trim(region->steps);
    if (auto* map = step.as<MapStep>()) {
      map->inputs.shrink_to_fit();
      map->outputs.shrink_to_fit();
      map->code.shrink_to_fit();
    }
  }
}

}  // namespace

Plan make_plan(const Graph& graph, const Target& target) {
  Plan plan = planned(with_planned_loops(prepared(graph, target), target), target);
  trim(plan.steps);
  plan.buffers.shrink_to_fit();
  return plan;
}

}  // namespace gradloom

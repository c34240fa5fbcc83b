#include "gradloom/plan/plan.h"

#include <algorithm>

#include "gradloom/ops/quantized.h"
#include "gradloom/passes/passes.h"

namespace gradloom {
namespace {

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

Schedule schedule_of(const Graph& source, const Target& target) {
  Graph graph = decompose(with_explicit_writes(source), target);
  if (target.optimizes)
    graph = optimized(std::move(graph), target);
  else
    verify(graph, "decompose");
  Schedule schedule = lower(graph, target);
  verify(schedule, "lower");
  const auto run = [&](std::string_view name, auto pass, const auto&... arguments) {
    pass(schedule, arguments...);
    verify(schedule, name);
  };
  if (target.optimizes) {
    hoist_setup(schedule);
    run("fuse maps", fuse_maps);
    run("slice batches", slice_batches, target);
    run("fuse epilogues", fuse_epilogues, target);
    run("pack weights", pack_weights, target);
  }
  snapshot_leaves(schedule, graph.frozen);
  if (graph.frozen) verify(schedule, "snapshot leaves");
  return schedule;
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
  Plan plan{schedule_of(graph, target)};
  plan_memory(plan, target.arena_slack);
  trim(plan.steps);
  plan.buffers.shrink_to_fit();
  return plan;
}

}  // namespace gradloom

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "gradloom/core/leaves.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/markers.h"
#include "gradloom/ops/sources.h"
#include "gradloom/passes/passes.h"

namespace gradloom {
namespace {

// A loss checks the indices that its own gradients use, but not those in a result of grad().
void check_other_gradients(Graph& graph, Tensors nodes) {
  std::erase_if(nodes, [](const Tensor& node) { return !node.made_by(kGradientResult); });
  for (const Tensor& node : topological_order(nodes)) {
    if (only_rechecks(node.attrs())) graph.checked.push_back(node);
  }
}

void add_side_effects(Graph& graph) {
  Tensors nodes = topological_order(graph.roots());
  if (!graph.checked.empty()) check_other_gradients(graph, nodes);
  // A loaded graph has a random state of its own.
  std::unordered_set<const Storage*> advanced;
  for (const Tensor& node : nodes) {
    if (node.op().is_random && advanced.insert(&node.input(0).storage()).second)
      graph.writes.push_back({node.input(0), node.input(0) + iota(graph.context, 2)});
  }
  if (graph.frozen) return;
  // A layer that is used twice updates its statistics twice, in the order of the calls.
  std::erase_if(nodes, [](const Tensor& node) { return !node.op().updates_state; });
  std::ranges::sort(nodes, {}, [](const Tensor& node) { return node.node()->id; });
  std::unordered_map<const Node*, size_t> write_of;
  for (const Tensor& node : nodes) {
    const Tensor& state = node.input(1);
    const auto [entry, is_first] = write_of.try_emplace(state.node(), graph.writes.size());
    if (is_first) graph.writes.push_back({state, state});
    Tensor& value = graph.writes[entry->second].value;
    value = astype(value * node.attrs().real("keep") + node.input(2), state.dtype());
  }
}

}  // namespace

Graph with_explicit_writes(const Graph& source) {
  Graph graph = source;
  graph.gradients.clear();
  for (const auto& [param, value] : source.gradients) {
    const Tensor accumulator = accumulator_of(param);
    graph.writes.push_back({accumulator, graph.accumulates ? value + accumulator : value});
  }
  if (graph.has_side_effects) add_side_effects(graph);
  std::unordered_set<const Storage*> targets;
  for (const Write& write : graph.writes) {
    if (!targets.insert(&write.target.storage()).second) fail("the graph writes ", write.target, " twice in one run");
  }
  return graph;
}

}  // namespace gradloom

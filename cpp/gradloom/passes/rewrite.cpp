#include "gradloom/passes/rewrite.h"

#include <algorithm>
#include <unordered_set>

#include "gradloom/core/leaves.h"
#include "gradloom/core/node_map.h"

namespace gradloom {

Graph rewritten(const Graph& graph, const Rewrite& rewrite, const TensorTest& is_end) {
  NodeMap<Tensor> replacements;
  for (const Tensor& original : topological_order(graph.roots(), is_end)) {
    if (is_end && is_end(original)) {
      replacements[original.node()] = rewrite(original, original);
      continue;
    }
    Tensors inputs;
    inputs.reserve(original.inputs().size());
    for (const Tensor& input : original.inputs()) inputs.push_back(replacements.at(input.node()));
    Tensor rebuilt = original;
    if (!std::ranges::equal(inputs, original.inputs(), {}, &Tensor::node, &Tensor::node)) {
      rebuilt = apply_op(original.op(), std::move(inputs), original.attrs());
      rebuilt.node()->name = original.name();  // For profiles; the context's name still finds the original.
    }
    replacements[original.node()] = rewrite(original, rebuilt);
  }
  Graph result = graph;
  for (Tensor& output : result.outputs) output = replacements.at(output.node());
  for (Tensor& tensor : result.checked) tensor = replacements.at(tensor.node());
  for (Tensor& tensor : result.milestones) tensor = replacements.at(tensor.node());
  for (Write& write : result.writes) write.value = replacements.at(write.value.node());
  return result;
}

TensorTest invariant_leaves(const Graph& graph) {
  std::unordered_set<const Storage*> written;
  for (const Write& write : graph.writes) written.insert(&write.target.storage());
  return [written = std::move(written)](const Tensor& leaf) {
    return !leaf.made_by(kInput) && !written.contains(&leaf.storage());
  };
}

}  // namespace gradloom

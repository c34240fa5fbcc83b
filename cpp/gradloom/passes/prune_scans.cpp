#include <map>
#include <set>

#include "gradloom/core/node_map.h"
#include "gradloom/ops/scan.h"
#include "gradloom/passes/passes.h"
#include "gradloom/passes/rewrite.h"

namespace gradloom {
namespace {

// What is left of a scan, and which of its inputs and outputs that has.
struct PrunedScan {
  ScanBody body;
  std::vector<size_t> inputs;
  std::set<size_t> outputs;
};

PrunedScan pruned_to(std::set<size_t> outputs, const Tensor& node) {
  const ScanBody& body = body_of(node);
  for (;;) {
    Tensors results;
    for (size_t index : outputs) results.push_back(body.results[index]);
    results = prune_scans(Graph(node.context(), results)).outputs;
    NodeSet read;
    for (const Tensor& tensor : topological_order(results)) read.insert(tensor.node());
    PrunedScan pruned{{{{}, results}, 0, 0, body.length, body.reverse}, {}, outputs};
    for (size_t i = 0; i < body.arguments.size(); ++i) {
      const bool is_carry = i < body.carries;
      if (!read.contains(body.arguments[i].node()) && !(is_carry && outputs.contains(i))) continue;
      if (is_carry) outputs.insert(i);
      pruned.inputs.push_back(i);
      pruned.body.arguments.push_back(body.arguments[i]);
      if (i < body.carries + body.sliced) ++(is_carry ? pruned.body.carries : pruned.body.sliced);
    }
    if (outputs == pruned.outputs) return pruned;
  }
}

const Tensor& maker_of(const Tensor& tensor) { return tensor.made_by(kOutput) ? tensor.input(0) : tensor; }

// Last scan first, as one that loses an input may leave an earlier one's output unread.
std::map<const Node*, PrunedScan> scans_in_use(const Tensors& roots) {
  std::map<const Node*, std::set<size_t>> read_outputs;
  NodeSet needed;
  const auto need = [&](const Tensor& tensor) {
    const auto [node, index] = output_key(tensor);
    needed.insert(node);
    if (maker_of(tensor).made_by(kScan)) read_outputs[node].insert(index);
  };
  std::ranges::for_each(roots, need);
  std::map<const Node*, PrunedScan> scans;
  const Tensors order = topological_order(roots);
  for (auto node = order.rbegin(); node != order.rend(); ++node) {
    if (!needed.contains(node->node())) continue;
    if (node->made_by(kScan)) {
      const PrunedScan& pruned = scans[node->node()] = pruned_to(read_outputs.at(node->node()), *node);
      for (size_t index : pruned.inputs) need(node->input(index));
    } else if (node->op().kind == OpKind::Identity) {
      need(node->input(0));
    } else {
      std::ranges::for_each(node->inputs(), need);
    }
  }
  return scans;
}

}  // namespace

Graph prune_scans(const Graph& graph) {
  const std::map<const Node*, PrunedScan> scans = scans_in_use(graph.roots());
  std::map<OutputKey, Tensor> outputs;
  return rewritten(graph, [&](const Tensor& original, const Tensor& rebuilt) {
    if (original.op().kind == OpKind::Identity) return rebuilt.input(0);
    if (const auto found = scans.find(original.node()); found != scans.end()) {
      const auto& [body, kept_inputs, kept_outputs] = found->second;
      Tensors inputs;
      for (size_t index : kept_inputs) inputs.push_back(rebuilt.input(index));
      const Tensors results = apply_scan(body, inputs, Residuals::None);
      auto result = results.begin();
      for (size_t index : kept_outputs) outputs[{original.node(), index}] = *result++;
    }
    // What nothing needs is left as it is, and drops out of the graph.
    const auto output = outputs.find(output_key(original));
    return output == outputs.end() ? rebuilt : output->second;
  });
}

}  // namespace gradloom

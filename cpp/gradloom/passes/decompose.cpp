#include <algorithm>
#include <unordered_map>

#include "gradloom/passes/passes.h"
#include "gradloom/passes/rewrite.h"

namespace gradloom {

Graph decompose(Graph graph, const Target& target) {
  const auto needs_it = [&](const Tensor& node) { return node.op().decompose && !target.has_kernel(node.op()); };
  // A decomposition may itself use an op that the backend lacks.
  while (target.has_kernel && std::ranges::any_of(topological_order(graph.roots()), needs_it)) {
    std::unordered_map<const Node*, Tensors> outputs;
    graph = rewritten(graph, [&](const Tensor& original, const Tensor& rebuilt) {
      const bool is_later_output = original.made_by(kOutput) && needs_it(original.input(0));
      if (!is_later_output && !needs_it(original)) return rebuilt;
      if (!is_later_output) outputs[original.node()] = rebuilt.op().decompose(rebuilt.inputs(), rebuilt.attrs());
      const Tensor& result = is_later_output ? outputs.at(original.input(0).node()).at(original.attrs().one("index"))
                                             : outputs.at(original.node())[0];
      if (result.node()->id > original.node()->id) result.node()->name = original.name();
      return result;
    });
  }
  return graph;
}

}  // namespace gradloom

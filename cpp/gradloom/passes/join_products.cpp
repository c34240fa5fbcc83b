#include <algorithm>
#include <unordered_map>

#include "gradloom/ops/quantized.h"
#include "gradloom/passes/passes.h"
#include "gradloom/passes/rewrite.h"

namespace gradloom {

Graph join_quantized_products(const Graph& graph) {
  const auto can_join = [](const Tensor& node) {
    return node.made_by(kQuantizedMatmul) && !node.attrs().flag("transposed") && node.inputs().size() == 2 &&
           node.input(1).op().kind == OpKind::Leaf;
  };
  struct Family {
    Tensors members, joined;
  };
  std::unordered_map<const Node*, Family> families;
  bool has_siblings = false;
  for (const Tensor& node : topological_order(graph.roots())) {
    if (!can_join(node)) continue;
    Tensors& members = families[node.input(0).node()].members;
    has_siblings |= !members.empty();
    members.push_back(node);
  }
  if (!has_siblings) return graph;
  return rewritten(graph, [&](const Tensor& original, const Tensor& rebuilt) {
    if (!can_join(original)) return rebuilt;
    auto& [members, joined] = families.at(original.input(0).node());
    if (joined.empty()) {
      Tensors inputs{rebuilt.input(0)};
      Ints formats;
      for (const Tensor& member : members) {
        inputs.push_back(member.input(1));
        formats.push_back(member.attrs().list("formats")[0]);
      }
      joined = outputs_of(apply_op(kQuantizedMatmul, inputs, original.attrs().with("formats", formats)));
    }
    return joined[std::ranges::find(members, original.node(), &Tensor::node) - members.begin()];
  });
}

}  // namespace gradloom

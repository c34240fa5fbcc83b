#include "gradloom/autodiff/propagation.h"

#include <algorithm>

#include "gradloom/autodiff/contributions.h"
#include "gradloom/autodiff/scan_gradient.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/markers.h"
#include "gradloom/ops/reductions.h"
#include "gradloom/ops/scan.h"

namespace gradloom {
namespace {

Tensors joint_gradient(const Tensor& node, const Tensor& at_first, const std::vector<Tensors>& at_outputs,
                       const TensorTest& varies) {
  const Tensors outputs = outputs_of(node);
  Tensors incoming(outputs.size());
  incoming[0] = at_first;
  for (size_t i = 1; i < at_outputs.size(); ++i) {
    if (!at_outputs[i].empty()) incoming[i] = sum_contributions(at_outputs[i]);
  }
  if (node.made_by(kScan)) return scan_gradient(outputs, incoming, varies);
  if (!node.op().joint_gradient) fail("grad: the op ", op_name(node), " has no gradient");
  return node.op().joint_gradient(outputs, incoming);
}

}  // namespace

void mark_varying(const Tensors& order, NodeSet& varying) {
  const auto varies = [&](const Tensor& tensor) { return varying.contains(tensor.node()); };
  for (const Tensor& tensor : order) {
    const Tensor& node = tensor.made_by(kOutput) ? tensor.input(0) : tensor;
    if (is_float(tensor.dtype()) && !node.op().stops_gradient && std::ranges::any_of(node.inputs(), varies))
      varying.insert(tensor.node());
  }
}

Tensors pull_back(const Tensors& order, const Tensors& results, const Tensors& given, const Tensors& wanted) {
  std::unordered_map<const Node*, Tensor> found;
  NodeSet varying;
  for (const Tensor& tensor : wanted) {
    if (tensor && varying.insert(tensor.node())) found[tensor.node()];
  }
  mark_varying(order, varying);
  const auto varies = [&](const Tensor& tensor) { return varying.contains(tensor.node()); };
  NodeMap<Tensors> pending;
  // For a node with several outputs, what has arrived at each. Those after the first are reached before the node is.
  std::unordered_map<const Node*, std::vector<Tensors>> at_outputs;
  for (size_t i = 0; i < results.size(); ++i) {
    if (given[i] && varies(results[i])) pending[results[i].node()].push_back(given[i]);
  }
  for (auto tensor = order.rbegin(); tensor != order.rend(); ++tensor) {
    const OpDef& op = tensor->op();
    const auto contributions = pending.extract(tensor->node());
    if (!contributions && !at_outputs.contains(tensor->node())) continue;
    const Tensor incoming = contributions ? sum_contributions(contributions.mapped()) : Tensor();
    if (const auto entry = found.find(tensor->node()); entry != found.end()) entry->second = incoming;
    if (op.kind == OpKind::Output) {
      auto& arrived = at_outputs[tensor->input(0).node()];
      arrived.resize(std::max<size_t>(arrived.size(), tensor->attrs().one("index") + 1));
      arrived[tensor->attrs().one("index")].push_back(incoming);
      continue;
    }
    if (op.stops_gradient || std::ranges::none_of(tensor->inputs(), varies)) continue;
    const Tensors gradients = op.gradient ? op.gradient(*tensor, incoming)
                                          : joint_gradient(*tensor, incoming, at_outputs[tensor->node()], varies);
    for (size_t i = 0; i < gradients.size(); ++i) {
      const Tensor& input = tensor->input(i);
      if (gradients[i] && varies(input))
        pending[input.node()].push_back(astype(sum_to(gradients[i], input.shape()), input.dtype()));
    }
  }
  Tensors gradients;
  for (const Tensor& tensor : wanted) gradients.push_back(tensor ? found.at(tensor.node()) : Tensor());
  return gradients;
}

Tensors pull_back(const Tensors& results, const Tensors& incoming, const Tensors& wanted) {
  uint64_t oldest = UINT64_MAX;
  for (const Tensor& tensor : wanted) {
    if (tensor) oldest = std::min(oldest, tensor.node()->id);
  }
  const auto is_older = [oldest](const Tensor& tensor) { return tensor.node()->id < oldest; };
  return pull_back(topological_order(results, is_older), results, incoming, wanted);
}

}  // namespace gradloom

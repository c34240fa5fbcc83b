#include "gradloom/autodiff/gradients.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "gradloom/autodiff/contributions.h"
#include "gradloom/core/leaves.h"
#include "gradloom/core/node_map.h"
#include "gradloom/ops/checks.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/markers.h"
#include "gradloom/ops/reductions.h"
#include "gradloom/ops/sources.h"

namespace gradloom {
namespace {

void check_scalar(std::string_view op, const Tensor& loss) {
  if (!is_float(loss.dtype()))
    fail<TypeError>(op, ": needs a float, and ", loss, " is the result of ", op_name(loss), ", which has no gradient");
  if (loss.count() != 1) fail(op, ": needs a tensor of one element, not ", loss, "; reduce it with sum or mean");
}

Tensors joint_gradient(const Tensor& node, const Tensor& at_first, const std::vector<Tensors>& at_outputs) {
  const Tensors outputs = outputs_of(node);
  Tensors incoming(outputs.size());
  incoming[0] = at_first;
  for (size_t i = 1; i < at_outputs.size(); ++i) {
    if (!at_outputs[i].empty()) incoming[i] = sum_contributions(at_outputs[i]);
  }
  return node.op().joint_gradient(outputs, incoming);
}

// The gradients of those `wanted` tensors that the scalar at the end of `order` depends on.
std::unordered_map<const Node*, Tensor> propagate(const Tensors& order, const NodeSet& wanted) {
  NodeSet varying = wanted;
  const auto varies = [&](const Tensor& tensor) { return varying.contains(tensor.node()); };
  for (const Tensor& tensor : order) {
    const Tensor& node = tensor.made_by(kOutput) ? tensor.input(0) : tensor;
    if (is_float(tensor.dtype()) && !node.op().stops_gradient && std::ranges::any_of(node.inputs(), varies))
      varying.insert(tensor.node());
  }
  std::unordered_map<const Node*, Tensor> found;
  NodeMap<Tensors> pending;
  // For a node with several outputs, what has arrived at each. Those after the first are reached before the node is.
  std::unordered_map<const Node*, std::vector<Tensors>> at_outputs;
  pending[order.back().node()] = {full_like(order.back(), 1)};
  for (auto tensor = order.rbegin(); tensor != order.rend(); ++tensor) {
    const OpDef& op = tensor->op();
    const auto contributions = pending.extract(tensor->node());
    if (!contributions && !at_outputs.contains(tensor->node())) continue;
    const Tensor incoming = contributions ? sum_contributions(contributions.mapped()) : Tensor();
    if (incoming && wanted.contains(tensor->node())) found[tensor->node()] = incoming;
    if (op.kind == OpKind::Output) {
      auto& arrived = at_outputs[tensor->input(0).node()];
      arrived.resize(std::max<size_t>(arrived.size(), tensor->attrs().one("index") + 1));
      arrived[tensor->attrs().one("index")].push_back(incoming);
      continue;
    }
    if (op.stops_gradient || std::ranges::none_of(tensor->inputs(), varies)) continue;
    if (!op.gradient && !op.joint_gradient) fail("grad: the op ", op_name(*tensor), " has no gradient");
    const Tensors gradients =
        op.gradient ? op.gradient(*tensor, incoming) : joint_gradient(*tensor, incoming, at_outputs[tensor->node()]);
    for (size_t i = 0; i < gradients.size(); ++i) {
      const Tensor& input = tensor->input(i);
      if (gradients[i] && varies(input))
        pending[input.node()].push_back(astype(sum_to(gradients[i], input.shape()), input.dtype()));
    }
  }
  return found;
}

// The first op on the way from `source` to the end of `order` that turns floats into integers, if all ways have one.
Tensor find_discrete_op(const Tensors& order, const Tensor& source) {
  NodeSet smooth;
  smooth.insert(source.node());
  Tensor discrete;
  for (const Tensor& tensor : order) {
    if (std::ranges::none_of(tensor.inputs(), [&](const Tensor& input) { return smooth.contains(input.node()); }))
      continue;
    if (is_float(tensor.dtype()))
      smooth.insert(tensor.node());
    else if (!discrete)
      discrete = tensor;
  }
  return smooth.contains(order.back().node()) ? Tensor() : discrete;
}

}  // namespace

Tensors grad(const Tensor& scalar, const Tensors& tensors) {
  check_scalar("grad", scalar);
  NodeSet wanted;
  for (const Tensor& tensor : tensors) {
    check_same_context("grad", scalar, tensor);
    if (!is_float(tensor.dtype())) fail<TypeError>("grad: only floats have gradients, not ", tensor);
    wanted.insert(tensor.node());
  }
  const Tensors order = topological_order({scalar});
  auto found = propagate(order, wanted);
  const bool is_higher = std::ranges::any_of(order, [](const Tensor& node) { return node.made_by(kGradientResult); });
  Tensors gradients;
  for (const Tensor& tensor : tensors) {
    const Tensor& gradient = found[tensor.node()];
    if (const Tensor discrete = gradient || is_higher ? Tensor() : find_discrete_op(order, tensor)) {
      fail("grad: the result depends on ", tensor, " only through ", op_name(discrete), ", which gives ",
           discrete.dtype(), " and has no gradient");
    }
    gradients.push_back(apply_op(kGradientResult, {gradient ? gradient : full_like(tensor, 0)}));
  }
  return gradients;
}

Graph backward(const Graph& forward, const Tensor& loss, bool accumulate, std::optional<int64_t> memory_budget) {
  if (loss.context() != forward.context)
    fail<ContextMismatchError>("backward: ", loss, " belongs to a different context");
  if (forward.frozen) fail("backward: a frozen graph has no parameters");
  if (!forward.params.empty()) fail("backward: the graph is already a backward graph");
  if (memory_budget.value_or(0) < 0) fail("backward: memory_budget is a number of bytes, not ", *memory_budget);
  check_scalar("backward", loss);
  const Tensors order = topological_order({loss});
  NodeSet trainable;
  Tensor example;
  for (const Tensor& tensor : order) {
    if (!tensor.node()->trainable) continue;
    trainable.insert(tensor.node());
    example = tensor;
  }
  auto found = propagate(order, trainable);
  Graph graph = forward;
  graph.accumulates = accumulate;
  graph.memory_budget = memory_budget;
  // Last layer first: each gradient is then used soon after its inputs are computed.
  for (auto tensor = order.rbegin(); tensor != order.rend(); ++tensor) {
    if (!found.contains(tensor->node())) continue;
    graph.gradients.push_back({*tensor, as_float32(found[tensor->node()])});
    graph.params.push_back(*tensor);
  }
  if (graph.params.empty()) {
    const Tensor discrete = example ? find_discrete_op(order, example) : Tensor();
    fail("backward: no gradient reaches a trainable parameter from ", loss,
         discrete ? ", as " + op_name(discrete) + " has none" : "");
  }
  // A loss that is not an output is still computed, so that its labels are checked.
  graph.checked.push_back(loss);
  return graph;
}

}  // namespace gradloom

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

// Marks what grad() returned. Gradient rules compare and sort, so a second derivative that finds only such ops in its
// way is zero, and not the caller's mistake.
const OpDef kGradientResult{
    .name = "gradient", .kind = OpKind::Identity, .infer = same_type, .gradient = [](const Tensor&, const Tensor& g) {
      return Tensors{g};
    }};

void check_scalar(std::string_view op, const Tensor& loss) {
  if (!is_float(loss.dtype()))
    fail<TypeError>(op, ": needs a float, and ", loss, " is the result of ", op_name(loss), ", which has no gradient");
  if (loss.count() != 1) fail(op, ": needs a tensor of one element, not ", loss, "; reduce it with sum or mean");
}

// The gradients of those `wanted` tensors that the scalar at the end of `order` depends on.
std::unordered_map<const Node*, Tensor> propagate(const Tensors& order, const NodeSet& wanted) {
  NodeSet varying = wanted;
  const auto varies = [&](const Tensor& tensor) { return varying.contains(tensor.node()); };
  for (const Tensor& tensor : order) {
    if (is_float(tensor.dtype()) && !tensor.op().stops_gradient && std::ranges::any_of(tensor.inputs(), varies))
      varying.insert(tensor.node());
  }
  std::unordered_map<const Node*, Tensor> found;
  NodeMap<Tensors> pending;
  pending[order.back().node()] = {full_like(order.back(), 1)};
  for (auto tensor = order.rbegin(); tensor != order.rend(); ++tensor) {
    const auto contributions = pending.extract(tensor->node());
    if (!contributions) continue;
    const Tensor incoming = sum_contributions(contributions.mapped());
    if (wanted.contains(tensor->node())) found[tensor->node()] = incoming;
    if (tensor->op().stops_gradient || std::ranges::none_of(tensor->inputs(), varies)) continue;
    if (!tensor->op().gradient) fail("grad: the op ", op_name(*tensor), " has no gradient");
    const Tensors gradients = tensor->op().gradient(*tensor, incoming);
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

Graph backward(const Graph& forward, const Tensor& loss, bool accumulate) {
  if (loss.context() != forward.context)
    fail<ContextMismatchError>("backward: ", loss, " belongs to a different context");
  if (forward.frozen) fail("backward: a frozen graph has no parameters");
  if (!forward.params.empty()) fail("backward: the graph is already a backward graph");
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

#include "gradloom/autodiff/gradients.h"

#include <algorithm>

#include "gradloom/autodiff/propagation.h"
#include "gradloom/core/leaves.h"
#include "gradloom/core/node_map.h"
#include "gradloom/ops/checks.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/markers.h"
#include "gradloom/ops/sources.h"

namespace gradloom {
namespace {

void check_scalar(std::string_view op, const Tensor& loss) {
  if (!is_float(loss.dtype()))
    fail<TypeError>(op, ": needs a float, and ", loss, " is the result of ", op_name(loss), ", which has no gradient");
  if (loss.count() != 1) fail(op, ": needs a tensor of one element, not ", loss, "; reduce it with sum or mean");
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
  for (const Tensor& tensor : tensors) {
    check_same_context("grad", scalar, tensor);
    if (!is_float(tensor.dtype())) fail<TypeError>("grad: only floats have gradients, not ", tensor);
  }
  const Tensors order = topological_order({scalar});
  const Tensors found = pull_back(order, {scalar}, {full_like(scalar, 1)}, tensors);
  const bool is_higher = std::ranges::any_of(order, [](const Tensor& node) { return node.made_by(kGradientResult); });
  Tensors gradients;
  for (const Tensor& tensor : tensors) {
    const Tensor& gradient = found[gradients.size()];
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
  // Last layer first: each gradient is then used soon after its inputs are computed.
  Tensors trainable;
  std::copy_if(order.rbegin(), order.rend(), std::back_inserter(trainable),
               [](const Tensor& tensor) { return tensor.node()->trainable; });
  const Tensors found = pull_back(order, {loss}, {full_like(loss, 1)}, trainable);
  Graph graph = forward;
  graph.accumulates = accumulate;
  graph.memory_budget = memory_budget;
  for (size_t i = 0; i < trainable.size(); ++i) {
    if (!found[i]) continue;
    graph.gradients.push_back({trainable[i], as_float32(found[i])});
    graph.params.push_back(trainable[i]);
  }
  if (graph.params.empty()) {
    const Tensor discrete = trainable.empty() ? Tensor() : find_discrete_op(order, trainable[0]);
    fail("backward: no gradient reaches a trainable parameter from ", loss,
         discrete ? ", as " + op_name(discrete) + " has none" : "");
  }
  // A loss that is not an output is still computed, so that its labels are checked.
  graph.checked.push_back(loss);
  return graph;
}

}  // namespace gradloom

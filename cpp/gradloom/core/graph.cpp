#include "gradloom/core/graph.h"

#include "gradloom/core/leaves.h"

namespace gradloom {
namespace {

void check_belongs(const Tensor& tensor, const ContextPtr& context) {
  if (tensor.context() != context) fail<ContextMismatchError>("graph: ", tensor, " belongs to a different context");
}

}  // namespace

Graph::Graph(ContextPtr owner, const Tensors& results) : context(std::move(owner)), outputs(results) {
  if (!context) fail("graph: no context was given");
  context->check_open();
  for (const Tensor& output : outputs) check_belongs(output, context);
}

Graph Graph::extended(const Tensors& more_outputs) const {
  Graph result = *this;
  for (const Tensor& output : more_outputs) {
    check_belongs(output, context);
    result.outputs.push_back(output);
  }
  return result;
}

Graph Graph::assigning(const Tensor& target, const Tensor& value) const {
  check_belongs(target, context);
  check_belongs(value, context);
  if (frozen) fail("assign: a frozen graph writes nothing");
  if (target.op().kind != OpKind::Leaf || target.made_by(kConstant)) {
    fail("assign: ", target, " is not an input, a parameter or state");
  }
  if (target.dtype() != value.dtype()) fail<TypeError>("assign: cannot write ", value, " to ", target);
  if (target.shape() != value.shape()) fail("assign: cannot write ", value, " to ", target);
  Graph result = *this;
  result.writes.push_back({target, value});
  return result;
}

Graph Graph::freezing() const {
  if (!writes.empty() || !params.empty()) fail("freeze: only a forward graph can be frozen");
  Graph result = *this;
  result.frozen = true;
  return result;
}

Tensors Graph::roots() const {
  Tensors result = outputs;
  result.insert(result.end(), checked.begin(), checked.end());
  for (const Write& write : writes) result.push_back(write.value);
  for (const Gradient& gradient : gradients) result.push_back(gradient.value);
  return result;
}

void Graph::zero_grad() const {
  const auto held = context->lock();
  for (const Tensor& tensor : params.empty() ? topological_order(outputs) : params) {
    if (const Tensor& accumulator = tensor.node()->accumulator) accumulator.storage().clear();
  }
}

void Graph::reset_optimizer() const {
  const auto held = context->lock();
  for (const Tensor& state : optimizer_state) state.storage().clear();
  const int64_t zero = 0;
  for (const auto& [counts, index] : step_counts) counts.storage().write(&zero, index, 1);
}

}  // namespace gradloom

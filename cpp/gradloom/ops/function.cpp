#include "gradloom/ops/function.h"

#include <algorithm>

#include "gradloom/core/leaves.h"
#include "gradloom/core/node_map.h"
#include "gradloom/ops/sources.h"

namespace gradloom {

const OpDef kArgument{.name = "argument", .kind = OpKind::Leaf};

Tensor argument(const ContextPtr& context, TensorType type) { return source_op(context, kArgument, std::move(type)); }

Tensor argument_for_slice(const Tensor& stacked) {
  return argument(stacked.context(), {stacked.dtype(), {stacked.shape().begin() + 1, stacked.shape().end()}});
}

Shape stacked_shape(int64_t count, Shape shape) {
  shape.insert(shape.begin(), count);
  return shape;
}

Tensors Trace::nodes(const Tensors& roots) const {
  return topological_order(roots, [this](const Tensor& tensor) { return !made(tensor); });
}

bool Trace::draws(const Tensor& tensor) const {
  return tensor.op().is_random && made(tensor) && tensor.input(0).made_by(kState);
}

Tensors Trace::checked(std::string_view name, Tensors results) const {
  for (const Tensor& result : results) {
    if (result.context() != context())
      fail<ContextMismatchError>(name, ": the function gave ", result, ", of another context than its arguments");
  }
  return results;
}

Tensors Trace::state_updates(const Tensors& results) const {
  Tensors updates = nodes(results);
  std::erase_if(updates, [this](const Tensor& node) { return !made(node) || !node.op().updates_state; });
  std::ranges::sort(updates, {}, [](const Tensor& node) { return node.node()->id; });
  return updates;
}

Tensors Function::operator()(const Tensors& values) const {
  NodeMap<Tensor> value_of;
  for (size_t i = 0; i < arguments.size(); ++i) value_of[arguments[i].node()] = values.at(i);
  return replaced(results, [&](const Tensor& tensor) { return value_of[tensor.node()]; });
}

Tensors replaced(const Tensors& roots, const std::function<Tensor(const Tensor&)>& replacement) {
  NodeMap<Tensor> done;
  const auto is_exchanged = [&](const Tensor& tensor) {
    const auto [entry, is_new] = done.try_emplace(tensor.node());
    if (is_new) entry->second = replacement(tensor);
    return static_cast<bool>(entry->second);
  };
  const auto rebuilt = [&](Tensors tensors) {
    for (Tensor& tensor : tensors) tensor = done.at(tensor.node());
    return tensors;
  };
  for (const Tensor& node : topological_order(roots, is_exchanged)) {
    if (is_exchanged(node)) continue;
    const Tensors inputs = rebuilt(node.inputs());
    const bool is_same = std::ranges::equal(inputs, node.inputs(), {}, &Tensor::node, &Tensor::node);
    done[node.node()] = is_same ? node : apply_op(node.op(), inputs, node.attrs());
  }
  return rebuilt(roots);
}

Tensors close_over(Function& function, const Trace& trace, const TensorTest& stays_inside) {
  NodeSet inside;
  const auto is_inside = [&](const Tensor& tensor) { return inside.contains(tensor.node()); };
  for (const Tensor& given : function.arguments) inside.insert(given.node());
  for (const Tensor& node : trace.nodes(function.results)) {
    if (trace.made(node) && (std::ranges::any_of(node.inputs(), is_inside) || (stays_inside && stays_inside(node))))
      inside.insert(node.node());
  }
  Tensors captured;
  function.results = replaced(function.results, [&](const Tensor& tensor) {
    if (is_inside(tensor)) return Tensor();
    // Gradient rules do less for an operand that they know.
    if (trace.made(tensor) && literal_value(tensor)) return tensor;
    captured.push_back(tensor);
    return function.arguments.emplace_back(argument(tensor.context(), tensor.type()));
  });
  return captured;
}

}  // namespace gradloom

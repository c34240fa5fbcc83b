#include <algorithm>
#include <unordered_set>

#include "gradloom/core/node_map.h"
#include "gradloom/core/random.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/sources.h"
#include "gradloom/passes/passes.h"
#include "gradloom/passes/rewrite.h"

namespace gradloom {
namespace {

struct ValueHash {
  size_t operator()(const Tensor& tensor) const {
    uint64_t hash = mix64(reinterpret_cast<uintptr_t>(&tensor.op()));
    for (const Tensor& input : tensor.inputs()) hash = mix64(hash + input.node()->id);
    for (int64_t size : tensor.shape()) hash = mix64(hash + size);
    for (int64_t word : tensor.attrs().bits()) hash = mix64(hash + word);
    return hash;
  }
};

struct SameValue {
  bool operator()(const Tensor& a, const Tensor& b) const {
    return a.made_by(b.op()) && a.type() == b.type() && a.attrs() == b.attrs() &&
           std::ranges::equal(a.inputs(), b.inputs(), {}, &Tensor::node, &Tensor::node);
  }
};

Tensor folded_literal(const Tensor& tensor) {
  if (tensor.op().kind != OpKind::Elementwise) return {};
  std::array<Scalar, 3> values;
  for (size_t i = 0; i < tensor.inputs().size(); ++i) {
    const auto value = literal_value(tensor.input(i));
    if (!value) return {};
    values[i] = *value;
  }
  return full(tensor.context(), tensor.shape(),
              evaluate(tensor.op(), tensor.inputs().back().dtype(), tensor.dtype(), values), tensor.dtype());
}

class Simplifier {
 public:
  Tensor simplified(const Tensor& tensor) {
    if (tensor.op().kind == OpKind::Leaf) return tensor;
    if (tensor.op().kind == OpKind::Identity) return tensor.input(0);
    if (const auto known = values_.find(tensor); known != values_.end()) return *known;
    Tensor cheaper = folded_literal(tensor);
    if (!cheaper && tensor.op().simplify) cheaper = tensor.op().simplify(tensor);
    return cheaper ? adopted(cheaper) : *values_.insert(tensor).first;
  }

 private:
  // Simplifies the few nodes that a rule has just built.
  Tensor adopted(const Tensor& tensor) {
    if (tensor.op().kind == OpKind::Leaf || values_.contains(tensor) || tensor.inputs().empty())
      return simplified(tensor);
    Tensors inputs;
    for (const Tensor& input : tensor.inputs()) inputs.push_back(adopted(input));
    return simplified(apply_op(tensor.op(), std::move(inputs), tensor.attrs()));
  }

  Pooled<std::pmr::unordered_set<Tensor, ValueHash, SameValue>> values_;
};

}  // namespace

Graph simplify(const Graph& graph) {
  Simplifier simplifier;
  return rewritten(graph, [&](const Tensor&, const Tensor& rebuilt) { return simplifier.simplified(rebuilt); });
}

}  // namespace gradloom

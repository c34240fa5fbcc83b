#include <algorithm>

#include "gradloom/core/node_map.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/views.h"
#include "gradloom/passes/passes.h"
#include "gradloom/passes/rewrite.h"

namespace gradloom {
namespace {

class ScaleFolder {
 public:
  explicit ScaleFolder(const Graph& graph) {
    const auto is_invariant_leaf = invariant_leaves(graph);
    for (const Tensor& root : graph.roots()) ++uses_[root.node()];
    for (const Tensor& tensor : topological_order(graph.roots())) {
      bool invariant = tensor.op().kind == OpKind::Leaf ? is_invariant_leaf(tensor)
                                                        : !tensor.op().is_random && !tensor.op().is_opaque;
      for (const Tensor& input : tensor.inputs()) {
        ++uses_[input.node()];
        invariant = invariant && invariant_.contains(input.node());
      }
      if (invariant) invariant_.insert(tensor.node());
    }
  }

  // Matches conv(x, w) * scale and (conv(x, w) + bias) * scale.
  Tensor folded(const Tensor& original, const Tensor& rebuilt) const {
    if (!original.made_by(multiply_) || !is_fixed_per_channel(original.input(1), original)) return rebuilt;
    const Tensor &scaled = original.input(0), &scale = rebuilt.input(1);
    if (is_foldable(scaled, original)) return with_scaled_filters(rebuilt.input(0), scale);
    if (scaled.made_by(add_) && uses_.at(scaled.node()) == 1 && is_fixed_per_channel(scaled.input(1), original) &&
        is_foldable(scaled.input(0), original)) {
      return with_scaled_filters(rebuilt.input(0).input(0), scale) + rebuilt.input(0).input(1) * scale;
    }
    return rebuilt;
  }

 private:
  bool is_fixed_per_channel(const Tensor& tensor, const Tensor& result) const {
    return invariant_.contains(tensor.node()) && result.rank() == 4 && tensor.rank() >= 3 &&
           tensor.count() == tensor.size(-3);
  }

  // Not into 16-bit weights, which would then be kept as float32 too.
  bool is_foldable(const Tensor& product, const Tensor& result) const {
    return product.op().scales_with_filters && product.type() == result.type() && uses_.at(product.node()) == 1 &&
           invariant_.contains(product.input(1).node()) && !product.input(1).made_by(kCast);
  }

  static Tensor with_scaled_filters(const Tensor& product, const Tensor& scale) {
    return apply_op(product.op(), {product.input(0), product.input(1) * along_axis(scale, 0, 4)}, product.attrs());
  }

  const OpDef &multiply_ = elementwise_op("multiply"), &add_ = elementwise_op("add");
  NodeMap<int> uses_;
  NodeSet invariant_;
};

}  // namespace

Graph fold_scales(const Graph& graph) {
  const ScaleFolder folder(graph);
  return rewritten(graph,
                   [&](const Tensor& original, const Tensor& rebuilt) { return folder.folded(original, rebuilt); });
}

}  // namespace gradloom

#include <algorithm>
#include <unordered_map>

#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/pooling.h"
#include "gradloom/ops/reductions.h"
#include "gradloom/passes/passes.h"
#include "gradloom/passes/rewrite.h"

namespace gradloom {

Graph shrink_pool_gradients(const Graph& graph) {
  const OpDef& relu_grad = elementwise_op("relu_grad");
  std::unordered_map<const Node*, Tensor> pool_of;
  return rewritten(graph, [&](const Tensor&, const Tensor& tensor) {
    if (tensor.made_by(kMaxPool)) pool_of[tensor.input(0).node()] = tensor;
    if (tensor.inputs().empty() || !tensor.input(0).made_by(kMaxPoolGrad)) return tensor;
    const Tensor &routed = tensor.input(0), &pooled_gradient = routed.input(0), &images = routed.input(1);
    // A gradient reaches winners only, and a winner is positive just where its window's result is.
    if (tensor.made_by(relu_grad) && tensor.input(1).is(images)) {
      const Tensor& pooled = pool_of[images.node()];
      if (!pooled || !(pooled.attrs() == routed.attrs())) return tensor;
      return apply_op(kMaxPoolGrad, {apply_op(relu_grad, {pooled_gradient, pooled}), images}, routed.attrs());
    }
    // Routing keeps each channel's total, unless dilation lets a window miss the image.
    const bool sums_whole_images = tensor.made_by(kSum) && tensor.size(2) == 1 && tensor.size(3) == 1;
    if (!sums_whole_images || Window::of(routed.attrs()).dilation != Window::Pair{1, 1} || images.count() == 0)
      return tensor;
    Ints axes{2, 3};
    std::ranges::copy_if(tensor.attrs().list("axes"), std::back_inserter(axes), [](int64_t axis) { return axis < 2; });
    return sum(pooled_gradient, axes, true);
  });
}

}  // namespace gradloom

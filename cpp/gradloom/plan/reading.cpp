#include "gradloom/plan/reading.h"

#include <algorithm>

#include "gradloom/core/leaves.h"
#include "gradloom/core/node_map.h"
#include "gradloom/passes/rewrite.h"
#include "gradloom/plan/runner.h"

namespace gradloom {
namespace {

// Fewer nodes than this are computed again on every read.
constexpr size_t kNodesWorthAMemo = 32;
constexpr size_t kMostMemosPerRead = 256;

bool has_memo(const Tensor& tensor) { return static_cast<bool>(tensor.node()->memo); }

// The nodes of `order` that something outside it holds, last first: the caller may go on from them.
Tensors worth_remembering(const Tensors& order) {
  const auto can_change_unseen = [](const Tensor& node) {
    return node.op().is_opaque || (node.op().kind == OpKind::Leaf && node.storage().is_shared());
  };
  const auto is_computed = [](const Tensor& node) { return !node.inputs().empty() && !has_memo(node); };
  if (std::cmp_less(std::ranges::count_if(order, is_computed), kNodesWorthAMemo) ||
      std::ranges::any_of(order, can_change_unseen)) {
    return {};
  }
  NodeMap<long> uses;
  for (const Tensor& node : order) {
    if (has_memo(node)) continue;
    for (const Tensor& input : node.inputs()) ++uses[input.node()];
  }
  Tensors chosen;
  int64_t room = Memos::kMostBytes / 2;
  for (auto node = order.rbegin(); node != order.rend() && chosen.size() < kMostMemosPerRead; ++node) {
    const int64_t bytes = byte_size(node->dtype(), node->count());
    // A memo would hide the node's other outputs.
    if (!is_computed(*node) || node->op().infer_more || node->weak().use_count() == uses[node->node()] + 1 ||
        bytes > room)
      continue;
    chosen.push_back(*node);
    room -= bytes;
  }
  return chosen;
}

// A graph numbers its random streams from 0, which is safe as each run advances the state. A read does not, so each
// random tensor gets a stream of its own. The initializers have -1.
Tensor as_read(const Tensor& original, const Tensor& rebuilt) {
  if (has_memo(original)) return original.node()->memo;
  if (!rebuilt.op().is_random) return rebuilt;
  return apply_op(rebuilt.op(), rebuilt.inputs(), rebuilt.attrs().with("stream", -2 - rebuilt.attrs().one("stream")));
}

}  // namespace

void read_tensor(const Tensor& tensor, void* destination) {
  if (tensor.op().kind == OpKind::Leaf) return tensor.storage().read(destination);
  const ContextPtr& context = tensor.context();
  const auto held = context->lock();
  if (has_memo(tensor)) return tensor.node()->memo.storage().read(destination);
  const Tensors order = topological_order({tensor}, has_memo), remembered = worth_remembering(order);
  Graph graph = Graph(context, {tensor}).extended(remembered);
  graph.has_side_effects = false;
  std::vector<HostBuffer> values;
  std::vector<void*> destinations{destination};
  for (const Tensor& node : remembered)
    destinations.push_back(values.emplace_back(byte_size(node.dtype(), node.count())).data());
  Runner::create(rewritten(graph, as_read, has_memo))->run(destinations);
  if (remembered.empty()) return;
  for (const Tensor& node : order) {
    if (node.op().kind == OpKind::Leaf) node.storage().watch();
  }
  for (size_t i = remembered.size(); i-- > 0;) {
    const Tensor& node = remembered[i];
    context->memos().keep(node, make_constant(context, node.shape(), node.dtype(), values[i].data()));
  }
}

}  // namespace gradloom

// This runs after differentiation, so that one rule serves the loss, its derivatives of any order, and whatever else
// reads the logits row by row.
#include <algorithm>
#include <map>

#include "gradloom/core/node_map.h"
#include "gradloom/ops/assembly.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/losses.h"
#include "gradloom/ops/matmul.h"
#include "gradloom/ops/quantized.h"
#include "gradloom/ops/reductions.h"
#include "gradloom/ops/views.h"
#include "gradloom/passes/passes.h"
#include "gradloom/passes/rewrite.h"

namespace gradloom {
namespace {

// Each chunk reads all the weights, which this many rows pay for. Short rows come in larger numbers, and very long
// ones in smaller.
constexpr int64_t kChunkRows = 128, kFewestChunkRows = 64;
constexpr int64_t kSmallChunkBytes = 2 << 20, kLargeChunkBytes = 32 << 20;
// These bound the growth of the graph and the depth of the recursion.
constexpr int64_t kMostChunks = 256;
constexpr size_t kMostWideNodes = 256;

int64_t rows_per_chunk(const Tensor& logits) {
  const int64_t row_bytes = byte_size(DType::Float32, logits.size(1));
  const int64_t rows = std::clamp(kLargeChunkBytes / row_bytes, kFewestChunkRows, kChunkRows);
  return round_up(std::max({rows, kSmallChunkBytes / row_bytes, logits.size(0) / kMostChunks}), 16);
}

bool is_matrix_product(const Tensor& node) {
  return node.rank() == 2 && node.inputs().size() == 2 && (node.made_by(kMatmul) || node.made_by(kQuantizedMatmul));
}

// A wide tensor is the logits, or one of their size that is computed with them. Its chunks are matrices, whatever its
// rank. An exit is a smaller tensor that is computed from a wide one, and is put together from its chunks.
class LogitChunker {
 public:
  LogitChunker(const Graph& graph, const Tensor& logits)
      : graph_(graph), rows_(logits.size(0)), classes_(logits.size(1)), step_(rows_per_chunk(logits)) {
    if (rows_ <= step_) return;
    add_wide(logits);
    if (products_.empty()) return;
    const Tensors nodes = topological_order(graph.roots());
    for (const Tensor& node : nodes) classify(node);
    for (const Tensor& node : nodes) {
      int& round = rounds_[node.node()];
      for (const Tensor& input : node.inputs())
        round = std::max(round, rounds_.at(input.node()) + exits_.contains(input.node()));
    }
  }

  // The graph as it was, if anything needs the logits whole.
  Graph chunked() {
    if (products_.empty() || wide_count_ >= kMostWideNodes) return graph_;
    Graph result = rewritten(graph_, [&](const Tensor& original, const Tensor& rebuilt) {
      return wholes_[original.node()] = exits_.contains(original.node()) ? joined(original) : rebuilt;
    });
    NodeSet live;
    for (const Tensor& node : topological_order(result.roots())) live.insert(node.node());
    const auto is_live = [&](const Tensor& node) { return live.contains(node.node()); };
    if (std::ranges::any_of(products_, [&](const Tensor& node) { return is_live(wholes_.at(node.node())); }))
      return graph_;
    for (const auto& [chunk, tensors] : milestones_)
      std::ranges::copy_if(tensors, std::back_inserter(result.milestones), is_live);
    return result;
  }

 private:
  // An exit that depends on another, as the gradient of a function of the loss does, belongs to a later round. Each
  // round computes the logits anew.
  struct Chunk {
    int round;
    int64_t start;
    auto operator<=>(const Chunk&) const = default;
  };

  bool is_wide(const Tensor& tensor) const { return wide_.contains(tensor.node()); }
  bool is_flipped_wide(const Tensor& tensor) const {
    return tensor.made_by(kPermute) && tensor.rank() == 2 && is_wide(tensor.input(0));
  }
  bool has_wide_shape(const Tensor& tensor) const {
    return tensor.rank() >= 2 && tensor.size(-1) == classes_ && tensor.count() == rows_ * classes_;
  }
  static bool folds_classes(const Tensor& reduction) {
    return std::ranges::count(reduction.attrs().list("axes"), reduction.rank() - 1);
  }

  // Whether each of its rows comes from the same row of its inputs, apart from a product's weights.
  bool works_by_rows(const Tensor& node) const {
    const OpDef& op = node.op();
    if (is_matrix_product(node)) return node.size(0) == rows_;
    if (op.kind == OpKind::Elementwise || node.made_by(kBroadcast)) return has_wide_shape(node);
    if (node.inputs().empty() || !has_wide_shape(node.input(0))) return false;
    if (node.made_by(kReshape)) return has_wide_shape(node);
    if (op.kind == OpKind::Reduction) return folds_classes(node) && node.count() == rows_;
    if (node.made_by(kLabelLoss)) return true;
    if (op.kind != OpKind::Kernel || node.inputs().size() > 1 || op.infer_more) return false;
    const Divisions divisions = divisions_of(op, {node.input(0).shape()}, node.shape(), node.attrs());
    const auto is_leading = [&](const Division& cut) {
      return cut.inputs[0] == cut.output && cut.output < node.input(0).rank() - 1;
    };
    return std::ranges::count_if(divisions, is_leading) == node.input(0).rank() - 1;
  }

  bool sums_over_rows(const Tensor& node) const {
    if (node.made_by(kSum)) return is_wide(node.input(0)) && node.count() == (folds_classes(node) ? 1 : node.size(-1));
    return node.made_by(kMatmul) && node.rank() == 2 && (is_flipped_wide(node.input(0)) || is_wide(node.input(1)));
  }

  void add_wide(const Tensor& node) {
    if (is_wide(node) || wide_count_ >= kMostWideNodes || !has_wide_shape(node) || !works_by_rows(node)) return;
    // Behind such a product lies as much as in front of it.
    if (is_matrix_product(node) && 2 * node.input(0).size(1) > classes_) return;
    wide_.insert(node.node());
    ++wide_count_;
    if (is_matrix_product(node)) return products_.push_back(node);
    for (const Tensor& input : node.inputs()) add_wide(input);
  }

  void classify(const Tensor& node) {
    const auto is_cut = [&](const Tensor& input) { return is_wide(input); };
    if (sums_over_rows(node)) {
      exits_.insert(node.node());
      sums_.insert(node.node());
    } else if (std::ranges::any_of(node.inputs(), is_cut) && works_by_rows(node)) {
      add_wide(node);
      if (!is_wide(node)) exits_.insert(node.node());
    }
  }

  int64_t size_of(const Chunk& chunk) const { return std::min(step_, rows_ - chunk.start); }

  Tensor cut(const Tensor& tensor, int64_t axis, const Chunk& chunk) {
    if (axis == 1 && is_flipped_wide(tensor)) return transposed(cut(tensor.input(0), 0, chunk));
    if (axis == 1 || !is_wide(tensor)) return slice(wholes_.at(tensor.node()), axis, chunk.start, size_of(chunk));
    const std::pair key{tensor.node()->id, chunk};
    if (!chunks_.contains(key)) {
      chunks_.emplace(key, built(tensor, chunk));
      if (is_matrix_product(tensor)) milestones_[chunk].push_back(chunks_.at(key));
    }
    return chunks_.at(key);
  }

  // Of a tensor that broadcasts to the wide `shape`.
  Tensor rows_of(const Tensor& tensor, Shape shape, const Chunk& chunk) {
    if (is_wide(tensor)) return cut(tensor, 0, chunk);
    const Tensor& whole = wholes_.at(tensor.node());
    const int64_t columns = shape.back() = whole.rank() > 0 ? whole.size(-1) : 1;
    if (whole.count() == columns) return whole.rank() > 2 ? reshape(whole, {columns}) : whole;
    return slice(reshape(broadcast_to(whole, shape), {rows_, columns}), 0, chunk.start, size_of(chunk));
  }

  Tensor built(const Tensor& node, const Chunk& chunk) {
    const bool sums = sums_.contains(node.node());
    Tensors inputs;
    if (is_matrix_product(node) || node.made_by(kLabelLoss)) {
      const Tensor& second = node.input(1);
      inputs.push_back(cut(node.input(0), sums ? 1 : 0, chunk));
      inputs.push_back(sums || node.made_by(kLabelLoss) ? cut(second, 0, chunk) : wholes_.at(second.node()));
    } else {
      const bool broadcasts = node.op().kind == OpKind::Elementwise || node.made_by(kBroadcast);
      for (const Tensor& input : node.inputs())
        inputs.push_back(rows_of(input, broadcasts ? node.shape() : input.shape(), chunk));
    }
    if (node.made_by(kReshape)) return inputs[0];
    if (node.made_by(kBroadcast)) return broadcast_to(inputs[0], {size_of(chunk), classes_});
    Attrs attrs = node.attrs();
    if (node.op().kind == OpKind::Reduction)
      attrs = attrs.with("axes", !sums ? Ints{1} : folds_classes(node) ? Ints{0, 1} : Ints{0});
    const Tensor result = apply_op(node.op(), std::move(inputs), std::move(attrs));
    result.node()->name = node.name();
    return result;
  }

  Tensor joined(const Tensor& exit) {
    const bool sums = sums_.contains(exit.node());
    Tensors parts;
    for (Chunk chunk{rounds_.at(exit.node()), 0}; chunk.start < rows_; chunk.start += step_) {
      const Tensor part = built(exit, chunk);
      parts.push_back(sums && !parts.empty() ? parts.back() + part : part);
      milestones_[chunk].push_back(parts.back());
    }
    return reshape(sums ? parts.back() : concat(parts, 0), exit.shape());
  }

  const Graph& graph_;
  const int64_t rows_, classes_, step_;
  NodeSet wide_, exits_, sums_;
  size_t wide_count_ = 0;
  Tensors products_;  // The wide ones.
  NodeMap<int> rounds_;
  NodeMap<Tensor> wholes_;  // What stands for each node in the new graph.
  std::map<std::pair<uint64_t, Chunk>, Tensor> chunks_;
  std::map<Chunk, Tensors> milestones_;
};

}  // namespace

Graph chunk_logits(Graph graph) {
  const auto large_losses = [&] {
    Tensors losses = topological_order(graph.roots());
    std::erase_if(losses, [&](const Tensor& node) {
      return !node.made_by(kLabelLoss) || byte_size(DType::Float32, node.input(0).count()) <= 2 * kSmallChunkBytes;
    });
    return losses;
  };
  // A loss that has been chunked leaves the list, as its chunks are too few rows to be cut again.
  Tensors losses = large_losses();
  while (!losses.empty()) {
    const size_t milestones = graph.milestones.size();
    graph = LogitChunker(graph, losses.back().input(0)).chunked();
    losses.pop_back();
    if (graph.milestones.size() > milestones) losses = large_losses();
  }
  return graph;
}

}  // namespace gradloom

#include <algorithm>
#include <map>
#include <unordered_map>

#include "gradloom/core/node_map.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/passes/ordering.h"
#include "gradloom/passes/passes.h"
#include "gradloom/passes/rewrite.h"

namespace gradloom {
namespace {

// Up to this many pieces, an assembly inside another is filled from its own pieces, which can then fuse.
constexpr size_t kNestedPieces = 8;
// Beside an assembly this many times their size, one more copy of its pieces costs next to nothing.
constexpr int64_t kSparseRatio = 8;

// Where a tensor is. A literal, seen through any views, has a shape and no buffer.
struct Value {
  Operand operand;
  std::optional<Scalar> literal{};
};

bool is_matrix(const Layout& layout) {
  const int64_t rank = layout.rank();
  const auto runs_along = [&](int64_t inner, int64_t outer) {
    return (layout.shape[inner] == 1 || layout.strides[inner] == 1) &&
           (layout.shape[outer] == 1 || layout.strides[outer] >= layout.shape[inner]);
  };
  return runs_along(rank - 1, rank - 2) || runs_along(rank - 2, rank - 1);
}

bool is_arranged(const Layout& layout, Arrangement arrangement) {
  if (arrangement == Arrangement::Strided) return true;
  if (arrangement == Arrangement::Rows) return layout.shape.back() == 1 || layout.strides.back() == 1;
  return arrangement == Arrangement::Matrix ? is_matrix(layout)
                                            : layout.is_dense_in(order_of(arrangement, layout.rank()));
}

// The kernels that may write straight into the leaf which they update: it gets their result, and has no other reader.
NodeSet updates_in_place(const Graph& graph, const Tensors& nodes) {
  NodeSet updates;
  const auto is_candidate = [](const Write& write) {
    const Storage& storage = write.target.storage();
    return write.value.op().can_work_in_place && write.value.input(0).is(write.target) && !storage.is_shared() &&
           storage.layout().is_row_major();
  };
  if (std::ranges::none_of(graph.writes, is_candidate)) return updates;
  std::unordered_map<const Storage*, int> readers;
  for (const Tensor& root : graph.roots()) ++readers[root.node()->storage.get()];
  for (const Tensor& node : nodes) {
    for (const Tensor& input : node.inputs()) ++readers[input.node()->storage.get()];
  }
  for (const Write& write : graph.writes) {
    if (is_candidate(write) && readers[&write.target.storage()] == 1) updates.insert(write.value.node());
  }
  return updates;
}

bool trains(const Graph& graph) {
  return std::ranges::any_of(graph.writes, [](const Write& write) {
    return is_float(write.target.dtype()) && !write.value.op().can_work_in_place;
  });
}

class Lowering {
 public:
  Lowering(const Graph& graph, const Target& target)
      : target_(target), trains_(trains(graph)), is_invariant_(invariant_leaves(graph)) {
    const Tensors nodes = topological_order(graph.roots());
    values_.reserve(nodes.size());
    schedule_.steps.reserve(nodes.size());
    schedule_.buffers.reserve(nodes.size());
    for (const Tensor& node : nodes) arrange_weights(node);
    const NodeSet in_place = updates_in_place(graph, nodes);
    for (const Tensor& node : nodes) lower(node, in_place.contains(node.node()));
    Indices wanted;
    for (const Tensor& output : graph.outputs) {
      schedule_.outputs.push_back(owned_row_major(output));
      wanted.push_back(schedule_.outputs.back().buffer);
    }
    for (const Tensor& tensor : graph.checked) wanted.push_back(owned_row_major(tensor).buffer);
    for (int buffer : wanted) schedule_.buffers[buffer].is_output = true;
    Indices milestones, written;
    for (const Tensor& tensor : graph.milestones) {
      milestones.push_back(value_of(tensor).operand.buffer);
      schedule_.buffers[milestones.back()].is_milestone = true;
    }
    wanted.insert(wanted.begin(), milestones);
    for (const Write& write : graph.writes) written.push_back(lower_write(write));
    number_random_streams();
    // A run that raises changes nothing. A backward graph computes its loss, and that checks what the gradients would.
    order_steps(schedule_, wanted, written, [&](const KernelStep& kernel) {
      return kernel.op->may_fail && (graph.checked.empty() || !only_rechecks(kernel.attrs));
    });
  }

  Schedule take() { return std::move(schedule_); }

 private:
  const Value& value_of(const Tensor& tensor) const { return values_.at(tensor.node()); }

  // A filter is stored the way that convolutions read it, so training never has to rearrange it.
  static void arrange_weights(const Tensor& node) {
    if (node.op().input_arrangements[1] != Arrangement::Filter) return;
    const Tensor& filter = node.input(1).made_by(kCast) ? node.input(1).input(0) : node.input(1);
    if (filter.op().kind == OpKind::Leaf) filter.storage().prefer_order(order_of(Arrangement::Filter, 4));
  }

  Operand leaf_operand(const Tensor& leaf) {
    Storage& storage = leaf.storage();
    const auto [entry, is_new] = leaf_buffers_.try_emplace(&storage, static_cast<int>(schedule_.buffers.size()));
    if (is_new) {
      if (const auto model = storage.ordered_like.lock()) storage.prefer_order(model->layout().order());
      schedule_.buffers.push_back({.place = Place::Leaf,
                                   .bytes = byte_size(leaf.dtype(), leaf.count()),
                                   .leaf = leaf,
                                   .is_invariant = is_invariant_(leaf)});
    }
    return {entry->second, leaf.dtype(), storage.layout()};
  }

  Operand new_operand(const TensorType& type, const Ints& order) {
    return schedule_.new_operand(type.dtype, Layout::dense(type.shape, order));
  }

  void emit(Step step) {
    const auto has_elements = [](const Operand& output) { return output.layout.count() > 0; };
    if (std::ranges::any_of(step.computation()->outputs, has_elements)) schedule_.steps.push_back(std::move(step));
  }

  // Appends the instruction that fetches `value`, broadcast to the step's shape.
  static int fetch(MapStep& step, const Value& value) {
    const Operand& operand = value.operand;
    if (value.literal) {
      step.code.push_back({.kind = Instruction::Kind::Constant, .dtype = operand.dtype, .constant = *value.literal});
    } else {
      step.code.push_back({Instruction::Kind::Load, operand.dtype, {static_cast<int>(step.inputs.size())}});
      step.inputs.push_back({operand.buffer, operand.dtype, operand.layout.broadcast(step.shape())});
    }
    return static_cast<int>(step.code.size()) - 1;
  }

  Operand store(const Value& value, const Operand& destination) {
    MapStep step{{.outputs = {destination}}};
    step.results = {{fetch(step, value)}};
    emit(std::move(step));
    return destination;
  }

  static Value constant(Scalar scalar, DType dtype) { return {{-1, dtype, {}}, scalar.as(dtype)}; }

  Operand arranged(const Tensor& tensor, Arrangement arrangement) {
    const Value& value = value_of(tensor);
    if (!value.literal && is_arranged(value.operand.layout, arrangement)) return value.operand;
    const auto [entry, is_new] = copies_.try_emplace({tensor.node(), order_of(arrangement, tensor.rank())});
    if (is_new) entry->second = store(value, new_operand(tensor.type(), entry->first.second));
    return entry->second;
  }

  // In a buffer that nothing overwrites during the run.
  Operand owned_row_major(const Tensor& tensor) {
    const Operand operand = arranged(tensor, Arrangement::RowMajor);
    if (schedule_.buffers[operand.buffer].place != Place::Leaf) return operand;
    return store({operand}, new_operand(tensor.type(), first_axes(tensor.rank())));
  }

  // A result lies like the first operand that spans it, and channels last if any such operand does.
  Ints preferred_order(const Tensor& node) const {
    std::optional<Ints> order;
    for (const Tensor& input : node.inputs()) {
      const auto& [operand, literal] = value_of(input);
      const bool spans = node.op().kind == OpKind::Elementwise ? input.shape() == node.shape() : true;
      if (literal || !spans || operand.layout.repeats_elements()) continue;
      const Ints own = operand.layout.order();
      if (node.rank() == 4 && own == order_of(Arrangement::ChannelsLast, 4)) return own;
      if (!order) order = own;
    }
    return order.value_or(first_axes(node.rank()));
  }

  Value lower_view(const Tensor& node) {
    Value value = value_of(node.input(0));
    if (value.literal) return value;
    auto layout = node.op().view(value.operand.layout, node.attrs());
    if (!layout) {
      value.operand = arranged(node.input(0), Arrangement::RowMajor);
      layout = node.op().view(value.operand.layout, node.attrs());
    }
    value.operand.layout = std::move(*layout);
    return value;
  }

  Operand lower_elementwise(const Tensor& node) {
    const Operand result = new_operand(node.type(), preferred_order(node));
    MapStep step{{.outputs = {result}, .name = node.name()}};
    step.inputs.reserve(node.inputs().size());
    step.code.reserve(node.inputs().size() + 1);
    Instruction instruction{.kind = Instruction::Kind::Apply, .dtype = node.dtype(), .op = &node.op()};
    for (const Tensor& input : node.inputs()) instruction.args.push_back(fetch(step, value_of(input)));
    step.results = {{static_cast<int>(step.code.size())}};
    step.code.push_back(std::move(instruction));
    if (node.made_by(kCast)) note_widening(step);
    emit(std::move(step));
    return result;
  }

  void note_widening(const MapStep& cast) {
    if (cast.inputs.empty()) return;
    const Operand &source = cast.inputs[0], &result = cast.outputs[0];
    Layout from_start = source.layout;
    from_start.offset = 0;
    if (is_float(source.dtype) && result.dtype == DType::Float32 && from_start.same_elements(result.layout))
      widened_from_.emplace(result.buffer, source);
  }

  // Lets a product read 16-bit inputs as they are stored, so that their float32 copies may never be made.
  void skip_widening(KernelStep& product) const {
    for (auto input = product.inputs.rbegin(); input != product.inputs.rend(); ++input) {
      const auto found = widened_from_.find(input->buffer);
      if (found == widened_from_.end()) continue;
      const Operand wide = *input, &narrow = found->second;
      *input = {narrow.buffer, narrow.dtype, wide.layout};
      input->layout.offset += narrow.layout.offset;
      if (!target_.takes_narrow_inputs(product)) *input = wide;
    }
  }

  Operand lower_reduction(const Tensor& node) {
    const Tensor& input = node.input(0);
    const Operand result = new_operand(node.type(), preferred_order(node));
    const Value neutral = constant(Scalar::of_real(node.op().neutral), node.dtype());
    if (input.count() == 0) return store(neutral, result);
    MapStep step{
        {.outputs = {{result.buffer, result.dtype, result.layout.broadcast(input.shape())}}, .name = node.name()}};
    step.results = {{fetch(step, value_of(input)), &elementwise_op(node.op().combine), *neutral.literal}};
    emit(std::move(step));
    return result;
  }

  void fill_assembly(const Tensor& node, const Operand& whole, bool is_nested) {
    const int64_t axis = node.attrs().one("axis");
    const Ints& starts = node.attrs().list("starts");
    const auto part = [&](int64_t from, int64_t to) {
      return Operand{whole.buffer, whole.dtype, whole.layout.slice(axis, from, to - from)};
    };
    int64_t end = 0;
    for (size_t i = 0; i < starts.size(); ++i) {
      const Tensor& piece = node.input(i);
      store(constant({}, node.dtype()), part(end, starts[i]));
      end = starts[i] + piece.size(axis);
      if (!is_nested && piece.op().kind == OpKind::Assembly && piece.inputs().size() <= kNestedPieces) {
        fill_assembly(piece, part(starts[i], end), true);
      } else {
        store(value_of(piece), part(starts[i], end));
      }
    }
    store(constant({}, node.dtype()), part(end, node.size(axis)));
  }

  Operand lower_assembly(const Tensor& node) {
    const Operand result = new_operand(node.type(), preferred_order(node));
    schedule_.buffers[result.buffer].is_assembled = true;
    int64_t filled = 0;
    for (const Tensor& piece : node.inputs()) filled += piece.count();
    schedule_.buffers[result.buffer].is_mostly_zeros = filled < node.count() / kSparseRatio;
    fill_assembly(node, result, false);
    return result;
  }

  Operand lower_kernel(const Tensor& node, bool in_place) {
    const OpDef& op = node.op();
    const Operand result = in_place ? value_of(node.input(0)).operand
                                    : new_operand(node.type(), order_of(op.output_arrangement, node.rank()));
    schedule_.buffers[result.buffer].is_updated_in_place = in_place;
    if (op.is_product && (node.input(0).count() == 0 || node.input(1).count() == 0))
      return store(constant({}, node.dtype()), result);
    KernelStep step{{.outputs = {result}, .name = node.name()}, &op, node.attrs()};
    step.is_for_training = trains_;
    if (op.infer_more) {
      for (const TensorType& type : op.infer_more(node.inputs(), node.attrs()))
        step.outputs.push_back(new_operand(type, order_of(op.output_arrangement, std::ssize(type.shape))));
      all_outputs_[node.node()] = step.outputs;
    }
    for (size_t i = 0; i < node.inputs().size(); ++i)
      step.inputs.push_back(arranged(node.input(i), op.input_arrangements[i > 0]));
    if (op.is_product && target_.takes_narrow_inputs) skip_widening(step);
    emit(std::move(step));
    return result;
  }

  void lower(const Tensor& node, bool in_place) {
    Value value;
    switch (node.op().kind) {
      case OpKind::Leaf: value.operand = leaf_operand(node); break;
      case OpKind::Literal: value = constant(node.attrs().scalar("value"), node.dtype()); break;
      case OpKind::Identity: value = value_of(node.input(0)); break;
      case OpKind::View: value = lower_view(node); break;
      case OpKind::Elementwise: value.operand = lower_elementwise(node); break;
      case OpKind::Reduction: value.operand = lower_reduction(node); break;
      case OpKind::Assembly: value.operand = lower_assembly(node); break;
      case OpKind::Kernel: value.operand = lower_kernel(node, in_place); break;
      case OpKind::Output: value.operand = all_outputs_.at(node.input(0).node()).at(node.attrs().one("index")); break;
    }
    values_.emplace(node.node(), std::move(value));
  }

  int lower_write(const Write& write) {
    Value value = value_of(write.value);
    const Operand target = leaf_operand(write.target);
    if (schedule_.buffers[target.buffer].is_updated_in_place) return target.buffer;
    // A leaf is set aside first, as another write may replace it.
    if (!value.literal && schedule_.buffers[value.operand.buffer].place == Place::Leaf) {
      value.operand = store(value, new_operand(write.value.type(), value.operand.layout.order()));
    }
    return store(value, target).buffer;
  }

  // A graph then draws the same numbers whatever else the context has built. A negative stream is final.
  void number_random_streams() {
    std::map<int64_t, KernelStep*> by_creation;
    for (Step& step : schedule_.steps) {
      auto* kernel = step.as<KernelStep>();
      if (kernel && kernel->op->is_random && kernel->attrs.one("stream") >= 0)
        by_creation[kernel->attrs.one("stream")] = kernel;
    }
    int64_t stream = 0;
    for (const auto& [created, step] : by_creation) step->attrs = step->attrs.with("stream", stream++);
  }

  const Target& target_;
  const bool trains_;
  TensorTest is_invariant_;
  Schedule schedule_;
  NodeMap<Value> values_;
  std::unordered_map<const Node*, std::vector<Operand>> all_outputs_;  // Of the nodes that have several.
  std::unordered_map<const Storage*, int> leaf_buffers_;
  std::map<std::pair<const Node*, Ints>, Operand> copies_;
  // By buffer: the 16-bit elements that it is a float32 copy of, in the same order.
  std::unordered_map<int, Operand> widened_from_;
};

}  // namespace

Schedule lower(const Graph& graph, const Target& target) { return Lowering(graph, target).take(); }

}  // namespace gradloom

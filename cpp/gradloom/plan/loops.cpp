#include "gradloom/plan/loops.h"

#include "gradloom/core/host_buffer.h"
#include "gradloom/core/leaves.h"
#include "gradloom/core/node_map.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/indexing.h"
#include "gradloom/ops/quantized.h"
#include "gradloom/ops/scan.h"
#include "gradloom/ops/sources.h"
#include "gradloom/ops/update.h"
#include "gradloom/ops/views.h"
#include "gradloom/passes/passes.h"
#include "gradloom/passes/rewrite.h"

namespace gradloom {
namespace {

const Loop& loop_in(const Attrs& attrs) { return *static_cast<const Loop*>(attrs.payload("loop")); }

const OpDef kLoop{.name = "scan",
                  .attributes = {{"loop", AttrType::Payload}},
                  .infer = [](const OpDef&, const Tensors&, const Attrs& attrs) { return loop_in(attrs).outputs[0]; },
                  .infer_more =
                      [](const Tensors&, const Attrs& attrs) {
                        const auto& types = loop_in(attrs).outputs;
                        return std::vector(types.begin() + 1, types.end());
                      },
                  .is_opaque = true,
                  .may_fail = true};

// One step of a scan as a graph, whose leaves stand for the operands of the loop.
class LoopPlanner {
 public:
  explicit LoopPlanner(const Tensor& scan) : scan_(scan), body_(body_of(scan)), step_(scan.context(), {}) {
    step_.has_side_effects = false;
    for (const Tensor& output : outputs_of(scan)) outputs_.push_back(stand_in(kInput, output.type()));
    const Tensor number = outputs_.emplace_back(stand_in(kInput, {DType::Int64, {}}));
    Tensors values;
    for (size_t i = 0; i < body_.carries; ++i) values.push_back(starting_as(scan.input(i), i));
    starting_as(integer_like(number, body_.reverse ? body_.length - 1 : 0), body_.results.size());
    for (size_t i = 0; i < body_.sliced; ++i)
      values.push_back(take(reading(kInput, scan.input(body_.carries + i)), number, 0));
    std::ranges::copy(shared_values(), std::back_inserter(values));
    const Tensors results = body_(values);
    for (size_t i = 0; i < results.size(); ++i) {
      const Tensor &target = outputs_[i], &result = results[i];
      step_.writes.push_back(
          {target, i < body_.carries ? result : update_slice(target, expand_dims(result, {0}), number, 0)});
    }
    step_.writes.push_back({number, number + (body_.reverse ? -1 : 1)});
  }

  Tensor planned(const Target& target) const {
    const auto loop = std::make_shared<Loop>(Loop{{make_plan(step_, target), {}}, body_.length, {}});
    NodeMap<int> places;
    int own_memory = 0;
    for (const Tensors* leaves : {&input_leaves_, &outputs_}) {
      for (const Tensor& leaf : *leaves) places[leaf.node()] = own_memory++;
    }
    Plan& plan = loop->plan;
    for (const auto& [source, destination] : starts_) {
      if (source.count() > 0)
        plan.setup.push_back(copy_step(flat_operand(plan, source), flat_operand(plan, destination)));
    }
    int64_t bytes = round_up(plan.arena_bytes, kBufferAlignment);
    for (const BufferInfo& buffer : plan.buffers) {
      if (buffer.leaf)
        loop->homes.push_back({places.at(buffer.leaf.node())});
      else if (buffer.place == Place::Persistent)
        loop->homes.push_back({own_memory, std::exchange(bytes, bytes + padded_size(buffer))});
      else
        loop->homes.push_back({own_memory, buffer.offset});
    }
    for (const Tensor& output : outputs_) loop->outputs.push_back(output.type());
    loop->outputs.push_back({DType::UInt8, {bytes}});
    return apply_op(kLoop, inputs_, {{"loop", loop}});
  }

 private:
  // Holding its buffer here keeps it row-major, like the operand that it stands for.
  Tensor stand_in(const OpDef& role, const TensorType& type) const {
    const ContextPtr& context = scan_.context();
    return leaf_over(context, role,
                     std::make_shared<Storage>(*context, type.dtype, Layout::row_major(type.shape), no_memory_));
  }

  Tensor reading(const OpDef& role, const Tensor& input) {
    inputs_.push_back(input);
    return input_leaves_.emplace_back(stand_in(role, input.type()));
  }

  Tensor starting_as(const Tensor& input, size_t output) {
    return starts_.emplace_back(reading(kInput, input), outputs_[output]).second;
  }

  // As constants, so that work on them alone, such as packing weights, is done once for all steps. What costs nothing
  // to repeat goes into the step: a product then sees that its weights are transposed or quantized.
  Tensors shared_values() {
    const Tensors shared(scan_.inputs().begin() + body_.carries + body_.sliced, scan_.inputs().end());
    return replaced(shared, [&](const Tensor& tensor) {
      const bool is_free = tensor.op().kind == OpKind::View || tensor.made_by(kLiteral) || tensor.made_by(kDequantize);
      return is_free ? Tensor() : reading(kConstant, tensor);
    });
  }

  static Operand flat_operand(Plan& plan, const Tensor& leaf) {
    const Operand operand = plan.new_operand(leaf.dtype(), Layout::row_major({leaf.count()}));
    plan.buffers.back().place = Place::Leaf;
    plan.buffers.back().leaf = leaf;
    return operand;
  }

  const Tensor& scan_;
  const ScanBody& body_;
  const std::shared_ptr<Buffer> no_memory_ = std::make_shared<HostBuffer>(nullptr, 0, nullptr);
  Graph step_;
  Tensors inputs_, input_leaves_, outputs_;
  std::vector<std::pair<Tensor, Tensor>> starts_;  // Copies that come before the first step.
};

}  // namespace

const Loop* loop_of(const Step& step) {
  const auto* kernel = step.as<KernelStep>();
  return kernel && kernel->op == &kLoop ? &loop_in(kernel->attrs) : nullptr;
}

Graph with_planned_loops(Graph graph, const Target& target) {
  const auto is_scan = [](const Tensor& node) { return node.made_by(kScan); };
  if (std::ranges::none_of(topological_order(graph.roots()), is_scan)) return graph;
  return rewritten(prune_scans(graph), [&](const Tensor&, const Tensor& rebuilt) {
    return is_scan(rebuilt) ? LoopPlanner(rebuilt).planned(target) : rebuilt;
  });
}

}  // namespace gradloom

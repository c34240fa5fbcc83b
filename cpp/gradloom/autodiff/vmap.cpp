// Each node is rebuilt over operands that have the batch in front. How follows from the op's kind and, for a kernel,
// from its axis rule: the batch joins an axis along which the work falls into independent parts.
#include "gradloom/autodiff/vmap.h"

#include <algorithm>

#include "gradloom/core/node_map.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/markers.h"
#include "gradloom/ops/matmul.h"
#include "gradloom/ops/reductions.h"
#include "gradloom/ops/scan.h"
#include "gradloom/ops/sources.h"
#include "gradloom/ops/views.h"

namespace gradloom {
namespace {

Tensors values_of(const BatchedTensors& tensors) {
  Tensors values;
  for (const Batched& each : tensors) values.push_back(each.value);
  return values;
}

// So that each example broadcasts to `rank` axes.
Tensor aligned_behind_batch(const Tensor& batch, int64_t rank) {
  Shape shape = batch.shape();
  shape.insert(shape.begin() + 1, rank + 1 - batch.rank(), 1);
  return reshape(batch, shape);
}

class Batcher {
 public:
  Batcher(const Trace& trace, int64_t size) : trace_(trace), size_(size) {}

  // `nodes` lists what the function computes.
  BatchedTensors apply(const Function& function, const Tensors& nodes, const BatchedTensors& values) const {
    NodeMap<BatchedTensors> outputs;  // Of the nodes that change.
    for (size_t i = 0; i < values.size(); ++i) outputs[function.arguments[i].node()] = {values[i]};
    const auto current = [&](const Tensors& tensors) {
      BatchedTensors all;
      for (const Tensor& tensor : tensors) {
        const auto [node, index] = output_key(tensor);
        all.push_back(outputs.contains(node) ? outputs.at(node).at(index) : Batched{tensor});
      }
      return all;
    };
    const auto has_changed = [&](const Tensor& tensor) { return outputs.contains(output_key(tensor).first); };
    for (const Tensor& node : nodes) {
      if (trace_.draws(node))
        outputs[node.node()] = {{apply_op(node.op(), node.inputs(), behind_batch(node.attrs())), true}};
      else if (!node.made_by(kOutput) && std::ranges::any_of(node.inputs(), has_changed))
        outputs[node.node()] = batched(node, current(node.inputs()));
    }
    return current(function.results);
  }

 private:
  // The attributes that name axes or give a shape, for one more axis in front.
  Attrs behind_batch(Attrs attrs) const {
    if (attrs.has("shape")) attrs = attrs.with("shape", stacked_shape(size_, attrs.list("shape")));
    if (attrs.has("axis")) attrs = attrs.with("axis", attrs.one("axis") + 1);
    if (!attrs.has("axes")) return attrs;
    Ints axes = attrs.list("axes");
    for (int64_t& axis : axes) ++axis;
    return attrs.with("axes", axes);
  }

  BatchedTensors batched(const Tensor& node, const BatchedTensors& inputs) const {
    const OpDef& op = node.op();
    if (std::ranges::none_of(inputs, &Batched::has_batch))
      return all_with(false, outputs_of(apply_op(op, values_of(inputs), node.attrs())));
    if (node.made_by(kScan)) return batched_scan(body_of(node), inputs);
    if (op.kind == OpKind::Kernel) return batched_kernel(node, inputs);
    if (op.kind == OpKind::Identity) return {batched_marker(node, inputs)};
    const bool broadcasts = op.kind == OpKind::Elementwise || node.made_by(kBroadcast);
    Tensors operands;
    for (const Batched& input : inputs) {
      if (broadcasts)
        operands.push_back(input.has_batch ? aligned_behind_batch(input.value, node.rank()) : input.value);
      else
        operands.push_back(input.spread(size_));
    }
    Attrs attrs = behind_batch(node.attrs());
    if (node.made_by(kPermute)) attrs = attrs.with("axes", stacked_shape(0, attrs.list("axes")));
    return {{apply_op(op, operands, attrs), true}};
  }

  Batched batched_marker(const Tensor& node, const BatchedTensors& inputs) const {
    if (node.op().updates_state && inputs[2].has_batch) {
      fail("vmap: each example would update the running statistic ", node.input(1),
           "; call eval() on the layer, or make it with track_running_stats=False");
    }
    const Tensors values = values_of(inputs);
    if (!node.made_by(kCustomGradient)) return {apply_op(node.op(), values, node.attrs()), inputs[0].has_batch};
    std::vector<bool> has_batch;
    for (size_t i = 1; i < inputs.size(); ++i) has_batch.push_back(inputs[i].has_batch);
    const auto rule = [attrs = node.attrs(), has_batch, size = size_](const Tensor& g, const Tensor& y,
                                                                      const Tensors& arguments) {
      BatchedTensors given{{g, true}, {y, true}};
      for (size_t i = 0; i < arguments.size(); ++i) given.push_back({arguments[i], has_batch[i]});
      return gradients_by_example(attrs, given, size);
    };
    return {custom_gradient(op_name(node), inputs[0].spread(size_), {values.begin() + 1, values.end()}, rule), true};
  }

  // `given` is the incoming gradient, the output and the arguments.
  static Tensors gradients_by_example(const Attrs& attrs, const BatchedTensors& given, int64_t size) {
    std::vector<size_t> places;
    const auto of_one = [&](const Tensors& one) {
      const Tensors all = run_gradient_rule(attrs, one[0], one[1], {one.begin() + 2, one.end()});
      Tensors flowing;
      for (size_t i = 0; i < all.size(); ++i) {
        if (all[i]) flowing.push_back(sum_to(all[i], one[places.emplace_back(i) + 2].shape()));
      }
      return flowing;
    };
    const BatchedTensors found = vmap(given[0].value.context(), of_one, given, size);
    Tensors gradients(given.size() - 2);
    for (size_t i = 0; i < found.size(); ++i) gradients[places[i]] = found[i].spread(size);
    return gradients;
  }

  BatchedTensors batched_kernel(const Tensor& node, const BatchedTensors& inputs) const {
    const OpDef& op = node.op();
    const ContextPtr& context = node.context();
    if (size_ == 0) {
      Tensors empty = outputs_of(node);
      for (Tensor& each : empty) each = full(context, stacked_shape(0, each.shape()), {}, each.dtype());
      return all_with(true, empty);
    }
    // The examples' states are all random, so the first will do for the whole batch.
    if (op.is_random)
      return {{apply_op(op, {squeeze(slice(inputs[0].value, 0, 0, 1), Ints{0})}, behind_batch(node.attrs())), true}};
    if (node.made_by(kMatmul) && inputs[0].has_batch && inputs[1].has_batch) {
      const Tensor &a = inputs[0].value, &b = inputs[1].value;
      return {{a.size(-1) == 1 ? a * b : matmul(a, b), true}};
    }
    if (const Tensors outputs = along_an_axis(node, inputs); !outputs.empty()) return all_with(true, outputs);
    if (const Tensors outputs = as_rows(node, inputs); !outputs.empty()) return all_with(true, outputs);
    // A decomposition need not raise where the op does.
    if (op.decompose && !op.may_fail)
      return vmap(context, [&](const Tensors& one) { return op.decompose(one, node.attrs()); }, inputs, size_);
    return all_with(true, one_by_one(node, inputs));
  }

  static Shapes shapes_of(const Tensors& tensors) {
    Shapes shapes;
    for (const Tensor& tensor : tensors) shapes.push_back(tensor.shape());
    return shapes;
  }

  // Each example can be a group of a convolution.
  static Division by_groups(const OpDef& op) {
    const auto axis = [](Arrangement arrangement) -> int64_t { return arrangement == Arrangement::Filter ? 0 : 1; };
    return {{axis(op.input_arrangements[0]), axis(op.input_arrangements[1])}, axis(op.output_arrangement)};
  }

  // The elements that would have to be repeated for each example, or nothing if the division will not do.
  static std::optional<int64_t> cost_of(const Division& division, const BatchedTensors& inputs) {
    if (division.output == Division::kWhole) return std::nullopt;
    int64_t repeated = 0;
    for (size_t i = 0; i < inputs.size(); ++i) {
      const bool is_cut = division.inputs[i] != Division::kWhole;
      if (inputs[i].has_batch && !is_cut) return std::nullopt;
      if (!inputs[i].has_batch && is_cut) repeated += inputs[i].value.count();
    }
    return repeated;
  }

  Tensors along_an_axis(const Tensor& node, const BatchedTensors& inputs) const {
    Attrs attrs = node.attrs();
    Divisions divisions = divisions_of(node.op(), shapes_of(node.inputs()), node.shape(), attrs);
    if (attrs.has("groups")) divisions.push_back(by_groups(node.op()));
    const auto cost = [&](const Division& division) { return cost_of(division, inputs).value_or(INT64_MAX); };
    const auto best = std::ranges::min_element(divisions, {}, cost);
    if (best == divisions.end() || !cost_of(*best, inputs)) return {};
    Tensors operands;
    for (size_t i = 0; i < inputs.size(); ++i) {
      const int64_t axis = best->inputs[i];
      operands.push_back(axis == Division::kWhole
                             ? inputs[i].value
                             : flatten(moveaxis(inputs[i].spread(size_), 0, axis), axis, axis + 1));
    }
    Shape joined = node.shape();
    joined[best->output] *= size_;
    if (attrs.has("shape")) attrs = attrs.with("shape", joined);
    if (attrs.has("groups") && best + 1 == divisions.end()) attrs = attrs.with("groups", attrs.one("groups") * size_);
    Tensors outputs = outputs_of(apply_op(node.op(), operands, attrs));
    for (Tensor& output : outputs) {
      Shape apart = output.shape();
      apart[best->output] /= size_;
      apart.insert(apart.begin() + best->output, size_);
      output = moveaxis(reshape(output, apart), best->output, 0);
    }
    return outputs;
  }

  // An op on one row or one number has no axis to cut, but may have one if it is given a batch of them.
  Tensors as_rows(const Tensor& node, const BatchedTensors& inputs) const {
    if (node.rank() > 1 || std::ranges::count(inputs, true, &Batched::has_batch) != 1) return {};
    const OpDef& op = node.op();
    const Tensors operands = values_of(inputs);
    const Shape shape = stacked_shape(size_, node.shape());
    if (!divisions_of(op, shapes_of(node.inputs()), node.shape(), node.attrs()).empty()) return {};
    const Divisions divisions = divisions_of(op, shapes_of(operands), shape, node.attrs());
    if (divisions.empty() || cost_of(divisions[0], inputs) != 0 || op.infer(op, operands, node.attrs()).shape != shape)
      return {};
    return outputs_of(apply_op(op, operands, node.attrs()));
  }

  Tensors one_by_one(const Tensor& node, const BatchedTensors& inputs) const {
    Tensors batches;
    for (const Batched& input : inputs) {
      if (input.has_batch) batches.push_back(input.value);
    }
    const auto step = [&](const Tensors& examples) {
      auto example = examples.begin();
      Tensors operands;
      for (const Batched& input : inputs) operands.push_back(input.has_batch ? *example++ : input.value);
      return outputs_of(apply_op(node.op(), operands, node.attrs()));
    };
    return scan(node.context(), step, {}, batches, size_);
  }

  // One loop for all examples. A carry needs the batch if it has it on any step.
  BatchedTensors batched_scan(const ScanBody& body, BatchedTensors inputs) const {
    const Tensors nodes = topological_order(body.results);
    BatchedTensors arguments, results;
    for (bool grows = true; std::exchange(grows, false);) {
      arguments.clear();
      for (const Tensor& one : body.arguments) {
        const bool has_batch = inputs[arguments.size()].has_batch;
        const Shape shape = has_batch ? stacked_shape(size_, one.shape()) : one.shape();
        arguments.push_back({argument(one.context(), {one.dtype(), shape}), has_batch});
      }
      results = apply(body, nodes, arguments);
      for (size_t i = 0; i < body.carries; ++i) {
        if (!results[i].has_batch && !inputs[i].has_batch) continue;
        grows |= !inputs[i].has_batch;
        inputs[i] = {inputs[i].spread(size_), true};
        results[i] = {results[i].spread(size_), true};
      }
    }
    const auto swap_batch_and_steps = [](Batched& each) {
      if (each.has_batch) each.value = swapaxes(each.value, 0, 1);
    };
    std::for_each_n(inputs.begin() + body.carries, body.sliced, swap_batch_and_steps);
    ScanBody of_all = body;
    of_all.arguments = values_of(arguments);
    of_all.results = values_of(results);
    const Tensors outputs = apply_scan(std::move(of_all), values_of(inputs));
    for (size_t i = 0; i < results.size(); ++i) results[i].value = outputs[i];
    std::for_each(results.begin() + body.carries, results.end(), swap_batch_and_steps);
    return results;
  }

  const Trace& trace_;
  int64_t size_;
};

}  // namespace

BatchedTensors all_with(bool has_batch, const Tensors& values) {
  BatchedTensors tensors;
  for (const Tensor& value : values) tensors.push_back({value, has_batch});
  return tensors;
}

Tensor Batched::spread(int64_t size) const {
  return has_batch ? value : broadcast_to(value, stacked_shape(size, value.shape()));
}

BatchedTensors vmap(const ContextPtr& context, const TensorFunction& function, const BatchedTensors& inputs,
                    int64_t size) {
  if (size < 0) fail("vmap: axis_size cannot be ", size);
  const Trace trace(context);
  Function traced;
  Tensors examples;
  BatchedTensors batches;
  for (const Batched& input : inputs) {
    if (!input.has_batch) {
      examples.push_back(input.value);
      continue;
    }
    if (input.value.rank() == 0 || input.value.size(0) != size)
      fail("vmap: ", input.value, " does not have ", size, " examples on axis 0");
    examples.push_back(traced.arguments.emplace_back(argument_for_slice(input.value)));
    batches.push_back(input);
  }
  traced.results = trace.checked("vmap", function(examples));
  return Batcher(trace, size).apply(traced, trace.nodes(traced.results), batches);
}

}  // namespace gradloom

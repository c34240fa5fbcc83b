#include "gradloom/ops/scan.h"

#include <cmath>
#include <map>

#include "gradloom/core/node_map.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/markers.h"
#include "gradloom/ops/sources.h"
#include "gradloom/ops/views.h"

namespace gradloom {
namespace {

const ScanBody& body_in(const Attrs& attrs) { return *static_cast<const ScanBody*>(attrs.payload("body")); }

TensorType scan_output_type(const ScanBody& body, size_t index) {
  const Tensor& result = body.results[index];
  return {result.dtype(), index < body.carries ? result.shape() : stacked_shape(body.length, result.shape())};
}

// A random state for each step, of 96 random bits.
Tensor random_states(const ContextPtr& context, int64_t length) {
  const Tensor bits = astype(random_uniform(context, {length, 4}) * 0x1p24, DType::Int64);
  return slice(bits, 1, 0, 2) * 0x1p24 + slice(bits, 1, 2, 2);
}

// Makes the body's random ops read a state that is sliced like the xs. A step then draws the same numbers whenever it
// is computed again.
void draw_for_each_step(ScanBody& body, const Trace& trace, Tensors& inputs) {
  Tensor state;
  int64_t stream = -2;  // Planning leaves negative streams as they are.
  body.results = replaced(body.results, [&](const Tensor& node) {
    if (!trace.draws(node)) return trace.made(node) ? Tensor() : node;
    if (!state) state = argument(trace.context(), node.input(0).type());
    return apply_op(node.op(), {state}, node.attrs().with("stream", stream--));
  });
  if (!state) return;
  body.arguments.push_back(state);
  inputs.push_back(random_states(trace.context(), body.length));
  ++body.sliced;
}

// The updates of a running statistic over all steps come to one, whose addend is a carry that starts as zeros.
class Statistics {
 public:
  // Adds the carries before the body's own.
  Statistics(ScanBody& body, const Trace& trace, Tensors& inputs) {
    for (const Tensor& update : trace.state_updates(body.results)) {
      const Tensor& state = update.input(1);
      if (std::ranges::count(states_, state.node(), &Tensor::node) == 0) {
        states_.insert(states_.begin(), state);
        keeps_.insert(keeps_.begin(), 1);
        inputs.insert(inputs.begin(), full_like(state, 0));
        body.arguments.insert(body.arguments.begin(), argument(trace.context(), state.type()));
        body.results.insert(body.results.begin(), body.arguments[0]);
        ++body.carries;
      }
      const size_t place = std::ranges::find(states_, state.node(), &Tensor::node) - states_.begin();
      const double keep = update.attrs().real("keep");
      body.results[place] = astype(body.results[place] * keep + update.input(2), state.dtype());
      keeps_[place] *= std::pow(keep, body.length);
    }
  }

  // The scan's own outputs. A graph that computes any of them makes the updates, once.
  Tensors updated_by(const Tensors& outputs) const {
    Tensors own(outputs.begin() + states_.size(), outputs.end());
    if (states_.empty()) return own;
    Tensor updates = outputs[0];
    for (size_t i = 0; i < states_.size(); ++i) updates = updating_state(updates, states_[i], keeps_[i], outputs[i]);
    const auto pass_on = [](const Tensor& g, const Tensor&, const Tensors&) { return Tensors{g, {}}; };
    for (Tensor& output : own) output = custom_gradient("scan", output, {output, updates}, pass_on);
    return own;
  }

 private:
  Tensors states_;
  std::vector<double> keeps_;
};

Tensors residuals_of(const ScanBody& body) {
  Tensors residuals(body.arguments.begin(), body.arguments.begin() + body.carries);
  for (const Tensor& node : topological_order(body.results)) {
    if (node.inputs().empty() || node.op().kind == OpKind::View || node.made_by(kOutput)) continue;
    std::ranges::copy(outputs_of(node), std::back_inserter(residuals));
  }
  return residuals;
}

bool accepts_body(const OpDef&, const Tensors& inputs, const Attrs& attrs) {
  const ScanBody& body = body_in(attrs);
  const size_t count = inputs.size();
  if (body.length < 1 || body.arguments.size() != count || body.results.empty() ||
      body.carries > std::min(count, body.results.size()) || body.sliced > count - body.carries)
    return false;
  NodeSet given;
  for (size_t i = 0; i < count; ++i) {
    const Tensor& argument = body.arguments[i];
    TensorType type = argument.type();
    if (i >= body.carries && i < body.carries + body.sliced) type.shape = stacked_shape(body.length, type.shape);
    if (!argument.made_by(kArgument) || !given.insert(argument.node()) || inputs[i].type() != type) return false;
    if (i < body.carries && body.results[i].type() != type) return false;
  }
  return std::ranges::all_of(topological_order(body.results), [&](const Tensor& node) {
    return node.op().kind != OpKind::Leaf || given.contains(node.node());
  });
}

}  // namespace

const OpDef kScan{
    .name = "scan",
    .attributes = {{"body", AttrType::Payload}},
    .infer = [](const OpDef&, const Tensors&, const Attrs& attrs) { return scan_output_type(body_in(attrs), 0); },
    .accepts = accepts_body,
    .infer_more =
        [](const Tensors&, const Attrs& attrs) {
          const ScanBody& body = body_in(attrs);
          std::vector<TensorType> types;
          for (size_t i = 1; i < body.results.size(); ++i) types.push_back(scan_output_type(body, i));
          return types;
        },
    .is_opaque = true,
    .may_fail = true};

const ScanBody& body_of(const Tensor& scan) { return body_in(scan.attrs()); }

OutputKey output_key(const Tensor& tensor) {
  if (tensor.made_by(kOutput)) return {tensor.input(0).node(), tensor.attrs().one("index")};
  return {tensor.node(), 0};
}

Tensors scan(const ContextPtr& context, const TensorFunction& step, const Tensors& init, const Tensors& xs,
             int64_t length, bool reverse) {
  if (length < 0) fail("scan: length cannot be ", length);
  const Trace trace(context);
  ScanBody body{{}, init.size(), xs.size(), length, reverse};
  for (const Tensor& start : init) body.arguments.push_back(argument(start.context(), start.type()));
  for (const Tensor& x : xs) {
    if (x.rank() == 0 || x.size(0) != length) fail("scan: ", x, " in xs does not have ", length, " steps on axis 0");
    body.arguments.push_back(argument_for_slice(x));
  }
  body.results = trace.checked("scan", step(body.arguments));
  for (size_t i = 0; i < init.size(); ++i) {
    const Tensor& next = body.results.at(i);
    if (next.type() != init[i].type())
      fail<TypeError>("scan: a carry must keep its dtype and shape, but ", init[i], " becomes ", next);
  }
  Tensors inputs = init;
  inputs.insert(inputs.end(), xs.begin(), xs.end());
  const Statistics statistics(body, trace, inputs);
  return statistics.updated_by(scan_traced(std::move(body), trace, std::move(inputs)));
}

Tensors scan_traced(ScanBody body, const Trace& trace, Tensors inputs) {
  draw_for_each_step(body, trace, inputs);
  const Tensors shared = close_over(body, trace, [](const Tensor& node) { return node.op().is_opaque; });
  inputs.insert(inputs.end(), shared.begin(), shared.end());
  return apply_scan(std::move(body), std::move(inputs));
}

Tensors apply_scan(ScanBody body, Tensors inputs, Residuals residuals) {
  if (body.results.empty()) return {};
  const ContextPtr context = body.results[0].context();
  const size_t count = body.results.size();
  if (body.length == 0) {
    inputs.resize(body.carries);
    for (size_t i = body.carries; i < count; ++i)
      inputs.push_back(full(context, scan_output_type(body, i).shape, {}, body.results[i].dtype()));
    return inputs;
  }
  Tensors wanted = body.results;
  if (residuals == Residuals::Offered) std::ranges::copy(residuals_of(body), std::back_inserter(wanted));
  // No value is stacked twice, and the slices of an input are not stacked at all.
  std::map<OutputKey, Tensor> given;
  for (size_t i = body.carries; i < body.carries + body.sliced; ++i) given[output_key(body.arguments[i])] = inputs[i];
  std::map<OutputKey, size_t> places;
  body.results.resize(body.carries);
  for (size_t i = body.carries; i < wanted.size(); ++i) {
    const OutputKey key = output_key(wanted[i]);
    if (!given.contains(key) && places.emplace(key, body.results.size()).second) body.results.push_back(wanted[i]);
  }
  if (inputs.empty()) {  // A node has its context from its inputs.
    inputs.push_back(literal(context, {}, DType::Bool));
    body.arguments.push_back(argument(context, inputs[0].type()));
  }
  const auto held = std::make_shared<ScanBody>(std::move(body));
  const Tensors all = held->results.empty() ? Tensors() : outputs_of(apply_op(kScan, inputs, {{"body", held}}));
  Tensors outputs(all.begin(), all.begin() + held->carries);
  for (size_t i = held->carries; i < count; ++i) {
    const OutputKey key = output_key(wanted[i]);
    outputs.push_back(given.contains(key) ? given.at(key) : all[places.at(key)]);
  }
  return outputs;
}

}  // namespace gradloom

#include "gradloom/ops/markers.h"

#include "gradloom/core/callback_scope.h"
#include "gradloom/core/leaves.h"
#include "gradloom/ops/checks.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/reference_loop.h"
#include "gradloom/ops/rows.h"

namespace gradloom {
namespace {

struct CustomRule {
  std::string name;
  GradientRule rule;
};

const CustomRule& custom_rule(const Attrs& attrs) { return *static_cast<const CustomRule*>(attrs.payload("rule")); }

Tensors run_custom_rule(const Tensor& y, const Tensor& g) {
  Tensors gradients = run_gradient_rule(y.attrs(), g, y, {y.inputs().begin() + 1, y.inputs().end()});
  gradients.insert(gradients.begin(), Tensor());
  return gradients;
}

struct HostCall {
  std::vector<TensorType> types;
  HostFunctionOfSeveral function;
};

const HostCall& host_call_of(const Attrs& attrs) { return *static_cast<const HostCall*>(attrs.payload("call")); }

void host_call_loop(const ReferenceCall& call) {
  const auto start = [](const HostOperand& array) {
    return array.buffer + byte_size(array.dtype, array.layout.offset);
  };
  std::vector<const void*> inputs;
  std::vector<void*> outputs;
  for (const HostOperand& input : call.in) inputs.push_back(start(input));
  for (const HostOperand& output : call.out) outputs.push_back(start(output));
  host_function(call.attrs)(inputs, outputs);
}

bool is_writable(const Tensor& x) { return x.made_by(kState) || x.made_by(kParam) || x.made_by(kInput); }

bool accepts_state_update(const OpDef&, const Tensors& inputs, const Attrs&) {
  return inputs.size() == 3 && is_writable(inputs[1]) && inputs[1].type() == inputs[2].type();
}

}  // namespace

const OpDef kStopGradient{.name = "stop_gradient",
                          .kind = OpKind::Identity,
                          .infer = same_type,
                          .accepts = one_input,
                          .stops_gradient = true};
const OpDef kCustomGradient{.name = "custom_gradient",
                            .kind = OpKind::Identity,
                            .attributes = {{"rule", AttrType::Payload}},
                            .infer = same_type,
                            .gradient = run_custom_rule};
const OpDef kGradientResult{.name = "gradient",
                            .kind = OpKind::Identity,
                            .infer = same_type,
                            .accepts = one_input,
                            .gradient = [](const Tensor&, const Tensor& g) { return Tensors{g}; }};
const OpDef kUpdateState{.name = "update_state",
                         .kind = OpKind::Identity,
                         .attributes = {{"keep", AttrType::Real}},
                         .infer = same_type,
                         .accepts = accepts_state_update,
                         .gradient = [](const Tensor&, const Tensor& g) { return Tensors{g, {}, {}}; },
                         .updates_state = true};
const OpDef kHostCall{
    .name = "host_call",
    .attributes = {{"call", AttrType::Payload}},
    .infer = [](const OpDef&, const Tensors&, const Attrs& attrs) { return host_call_of(attrs).types[0]; },
    .infer_more =
        [](const Tensors&, const Attrs& attrs) {
          const auto& types = host_call_of(attrs).types;
          return std::vector(types.begin() + 1, types.end());
        },
    .reference = host_call_loop,
    .is_opaque = true,
    .may_fail = true};

Tensor stop_gradient(const Tensor& x) { return apply_op(kStopGradient, {x}); }

Tensor custom_gradient(const std::string& name, const Tensor& value, const Tensors& arguments, GradientRule rule) {
  Tensors inputs = arguments;
  inputs.insert(inputs.begin(), value);
  return apply_op(kCustomGradient, inputs, {{"rule", std::make_shared<CustomRule>(CustomRule{name, std::move(rule)})}});
}

Tensors run_gradient_rule(const Attrs& attrs, const Tensor& g, const Tensor& y, const Tensors& arguments) {
  const auto& [name, rule] = custom_rule(attrs);
  if (!rule) fail("grad: the op ", name, " has no gradient");
  Tensors gradients = rule(g, y, arguments);
  if (gradients.size() != arguments.size()) {
    fail(name, ": its gradient gave ", gradients.size(), " tensors for ", arguments.size(), " arguments");
  }
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!gradients[i]) continue;
    check_same_context(name, arguments[i], gradients[i]);
    if (broadcast_shapes(arguments[i].shape(), gradients[i].shape()) != gradients[i].shape()) {
      fail(name, ": its gradient gave ", gradients[i], " for the argument ", arguments[i]);
    }
  }
  return gradients;
}

std::string op_name(const Tensor& tensor) {
  if (tensor.made_by(kOutput)) return op_name(tensor.input(0));
  if (tensor.made_by(kArgExtreme)) return tensor.attrs().flag("largest") ? "argmax" : "argmin";
  return tensor.made_by(kCustomGradient) ? custom_rule(tensor.attrs()).name : std::string(tensor.op().name);
}

Tensor updating_state(const Tensor& value, const Tensor& state, double keep, const Tensor& addend) {
  if (!is_writable(state)) {
    fail("a running statistic must be state, which can be written, and ", state, " is a ", state.op().name);
  }
  if (state.shape() != addend.shape()) fail("cannot add ", addend, " to the running statistic ", state);
  return apply_op(kUpdateState, {value, state, stop_gradient(astype(addend, state.dtype()))}, {{"keep", keep}});
}

Tensor host_call(const Tensors& inputs, const TensorType& type, HostFunction function) {
  return host_call_of_several(inputs, {type}, [function = std::move(function)](const auto& data, const auto& outputs) {
    function(data, outputs[0]);
  })[0];
}

Tensors host_call_of_several(const Tensors& inputs, std::vector<TensorType> types, HostFunctionOfSeveral function) {
  if (inputs.empty() || types.empty()) fail("host_call: needs at least one tensor and one result");
  auto guarded = [context = inputs[0].context().get(), function = std::move(function)](const auto& data,
                                                                                       const auto& outputs) {
    const CallbackScope scope(context);
    function(data, outputs);
  };
  return outputs_of(apply_op(kHostCall, inputs,
                             {{"call", std::make_shared<HostCall>(HostCall{std::move(types), std::move(guarded)})}}));
}

const HostFunctionOfSeveral& host_function(const Attrs& attrs) { return host_call_of(attrs).function; }

OpList marker_ops() { return {&kStopGradient, &kCustomGradient, &kGradientResult, &kUpdateState, &kHostCall}; }

}  // namespace gradloom

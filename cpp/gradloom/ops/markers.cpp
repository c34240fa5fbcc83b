#include "gradloom/ops/markers.h"

#include "gradloom/core/callback_scope.h"
#include "gradloom/core/leaves.h"
#include "gradloom/ops/checks.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/rows.h"

namespace gradloom {
namespace {

struct CustomRule {
  std::string name;
  GradientRule rule;
};

const CustomRule& custom_rule(const Tensor& y) { return *static_cast<const CustomRule*>(y.attrs().payload.get()); }

Tensors run_custom_rule(const Tensor& y, const Tensor& g) {
  const auto& [name, rule] = custom_rule(y);
  if (!rule) fail("grad: the op ", name, " has no gradient");
  const Tensors arguments(y.inputs().begin() + 1, y.inputs().end());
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
  gradients.insert(gradients.begin(), Tensor());
  return gradients;
}

}  // namespace

const OpDef kStopGradient{
    .name = "stop_gradient", .kind = OpKind::Identity, .infer = same_type, .stops_gradient = true};
const OpDef kCustomGradient{
    .name = "custom_gradient", .kind = OpKind::Identity, .infer = same_type, .gradient = run_custom_rule};
const OpDef kUpdateState{.name = "update_state",
                         .kind = OpKind::Identity,
                         .infer = same_type,
                         .gradient = [](const Tensor&, const Tensor& g) { return Tensors{g, {}, {}}; },
                         .updates_state = true};
const OpDef kHostCall{
    .name = "host_call",
    .infer = [](const OpDef&, const Tensors&,
                const Attrs& attrs) { return TensorType{static_cast<DType>(attrs.one("dtype")), attrs.list("shape")}; },
    .is_opaque = true,
    .may_fail = true};

Tensor stop_gradient(const Tensor& x) { return apply_op(kStopGradient, {x}); }

Tensor custom_gradient(const std::string& name, const Tensor& value, const Tensors& arguments, GradientRule rule) {
  Tensors inputs = arguments;
  inputs.insert(inputs.begin(), value);
  return apply_op(kCustomGradient, inputs,
                  {.payload = std::make_shared<CustomRule>(CustomRule{name, std::move(rule)})});
}

std::string op_name(const Tensor& tensor) {
  if (tensor.made_by(kArgExtreme)) return tensor.attrs().one("largest") ? "argmax" : "argmin";
  return tensor.made_by(kCustomGradient) ? custom_rule(tensor).name : std::string(tensor.op().name);
}

Tensor updating_state(const Tensor& value, const Tensor& state, double keep, const Tensor& addend) {
  if (!state.made_by(kState) && !state.made_by(kParam) && !state.made_by(kInput)) {
    fail("a running statistic must be state, which can be written, and ", state, " is a ", state.op().name);
  }
  if (state.shape() != addend.shape()) fail("cannot add ", addend, " to the running statistic ", state);
  return apply_op(kUpdateState, {value, state, stop_gradient(astype(addend, state.dtype()))},
                  {.scalar = Scalar::of_real(keep)});
}

Tensor host_call(const Tensors& inputs, const TensorType& type, HostFunction function) {
  if (inputs.empty()) fail("host_call: needs at least one tensor");
  auto guarded = [context = inputs[0].context().get(), function = std::move(function)](const auto& data, void* output) {
    const CallbackScope scope(context);
    function(data, output);
  };
  return apply_op(kHostCall, inputs,
                  {.lists = {{"dtype", {static_cast<int64_t>(type.dtype)}}, {"shape", type.shape}},
                   .payload = std::make_shared<HostFunction>(std::move(guarded))});
}

const HostFunction& host_function(const Attrs& attrs) { return *static_cast<const HostFunction*>(attrs.payload.get()); }

}  // namespace gradloom

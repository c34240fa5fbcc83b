// Ops that steer gradients, update state or call the user's own code.
#pragma once

#include <functional>

#include "gradloom/core/tensor.h"

namespace gradloom {

extern const OpDef kStopGradient, kCustomGradient, kUpdateState, kHostCall;
// Marks what grad() returned. Gradient rules compare and sort, so a second derivative that finds only such ops in its
// way is zero, and not the caller's mistake.
extern const OpDef kGradientResult;

Tensor stop_gradient(const Tensor& x);

// Gives one gradient per argument; an undefined one means that none flows.
using GradientRule = std::function<Tensors(const Tensor& incoming, const Tensor& output, const Tensors& arguments)>;
// `value`, whose gradient goes to `arguments` by `rule` instead of through the ops that made it. With an empty rule,
// asking for the gradient is an error that gives `name`.
Tensor custom_gradient(const std::string& name, const Tensor& value, const Tensors& arguments, GradientRule rule);
// Runs the rule in the attributes of such a tensor, and checks what it gives.
Tensors run_gradient_rule(const Attrs& attrs, const Tensor& incoming, const Tensor& output, const Tensors& arguments);
// What to call the op that made `tensor`.
std::string op_name(const Tensor& tensor);

// `value`; a graph that computes it also sets `state` to keep * state + addend.
Tensor updating_state(const Tensor& value, const Tensor& state, double keep, const Tensor& addend);

// Gets row-major host memory. Backends on other devices refuse it.
using HostFunction = std::function<void(const std::vector<const void*>& inputs, void* output)>;
Tensor host_call(const Tensors& inputs, const TensorType& type, HostFunction function);
using HostFunctionOfSeveral =
    std::function<void(const std::vector<const void*>& inputs, const std::vector<void*>& outputs)>;
Tensors host_call_of_several(const Tensors& inputs, std::vector<TensorType> types, HostFunctionOfSeveral function);
const HostFunctionOfSeveral& host_function(const Attrs& attrs);

}  // namespace gradloom

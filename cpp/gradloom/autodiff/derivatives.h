// Derivatives of functions, all built from the ops' gradient rules.
#pragma once

#include "gradloom/ops/function.h"

namespace gradloom {

// The function's results at `primals`, and then their derivatives in the direction of `tangents`.
Tensors jvp(const ContextPtr& context, const TensorFunction& function, const Tensors& primals, const Tensors& tangents);

// For each result of the function, its derivative with respect to each input, with the axes of both.
std::vector<Tensors> jacobian(const ContextPtr& context, const TensorFunction& function, const Tensors& inputs);

// Gives its results, and a rule from their gradients to those of its arguments, each undefined where none flows.
using FunctionWithRule = std::function<std::pair<Tensors, TensorFunction>(const Tensors&)>;
// The function's results, whose gradients go to `arguments` by its rule, and to all else as they would without it.
Tensors apply_with_rule(const ContextPtr& context, const std::string& name, const FunctionWithRule& function,
                        const Tensors& arguments);

}  // namespace gradloom

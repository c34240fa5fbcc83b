// Functions of tensors as graphs, which is how the transforms and `scan` hold them.
#pragma once

#include "gradloom/core/tensor.h"

namespace gradloom {

using TensorFunction = std::function<Tensors(const Tensors&)>;

// A leaf without a value, which stands for whatever a function is given.
extern const OpDef kArgument;
Tensor argument(const ContextPtr& context, TensorType type);
// The same for one slice of `stacked` along its first axis.
Tensor argument_for_slice(const Tensor& stacked);
// The shape with one more axis in front.
Shape stacked_shape(int64_t count, Shape shape);

// Marks the start of a trace. What is older cannot depend on the trace's arguments: the function closes over it.
class Trace {
 public:
  explicit Trace(const ContextPtr& context) : start_(argument(context, {})) {}
  const ContextPtr& context() const { return start_.context(); }
  bool made(const Tensor& tensor) const { return tensor.node()->id > start_.node()->id; }
  // The roots and what the trace made for them, each after its inputs, with the older tensors that those read.
  Tensors nodes(const Tensors& roots) const;
  // Whether the traced function itself draws this from the context's random state, and so does on every call.
  bool draws(const Tensor& tensor) const;
  // Throws unless the results of the transform `name` are in this context.
  Tensors checked(std::string_view name, Tensors results) const;
  // The function's own updates of running statistics, in the order in which it made them.
  Tensors state_updates(const Tensors& results) const;

 private:
  Tensor start_;
};

struct Function {
  Tensors arguments, results;

  // The results, for these values of the arguments.
  Tensors operator()(const Tensors& values) const;
};

// The roots, rebuilt with each tensor for which `replacement` gives one exchanged for that.
Tensors replaced(const Tensors& roots, const std::function<Tensor(const Tensor&)>& replacement);

// Gives the function one more argument for each tensor that it reads and that does not depend on its arguments, and
// returns those tensors. What `stays_inside` holds for counts as depending on them.
Tensors close_over(Function& function, const Trace& trace, const TensorTest& stays_inside = {});

}  // namespace gradloom

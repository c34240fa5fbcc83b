// A loop whose body is built and planned once.
#pragma once

#include "gradloom/ops/function.h"

namespace gradloom {

// The arguments are the carries, one slice of each of the `sliced` tensors, and the tensors that all steps share. The
// results are the next carries, and the values to stack. It reads nothing but its arguments and literals.
struct ScanBody : Function {
  size_t carries = 0, sliced = 0;
  int64_t length = 0;
  bool reverse = false;
};

// Has an input for each argument of its "body", and an output for each result. Planning turns it into a loop.
extern const OpDef kScan;
const ScanBody& body_of(const Tensor& scan);

// Which node's output a tensor is. Several tensors may be the same output of one node.
using OutputKey = std::pair<const Node*, int64_t>;
OutputKey output_key(const Tensor& tensor);

// `step` maps the carries and a slice of each of `xs` to the next carries and to any more tensors. Gives the last
// carries, and each of the others for all steps along a new first axis.
Tensors scan(const ContextPtr& context, const TensorFunction& step, const Tensors& init, const Tensors& xs,
             int64_t length, bool reverse = false);
// The same for a body that `trace` has made, and that may still read other tensors than its arguments.
Tensors scan_traced(ScanBody body, const Trace& trace, Tensors inputs);

// So that a gradient need not run the loop again, the node can also stack every value of its body. Those that nothing
// reads cost nothing, as planning drops them.
enum class Residuals { Offered, None };
Tensors apply_scan(ScanBody body, Tensors inputs, Residuals residuals = Residuals::Offered);

}  // namespace gradloom

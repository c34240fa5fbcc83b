// A graph: tensors to compute, and leaves to overwrite. It is a value, so a copy can be extended freely.
#pragma once

#include "gradloom/core/tensor.h"

namespace gradloom {

// Every value in a run, outputs included, is computed from what the leaves held before the run.
struct Write {
  Tensor target;
  Tensor value;
};

struct Gradient {
  Tensor param;
  Tensor value;
};

struct Graph {
  ContextPtr context;
  Tensors outputs;
  std::vector<Write> writes;
  // Computed on every run for the errors that they may raise, and not returned.
  Tensors checked;
  // Set by a pass: values that the roots need, which are computed in this order and as early as they can be.
  Tensors milestones;
  // The most bytes that the arena may have. The plan recomputes values to stay within them.
  std::optional<int64_t> memory_budget;
  // Set by backward(); a run stores them in the parameters' accumulators. optimize() consumes them.
  std::vector<Gradient> gradients;
  bool accumulates = false;
  // The parameters that backward() found, and the optimizer state that optimize() uses.
  Tensors params;
  Tensors optimizer_state;
  // Each parameter's step count, as an element of a tensor that may also hold those of other parameters.
  std::vector<std::pair<Tensor, int64_t>> step_counts;
  // Parameters and state count as constants, with the values that they have when the graph is compiled.
  bool frozen = false;
  // Off for a mere look at a value: running statistics and the random state then stay as they are.
  bool has_side_effects = true;

  Graph(ContextPtr context, const Tensors& outputs);

  Graph extended(const Tensors& more_outputs) const;
  Graph assigning(const Tensor& target, const Tensor& value) const;
  Graph freezing() const;

  // The outputs and checked tensors, then the values of the writes and gradients.
  Tensors roots() const;
  void zero_grad() const;
  void reset_optimizer() const;
};

}  // namespace gradloom

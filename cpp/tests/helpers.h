// What the tests share.
#pragma once

#include <doctest/doctest.h>

#include <functional>

#include "gradloom/gradloom.h"

namespace gradloom::testing {

using Values = std::vector<double>;
using Build = std::function<Graph(const ContextPtr&)>;

ContextPtr reference_context();
ContextPtr cpu_context(int threads = 1, const std::string& isa = {});
// The available instruction sets, without those that differ from another only in their quantized products.
std::vector<std::string> float_isas();

Tensor leaf_of(const ContextPtr& context, const OpDef& role, const Shape& shape, const Values& values,
               DType dtype = DType::Float32);
// Uniform in [-1, 1). Contexts with the same history give the same values.
Tensor random_leaf(const ContextPtr& context, const OpDef& role, const Shape& shape, DType dtype = DType::Float32);
// An int64 input with scattered values below `limit`.
Tensor indices_below(const ContextPtr& context, const Shape& shape, int64_t limit);

Values values_of(const Tensor& tensor);
// Runs once, and gives each output.
std::vector<Values> run(Runner& runner);
// The largest difference over the largest expected magnitude. Infinite if the sizes, or the NaNs and infinities,
// differ.
double relative_error(const Values& actual, const Values& expected);

inline constexpr double kTolerance = 2e-5;
// The outputs of two runs, then the leaves that the graph writes.
std::vector<Values> outcome_of(const Graph& graph);
// Compares `cpu`, on each of float_isas() and on several thread counts, with `reference`.
void compare_graph(const std::string& name, const Build& build, double tolerance = kTolerance);
// Compares a function of random parameters, and its gradients.
void compare(const std::string& name, const std::vector<Shape>& shapes,
             const std::function<Tensor(const Tensors&)>& function, double tolerance = kTolerance);
// The same values in an input, so that no work on them moves to the setup.
Tensor fed(const Tensor& param);

// `y`, and the gradient of a random weighting of it for every parameter that it depends on.
Graph with_gradients(const Tensor& y);
// One training step of a network with convolution, batch norm, pooling, a residual and dropout.
Graph convolutional_step(const ContextPtr& context, int64_t batch, Optimizer& optimizer);

}  // namespace gradloom::testing

#include "helpers.h"

#include <cmath>

namespace gradloom::testing {
namespace {

Values decoded(const TensorType& type, const std::function<void(void*)>& read) {
  Values values(element_count(type.shape));
  std::vector<int64_t> memory(values.size() + 1);
  read(memory.data());
  for (size_t i = 0; i < values.size(); ++i) values[i] = load_scalar(memory.data(), i, type.dtype).real;
  return values;
}

}  // namespace

ContextPtr reference_context() { return Context::create(make_reference_backend()); }

ContextPtr cpu_context(int threads, const std::string& isa) {
  return Context::create(make_cpu_backend({.threads = threads, .isa = isa}));
}

std::vector<std::string> float_isas() {
  std::vector<std::string> isas = available_isas();
  std::erase_if(isas, [](const std::string& isa) { return isa.ends_with("_vnni") || isa.ends_with("_sdot"); });
  return isas;
}

Tensor leaf_of(const ContextPtr& context, const OpDef& role, const Shape& shape, const Values& values, DType dtype) {
  REQUIRE(element_count(shape) == std::ssize(values));
  std::vector<int64_t> memory(values.size() + 1);
  for (size_t i = 0; i < values.size(); ++i) store_scalar(memory.data(), i, dtype, Scalar::of_real(values[i]));
  const Tensor leaf = make_leaf(context, role, shape, dtype);
  leaf.storage().write(memory.data());
  return leaf;
}

Tensor random_leaf(const ContextPtr& context, const OpDef& role, const Shape& shape, DType dtype) {
  const Tensor leaf = make_leaf(context, role, shape, dtype);
  fill_uniform(leaf, -1, 1);
  return leaf;
}

Tensor indices_below(const ContextPtr& context, const Shape& shape, int64_t limit) {
  Values values(element_count(shape));
  for (size_t i = 0; i < values.size(); ++i) values[i] = (i * i + 7919 * i + 3) / 3 % limit;
  return leaf_of(context, kInput, shape, values, DType::Int64);
}

Values values_of(const Tensor& tensor) {
  return decoded(tensor.type(), [&](void* memory) { read_tensor(tensor, memory); });
}

std::vector<Values> run(Runner& runner) {
  runner.compute();
  std::vector<Values> outputs;
  for (const Tensor& output : runner.graph().outputs)
    outputs.push_back(decoded(output.type(), [&](void* memory) { runner.read_output(outputs.size(), memory); }));
  return outputs;
}

double relative_error(const Values& actual, const Values& expected) {
  if (actual.size() != expected.size()) return INFINITY;
  double error = 0, scale = 1e-30;
  for (size_t i = 0; i < actual.size(); ++i) {
    if (std::isfinite(actual[i]) && std::isfinite(expected[i])) {
      error = std::max(error, std::abs(actual[i] - expected[i]));
      scale = std::max(scale, std::abs(expected[i]));
    } else if (actual[i] != expected[i] && !(std::isnan(actual[i]) && std::isnan(expected[i]))) {
      return INFINITY;
    }
  }
  return error / scale;
}

std::vector<Values> outcome_of(const Graph& graph) {
  const auto runner = Runner::create(graph);
  std::vector<Values> outcome = run(*runner);
  if (graph.context->backend().name() == "reference" && graph.writes.empty()) {
    const std::vector<Values> again = outcome;  // The reference is slow, and only writes could change its results.
    outcome.insert(outcome.end(), again.begin(), again.end());
  } else {
    for (Values& values : run(*runner)) outcome.push_back(std::move(values));
  }
  for (const Tensor& param : graph.params) outcome.push_back(values_of(param));
  return outcome;
}

void compare_graph(const std::string& name, const Build& build, double tolerance) {
  const std::vector<Values> expected = outcome_of(build(reference_context()));
  for (const std::string& isa : float_isas()) {
    for (const int threads : {1, 3}) {
      const std::vector<Values> actual = outcome_of(build(cpu_context(threads, isa)));
      REQUIRE(actual.size() == expected.size());
      for (size_t i = 0; i < actual.size(); ++i) {
        INFO(name, " on ", isa, " with ", threads, " threads, result ", i);
        CHECK(relative_error(actual[i], expected[i]) <= tolerance);
      }
    }
  }
}

void compare(const std::string& name, const std::vector<Shape>& shapes,
             const std::function<Tensor(const Tensors&)>& function, double tolerance) {
  std::string described = name;
  for (const Shape& shape : shapes) described += " " + show(shape);
  const auto build = [&](const ContextPtr& context) {
    Tensors params;
    for (const Shape& shape : shapes) params.push_back(random_leaf(context, kParam, shape));
    return with_gradients(function(params));
  };
  compare_graph(described, build, tolerance);
}

Tensor fed(const Tensor& param) { return param * leaf_of(param.context(), kInput, {}, {1}); }

Graph with_gradients(const Tensor& y) {
  Tensors params;
  for (const Tensor& tensor : topological_order({y})) {
    if (tensor.made_by(kParam)) params.push_back(tensor);
  }
  const Graph forward(y.context(), {y});
  if (params.empty() || !is_float(y.dtype())) return forward;
  return forward.extended(grad(sum(y * random_leaf(y.context(), kInput, y.shape())), params));
}

Graph convolutional_step(const ContextPtr& context, int64_t batch, Optimizer& optimizer) {
  const auto param = [&](const Shape& shape) { return random_leaf(context, kParam, shape); };
  const Tensor images = random_leaf(context, kInput, {batch, 2, 6, 6});
  const Tensor first = param({5, 2, 3, 3}), bias = param({5}), second = param({5, 5, 1, 1});
  const Tensor scale = param({5}), shift = param({5}), dense = param({3, 45});
  Tensor x = max_pool(2, relu(conv(2, images, first, bias, {.padding = {1}})), {2}, {.stride = {2}});
  x = x + batch_norm(conv(2, x, second), make_leaf(context, kState, {5}), make_leaf(context, kState, {5}), scale, shift,
                     true);
  const Tensor logits = linear(dropout(flatten(relu(x), 1, 3), 0.25), dense * 0.1);
  const Tensor loss = cross_entropy(logits, indices_below(context, {batch}, 3));
  return optimize(backward(Graph(context, {loss, logits}), loss), optimizer);
}

}  // namespace gradloom::testing

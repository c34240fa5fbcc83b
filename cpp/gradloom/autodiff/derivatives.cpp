#include "gradloom/autodiff/derivatives.h"

#include <algorithm>

#include "gradloom/autodiff/propagation.h"
#include "gradloom/autodiff/vmap.h"
#include "gradloom/ops/assembly.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/markers.h"
#include "gradloom/ops/sources.h"
#include "gradloom/ops/views.h"

namespace gradloom {
namespace {

// A tensor of its own with the same value, so that no other use of that value counts in a derivative.
Tensor alias_of(const Tensor& tensor) { return apply_op(kGradientResult, {tensor}); }

Tensors variables_for(std::string_view name, Tensors tensors) {
  for (Tensor& tensor : tensors) {
    if (!is_float(tensor.dtype())) fail<TypeError>(name, ": only floats have derivatives, not ", tensor);
    tensor = alias_of(tensor);
  }
  return tensors;
}

Tensors with_zeros_like(const Tensors& models, Tensors derivatives) {
  for (size_t i = 0; i < models.size(); ++i)
    derivatives[i] = alias_of(derivatives[i] ? derivatives[i] : full_like(models[i], 0));
  return derivatives;
}

// For each element of `like`, a tensor of its type that is one there and zero elsewhere.
Tensor unit_tensors(const Tensor& like) {
  const Tensor place = iota(like.context(), like.count());
  return reshape(astype(equal(expand_dims(place, {1}), place), like.dtype()),
                 stacked_shape(like.count(), like.shape()));
}

// A marker has one output, and a rule needs the gradients of all results at once. So several floats pass as one vector.
class Bundle {
 public:
  explicit Bundle(const Tensors& tensors) {
    for (const Tensor& tensor : tensors) types_.push_back(tensor.type());
    floats_ = std::ranges::count_if(types_, is_float, &TensorType::dtype);
  }

  bool is_empty() const { return floats_ == 0; }

  Tensor packed(Tensors tensors) const {
    std::erase_if(tensors, [](const Tensor& tensor) { return !is_float(tensor.dtype()); });
    if (floats_ == 1) return tensors[0];
    for (Tensor& tensor : tensors) tensor = reshape(as_float32(tensor), {tensor.count()});
    return concat(tensors, 0);
  }

  // What is not a float comes from `others`, or is zeros.
  Tensors unpacked(const Tensor& whole, Tensors others = {}) const {
    others.resize(types_.size());
    int64_t start = 0;
    for (size_t i = 0; i < types_.size(); ++i) {
      const auto& [dtype, shape] = types_[i];
      if (is_float(dtype)) {
        others[i] = floats_ == 1 ? whole : astype(reshape(slice(whole, 0, start, element_count(shape)), shape), dtype);
        start += element_count(shape);
      } else if (!others[i]) {
        others[i] = full(whole.context(), shape, {}, dtype);
      }
    }
    return others;
  }

 private:
  std::vector<TensorType> types_;
  int64_t floats_;
};

// Set while a rule is traced. A rule may call its own function, whose rule must then wait until it is needed.
thread_local bool is_tracing_rule = false;

struct RuleScope {
  RuleScope() { is_tracing_rule = true; }
  ~RuleScope() { is_tracing_rule = false; }
};

// A rule as a graph. What it reads is added to the marker's inputs, where vmap and scan find it.
GradientRule traced_rule(const TensorFunction& rule, const Bundle& bundle, const Tensor& value, Tensors& inputs) {
  const RuleScope scope;
  const Trace trace(value.context());
  Function traced{{argument(value.context(), value.type())}, {}};
  std::vector<size_t> places;
  const Tensors gradients = rule(bundle.unpacked(traced.arguments[0]));
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (gradients[i]) traced.results.push_back(gradients[places.emplace_back(i)]);
  }
  const size_t first_read = inputs.size();
  std::ranges::copy(close_over(traced, trace), std::back_inserter(inputs));
  return [=](const Tensor& g, const Tensor&, const Tensors& given) {
    Tensors values{g}, all(given.size());
    values.insert(values.end(), given.begin() + first_read, given.end());
    const Tensors results = traced(values);
    for (size_t i = 0; i < places.size(); ++i) all[places[i]] = results[i];
    return all;
  };
}

}  // namespace

// The gradient is linear in the incoming gradient, and so its own gradient with respect to that is the derivative. None
// of the first gradient is left in the result.
Tensors jvp(const ContextPtr& context, const TensorFunction& function, const Tensors& primals,
            const Tensors& tangents) {
  const Trace trace(context);
  const Tensors variables = variables_for("jvp", primals);
  for (size_t i = 0; i < primals.size(); ++i) {
    const Tensor& tangent = tangents.at(i);
    check_same_context("jvp", primals[i], tangent);
    if (tangent.dtype() != primals[i].dtype())
      fail<TypeError>("jvp: the tangent ", tangent, " does not have the dtype of its primal ", primals[i]);
    if (tangent.shape() != primals[i].shape())
      fail("jvp: the tangent ", tangent, " does not have the shape of its primal ", primals[i]);
  }
  Tensors results = trace.checked("jvp", function(variables)), incoming;
  for (const Tensor& result : results)
    incoming.push_back(is_float(result.dtype()) ? alias_of(full_like(result, 0)) : Tensor());
  const Tensors gradients = with_zeros_like(variables, pull_back(results, incoming, variables));
  std::ranges::copy(with_zeros_like(results, pull_back(gradients, tangents, incoming)), std::back_inserter(results));
  return results;
}

std::vector<Tensors> jacobian(const ContextPtr& context, const TensorFunction& function, const Tensors& inputs) {
  const Trace trace(context);
  const Tensors variables = variables_for("jacobian", inputs);
  std::vector<Tensors> blocks;
  for (const Tensor& result : trace.checked("jacobian", function(variables))) {
    if (!is_float(result.dtype())) fail<TypeError>("jacobian: the function must give floats, not ", result);
    const auto row = [&](const Tensors& unit) {
      return with_zeros_like(variables, pull_back({result}, unit, variables));
    };
    const BatchedTensors rows = result.count() == 1
                                    ? all_with(false, row({full_like(result, 1)}))
                                    : vmap(context, row, {{unit_tensors(result), true}}, result.count());
    Tensors& of_result = blocks.emplace_back();
    for (const Tensor& input : inputs) {
      Shape shape = result.shape();
      shape.insert(shape.end(), input.shape());
      of_result.push_back(reshape(rows[of_result.size()].spread(result.count()), shape));
    }
  }
  return blocks;
}

Tensors apply_with_rule(const ContextPtr& context, const std::string& name, const FunctionWithRule& function,
                        const Tensors& arguments) {
  const Trace trace(context);
  Tensors variables = arguments;
  std::ranges::transform(arguments, variables.begin(), alias_of);
  const auto [results, rule] = function(variables);
  const Bundle bundle(trace.checked(name, results));
  if (bundle.is_empty()) return results;
  const Tensor value = bundle.packed(results);
  if (const Tensors updates = trace.state_updates(results); !updates.empty()) {
    fail(name, ": a function with a custom gradient cannot update the running statistic ", updates[0].input(1),
         "; call eval() on the layer, or make it with track_running_stats=False");
  }
  Tensors inputs = arguments;
  GradientRule own;
  if (is_tracing_rule) {
    own = [function, bundle](const Tensor& g, const Tensor&, const Tensors& given) {
      return function(given).second(bundle.unpacked(g));
    };
  } else {
    own = traced_rule(rule, bundle, value, inputs);
  }
  // The value is built again with its arguments held fixed. As the last input, it takes the gradient to all else.
  inputs.push_back(replaced({value}, [&](const Tensor& tensor) {
    if (std::ranges::count(variables, tensor.node(), &Tensor::node)) return stop_gradient(tensor);
    return trace.made(tensor) ? Tensor() : tensor;
  })[0]);
  const auto whole = [own](const Tensor& g, const Tensor& y, const Tensors& given) {
    Tensors gradients = own(g, y, {given.begin(), given.end() - 1});
    gradients.push_back(g);
    return gradients;
  };
  return bundle.unpacked(custom_gradient(name, inputs.back(), inputs, whole), results);
}

}  // namespace gradloom

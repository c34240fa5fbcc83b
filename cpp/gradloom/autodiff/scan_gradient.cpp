#include "gradloom/autodiff/scan_gradient.h"

#include <map>

#include "gradloom/autodiff/propagation.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/matmul.h"
#include "gradloom/ops/scan.h"
#include "gradloom/ops/sources.h"
#include "gradloom/ops/views.h"

namespace gradloom {
namespace {

// For each argument of the body, whether it varies on any step.
std::vector<bool> varying_arguments(const Tensor& node, const TensorTest& varies) {
  const ScanBody& body = body_of(node);
  const Tensors order = topological_order(body.results);
  NodeSet varying;
  for (size_t i = 0; i < body.arguments.size(); ++i) {
    if (varies(node.input(i))) varying.insert(body.arguments[i].node());
  }
  for (bool grows = true; std::exchange(grows, false);) {
    mark_varying(order, varying);
    for (size_t i = 0; i < body.carries; ++i) {
      if (varying.contains(body.results[i].node())) grows |= varying.insert(body.arguments[i].node());
    }
  }
  std::vector<bool> flags;
  for (const Tensor& each : body.arguments) flags.push_back(varying.contains(each.node()));
  return flags;
}

// Whether a product's two factors are smaller than it is, as in a weight's gradient for a small batch.
bool is_thin_product(const Tensor& term) {
  return term.made_by(kMatmul) && term.rank() == 2 && term.input(0).count() + term.input(1).count() < term.count();
}

// Adds the thin products in a sum to `products`, and returns the sum of the rest, if there is any.
Tensor without_thin_products(const Tensor& total, Tensors& products) {
  const auto is_plain_sum = [&](const Tensor& term) {
    return term.made_by(elementwise_op("add")) && term.input(0).shape() == term.input(1).shape();
  };
  Tensor rest;
  const auto take = [&](const Tensor& term) {
    if (is_thin_product(term))
      products.push_back(term);
    else
      rest = rest ? rest + term : term;
  };
  Tensor left = total;
  for (; is_plain_sum(left); left = Tensor(left.input(0))) take(left.input(1));
  take(left);
  return products.empty() ? total : rest;
}

class BackwardScan {
 public:
  BackwardScan(const Tensors& outputs, const Tensors& incoming, const TensorTest& varies)
      : outputs_(outputs), node_(outputs[0]), body_(body_of(node_)), trace_(node_.context()) {
    const Tensors at_arguments = differentiate_step(incoming, varying_arguments(node_, varies));
    for (size_t i = 0; i < incoming.size(); ++i) {
      if (!seeds_[i]) continue;
      if (i >= body_.carries) {
        sliced_.emplace_back(seeds_[i], incoming[i]);
        continue;
      }
      carry(seeds_[i], incoming[i] ? incoming[i] : full_like(outputs[i], 0),
            at_arguments[i] ? at_arguments[i] : full_like(outputs[i], 0), i);
    }
    for (size_t i = body_.carries; i < at_arguments.size(); ++i) {
      if (!at_arguments[i]) continue;
      if (i < body_.carries + body_.sliced)
        stacked_.emplace_back(at_arguments[i], i);
      else
        add_up_over_steps(at_arguments[i], i);
    }
  }

  Tensors gradients() {
    const Tensors results = run();
    Tensors totals(body_.arguments.size());
    const auto add = [&](size_t input, const Tensor& part) {
      totals[input] = totals[input] ? totals[input] + part : part;
    };
    auto result = results.begin();
    for (const Carry& each : carries_) add(each.input, *result++);
    for (const auto& [value, input] : stacked_) add(input, *result++);
    for (const auto& [product, input] : products_) {
      add(input, matmul(transposed(flatten(result[0], 0, 1)), flatten(result[1], 0, 1)));
      result += 2;
    }
    return totals;
  }

 private:
  struct Carry {
    Tensor argument, start, next;
    size_t input;
  };

  // A carry's gradient may reach another carry a step earlier, so this repeats until it reaches no new one.
  Tensors differentiate_step(const Tensors& incoming, const std::vector<bool>& is_varying) {
    Tensors wanted = body_.arguments;
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (!is_varying[i]) wanted[i] = {};
    }
    seeds_.resize(incoming.size());
    const auto seed = [&](size_t i) { seeds_[i] = argument(trace_.context(), body_.results[i].type()); };
    for (size_t i = 0; i < incoming.size(); ++i) {
      if (incoming[i] && (i >= body_.carries || is_varying[i])) seed(i);
    }
    for (;;) {
      const Tensors found = pull_back(body_.results, seeds_, wanted);
      bool is_complete = true;
      for (size_t i = 0; i < body_.carries; ++i) {
        if (!found[i] || seeds_[i]) continue;
        seed(i);
        is_complete = false;
      }
      if (is_complete) return found;
    }
  }

  void carry(Tensor given, Tensor start, Tensor next, size_t input) {
    carries_.push_back({std::move(given), std::move(start), std::move(next), input});
  }

  // The factors of a thin product are stacked, and multiplied once after the loop.
  void add_up_over_steps(const Tensor& gradient, size_t input) {
    Tensors thin;
    if (const Tensor rest = without_thin_products(gradient, thin)) {
      const Tensor total = argument(trace_.context(), {DType::Float32, gradient.shape()});
      carry(total, full_like(total, 0), total + rest, input);
    }
    for (const Tensor& product : thin) products_.emplace_back(product, input);
  }

  // Exchanges the values of the forward step for slices of what the forward scan read and stacked.
  Tensors reading_residuals(const Tensors& results) {
    std::map<OutputKey, Tensor> stacks, known;
    for (size_t i = body_.carries; i < body_.results.size(); ++i) stacks[output_key(body_.results[i])] = outputs_[i];
    for (size_t i = body_.carries; i < body_.arguments.size(); ++i)
      (i < body_.carries + body_.sliced ? stacks : known)[output_key(body_.arguments[i])] = node_.input(i);
    return replaced(results, [&](const Tensor& tensor) {
      if (tensor.made_by(kLiteral)) return literal(trace_.context(), tensor.attrs().scalar("value"), tensor.dtype());
      const OutputKey key = output_key(tensor);
      if (!known.contains(key) && stacks.contains(key) && tensor.op().kind != OpKind::View)
        known[key] = sliced_.emplace_back(argument(trace_.context(), tensor.type()), stacks.at(key)).first;
      return known.contains(key) ? known.at(key) : Tensor();
    });
  }

  Tensors run() {
    Tensors results;
    for (const Carry& each : carries_) results.push_back(each.next);
    for (const auto& [value, input] : stacked_) results.push_back(value);
    for (const auto& [product, input] : products_)
      results.insert(results.end(), {transposed(product.input(0)), product.input(1)});
    results = reading_residuals(results);
    ScanBody backward{{{}, results}, carries_.size(), sliced_.size(), body_.length, !body_.reverse};
    Tensors inputs;
    for (const Carry& each : carries_) {
      backward.arguments.push_back(each.argument);
      inputs.push_back(each.start);
    }
    for (const auto& [one_slice, whole] : sliced_) {
      backward.arguments.push_back(one_slice);
      inputs.push_back(whole);
    }
    return scan_traced(std::move(backward), trace_, std::move(inputs));
  }

  const Tensors& outputs_;
  const Tensor& node_;
  const ScanBody& body_;
  const Trace trace_;
  Tensors seeds_;  // For each result of a step, the argument that stands for its gradient, if it has one.
  std::vector<Carry> carries_;
  std::vector<std::pair<Tensor, Tensor>> sliced_;              // An argument, and the tensor that it is a slice of.
  std::vector<std::pair<Tensor, size_t>> stacked_, products_;  // With the input whose gradient each goes to.
};

}  // namespace

Tensors scan_gradient(const Tensors& outputs, const Tensors& incoming, const TensorTest& varies) {
  return BackwardScan(outputs, incoming, varies).gradients();
}

}  // namespace gradloom

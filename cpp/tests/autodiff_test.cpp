// Gradients, accumulation and optimizer steps, against values worked out by hand or by finite differences.
#include "helpers.h"

namespace gradloom::testing {
namespace {

TEST_CASE("a broadcast operand's gradient is summed") {
  const ContextPtr context = cpu_context();
  const Tensor a = leaf_of(context, kInput, {2, 3}, {1, 2, 3, 4, 5, 6}), b = leaf_of(context, kParam, {2, 1}, {10, 20});
  const Tensors gradients = grad(sum(a * b), {a, b});
  CHECK(values_of(gradients[0]) == Values{10, 10, 10, 20, 20, 20});
  CHECK(values_of(gradients[1]) == Values{6, 15});
}

TEST_CASE("gradients can be differentiated again") {
  const Tensor x = leaf_of(cpu_context(), kParam, {2}, {2, -3});
  const Tensor first = grad(sum(x * x * x), {x})[0];
  CHECK(values_of(first) == Values{12, 27});
  CHECK(values_of(grad(sum(first), {x})[0]) == Values{12, -18});
}

TEST_CASE("no gradient flows through stop_gradient or to an unused tensor") {
  const ContextPtr context = cpu_context();
  const Tensor x = leaf_of(context, kParam, {1}, {3}), unused = leaf_of(context, kParam, {2}, {1, 1});
  const Tensors gradients = grad(sum(x * stop_gradient(x)), {x, unused});
  CHECK(values_of(gradients[0]) == Values{3});
  CHECK(values_of(gradients[1]) == Values{0, 0});
  CHECK_THROWS_AS(grad(unused, {x}), ValueError);
}

TEST_CASE("a network's gradient matches finite differences") {
  const ContextPtr context = reference_context();
  const Tensor images = random_leaf(context, kInput, {2, 2, 4, 4}), filter = random_leaf(context, kParam, {3, 2, 2, 2});
  const Tensor features = flatten(avg_pool(2, unary("tanh", conv(2, images, filter)), {2}, {}), 1, 3);
  const Tensor logits = linear(features, random_leaf(context, kParam, {4, 12}));
  const Tensor loss = cross_entropy(logits, indices_below(context, {2}, 4));
  const Values analytic = values_of(grad(loss, {filter})[0]), start = values_of(filter);
  const auto loss_with = [&](int64_t index, float value) {
    filter.storage().write(&value, index, 1);
    return values_of(loss)[0];
  };
  Values numeric;
  for (int64_t i = 0; i < filter.count(); ++i) {
    numeric.push_back((loss_with(i, start[i] + 0.01) - loss_with(i, start[i] - 0.01)) / 0.02);
    loss_with(i, start[i]);
  }
  CHECK(relative_error(analytic, numeric) < 1e-3);
}

TEST_CASE("accumulated gradients are used by one step and then cleared") {
  const ContextPtr context = cpu_context();
  const Tensor w = make_leaf(context, kParam, {}), x = make_leaf(context, kInput, {});
  const Tensor loss = w * x / 2.0;
  Optimizer sgd(Optimizer::Rule::SGD, {.learning_rate = 0.1});
  const Graph accumulating = backward({context, {loss}}, loss, true);
  const auto accumulate = Runner::create(accumulating), update = Runner::create(optimize(accumulating, sgd));
  for (const double expected : {-0.2, -0.4}) {
    const float first = 1, second = 3;
    x.storage().write(&first);
    accumulate->compute();
    CHECK(values_of(accumulator_of(w)) == Values{0.5});
    x.storage().write(&second);
    update->compute();
    CHECK(relative_error(values_of(w), {expected}) < 1e-6);
    CHECK(values_of(accumulator_of(w)) == Values{0});
  }
}

TEST_CASE("optimizers follow their update rules") {
  const auto after_two_steps = [](Optimizer optimizer) {
    const Tensor w = leaf_of(cpu_context(), kParam, {}, {1});
    const Tensor loss = w + w;
    const auto step = Runner::create(optimize(backward({w.context(), {loss}}, loss), optimizer));
    step->compute();
    step->compute();
    return values_of(w);
  };
  // The velocities are 2 and 0.5 * 2 + 2.
  const Optimizer::Settings sgd{.learning_rate = 0.1, .momentum = 0.5};
  CHECK(relative_error(after_two_steps({Optimizer::Rule::SGD, sgd}), {1 - 0.2 - 0.3}) < 1e-6);
  // With a constant gradient, each step decays the weight and then moves it by the learning rate.
  const Optimizer::Settings adamw{.learning_rate = 0.1, .weight_decay = 0.5};
  CHECK(relative_error(after_two_steps({Optimizer::Rule::AdamW, adamw}), {(0.95 - 0.1) * 0.95 - 0.1}) < 1e-5);
}

}  // namespace
}  // namespace gradloom::testing

// A program written against release 0.1.0's gradloom.h. It must keep building and passing, so add to it but never
// adapt it.
#include <cmath>
#include <cstdio>
#include <source_location>
#include <vector>

#include "gradloom/gradloom.h"

namespace {

namespace gl = gradloom;
using gl::DType;
using gl::Ints;
using gl::Tensor;
using Floats = std::vector<float>;
using Place = std::source_location;

int failures = 0;

void check(bool holds, Place place = Place::current()) {
  if (!holds) std::printf("line %u failed\n", place.line());
  failures += !holds;
}

void expect(const Tensor& tensor, const Floats& wanted, Place place = Place::current()) {
  Floats found(tensor.count());
  gl::read_tensor(gl::as_float32(tensor), found.data());
  bool same = found.size() == wanted.size();
  for (size_t i = 0; same && i < found.size(); ++i) same = std::abs(found[i] - wanted[i]) < 1e-3f;
  check(same, place);
}

template <class Error, class Action>
void expect_error(Action action, Place place = Place::current()) {
  try {
    action();
    check(false, place);
  } catch (const Error& error) {
    check(*static_cast<const std::runtime_error&>(error).what(), place);
  }
}

Tensor param(const gl::ContextPtr& context, const gl::Shape& shape, const Floats& values) {
  const Tensor leaf = gl::make_leaf(context, gl::kParam, shape);
  leaf.storage().write(values.data());
  return leaf;
}

Tensor indices(const gl::ContextPtr& context, const gl::Shape& shape, const std::vector<int64_t>& values) {
  return gl::make_constant(context, shape, DType::Int64, values.data());
}

void leaves(const gl::ContextPtr& context) {
  const Tensor x = param(context, {2, 2}, {1, 2, 3, 4}).set_name("x");
  check(x && !Tensor() && x.name() == "x" && context->find("x").is(x) && x.context() == context);
  check(x.rank() == 2 && x.count() == 4 && x.size(-1) == 2 && x.shape() == gl::Shape{2, 2});
  check(x.dtype() == DType::Float32 && x.type() == gl::TensorType{DType::Float32, {2, 2}} && x.made_by(gl::kParam));
  check(gl::relu(x).input(0).is(x) && gl::op_name(gl::relu(x)) == "relu" && gl::text(x) == "\"x\" float32(2, 2)");
  float value = 9;
  x.storage().write(&value, 3, 1);
  const Tensor state = gl::make_leaf(context, gl::kState, {2, 2});
  gl::copy_leaf(x, state);
  state.storage().read(&value, 1, 1);
  check(value == 2);
  expect(state, {1, 2, 3, 9});
  state.storage().clear();
  expect(state + gl::state_like(x), {0, 0, 0, 0});
  gl::fill_uniform(x, 2, 3);
  expect(gl::unary("floor", x), {2, 2, 2, 2});
  gl::fill_normal(x, 5, 1e-5);
  expect(x, {5, 5, 5, 5});
  for (DType dtype : {DType::Bool, DType::UInt8, DType::Int32, DType::Int64, DType::Float16, DType::BFloat16}) {
    check(gl::dtype_named(gl::name_of(dtype)) == dtype && gl::byte_size(dtype, 3) == 3 * gl::item_size(dtype));
    check(gl::promote(dtype, DType::Float32) == DType::Float32 && !(gl::is_float(dtype) && gl::is_integer(dtype)));
    expect(gl::astype(gl::full_like(x, 1), dtype), {1, 1, 1, 1});
  }
  check(gl::from_float16(gl::to_float16(1.5f)) == 1.5f && gl::from_bfloat16(gl::to_bfloat16(1.5f)) == 1.5f);
  expect_error<gl::ValueError>([&] { gl::reshape(x, {3}); });
  expect_error<gl::TypeError>([&] { gl::take(x, x, 0); });
  expect_error<gl::IndexError>([&] { expect(gl::take(x, indices(context, {1}, {2}), 0), {}); });
  expect_error<gl::MemoryError>([] { gl::fail<gl::MemoryError>("no room for ", 1, " byte"); });
}

void elementwise_ops(const gl::ContextPtr& context) {
  const Tensor x = param(context, {2}, {-1, 2});
  expect(-x * 2.0 + x / 2.0 - 1.0, {0.5, -4});
  expect(gl::elementwise("maximum", {x, -x}) + gl::binary("pow", x, 2.0) + gl::unary("abs", x), {3, 8});
  expect(gl::where(gl::both(gl::less(x, 0.0), gl::equal(x, -1.0)), 5.0, x), {5, 2});
  expect(gl::clip(x, gl::real_like(x, 0), {}) + gl::integer_like(x, 1), {1, 3});
  check(gl::elementwise_names().size() >= 45);
  expect(gl::leaky_relu(x, 0.5), {-0.5, 2});
  expect(gl::elu(x), {-0.6321f, 2});
  expect(gl::gelu(x, false), {-0.1587f, 1.9545f});
  expect(gl::silu(x), {-0.2689f, 1.7616f});
  expect(gl::softplus(x, 1, 20), {0.3133f, 2.1269f});
  expect(gl::dropout(x, 1), {0, 0});
  const auto one = gl::Scalar::of_integer(1), five = gl::Scalar::of_real(5);
  expect(gl::full(context, {2}, five, DType::Float32) + gl::literal(context, one, DType::Int32), {6, 6});
  expect(gl::arange(context, one, five, one, true, DType::Int64) + gl::iota(context, 4), {1, 3, 5, 7});
  expect(gl::unary("floor", gl::random_uniform(context, {2})), {0, 0});
  check(gl::literal_value(gl::full_like(x, 3))->real == 3);
}

void shape_ops(const gl::ContextPtr& context) {
  const Tensor x = param(context, {2, 2}, {1, 2, 3, 4}), row = gl::squeeze(gl::slice(x, 0, 0, 1), Ints{0});
  for (const Tensor& t : {gl::transposed(x), gl::permute_dims(x, {1, 0}), gl::moveaxis(x, 0, 1), gl::swapaxes(x, 0, 1)})
    expect(t, {1, 3, 2, 4});
  check(gl::flatten(gl::expand_dims(x, {0}), 0, 1).shape() == gl::reshape(x, {-1, 2}).shape());
  expect(gl::broadcast_to(gl::along_axis(row, 0, 2), {2, 2}), {1, 1, 2, 2});
  expect(gl::flip(x, std::nullopt), {4, 3, 2, 1});
  expect(gl::tile(row, {2}) + gl::repeat(row, 2, 0), {2, 3, 3, 4});
  expect(gl::concat({row, gl::flatten(gl::split(x, {1, 1}, 0)[1], 0, 1)}, 0), {1, 2, 3, 4});
  expect(gl::stack({row, row}, 1), {1, 1, 2, 2});
  expect(gl::assemble({row}, 0, {1}, 4), {0, 1, 2, 0});
  expect(gl::pad(row, {1}, {0}, "constant", gl::Scalar::of_real(7)), {7, 1, 2});
  const Tensor picks = indices(context, {2, 1}, {1, 0});
  expect(gl::take(row, picks, 0), {2, 1});
  expect(gl::take_along_axis(x, picks, 1), {2, 3});
  expect(gl::scatter_add(x, picks, gl::slice(x, 1, 0, 1), 1), {1, 3, 6, 4});
  expect(gl::embedding(picks, x, 0), {3, 4, 1, 2});
  expect(gl::one_hot(picks, 2, DType::Float32), {0, 1, 1, 0});
  expect(gl::tril(x) - gl::triu(x, 1), {1, -2, 3, 4});
}

void reductions(const gl::ContextPtr& context) {
  const Tensor x = param(context, {2, 2}, {1, 2, 4, 3});
  expect(gl::stack({gl::sum(x), gl::prod(x), gl::max(x), gl::min(x), gl::mean(x)}, 0), {10, 24, 4, 1, 2.5});
  expect(gl::stack({gl::any(gl::less(x, 2.0)), gl::all(gl::less(x, 2.0))}, 0), {1, 0});
  expect(gl::var(x, gl::Axes(Ints{0}), true, 1), {4.5, 0.5});
  expect(gl::logsumexp(x, Ints{1}), {2.3133f, 4.3133f});
  expect(gl::sum_to(x, {2}), {5, 5});
  expect(gl::softmax(x), {0.2689f, 0.7311f, 0.7311f, 0.2689f});
  expect(gl::log_softmax(x, 1), {-1.3133f, -0.3133f, -0.3133f, -1.3133f});
  expect(gl::standardize(x, 0), {-1, 1, 1, -1});
  expect(gl::cumulative_sum(x, 1), {1, 3, 4, 7});
  expect(gl::argmax(x, Ints{1}) - gl::argmin(x, Ints{1}, false), {1, -1});
  expect(gl::argsort(x, 1, true, 1), {1, 0});
}

void network_ops(const gl::ContextPtr& context) {
  const Tensor x = param(context, {2, 2}, {1, 2, 3, 4}), image = gl::reshape(x, {1, 1, 2, 2});
  const Tensor one = param(context, {1}, {1}), zeros = gl::full_like(x, 0);
  expect(gl::matmul(x, x), {7, 10, 15, 22});
  expect(gl::linear(x, x, gl::tile(one, {2})), {6, 12, 12, 26});
  expect(gl::conv(2, image, image, one), {31});
  expect(gl::conv(2, image, image, {}, {.stride = {2}, .padding = {1}, .dilation = {1}}, 1), {4, 6, 6, 4});
  expect(gl::conv_transpose(2, gl::reshape(one, {1, 1, 1, 1}), image, one, {}, 1, {0}), {2, 3, 4, 5});
  expect(gl::max_pool(2, image, {2}, {.same_padding = true}, false), {4, 4, 4, 4});
  expect(gl::avg_pool(2, image, {2}, gl::WindowOptions{}, false, true), {2.5});
  expect(gl::adaptive_avg_pool(2, image, {1, 2}), {2, 3});
  expect(gl::interpolate(image, {2, 3}, {}, "bilinear", true), {1, 1.5, 2, 3, 3.5, 4});
  expect(gl::batch_norm(x, {}, {}, {}, {}, true, 0.1, 1e-5), {-1, -1, 1, 1});
  expect(gl::layer_norm(x, {2}, {}, {}) + gl::group_norm(x, 1, {}, {}), {-2, 2, -2, 2});
  expect(gl::rms_norm(x, {2}, {}, 0), {0.6325f, 1.2649f, 0.8485f, 1.1314f});
  expect(gl::local_response_norm(image, 1, 1, 1, 0), {1, 0.5, 0.3333f, 0.25});
  expect(gl::scaled_dot_product_attention(zeros, zeros, x, {}, 0, true, 1), {1, 2, 2, 3});
  expect(gl::cross_entropy(x, indices(context, {2}, {1, 0}), {}, -100, "none", 0), {0.3133f, 1.3133f});
  expect(gl::binary_cross_entropy_with_logits(zeros, zeros, {}, "mean", {}), {0.6931f});
  expect(gl::mse_loss(x, zeros) + gl::l1_loss(x, zeros, "sum"), {17.5});
}

void gradients(const gl::ContextPtr& context) {
  const Tensor x = param(context, {}, {3}), slope = gl::grad(x * x * x, {x})[0];
  expect(slope, {27});
  expect(gl::grad(slope + gl::stop_gradient(x), {x})[0], {18});
  const gl::GradientRule rule = [](const Tensor& incoming, const Tensor&, const gl::Tensors&) {
    return gl::Tensors{incoming * 5.0};
  };
  expect(gl::grad(gl::custom_gradient("mine", x * x, {x}, rule), {x})[0], {5});
  const gl::HostFunction twice = [](const std::vector<const void*>& inputs, void* output) {
    *static_cast<float*>(output) = 2 * *static_cast<const float*>(inputs[0]);
  };
  expect(gl::host_call({x}, x.type(), twice), {6});
}

void graphs(const gl::ContextPtr& context) {
  const Tensor x = gl::make_leaf(context, gl::kInput, {}, DType::Float32).set_name("input");
  const Tensor w = param(context, {}, {3}), loss = w * x, state = gl::make_leaf(context, gl::kState, {});
  const gl::Graph forward(context, {loss});
  const std::shared_ptr<gl::Runner> runner = gl::Runner::create(forward.extended({w}).assigning(state, loss));
  float value = 2;
  runner->leaf_named("input").storage().write(&value);
  runner->compute();
  runner->read_output(1, &value);
  check(value == 3 && runner->graph().outputs.size() == 2 && runner->graph().context == context);
  gl::Runner::create(gl::Graph(context, {gl::updating_state(x, state, 0.5, x)}))->compute();
  expect(state, {5});
  const gl::Runner::Timing timing = runner->profile(1).at(0);
  check(!timing.label.empty() && timing.seconds >= 0 && timing.shape.size() < 9);
  check(gl::describe(*runner).find("multiply") != std::string::npos && gl::to_dot(forward).starts_with("digraph"));
  const Tensor root = gl::unary("sqrt", -w);
  check(!gl::first_nan(forward) && gl::first_nan(gl::Graph(context, {root + 1.0})).is(root));

  const auto frozen = gl::Runner::create(forward.freezing());
  const gl::Graph accumulating = gl::backward(forward, loss, true);
  check(accumulating.params.size() == 1 && accumulating.params[0].is(w));
  for (int i = 0; i < 2; ++i) gl::Runner::create(accumulating)->compute();
  expect(gl::accumulator_of(w), {4});
  gl::Optimizer sgd(gl::Optimizer::Rule::SGD,
                    {.learning_rate = 0.25, .weight_decay = 0, .max_grad_norm = 0, .momentum = 0, .l1_decay = 0});
  gl::Runner::create(gl::step_from_accumulators({w}, sgd))->compute();
  expect(w, {2});
  accumulating.zero_grad();
  frozen->compute();
  frozen->read_output(0, &value);
  check(value == 6);

  gl::Optimizer adamw(gl::Optimizer::Rule::AdamW, {.learning_rate = 1, .beta1 = 0.5, .beta2 = 0.75, .epsilon = 1e-8});
  adamw.set_weight_decay(w, 0.5);
  const gl::Graph update = gl::optimize(gl::backward(forward, loss), adamw);
  gl::Optimizer::Settings settings = adamw.settings();
  settings.learning_rate = 0.5;
  adamw.set_settings(settings);
  gl::Runner::create(update)->compute();
  expect(w, {1});
  const gl::Optimizer::NamedState moments = adamw.state_of(w);
  check(adamw.steps_of(w) == 1 && moments.at(0).first == "exp_avg");
  expect(moments[0].second, {1});
  update.reset_optimizer();
  expect(moments[0].second, {0});
  adamw.set_steps_of(w, 7);
  check(adamw.steps_of(w) == 7);
  adamw.reset();
  check(adamw.steps_of(w) == 0);
}

}  // namespace

int main() {
  check(gl::default_thread_count() >= 1 && gl::default_thread_count() <= gl::kMaxThreads && !gl::default_isa().empty());
  const gl::CpuOptions options{.threads = 2, .fast_math = false, .isa = gl::available_isas().back()};
  for (const std::shared_ptr<gl::Backend>& backend : {gl::make_cpu_backend(options), gl::make_reference_backend()}) {
    const gl::ContextPtr context = gl::Context::create(backend, 1);
    std::printf("%s\n", context->backend().name().c_str());
    for (auto part : {leaves, elementwise_ops, shape_ops, reductions, network_ops, gradients, graphs}) part(context);
    check(context->random_state().dtype() == DType::Int64);
    context->close();
    check(context->closed());
    expect_error<std::runtime_error>([&] { context->check_open(); });
  }
  return failures != 0;
}

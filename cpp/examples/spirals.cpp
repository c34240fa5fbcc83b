// Trains a small network to tell three interleaved spirals apart.
#include <cmath>
#include <cstdio>
#include <numbers>
#include <vector>

#include "gradloom/gradloom.h"

namespace gl = gradloom;

gl::Tensor dense(const gl::Tensor& x, int64_t outputs) {
  const gl::Tensor weight = gl::make_leaf(x.context(), gl::kParam, {outputs, x.size(1)});
  gl::fill_normal(weight, 0, std::sqrt(2.0 / x.size(1)));
  return gl::linear(x, weight, gl::make_leaf(x.context(), gl::kParam, {outputs}));
}

int main() {
  constexpr int64_t kPoints = 96, kClasses = 3;
  std::vector<float> points;
  std::vector<int64_t> labels;
  for (int64_t i = 0; i < kPoints; ++i) {
    const float radius = 0.2f + 1.8f * i / kPoints;
    const float angle = 2 * radius + 2 * std::numbers::pi_v<float> * (i % kClasses) / kClasses;
    points.insert(points.end(), {radius * std::cos(angle), radius * std::sin(angle)});
    labels.push_back(i % kClasses);
  }

  const gl::ContextPtr context = gl::Context::create(gl::make_cpu_backend(), /*seed=*/0);
  const gl::Tensor x = gl::make_leaf(context, gl::kInput, {kPoints, 2});
  const gl::Tensor y = gl::make_leaf(context, gl::kInput, {kPoints}, gl::DType::Int64);
  x.storage().write(points.data());
  y.storage().write(labels.data());

  const gl::Tensor logits = dense(gl::relu(dense(x, 32)), kClasses);
  const gl::Tensor loss = gl::cross_entropy(logits, y);
  gl::Optimizer adamw(gl::Optimizer::Rule::AdamW, {.learning_rate = 0.03});
  const auto step = gl::Runner::create(gl::optimize(gl::backward(gl::Graph(context, {loss}), loss), adamw));
  for (int i = 0; i <= 150; ++i) {
    float value;
    step->compute();
    step->read_output(0, &value);
    if (i % 50 == 0) std::printf("step %3d  loss %.4f\n", i, value);
  }

  float accuracy;
  gl::read_tensor(gl::mean(gl::as_float32(gl::equal(gl::argmax(logits, gl::Ints{1}), y))), &accuracy);
  std::printf("accuracy %.1f%%\n", 100 * accuracy);
  return accuracy > 0.95f ? 0 : 1;
}

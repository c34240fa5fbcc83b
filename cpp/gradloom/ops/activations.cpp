#include "gradloom/ops/activations.h"

#include <numbers>

#include "gradloom/ops/checks.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/sources.h"

namespace gradloom {
namespace {

template <class Function>
Tensor in_float32(std::string_view op, const Tensor& x, Function function) {
  check_float(op, x);
  return astype(function(as_float32(x)), x.dtype());
}

}  // namespace

Tensor leaky_relu(const Tensor& input, double negative_slope) {
  return in_float32("leaky_relu", input, [&](const Tensor& x) { return where(less(0, x), x, x * negative_slope); });
}

Tensor elu(const Tensor& input, double alpha) {
  return in_float32("elu", input, [&](const Tensor& x) {
    const Tensor positive = less(0, x);
    return where(positive, x, unary("expm1", where(positive, 0, x)) * alpha);
  });
}

Tensor gelu(const Tensor& input, bool tanh_approximation) {
  using std::numbers::sqrt2, std::numbers::inv_sqrtpi;
  return in_float32("gelu", input, [&](const Tensor& x) {
    if (!tanh_approximation) return x * (unary("erf", x * (1 / sqrt2)) * 0.5 + 0.5);
    // (1 + tanh(u)) / 2 is sigmoid(2u).
    constexpr double kSlope = 2 * sqrt2 * inv_sqrtpi;
    return x * unary("sigmoid", x * (x * x * (kSlope * 0.044715) + kSlope));
  });
}

Tensor silu(const Tensor& input) {
  return in_float32("silu", input, [](const Tensor& x) { return x * unary("sigmoid", x); });
}

Tensor softplus(const Tensor& input, double beta, double threshold) {
  return in_float32("softplus", input, [&](const Tensor& x) {
    const Tensor scaled = x * beta;
    return where(less(threshold, scaled), x, unary("softplus", scaled) / beta);
  });
}

Tensor dropout(const Tensor& input, double probability) {
  if (!(probability >= 0 && probability <= 1)) fail("dropout: p must be from 0 to 1, not ", probability);
  return in_float32("dropout", input, [&](const Tensor& x) {
    if (probability == 0) return x;
    const Tensor dropped = less(random_uniform(x.context(), x.shape()), probability);
    return where(dropped, 0, x * (probability < 1 ? 1 / (1 - probability) : 0));
  });
}

}  // namespace gradloom

#include "gradloom/ops/activations.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "gradloom/ops/checks.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/indexing.h"
#include "gradloom/ops/matmul.h"
#include "gradloom/ops/reductions.h"
#include "gradloom/ops/rows.h"
#include "gradloom/ops/sources.h"
#include "gradloom/ops/views.h"

namespace gradloom {
namespace {

template <class Function>
Tensor in_float32(std::string_view op, const Tensor& x, Function function) {
  check_float(op, x);
  return astype(function(as_float32(x)), x.dtype());
}

constexpr std::string_view kAttention = "scaled_dot_product_attention";

// What to add to the scores: 0 where a query may attend, and minus infinity where not.
Tensor score_bias(const Tensor& scores, const Tensor& mask, bool is_causal) {
  Tensor bias;
  if (mask) {
    if (is_integer(mask.dtype())) fail<TypeError>(kAttention, ": the mask must be bool or float, not ", mask);
    if (broadcast_shapes(scores.shape(), mask.shape()) != scores.shape()) {
      fail(kAttention, ": the mask ", mask, " does not broadcast to the scores' shape ", show(scores.shape()));
    }
    bias = mask.dtype() == DType::Bool ? where(mask, 0, -INFINITY) : as_float32(mask);
  }
  if (!is_causal) return bias;
  const Tensor causal =
      triu(full(scores.context(), {scores.size(-2), scores.size(-1)}, Scalar::of_real(-INFINITY), DType::Float32), 1);
  return bias ? bias + causal : causal;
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

Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask,
                                    double dropout_probability, bool is_causal, std::optional<double> scale) {
  for (const Tensor* operand : {&query, &key, &value}) check_float(kAttention, *operand);
  if (std::min({query.rank(), key.rank(), value.rank()}) < 2 || query.size(-1) != key.size(-1) ||
      key.size(-2) != value.size(-2)) {
    fail(kAttention, ": the query ", query, ", key ", key, " and value ", value,
         " must be shaped (..., L, E), (..., S, E) and (..., S, V)");
  }
  Tensor scores = matmul(as_float32(query), swapaxes(as_float32(key), -2, -1)) *
                  scale.value_or(1 / std::sqrt(static_cast<double>(query.size(-1))));
  Tensor bias = score_bias(scores, mask, is_causal), attends;
  if (mask) {
    // Softmax would turn a fully masked row into NaN. The test runs on the mask, which is smaller than the scores.
    if (bias.rank() == 0) bias = reshape(bias, {1});
    attends = any(binary("not_equal", bias, -INFINITY), Ints{-1}, true);
    bias = where(attends, bias, 0);
  }
  if (bias) scores = scores + bias;
  const Tensor result = matmul(dropout(softmax(scores), dropout_probability), as_float32(value));
  return astype(attends ? where(attends, result, 0) : result, query.dtype());
}

}  // namespace gradloom

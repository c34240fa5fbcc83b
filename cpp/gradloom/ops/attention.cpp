#include "gradloom/ops/attention.h"

#include <algorithm>
#include <cmath>

#include "gradloom/ops/activations.h"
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

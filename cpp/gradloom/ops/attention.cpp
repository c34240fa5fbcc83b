#include "gradloom/ops/attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "gradloom/ops/activations.h"
#include "gradloom/ops/checks.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/fused_attention.h"
#include "gradloom/ops/indexing.h"
#include "gradloom/ops/matmul.h"
#include "gradloom/ops/reductions.h"
#include "gradloom/ops/rows.h"
#include "gradloom/ops/sources.h"
#include "gradloom/ops/views.h"

namespace gradloom {
namespace {

constexpr std::string_view kAttention = "scaled_dot_product_attention";
// Up to this many scores per head take little memory, and batched matrix products compute them well.
constexpr int64_t kMostPlainScores = 128 * 128;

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

Tensor from_scores(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask,
                   const Tensor& is_in_range, double dropout_probability, bool is_causal, double scale) {
  Tensor scores = matmul(as_float32(query), swapaxes(as_float32(key), -2, -1)) * scale;
  Tensor bias = score_bias(scores, mask, is_causal), attends;
  if (is_in_range) bias = bias ? where(is_in_range, bias, -INFINITY) : where(is_in_range, 0, -INFINITY);
  if (mask || is_in_range) {
    // Softmax would turn a fully masked row into NaN. The test runs on the mask, which is smaller than the scores.
    if (bias.rank() == 0) bias = reshape(bias, {1});
    attends = any(binary("not_equal", bias, -INFINITY), Ints{-1}, true);
    bias = where(attends, bias, 0);
  }
  if (bias) scores = scores + bias;
  const Tensor result = matmul(dropout(softmax(scores), dropout_probability), as_float32(value));
  return attends ? where(attends, result, 0) : result;
}

int64_t heads_of(const Tensor& x) { return x.rank() < 3 ? 1 : x.size(-3); }

Tensor with_heads(const Tensor& x, int64_t heads) {
  return heads_of(x) == heads || heads_of(x) == 1 ? x : repeat(x, heads / heads_of(x), -3);
}

// The result's axes before the last two.
Shape leading_axes(const Tensor& query, const Tensor& key, const Tensor& value, bool enable_gqa) {
  std::optional<Shape> leading = Shape();
  for (const Tensor* operand : {&query, &key, &value}) {
    Shape own(operand->shape().begin(), operand->shape().end() - 2);
    const bool is_grouped = heads_of(*operand) > 0 && heads_of(query) % heads_of(*operand) == 0;
    if (enable_gqa && !is_grouped)
      fail(kAttention, ": the heads (axis -3) of ", *operand, " do not divide those of the query ", query);
    if (enable_gqa && !own.empty()) own.back() = heads_of(query);
    if (!(leading = broadcast_shapes(*leading, own))) {
      fail(kAttention, ": the batch axes of the query ", query, ", key ", key, " and value ", value,
           " do not broadcast", is_grouped && !enable_gqa ? "; grouped heads need enable_gqa" : "");
    }
  }
  return *leading;
}

// Each query's first key, and the end of its keys, both broadcast to `shape`.
std::pair<Tensor, Tensor> bounds_of(const KeyRange& keys, bool is_causal, const Shape& shape, const Tensor& key) {
  for (const Tensor* bound : {&keys.start, &keys.end}) {
    if (!*bound) continue;
    check_same_context(kAttention, key, *bound);
    check_integer(kAttention, *bound);
    if (broadcast_shapes(shape, bound->shape()) != shape)
      fail(kAttention, ": the bound on the keys ", *bound, " does not broadcast to ", show(shape));
  }
  const auto number = [&](int64_t value) { return literal(key.context(), Scalar::of_integer(value), DType::Int64); };
  Tensor start = keys.start ? astype(keys.start, DType::Int64) : number(0);
  Tensor end = keys.end ? astype(keys.end, DType::Int64) : number(key.size(-2));
  if (is_causal) {
    const Tensor after_own = iota(key.context(), shape.back()) + number(1);
    end = keys.end ? binary("minimum", end, after_own) : after_own;
  }
  if (keys.window) {
    if (*keys.window < 1) fail(kAttention, ": the window must be positive, not ", *keys.window);
    if (!is_causal && !keys.end) fail(kAttention, ": a window needs is_causal or key_end, to say where it ends");
    start = binary("maximum", start, end - number(*keys.window));
  }
  return {broadcast_to(start, shape), broadcast_to(end, shape)};
}

Tensor fused(const Tensor& query, const Tensor& key, const Tensor& value, Shape leading,
             const std::pair<Tensor, Tensor>& bounds, double scale) {
  Shape result = leading;
  result.insert(result.end(), {query.size(-2), value.size(-1)});
  const int64_t heads = leading.empty() ? 1 : leading.back(), length = query.size(-2);
  if (!leading.empty()) leading.pop_back();
  const int64_t batch = element_count(leading), groups = std::lcm(heads_of(key), heads_of(value));
  const DType stored = key.dtype() == DType::Float16 && value.dtype() == DType::Float16 ? key.dtype() : DType::Float32;
  const auto by_position = [&](const Tensor& x, int64_t count, DType dtype) {
    Shape shape = leading;
    shape.insert(shape.end(), {count, x.size(-2), x.size(-1)});
    const Tensor spread = broadcast_to(with_heads(astype(x, dtype), count), shape);
    return swapaxes(reshape(spread, {batch, count, x.size(-2), x.size(-1)}), 1, 2);
  };
  const Tensors inputs{by_position(query, heads, DType::Float32), by_position(key, groups, stored),
                       by_position(value, groups, stored), reshape(bounds.first, {batch, length, 1}),
                       reshape(bounds.second, {batch, length, 1})};
  return reshape(swapaxes(apply_op(kFusedAttention, inputs, {{"scale", scale}}), 1, 2), result);
}

}  // namespace

Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask,
                                    double dropout_probability, bool is_causal, std::optional<double> scale,
                                    bool enable_gqa, const KeyRange& keys) {
  for (const Tensor* operand : {&query, &key, &value}) check_float(kAttention, *operand);
  if (std::min({query.rank(), key.rank(), value.rank()}) < 2 || query.size(-1) != key.size(-1) ||
      key.size(-2) != value.size(-2)) {
    fail(kAttention, ": the query ", query, ", key ", key, " and value ", value,
         " must be shaped (..., L, E), (..., S, E) and (..., S, V)");
  }
  const double factor = scale.value_or(1 / std::sqrt(static_cast<double>(query.size(-1))));
  const Shape leading = leading_axes(query, key, value, enable_gqa);
  Shape queries = leading;
  if (!queries.empty()) queries.back() = 1;
  queries.push_back(query.size(-2));
  const bool has_range = keys.start || keys.end || keys.window;
  const bool can_fuse = !mask && dropout_probability == 0 && query.count() > 0 && key.count() > 0 && value.count() > 0;
  if (can_fuse && (has_range || enable_gqa || query.size(-2) > kMostPlainScores / key.size(-2))) {
    return astype(fused(query, key, value, leading, bounds_of(keys, is_causal, queries, key), factor), query.dtype());
  }
  Tensor is_in_range;
  if (has_range) {
    const auto [start, end] = bounds_of(keys, is_causal, queries, key);
    is_in_range = keys_in_range(expand_dims(start, {-1}), expand_dims(end, {-1}), key.size(-2));
  }
  const auto ungrouped = [&](const Tensor& x) { return enable_gqa ? with_heads(x, heads_of(query)) : x; };
  return astype(
      from_scores(query, ungrouped(key), ungrouped(value), mask, is_in_range, dropout_probability, is_causal, factor),
      query.dtype());
}

}  // namespace gradloom

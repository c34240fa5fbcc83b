#include "gradloom/ops/fused_attention.h"

#include "gradloom/ops/checks.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/matmul.h"
#include "gradloom/ops/reductions.h"
#include "gradloom/ops/reference_loop.h"
#include "gradloom/ops/rows.h"
#include "gradloom/ops/sources.h"
#include "gradloom/ops/views.h"

namespace gradloom {
namespace {

enum AttentionInput { kQuery, kKey, kValue, kStart, kEnd, kLogSum, kIncoming, kAlongResult };

// One query of a reference loop.
struct QueryLoop {
  QueryLoop(const ReferenceCall& given, const Ints& index) : call(given), at(index) {
    const auto bound = [&](int input) {
      return std::clamp<int64_t>(call.in[input].get({at[0], at[1], 0}).integer, 0, call.in[kKey].size(1));
    };
    start = bound(kStart);
    end = std::max(start, bound(kEnd));
  }

  Row own(int input) const { return row_at(call.in[input], at); }
  Row of_key(int input, int64_t key) const {
    return row_at(call.in[input], {at[0], key, at[2] / (call.in[kQuery].size(2) / call.in[kKey].size(2)), 0});
  }
  static double dot(const Row& a, const Row& b) {
    double total = 0;
    for (size_t i = 0; i < a.size(); ++i) total += a[i].real * b[i].real;
    return total;
  }
  double score(int64_t key) const { return call.attrs.real("scale") * dot(own(kQuery), of_key(kKey, key)); }
  // To this head's row at `position`.
  void add(Totals& totals, int64_t position, double factor, const Row& row) const {
    const int64_t offset = offset_of(totals.array.layout, {at[0], position, at[2], 0});
    for (size_t i = 0; i < row.size(); ++i) totals[offset + i].real += factor * row[i].real;
  }

  const ReferenceCall& call;
  const Ints& at;
  int64_t start, end;
};

void attention_loop(const ReferenceCall& call) {
  Totals results(call.out[0]);
  for_each_index(call.out[1].layout.shape, [&](const Ints& at) {
    const QueryLoop query(call, at);
    std::vector<double> scores;
    double peak = -INFINITY, total = 0;
    for (int64_t key = query.start; key < query.end; ++key)
      peak = std::max(peak, scores.emplace_back(query.score(key)));
    for (const double score : scores) total += std::exp(score - peak);
    for (int64_t key = query.start; key < query.end; ++key)
      query.add(results, at[1], std::exp(scores[key - query.start] - peak) / total, query.of_key(kValue, key));
    call.out[1].set(at, {scores.empty() ? 0 : peak + std::log(total)});
  });
  results.store();
}

void attention_grad_loop(const ReferenceCall& call) {
  Totals at_query(call.out[0]), at_key(call.out[1]), at_value(call.out[2]);
  for_each_index(call.in[kLogSum].layout.shape, [&](const Ints& at) {
    const QueryLoop query(call, at);
    for (int64_t key = query.start; key < query.end; ++key) {
      const double weight = std::exp(query.score(key) - query.own(kLogSum)[0].real);
      const double at_weight = query.dot(query.own(kIncoming), query.of_key(kValue, key));
      const double at_product = weight * (at_weight - query.own(kAlongResult)[0].real) * call.attrs.real("scale");
      query.add(at_query, at[1], at_product, query.of_key(kKey, key));
      query.add(at_key, key, at_product, query.own(kQuery));
      query.add(at_value, key, weight, query.own(kIncoming));
    }
  });
  for (const Totals* totals : {&at_query, &at_key, &at_value}) totals->store();
}

// Between (batch, position, head, width) and (batch, head, position, width).
Tensor heads_swapped(const Tensor& x) { return swapaxes(x, 1, 2); }

// From a gradient for each head of the query to one for each head of `operand`.
Tensor summed_over_groups(const Tensor& gradient, const Tensor& operand) {
  if (gradient.shape() == operand.shape()) return gradient;
  Shape shape = operand.shape();
  shape.insert(shape.begin() + 3, -1);
  return sum(reshape(gradient, shape), Ints{3});
}

// The operands as a batch of matrices, one per head, and all their scores.
struct WholeScores {
  WholeScores(const Tensors& given, const Attrs& attrs) : inputs(given), scale(attrs.real("scale")) {
    const int64_t group = inputs[kQuery].size(2) / inputs[kKey].size(2);
    query = matrices(kQuery);
    key = repeat(matrices(kKey), group, 1);
    value = repeat(matrices(kValue), group, 1);
    is_seen = keys_in_range(expand_dims(inputs[kStart], {1}), expand_dims(inputs[kEnd], {1}), key.size(2));
    scores = where(is_seen, matmul(query, flip_matrices(key)) * scale, -INFINITY);
  }

  static Tensor flip_matrices(const Tensor& x) { return swapaxes(x, 2, 3); }
  Tensor matrices(int input) const { return heads_swapped(as_float32(inputs[input])); }
  // These two are for the gradient's inputs.
  Tensor weights() const { return unary("exp", scores - matrices(kLogSum)); }
  Tensor centered_gradient() const {
    return matmul(matrices(kIncoming), flip_matrices(value)) - matrices(kAlongResult);
  }

  const Tensors& inputs;
  double scale;
  Tensor query, key, value, is_seen, scores;
};

Tensors decomposed_attention(const Tensors& inputs, const Attrs& attrs) {
  const WholeScores whole(inputs, attrs);
  const Tensor attends = any(whole.is_seen, Ints{3}, true), scores = where(attends, whole.scores, 0);
  return {heads_swapped(where(attends, matmul(softmax(scores), whole.value), 0)),
          heads_swapped(where(attends, logsumexp(scores, Ints{3}, true), 0))};
}

Tensors decomposed_attention_grad(const Tensors& inputs, const Attrs& attrs) {
  const WholeScores whole(inputs, attrs);
  const Tensor weights = whole.weights(), at_products = weights * whole.centered_gradient() * whole.scale;
  return {heads_swapped(matmul(at_products, whole.key)),
          heads_swapped(matmul(whole.flip_matrices(at_products), whole.query)),
          heads_swapped(matmul(whole.flip_matrices(weights), whole.matrices(kIncoming)))};
}

Tensors attention_gradient(const Tensors& outputs, const Tensors& incoming) {
  const Tensor &result = outputs[0], g = incoming[0] ? incoming[0] : full_like(result, 0);
  const Tensor along_result = sum(chain(g, result), Ints{3}, true);
  Tensors inputs = result.inputs();
  for (const int input : {kKey, kValue}) inputs[input] = as_float32(inputs[input]);
  inputs.insert(inputs.end(), {outputs[1], g, incoming[1] ? along_result - incoming[1] : along_result});
  const Tensors gradients = outputs_of(apply_op(kAttentionGrad, inputs, result.attrs()));
  return {gradients[0], summed_over_groups(gradients[1], inputs[kKey]),
          summed_over_groups(gradients[2], inputs[kValue])};
}

// Second derivatives are rare, so they hold all the scores.
Tensors attention_grad_gradient(const Tensors& outputs, const Tensors& incoming) {
  const Tensors& inputs = outputs[0].inputs();
  const WholeScores whole(inputs, outputs[0].attrs());
  const auto flipped = whole.flip_matrices;
  const auto arriving = [&](int i) { return heads_swapped(incoming[i] ? incoming[i] : full_like(outputs[i], 0)); };
  const Tensor a = arriving(0), b = arriving(1), c = arriving(2), g = whole.matrices(kIncoming);
  const Tensor weights = whole.weights(), centered = whole.centered_gradient(), at_scores = weights * centered;
  const Tensor at_centered = (matmul(a, flipped(whole.key)) + matmul(whole.query, flipped(b))) * whole.scale * weights;
  const Tensor at_exponent = matmul(g, flipped(c)) * weights + at_centered * centered;
  const Tensor at_key = (matmul(flipped(at_exponent), whole.query) + matmul(flipped(at_scores), a)) * whole.scale;
  return {heads_swapped((matmul(at_exponent, whole.key) + matmul(at_scores, b)) * whole.scale),
          summed_over_groups(heads_swapped(at_key), inputs[kKey]),
          summed_over_groups(heads_swapped(matmul(flipped(at_centered), g)), inputs[kValue]),
          {},
          {},
          heads_swapped(-sum(at_exponent, Ints{3}, true)),
          heads_swapped(matmul(at_centered, whole.value) + matmul(weights, c)),
          heads_swapped(-sum(at_centered, Ints{3}, true))};
}

// With the query's batch and heads.
TensorType per_head(const Tensors& inputs, int positions_of, int64_t width) {
  return {DType::Float32, {inputs[kQuery].size(0), inputs[positions_of].size(1), inputs[kQuery].size(2), width}};
}

bool accepts_attention(const OpDef& op, const Tensors& inputs, const Attrs&) {
  const bool is_gradient = &op == &kAttentionGrad;
  if (std::ssize(inputs) != (is_gradient ? kAlongResult : kEnd) + 1) return false;
  const Tensor &query = inputs[kQuery], &key = inputs[kKey], &value = inputs[kValue];
  const DType stored = key.dtype() == DType::Float16 && !is_gradient ? DType::Float16 : DType::Float32;
  if (!has_rank(query, DType::Float32, 4) || !has_rank(key, stored, 4) || !differ_only_along(3, key, value) ||
      query.count() == 0 || key.count() == 0 || value.count() == 0) {
    return false;
  }
  const TensorType bounds{DType::Int64, {query.size(0), query.size(1), 1}}, sums = per_head(inputs, kQuery, 1);
  if (key.size(0) != query.size(0) || key.size(3) != query.size(3) || query.size(2) % key.size(2) != 0 ||
      inputs[kStart].type() != bounds || inputs[kEnd].type() != bounds) {
    return false;
  }
  return !is_gradient || (inputs[kLogSum].type() == sums && inputs[kAlongResult].type() == sums &&
                          inputs[kIncoming].type() == per_head(inputs, kQuery, value.size(3)));
}

}  // namespace

const OpDef kFusedAttention{
    .name = "attention",
    .attributes = {{"scale", AttrType::Real}},
    .infer = [](const OpDef&, const Tensors& inputs,
                const Attrs&) { return per_head(inputs, kQuery, inputs[kValue].size(3)); },
    .accepts = accepts_attention,
    .divisions = along_batch,
    .infer_more = [](const Tensors& inputs, const Attrs&) { return std::vector{per_head(inputs, kQuery, 1)}; },
    .joint_gradient = attention_gradient,
    .reference = attention_loop,
    .decompose = decomposed_attention,
    .input_arrangements = {Arrangement::Rows, Arrangement::Rows}};

const OpDef kAttentionGrad{.name = "attention_grad",
                           .attributes = {{"scale", AttrType::Real}},
                           .infer = same_type,
                           .accepts = accepts_attention,
                           .divisions = along_batch,
                           .infer_more =
                               [](const Tensors& inputs, const Attrs&) {
                                 return std::vector{per_head(inputs, kKey, inputs[kKey].size(3)),
                                                    per_head(inputs, kKey, inputs[kValue].size(3))};
                               },
                           .joint_gradient = attention_grad_gradient,
                           .reference = attention_grad_loop,
                           .decompose = decomposed_attention_grad,
                           .input_arrangements = {Arrangement::Rows, Arrangement::Rows}};

Tensor keys_in_range(const Tensor& start, const Tensor& end, int64_t count) {
  const Tensor key = iota(start.context(), count);
  return both(binary("less_equal", start, key), less(key, end));
}

OpList attention_ops() { return {&kFusedAttention, &kAttentionGrad}; }

}  // namespace gradloom

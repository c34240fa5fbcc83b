#include "gradloom/ops/rotary.h"

#include "gradloom/ops/assembly.h"
#include "gradloom/ops/checks.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/reference_loop.h"
#include "gradloom/ops/views.h"

namespace gradloom {
namespace {

// The first and the second elements of the pairs.
std::pair<Tensor, Tensor> pairs_of(const Tensor& x, const Attrs& attrs) {
  const int64_t pairs = x.size(3) / 2, step = attrs.flag("interleaved") ? 2 : 1;
  return {slice(x, 3, 0, pairs, step), slice(x, 3, step == 2 ? 1 : pairs, pairs, step)};
}

void rotary_loop(const ReferenceCall& call) {
  const bool interleaved = call.attrs.flag("interleaved");
  for_each_index(call.in[1].layout.shape, [&](const Ints& at) {
    Ints first = at, second = at;
    first[3] = interleaved ? 2 * at[3] : at[3];
    second[3] = first[3] + (interleaved ? 1 : call.in[1].size(3));
    const double a = call.in[0].get(first).real, b = call.in[0].get(second).real;
    const double cos = call.in[1].get(at).real, sin = call.in[2].get(at).real;
    call.out[0].set(first, {a * cos - b * sin});
    call.out[0].set(second, {a * sin + b * cos});
  });
}

// Before any broadcast, where there are fewer.
Tensor negated(const Tensor& x) { return x.made_by(kBroadcast) ? broadcast_to(-x.input(0), x.shape()) : -x; }

Tensors rotary_gradient(const Tensor& y, const Tensor& g) {
  const auto [a, b] = pairs_of(y.input(0), y.attrs());
  const auto [at_a, at_b] = pairs_of(g, y.attrs());
  return {apply_op(kRotary, {g, y.input(1), negated(y.input(2))}, y.attrs()), chain(at_a, a) + chain(at_b, b),
          chain(at_b, a) - chain(at_a, b)};
}

Tensors decomposed_rotary(const Tensors& inputs, const Attrs& attrs) {
  const auto [a, b] = pairs_of(inputs[0], attrs);
  const Tensor &cos = inputs[1], &sin = inputs[2];
  return {reshape(stack({a * cos - b * sin, a * sin + b * cos}, attrs.flag("interleaved") ? 4 : 3), inputs[0].shape())};
}

Tensor with_four_axes(const Tensor& x) {
  Shape shape = x.shape();
  while (shape.size() < 4) shape.insert(shape.begin(), 1);
  return flatten(reshape(x, shape), 0, -4);
}

bool accepts_rotary(const OpDef&, const Tensors& inputs, const Attrs&) {
  return inputs.size() == 3 && has_rank(inputs[0], DType::Float32, 4) && inputs[1].type() == inputs[2].type() &&
         differ_only_along(3, inputs[0], inputs[1]) && inputs[0].size(3) == 2 * inputs[1].size(3);
}

}  // namespace

const OpDef kRotary{.name = "rotary",
                    .attributes = {{"interleaved", AttrType::Flag}},
                    .infer = same_type,
                    .accepts = accepts_rotary,
                    .gradient = rotary_gradient,
                    .divisions = [](const Shapes& inputs, const Shape& output,
                                    const Attrs&) { return along_all_but({3}, inputs, output); },
                    .reference = rotary_loop,
                    .decompose = decomposed_rotary,
                    .input_arrangements = {Arrangement::Rows, Arrangement::Rows}};

Tensor rotary_embedding(const Tensor& x, const Tensor& cos, const Tensor& sin, bool interleaved) {
  constexpr std::string_view op = "rotary_embedding";
  for (const Tensor* operand : {&x, &cos, &sin}) check_float(op, *operand);
  Shape angles = x.shape();
  const bool has_rows = x.rank() > 0 && cos.rank() > 0 && 2 * cos.size(-1) <= x.size(-1);
  if (has_rows) angles.back() = cos.size(-1);
  if (!has_rows || cos.shape() != sin.shape() || broadcast_shapes(angles, cos.shape()) != angles) {
    fail(op, ": the cosines ", cos, " and sines ", sin, " must have one shape, which broadcasts to that of ", x,
         " with at most half of its last axis");
  }
  const int64_t axis = x.rank() - 1, turned = 2 * cos.size(-1), rest = x.size(-1) - turned;
  const Tensor part = rest > 0 ? slice(x, axis, 0, turned) : x;
  const auto spread = [&](const Tensor& each) { return with_four_axes(broadcast_to(as_float32(each), angles)); };
  const Tensors inputs{with_four_axes(as_float32(part)), spread(cos), spread(sin)};
  const Tensor result =
      astype(reshape(apply_op(kRotary, inputs, {{"interleaved", interleaved}}), part.shape()), x.dtype());
  return rest > 0 ? concat({result, slice(x, axis, turned, rest)}, axis) : result;
}

OpList rotary_ops() { return {&kRotary}; }

}  // namespace gradloom

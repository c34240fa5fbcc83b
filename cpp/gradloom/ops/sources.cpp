#include "gradloom/ops/sources.h"

#include <cmath>

#include "gradloom/core/host_buffer.h"
#include "gradloom/core/leaves.h"
#include "gradloom/core/random.h"
#include "gradloom/ops/checks.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/function.h"
#include "gradloom/ops/reference_loop.h"
#include "gradloom/ops/views.h"

namespace gradloom {
namespace {

void iota_loop(const ReferenceCall& call) {
  for_each_index(call.out[0].layout.shape, [&](const Ints& at) { call.out[0].set(at, Scalar::of_integer(at[0])); });
}

void random_loop(const ReferenceCall& call) {
  const uint64_t key = random_key(call.in[0].get({0}).integer, call.in[0].get({1}).integer, call.attrs.one("stream"));
  uint64_t index = 0;
  for_each_index(call.out[0].layout.shape, [&](const Ints& at) { call.out[0].set(at, {random_unit(key, index++)}); });
}

bool accepts_random_state(const OpDef&, const Tensors& inputs, const Attrs&) {
  return inputs.size() == 1 && (inputs[0].made_by(kState) || inputs[0].made_by(kArgument)) &&
         has_type(inputs[0], DType::Int64, {2});
}

}  // namespace

const OpDef kLiteral{.name = "literal", .kind = OpKind::Literal, .attributes = {{"value", AttrType::Scalar}}};
const OpDef kIota{.name = "iota", .reference = iota_loop};
const OpDef kRandom{.name = "random",
                    .attributes = {{"shape", AttrType::List}, {"stream", AttrType::Integer}},
                    .infer = [](const OpDef&, const Tensors&,
                                const Attrs& attrs) { return TensorType{DType::Float32, attrs.list("shape")}; },
                    .accepts = accepts_random_state,
                    .reference = random_loop,
                    .is_random = true};

Tensor literal(const ContextPtr& context, Scalar value, DType dtype) {
  return source_op(context, kLiteral, {dtype, {}}, {{"value", value.as(dtype)}});
}

Tensor real_like(const Tensor& like, double value) {
  return literal(like.context(), Scalar::of_real(value), is_float(like.dtype()) ? like.dtype() : DType::Float32);
}

Tensor integer_like(const Tensor& like, int64_t value) {
  const Scalar scalar = Scalar::of_integer(value);
  const bool fits = is_float(like.dtype()) || (is_integer(like.dtype()) && scalar.as(like.dtype()).integer == value);
  return literal(like.context(), scalar, fits ? like.dtype() : DType::Int64);
}

Tensor full(const ContextPtr& context, const Shape& shape, Scalar value, DType dtype) {
  check_shape("full", shape);
  return broadcast_to(literal(context, value, dtype), shape);
}

Tensor full_like(const Tensor& like, double value) {
  return full(like.context(), like.shape(), Scalar::of_real(value), like.dtype());
}

Tensor iota(const ContextPtr& context, int64_t count) { return source_op(context, kIota, {DType::Int64, {count}}); }

Tensor arange(const ContextPtr& context, Scalar start, Scalar stop, Scalar step, bool integral, DType dtype) {
  const __int128_t distance = __int128_t{stop.integer} - start.integer;
  const double steps = integral && step.integer != 0
                           ? static_cast<double>((distance + step.integer + (step.integer > 0 ? -1 : 1)) / step.integer)
                           : std::ceil((stop.real - start.real) / step.real);
  if (!(steps <= kMaxElements) || step.real == 0) {
    fail("arange: cannot count from ", start.real, " to ", stop.real, " in steps of ", step.real);
  }
  const int64_t count = std::max<int64_t>(to_integer(steps), 0);
  if (integral)
    return astype(iota(context, count) * literal(context, step, DType::Int64) + literal(context, start, DType::Int64),
                  dtype);
  // Graphs have no doubles, and float32 would round the index, the step and their product.
  HostBuffer values(byte_size(dtype, count));
  for (int64_t i = 0; i < count; ++i)
    store_scalar(values.data(), i, dtype, Scalar::of_real(start.real + static_cast<double>(i) * step.real).as(dtype));
  return make_constant(context, {count}, dtype, values.data());
}

Tensor random_uniform(const ContextPtr& context, const Shape& shape) {
  // Planning a graph numbers its streams anew, from zero and in this order.
  return apply_op(kRandom, {context->random_state()}, {{"shape", shape}, {"stream", context->next_random_stream()}});
}

std::optional<Scalar> literal_value(const Tensor& tensor) {
  // Bounded, so that a long chain of views costs linear time.
  const Tensor* source = &tensor;
  for (int depth = 0; depth < 8 && source->op().kind == OpKind::View; ++depth) source = &source->input(0);
  return source->made_by(kLiteral) ? std::optional(source->attrs().scalar("value")) : std::nullopt;
}

OpList source_ops() { return {&kLiteral, &kIota, &kRandom}; }

}  // namespace gradloom

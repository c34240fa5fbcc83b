#include "gradloom/core/leaves.h"

#include <cmath>
#include <numbers>

#include "gradloom/core/host_buffer.h"
#include "gradloom/core/random.h"

namespace gradloom {
namespace {

template <class Draw>
void fill(const Tensor& leaf, Draw draw) {
  if (!is_float(leaf.dtype())) fail<TypeError>("an initializer needs a float tensor, not ", leaf);
  Storage& storage = leaf.storage();
  const auto held = leaf.context()->lock();
  const uint64_t key = leaf.context()->next_initializer_key();
  // In pieces, so that a large parameter is never in memory twice.
  const int64_t total = leaf.count(),
                piece = storage.layout().is_row_major() ? std::min<int64_t>(total, 1 << 16) : total;
  HostBuffer values(byte_size(leaf.dtype(), piece));
  for (int64_t start = 0; start < total; start += piece) {
    const int64_t count = std::min(piece, total - start);
    if (leaf.dtype() == DType::Float32) {
      for (int64_t i = 0; i < count; ++i) reinterpret_cast<float*>(values.data())[i] = draw(key, start + i);
    } else {
      for (int64_t i = 0; i < count; ++i) store_scalar(values.data(), i, leaf.dtype(), {draw(key, start + i)});
    }
    storage.write(values.data(), start, count);
  }
}

}  // namespace

const OpDef kInput{.name = "input", .kind = OpKind::Leaf};
const OpDef kParam{.name = "param", .kind = OpKind::Leaf};
const OpDef kConstant{.name = "constant", .kind = OpKind::Leaf};
const OpDef kState{.name = "state", .kind = OpKind::Leaf};

Tensor leaf_over(const ContextPtr& context, const OpDef& role, std::shared_ptr<Storage> storage) {
  if (&role == &kParam && !is_float(storage->dtype())) {
    fail<TypeError>("param: only floats can be trained, and the data is ", storage->dtype());
  }
  Tensor leaf = source_op(context, role, {storage->dtype(), storage->layout().shape});
  leaf.node()->storage = std::move(storage);
  leaf.node()->trainable = &role == &kParam;
  return leaf;
}

Tensor make_leaf(const ContextPtr& context, const OpDef& role, const Shape& shape, DType dtype) {
  if (!context) fail(role.name, ": no context was given");
  check_shape(role.name, shape);
  return leaf_over(context, role, Storage::create(*context, dtype, shape));
}

Tensor make_constant(const ContextPtr& context, const Shape& shape, DType dtype, const void* data) {
  Tensor constant = make_leaf(context, kConstant, shape, dtype);
  constant.storage().write(data);
  return constant;
}

Tensor state_like(const Tensor& param) {
  Tensor state = make_leaf(param.context(), kState, param.shape());
  state.storage().ordered_like = param.node()->storage;
  return state;
}

Tensor accumulator_of(const Tensor& param) {
  if (!param.made_by(kParam)) fail(param, " is not a parameter: use grad() for the gradient of other tensors");
  const auto held = param.context()->lock();
  Tensor& accumulator = param.node()->accumulator;
  if (!accumulator) {
    accumulator = state_like(param);
    if (!param.name().empty()) accumulator.set_name(param.name() + ".grad");
  }
  return accumulator;
}

void copy_leaf(const Tensor& source, const Tensor& destination) {
  if (source.dtype() != destination.dtype()) fail<TypeError>("cannot copy ", source, " into ", destination);
  if (source.shape() != destination.shape()) fail("cannot copy ", source, " into ", destination);
  HostBuffer staging(byte_size(source.dtype(), source.count()));
  source.storage().read(staging.data());
  destination.storage().write(staging.data());
}

void fill_uniform(const Tensor& leaf, double low, double high) {
  const auto start = static_cast<float>(low), width = static_cast<float>(high - low);
  fill(leaf, [=](uint64_t key, int64_t i) { return start + width * random_unit(key, i); });
}

void fill_normal(const Tensor& leaf, double mean, double deviation) {
  fill(leaf, [=](uint64_t key, int64_t i) {
    const float radius = std::sqrt(-2 * std::log(1 - random_unit(key, 2 * i)));
    const float angle = 2 * std::numbers::pi_v<float> * random_unit(key, 2 * i + 1);
    return static_cast<float>(mean + deviation * radius * std::cos(angle));
  });
}

}  // namespace gradloom

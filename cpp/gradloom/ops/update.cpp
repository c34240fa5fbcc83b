#include "gradloom/ops/update.h"

#include "gradloom/ops/checks.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/indexing.h"
#include "gradloom/ops/reference_loop.h"
#include "gradloom/ops/sources.h"
#include "gradloom/ops/views.h"

namespace gradloom {
namespace {

void update_slice_loop(const ReferenceCall& call) {
  const HostOperand &x = call.in[0], &update = call.in[1], &out = call.out[0];
  const int64_t axis = call.attrs.one("axis"), start = call.in[2].get({0}).integer;
  check_update_fits(start, update.size(axis), x.size(axis));
  if (x.buffer != out.buffer) for_each_index(x.layout.shape, [&](const Ints& at) { out.set(at, x.get(at)); });
  for_each_index(update.layout.shape, [&](const Ints& at) {
    Ints place = at;
    place[axis] += start;
    out.set(place, update.get(at));
  });
}

Tensors update_slice_gradient(const Tensor& y, const Tensor& g) {
  const Tensor &update = y.input(1), &start = y.input(2);
  const int64_t axis = y.attrs().one("axis");
  return {update_slice(g, full_like(update, 0), start, axis),
          take(g, iota(y.context(), update.size(axis)) + start, axis)};
}

Tensors decomposed_update_slice(const Tensors& inputs, const Attrs& attrs) {
  const Tensor &x = inputs[0], &update = inputs[1];
  const int64_t axis = attrs.one("axis");
  if (update.size(axis) == 0) return {x};
  const Tensor offset = iota(x.context(), x.size(axis)) - inputs[2];
  const Tensor nearest = clip(offset, integer_like(offset, 0), integer_like(offset, update.size(axis) - 1));
  return {where(along_axis(equal(offset, nearest), axis, x.rank()), take(update, nearest, axis), x)};
}

bool accepts_update(const OpDef&, const Tensors& inputs, const Attrs& attrs) {
  const int64_t axis = attrs.one("axis");
  return inputs.size() == 3 && differ_only_along(axis, inputs[0], inputs[1]) &&
         inputs[1].size(axis) <= inputs[0].size(axis) && has_type(inputs[2], DType::Int64, {1});
}

}  // namespace

const OpDef kUpdateSlice{.name = "update_slice",
                         .attributes = {{"axis", AttrType::Integer}},
                         .infer = same_type,
                         .accepts = accepts_update,
                         .gradient = update_slice_gradient,
                         .reference = update_slice_loop,
                         .decompose = decomposed_update_slice,
                         .may_fail = true,
                         .can_work_in_place = true};

Tensor update_slice(const Tensor& x, const Tensor& update, const Tensor& start, int64_t axis) {
  constexpr std::string_view op = "update_slice";
  axis = checked_axis(op, x, axis);
  check_integer(op, start);
  if (start.count() != 1) fail(op, ": the start must be one number, not ", start);
  Shape part = x.shape();
  if (update.rank() == x.rank()) part[axis] = std::min(update.size(axis), x.size(axis));
  if (update.shape() != part) fail(op, ": the update ", update, " is not a part of ", x, " along axis ", axis);
  if (is_float(update.dtype()) && !is_float(x.dtype()))
    fail<TypeError>(op, ": ", x, " cannot hold the update ", update, "; convert it with astype");
  return apply_op(kUpdateSlice, {x, astype(update, x.dtype()), reshape(astype(start, DType::Int64), {1})},
                  {{"axis", axis}});
}

void check_update_fits(int64_t start, int64_t count, int64_t size) {
  if (start < 0 || start > size - count)
    fail<IndexError>("update_slice: start ", start, " is out of range: the update fits from 0 to ", size - count);
}

OpList update_ops() { return {&kUpdateSlice}; }

}  // namespace gradloom

// Gathering by index, its gradient, and writing at an index.
#include <cstring>

#include "gradloom/backends/cpu/primitives/primitives.h"
#include "gradloom/ops/indexing.h"
#include "gradloom/ops/update.h"

namespace gradloom::cpu {
namespace {

// The indices of a gather or scatter, over (outer, picks, inner).
struct Picks {
  Picks(const KernelStep& step, int64_t axis_size)
      : op(step.op->name), size(axis_size), wraps(step.attrs.flag("wraps")) {
    std::ranges::copy(step.inputs[1].layout.shape, shape.begin());
    std::ranges::copy(step.inputs[1].layout.strides, strides.begin());
  }

  const int64_t* row(const Frame& frame, int64_t outer, int64_t pick) const {
    return frame.operand<int64_t>(1) + outer * strides[0] + pick * strides[1];
  }
  bool picks_whole_rows() const { return strides[2] == 0 && shape[2] > 1; }

  [[gnu::always_inline]] int64_t checked(int64_t given) const {
    const int64_t index = given < 0 && wraps ? given + size : given;
    if (static_cast<uint64_t>(index) >= static_cast<uint64_t>(size)) fail_index(op, given, size);
    return index;
  }

  std::string_view op;
  int64_t size;
  bool wraps;
  std::array<int64_t, 3> shape, strides;
};

template <class Item>
[[gnu::noinline]] Item* pick_elements(const Item* source, const int64_t* index, const Picks& indices, int64_t count,
                                      Item* out) {
  const int64_t step = indices.strides[1];
  const auto size = static_cast<uint64_t>(indices.size);
#pragma GCC unroll 4
  for (Item* const end = out + count; out != end; index += step) {
    const int64_t given = *index;
    *out++ = source[__builtin_expect(static_cast<uint64_t>(given) < size, 1) ? given : indices.checked(given)];
  }
  return out;
}

template <class Item>
JobPtr gather_items(const KernelStep& step, const Setting& setting) {
  const Picks given(step, step.inputs[0].layout.shape[1]);
  const double cycles = 4 + static_cast<double>(given.shape[2]) * (given.picks_whole_rows() ? 0.25 : 2);
  return range_job(setting, given.shape[0] * given.shape[1], cycles,
                   [given](const Frame& frame, int64_t first, int64_t end, std::byte*) {
                     const Picks indices = given;
                     const int64_t picks = indices.shape[1], inner = indices.shape[2];
                     Item* out = frame.operand<Item>(2) + first * inner;
                     for (int64_t outer = first / picks; outer * picks < end; ++outer) {
                       const Item* source = frame.operand<Item>(0) + outer * indices.size * inner;
                       const int64_t start = std::max<int64_t>(first - outer * picks, 0),
                                     stop = std::min(end - outer * picks, picks);
                       const int64_t* row = indices.row(frame, outer, start);
                       if (inner == 1) {
                         out = pick_elements(source, row, indices, stop - start, out);
                         continue;
                       }
                       for (int64_t pick = start; pick < stop; ++pick, row += indices.strides[1], out += inner) {
                         if (indices.picks_whole_rows())
                           std::memcpy(out, source + indices.checked(*row) * inner, inner * sizeof(Item));
                         else
                           for (int64_t i = 0; i < inner; ++i)
                             out[i] = source[indices.checked(row[i * indices.strides[2]]) * inner + i];
                       }
                     }
                   });
}

// Threads own columns of the output, never updates, so that the order of each sum is fixed.
template <class Element>
JobPtr scatter_elements(const KernelStep& step, const Setting& setting) {
  const Picks given(step, step.shape()[1]);
  const int64_t pieces =
      given.shape[0] >= setting.threads ? 1 : std::clamp<int64_t>(given.shape[2] / 32, 1, setting.threads);
  const MapFunction add =
      find_named(std::is_same_v<Element, float> ? setting.kernels.float_maps : setting.kernels.integer_maps, "add");
  const auto cycles = static_cast<double>((given.shape[1] + given.size / 4) * given.shape[2] / pieces);
  return range_job(setting, given.shape[0] * pieces, cycles,
                   [=](const Frame& frame, int64_t first, int64_t end, std::byte*) {
                     const Picks indices = given;
                     const int64_t picks = indices.shape[1], inner = indices.shape[2];
                     for (int64_t item = first; item < end; ++item) {
                       const int64_t outer = item / pieces, start = Frame::shard_start(inner, pieces, item % pieces),
                                     stop = Frame::shard_start(inner, pieces, item % pieces + 1);
                       Element* const out = frame.operand<Element>(2) + outer * indices.size * inner;
                       if (pieces == 1) std::memset(out, 0, indices.size * inner * sizeof(Element));
                       for (int64_t row = 0; pieces > 1 && row < indices.size; ++row)
                         std::memset(out + row * inner + start, 0, (stop - start) * sizeof(Element));
                       const Element* updates = frame.operand<Element>(0) + outer * picks * inner;
                       const int64_t* row = indices.row(frame, outer, 0);
                       for (int64_t pick = 0; pick < picks; ++pick, row += indices.strides[1], updates += inner) {
                         if (indices.picks_whole_rows()) {
                           Element* const target = out + indices.checked(*row) * inner + start;
                           add(target, {target, -1}, {updates + start, -1}, {target, -1}, stop - start);
                           continue;
                         }
                         for (int64_t i = start; i < stop; ++i)
                           out[indices.checked(row[i * indices.strides[2]]) * inner + i] += updates[i];
                       }
                     }
                   });
}

}  // namespace

JobPtr gather_job(const KernelStep& step, const Setting& setting) {
  switch (item_size(step.inputs[0].dtype)) {
    case 1: return gather_items<uint8_t>(step, setting);
    case 2: return gather_items<uint16_t>(step, setting);
    case 4: return gather_items<uint32_t>(step, setting);
    default: return gather_items<uint64_t>(step, setting);
  }
}

JobPtr scatter_add_job(const KernelStep& step, const Setting& setting) {
  return (is_float(step.inputs[0].dtype) ? scatter_elements<float> : scatter_elements<int64_t>)(step, setting);
}

JobPtr update_slice_job(const KernelStep& step, const Setting& setting) {
  const Shape& shape = step.shape();
  const int64_t axis = step.attrs.one("axis"), size = shape[axis], count = step.inputs[1].layout.shape[axis];
  const int64_t unit = byte_size(step.outputs[0].dtype, element_count({shape.begin() + axis + 1, shape.end()}));
  const bool copies = step.inputs[0].buffer != step.outputs[0].buffer;
  return range_job(setting, element_count({shape.begin(), shape.begin() + axis}),
                   10 + static_cast<double>((copies ? size : count) * unit) / 16,
                   [=](const Frame& frame, int64_t first, int64_t end, std::byte*) {
                     const int64_t start = *frame.operand<int64_t>(2);
                     check_update_fits(start, count, size);
                     for (int64_t outer = first; outer < end; ++outer) {
                       std::byte* const out = frame.operands[3] + outer * size * unit;
                       if (copies) std::memcpy(out, frame.operands[0] + outer * size * unit, size * unit);
                       std::copy_n(frame.operands[1] + outer * count * unit, count * unit, out + start * unit);
                     }
                   });
}

}  // namespace gradloom::cpu

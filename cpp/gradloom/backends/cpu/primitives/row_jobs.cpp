// Jobs for the row ops, indexing and sources.
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include "gradloom/backends/cpu/runtime/job.h"
#include "gradloom/core/random.h"
#include "gradloom/ops/indexing.h"
#include "gradloom/ops/losses.h"
#include "gradloom/ops/markers.h"
#include "gradloom/ops/rows.h"
#include "gradloom/ops/sources.h"

namespace gradloom::cpu {
namespace {

// A job that calls body(frame, first, end, scratch) on ranges of `count` items.
template <class Body>
JobPtr range_job(const Setting& setting, int64_t count, double cycles_each, Body body, int64_t scratch_bytes = 0) {
  const int64_t tasks = task_count(setting, cycles_each * static_cast<double>(count));
  return make_job(
      [=](const Frame& frame) {
        frame.for_each_range(count, tasks,
                             [&](int64_t first, int64_t end, std::byte* scratch) { body(frame, first, end, scratch); });
      },
      scratch_bytes);
}

// A job that calls body(input row, output row, scratch) for each row.
template <class In, class Out, class Body>
JobPtr each_row_job(const KernelStep& step, const Setting& setting, double cycles_per_element, Body body,
                    int64_t scratch_bytes = 0) {
  const int64_t columns = step.inputs[0].layout.shape.back(), results = step.shape().back();
  return range_job(
      setting, element_count(step.shape()) / results, cycles_per_element * static_cast<double>(columns) + 10,
      [=](const Frame& frame, int64_t first, int64_t end, std::byte* scratch) {
        for (int64_t row = first; row < end; ++row)
          body(frame.operand<In>(0) + row * columns, frame.operand<Out>(1) + row * results, scratch);
      },
      scratch_bytes);
}

JobPtr normalizing_job(const KernelStep& step, const Setting& setting, RowFunction kernel) {
  const int64_t columns = step.shape().back();
  const auto epsilon = static_cast<float>(step.attrs.scalar.real);
  return range_job(setting, element_count(step.shape()) / columns, 1.5 * static_cast<double>(columns) + 50,
                   [=](const Frame& frame, int64_t first, int64_t end, std::byte*) {
                     kernel(frame.operand(0) + first * columns, frame.operand(1) + first * columns, end - first,
                            columns, epsilon);
                   });
}

JobPtr label_loss_job(const KernelStep& step, const Setting& setting) {
  const int64_t classes = step.inputs[0].layout.shape[1], ignored = step.attrs.one("ignore");
  const auto kernel = setting.kernels.label_loss;
  return range_job(setting, step.shape()[0], static_cast<double>(classes) + 60,
                   [=](const Frame& frame, int64_t first, int64_t end, std::byte*) {
                     for (int64_t row = first; row < end; ++row) {
                       const int64_t label = frame.operand<int64_t>(1)[row];
                       if (label != ignored && (label < 0 || label >= classes)) fail_label(label, classes);
                       frame.operand(2)[row] =
                           label == ignored ? 0 : kernel(frame.operand(0) + row * classes, classes, label);
                     }
                   });
}

template <class Element, class Total>
JobPtr cumulative_sum_job(const KernelStep& step, const Setting& setting) {
  const int64_t columns = step.shape().back();
  return each_row_job<Element, Element>(step, setting, 3, [=](const Element* in, Element* out, std::byte*) {
    Total total = 0;
    for (int64_t i = 0; i < columns; ++i) out[i] = static_cast<Element>(total += in[i]);
  });
}

JobPtr arg_extreme_job(const KernelStep& step, const Setting& setting) {
  const int64_t columns = step.inputs[0].layout.shape.back();
  const bool largest = step.attrs.one("largest");
  if (is_float(step.inputs[0].dtype)) {
    const auto kernel = setting.kernels.arg_extreme;
    return each_row_job<float, int64_t>(
        step, setting, 0.4, [=](const float* in, int64_t* out, std::byte*) { *out = kernel(in, columns, largest); });
  }
  return each_row_job<int64_t, int64_t>(step, setting, 1, [=](const int64_t* in, int64_t* out, std::byte*) {
    *out = (largest ? std::max_element(in, in + columns) : std::min_element(in, in + columns)) - in;
  });
}

// Unsigned keys in the order of the values.
uint64_t sort_key(int64_t value) {
  return static_cast<uint64_t>(value) ^ uint64_t { 1 } << 63;
}
uint64_t sort_key(float value) {
  const auto bits = std::bit_cast<uint32_t>(value + 0.0f);  // Minus zero becomes zero.
  return std::isnan(value) ? UINT32_MAX : bits >> 31 ? ~bits : bits | 1u << 31;
}

// An entry holds a key above an index, so entries are distinct and any sort of them is stable.
template <class Element, class Entry>
JobPtr argsort_job(const KernelStep& step, const Setting& setting) {
  const int64_t columns = step.inputs[0].layout.shape.back(), count = step.shape().back();
  const uint64_t flip = step.attrs.one("largest") ? ~uint64_t{0} : 0;
  constexpr int kIndexBits = sizeof(Entry) * 4;
  const auto sort_row = [=](const Element* in, int64_t* out, std::byte* scratch) {
    auto* const entries = reinterpret_cast<Entry*>(scratch);
    for (int64_t i = 0; i < columns; ++i) entries[i] = static_cast<Entry>(sort_key(in[i]) ^ flip) << kIndexBits | i;
    if (count * 8 < columns)
      std::partial_sort(entries, entries + count, entries + columns);
    else
      std::sort(entries, entries + columns);
    for (int64_t i = 0; i < count; ++i) out[i] = static_cast<int64_t>(entries[i] << kIndexBits >> kIndexBits);
  };
  return each_row_job<Element, int64_t>(step, setting, 20, sort_row, columns * sizeof(Entry));
}

// The indices of a gather or scatter, over (outer, picks, inner).
struct Picks {
  Picks(const KernelStep& step, int64_t axis_size)
      : op(step.op->name), size(axis_size), wraps(step.attrs.one("wraps")) {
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
JobPtr gather_job(const KernelStep& step, const Setting& setting) {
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
JobPtr scatter_job(const KernelStep& step, const Setting& setting) {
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
                       const int64_t outer = item / pieces, start = Frame::share_start(inner, pieces, item % pieces),
                                     stop = Frame::share_start(inner, pieces, item % pieces + 1);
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

JobPtr random_job(const KernelStep& step, const Setting& setting) {
  const int64_t stream = step.attrs.one("stream");
  const auto kernel = setting.kernels.random;
  return range_job(
      setting, element_count(step.shape()), 1, [=](const Frame& frame, int64_t first, int64_t end, std::byte*) {
        kernel(frame.operand(1) + first, random_key(frame.operand<int64_t>(0)[0], frame.operand<int64_t>(0)[1], stream),
               first, end - first);
      });
}

JobPtr host_job(const KernelStep& step) {
  auto inputs = std::make_shared<std::vector<const void*>>(step.inputs.size());
  return make_job([inputs, attrs = step.attrs](const Frame& frame) {
    std::copy_n(frame.operands, inputs->size(), inputs->begin());
    host_function(attrs)(*inputs, frame.operands[inputs->size()]);
  });
}

}  // namespace

JobPtr row_job(const KernelStep& step, const Setting& setting) {
  const OpDef* op = step.op;
  if (op == &kIota) {
    return range_job(setting, step.shape()[0], 1, [](const Frame& frame, int64_t first, int64_t end, std::byte*) {
      std::iota(frame.operand<int64_t>(0) + first, frame.operand<int64_t>(0) + end, first);
    });
  }
  const bool on_floats = is_float(step.inputs[0].dtype);
  if (op == &kSoftmax) return normalizing_job(step, setting, setting.kernels.softmax);
  if (op == &kLogSoftmax) return normalizing_job(step, setting, setting.kernels.log_softmax);
  if (op == &kStandardize) return normalizing_job(step, setting, setting.kernels.standardize);
  if (op == &kLabelLoss) return label_loss_job(step, setting);
  if (op == &kCumulativeSum)
    return (on_floats ? cumulative_sum_job<float, double> : cumulative_sum_job<int64_t, int64_t>)(step, setting);
  if (op == &kArgExtreme) return arg_extreme_job(step, setting);
  if (op == &kArgSort) {
    if (!on_floats) return argsort_job<int64_t, __uint128_t>(step, setting);
    return (step.inputs[0].layout.shape.back() <= UINT32_MAX ? argsort_job<float, uint64_t>
                                                             : argsort_job<float, __uint128_t>)(step, setting);
  }
  if (op == &kGather) {
    const int64_t size = item_size(step.inputs[0].dtype);
    return (size == 1   ? gather_job<uint8_t>
            : size == 2 ? gather_job<uint16_t>
            : size == 4 ? gather_job<uint32_t>
                        : gather_job<uint64_t>)(step, setting);
  }
  if (op == &kScatterAdd) return (on_floats ? scatter_job<float> : scatter_job<int64_t>)(step, setting);
  if (op == &kRandom) return random_job(step, setting);
  if (op == &kHostCall) return host_job(step);
  fail("the cpu backend has no kernel for ", op->name);
}

}  // namespace gradloom::cpu

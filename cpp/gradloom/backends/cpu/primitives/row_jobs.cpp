// Jobs that work along the last axis.
#include <bit>
#include <cmath>

#include "gradloom/backends/cpu/primitives/primitives.h"
#include "gradloom/ops/losses.h"

namespace gradloom::cpu {
namespace {

JobPtr normalizing_job(const KernelStep& step, const Setting& setting, RowFunction kernel) {
  const int64_t columns = step.shape().back();
  const auto epsilon = static_cast<float>(step.attrs.has("epsilon") ? step.attrs.real("epsilon") : 0);
  return range_job(setting, element_count(step.shape()) / columns, 1.5 * static_cast<double>(columns) + 50,
                   [=](const Frame& frame, int64_t first, int64_t end, std::byte*) {
                     kernel(frame.operand(0) + first * columns, frame.operand(1) + first * columns, end - first,
                            columns, epsilon);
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
JobPtr sorting_job(const KernelStep& step, const Setting& setting) {
  const int64_t columns = step.inputs[0].layout.shape.back(), count = step.shape().back();
  const uint64_t flip = step.attrs.flag("largest") ? ~uint64_t{0} : 0;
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

}  // namespace

JobPtr softmax_job(const KernelStep& step, const Setting& setting) {
  return normalizing_job(step, setting, setting.kernels.softmax);
}

JobPtr log_softmax_job(const KernelStep& step, const Setting& setting) {
  return normalizing_job(step, setting, setting.kernels.log_softmax);
}

JobPtr standardize_job(const KernelStep& step, const Setting& setting) {
  return normalizing_job(step, setting, setting.kernels.standardize);
}

JobPtr rms_norm_job(const KernelStep& step, const Setting& setting) {
  const int64_t columns = step.shape().back(), out = std::ssize(step.inputs);
  const auto epsilon = static_cast<float>(step.attrs.real("epsilon"));
  const auto kernel = setting.kernels.rms_norm;
  return range_job(setting, step.outputs[1].layout.count(), 0.5 * static_cast<double>(columns) + 50,
                   [=](const Frame& frame, int64_t first, int64_t end, std::byte*) {
                     for (int64_t row = first; row < end; ++row) {
                       frame.operand(out + 1)[row] =
                           kernel(frame.operand(0) + row * columns, out > 1 ? frame.operand(1) : nullptr, columns,
                                  epsilon, frame.operand(out) + row * columns);
                     }
                   });
}

JobPtr label_loss_job(const KernelStep& step, const Setting& setting) {
  const int64_t classes = step.inputs[0].layout.shape[1], ignored = step.attrs.one("ignore");
  const auto kernel = setting.kernels.label_losses;
  return range_job(setting, step.shape()[0], static_cast<double>(classes) + 60,
                   [=](const Frame& frame, int64_t first, int64_t end, std::byte*) {
                     for (int64_t row = first; row < end; ++row) {
                       const int64_t label = frame.operand<int64_t>(1)[row];
                       if (label != ignored && (label < 0 || label >= classes)) fail_label(label, classes);
                     }
                     kernel(frame.operand(0) + first * classes, frame.operand<int64_t>(1) + first, ignored,
                            frame.operand(2) + first, end - first, classes);
                   });
}

JobPtr arg_extreme_job(const KernelStep& step, const Setting& setting) {
  const int64_t columns = step.inputs[0].layout.shape.back();
  const bool largest = step.attrs.flag("largest");
  if (is_float(step.inputs[0].dtype)) {
    const auto kernel = setting.kernels.arg_extreme;
    return each_row_job<float, int64_t>(
        step, setting, 0.4, [=](const float* in, int64_t* out, std::byte*) { *out = kernel(in, columns, largest); });
  }
  return each_row_job<int64_t, int64_t>(step, setting, 1, [=](const int64_t* in, int64_t* out, std::byte*) {
    *out = (largest ? std::max_element(in, in + columns) : std::min_element(in, in + columns)) - in;
  });
}

JobPtr argsort_job(const KernelStep& step, const Setting& setting) {
  if (!is_float(step.inputs[0].dtype)) return sorting_job<int64_t, __uint128_t>(step, setting);
  return step.inputs[0].layout.shape.back() <= UINT32_MAX ? sorting_job<float, uint64_t>(step, setting)
                                                          : sorting_job<float, __uint128_t>(step, setting);
}

}  // namespace gradloom::cpu

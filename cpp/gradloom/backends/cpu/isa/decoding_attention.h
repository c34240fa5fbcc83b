// Attention for a few queries, as in decoding, which is bound by reading the keys and values.
#pragma once

#include "gradloom/backends/cpu/isa/attention.h"

namespace gradloom::cpu {
namespace {

// A vector of scores has kFewQueries lanes for each key.
constexpr int kKeysPerVector = kWidth / kFewQueries, kDecodingBlock = 64;

// Lane i of the result is the sum of the lanes of vectors[i].
template <size_t kDistance = kWidth / 2>
INLINE Vec sum_each(Vec (&vectors)[kWidth]) {
  UNROLLED for (size_t i = 0; i < kDistance; ++i) {
    exchange_blocks<kDistance>(vectors[i], vectors[i + kDistance], Lanes());
    vectors[i] += vectors[i + kDistance];
  }
  if constexpr (kDistance > 1) return sum_each<kDistance / 2>(vectors);
  return vectors[0];
}

// Combines the lanes of each query.
template <size_t kDistance = kWidth / 2>
INLINE Vec over_keys(Vec v, auto combine) {
  if constexpr (kDistance >= kFewQueries)
    return over_keys<kDistance / 2>(combine(v, swap_lanes<kDistance>(v, Lanes())), combine);
  return v;
}

template <int kQueries, int kVectors>
INLINE void add_values(float* sums, int64_t sums_stride, Vec keep, const float* weights, const auto* values,
                       int64_t stride, int64_t keys, const auto* fetched, int64_t fetched_stride, auto access) {
  Vec totals[kQueries][kVectors];
  UNROLLED for (int q = 0; q < kQueries; ++q) {
    UNROLLED for (int v = 0; v < kVectors; ++v) totals[q][v] =
        access.load(sums + q * sums_stride + v * kWidth) * keep[q];
  }
  for (int64_t key = 0; key < keys; ++key, values += stride, fetched += fetched_stride) {
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      if (v * kWidth * sizeof(*values) % 64 == 0) __builtin_prefetch(fetched + v * kWidth);
      const Vec value = access.load(values + v * kWidth);
      UNROLLED for (int q = 0; q < kQueries; ++q) totals[q][v] += value * weights[key * kFewQueries + q];
    }
  }
  UNROLLED for (int q = 0; q < kQueries; ++q) {
    UNROLLED for (int v = 0; v < kVectors; ++v) access.store(sums + q * sums_stride + v * kWidth, totals[q][v]);
  }
}

// While the keys of a block are read its values are fetched, and while those are read, the next keys.
template <class Element, int kQueries>
void attend_queries(const AttentionHead& head, int64_t first, int64_t part, int64_t parts, float* partials) {
  constexpr int kVectors = kWidth == 16 ? 4 : 2;
  const KeyBounds<1> bounds(
      head, [&](int lane) INLINED { return lane % kFewQueries < kQueries ? first + lane % kFewQueries : -1; });
  const int64_t length = within(bounds.any_end - bounds.any_start, head.keys), width = head.value_width;
  const int64_t end = bounds.any_start + length * (part + 1) / parts, stride = width + 2;
  const int64_t key_stride = head.key.position_stride, value_stride = head.value.position_stride;
  const float* queries[kQueries];
  UNROLLED for (int q = 0; q < kQueries; ++q) queries[q] = row_of<const float>(head.query, head.group, first + q);
  __builtin_memset(partials, 0, kQueries * stride * sizeof(float));
  Vec peak = splat(kLowest), total{}, scores[kDecodingBlock / kKeysPerVector];
  for (int64_t start = bounds.any_start + length * part / parts; start < end; start += kDecodingBlock) {
    const int64_t count = smaller(end - start, kDecodingBlock), vectors = (count + kKeysPerVector - 1) / kKeysPerVector;
    const Element *const keys = row_of<const Element>(head.key, 1, start), *const values = row_of<const Element>(
                                                                               head.value, 1, start);
    const Vec earlier_peak = peak;
    for (int64_t i = 0; i < vectors; ++i) {
      Vec sums[kWidth] = {};
      int64_t at[kKeysPerVector];
      UNROLLED for (int k = 0; k < kKeysPerVector; ++k) at[k] = smaller(i * kKeysPerVector + k, count - 1);
      for_each_vector(head.width, [&](int64_t column, auto access) INLINED {
        UNROLLED for (int k = 0; k < kKeysPerVector; ++k) {
          __builtin_prefetch(values + at[k] * value_stride + column);
          const Vec key = access.load(keys + at[k] * key_stride + column);
          UNROLLED for (int q = 0; q < kQueries; ++q) sums[k * kFewQueries + q] +=
              key * access.load(queries[q] + column);
        }
      });
      const IntVec key = lane_numbers(Lanes()) / kFewQueries + static_cast<int32_t>(start + i * kKeysPerVector);
      scores[i] =
          bounds.sees(0, key) & (key < static_cast<int32_t>(end)) ? sum_each(sums) * head.scale : splat(-kInfinity);
      peak = at_least(peak, scores[i]);
    }
    peak = over_keys(peak, [](Vec a, Vec b) INLINED { return at_least(a, b); });
    const Vec keep = softmax_weight(earlier_peak - peak);
    total *= keep;
    for (int64_t i = 0; i < vectors; ++i) total += scores[i] = softmax_weight(scores[i] - peak);
    const auto add = [&]<int kCount>(int64_t column, auto access) INLINED {
      add_values<kQueries, kCount>(partials + column, stride, keep, reinterpret_cast<const float*>(scores),
                                   values + column, value_stride, count, keys + kDecodingBlock * key_stride + column,
                                   key_stride, access);
    };
    int64_t column = 0;
    for (; column + kVectors * kWidth <= width; column += kVectors * kWidth)
      add.template operator()<kVectors>(column, Whole());
    for (; column < width; column += kWidth)
      add.template operator()<1>(column, Partial{smaller(width - column, kWidth)});
  }
  total = over_keys(total, [](Vec a, Vec b) INLINED { return a + b; });
  UNROLLED for (int q = 0; q < kQueries; ++q) {
    partials[q * stride + width] = peak[q];
    partials[q * stride + width + 1] = total[q];
  }
}

template <class Element>
void attend_part(const AttentionHead& head, int64_t count, int64_t part, int64_t parts, float* partials) {
  constexpr decltype(&attend_queries<Element, 1>) kByQueries[kFewQueries] = {
      attend_queries<Element, 1>, attend_queries<Element, 2>, attend_queries<Element, 3>, attend_queries<Element, 4>};
  for (int64_t first = 0; first < count; first += kFewQueries)
    kByQueries[smaller(count - first, kFewQueries) - 1](head, first, part, parts,
                                                        partials + first * (head.value_width + 2));
}

void join_parts(const AttentionHead& head, int64_t count, int64_t parts, const float* partials, int64_t part_stride) {
  const int64_t width = head.value_width;
  for (int64_t row = 0; row < count; ++row, partials += width + 2) {
    float peak = kLowest, total = 0;
    for (int64_t part = 0; part < parts; ++part)
      peak = at_least(splat(peak), splat(partials[part * part_stride + width]))[0];
    const auto weight = [&](int64_t part)
                            INLINED { return softmax_weight(splat(partials[part * part_stride + width] - peak)); };
    for (int64_t part = 0; part < parts; ++part) total += weight(part)[0] * partials[part * part_stride + width + 1];
    float* const out = row_of<float>(head.result, head.group, row);
    for (int64_t part = 0; part < parts; ++part) {
      const Vec factor = total == 0 ? Vec{} : weight(part) / total;
      for_each_vector(width, [&](int64_t i, auto access) INLINED {
        access.store(out + i,
                     (part ? access.load(out + i) : Vec{}) + access.load(partials + part * part_stride + i) * factor);
      });
    }
    *row_of<float>(head.log_sum, head.group, row) = total == 0 ? 0 : peak + __builtin_logf(total);
  }
}

}  // namespace
}  // namespace gradloom::cpu

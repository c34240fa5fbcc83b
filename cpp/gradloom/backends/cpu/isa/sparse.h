// The inner loops of products that skip zeros.
#pragma once

#include "gradloom/backends/cpu/isa/maps.h"

namespace gradloom::cpu {
namespace {

bool all_finite(const float* values, int64_t count) {
  float total;
  float_fold<Sum{}>(&total, values, 1, count);
  return __builtin_isfinite(total);
}

// Appends the lanes whose bit is set, and may write up to a vector of entries past those. Nothing here branches, as
// zeros fall at random.
INLINE SparseEntry* append_lanes(Vec values, Vec b_rows, uint32_t bits, SparseEntry* end) {
#if defined(WITH_AVX512) || defined(WITH_AVX2)
  constexpr int kEntries = kWidth / 2;
  const auto append = [&]<size_t kFirst, size_t... kLane>(std::index_sequence<kLane...>) INLINED {
    const Vec entries = __builtin_shufflevector(values, b_rows, (kFirst + kLane / 2 + kLane % 2 * kWidth)...);
    const uint32_t own = bits >> kFirst & ((1 << kEntries) - 1);
#if defined(WITH_AVX512)
    const auto all = reinterpret_cast<__m512i>(entries);
    _mm512_storeu_si512(end, _mm512_mask_compress_epi64(all, own, all));
#else
    struct Orders {
      constexpr Orders() {
        for (int set = 0; set < 16; ++set) {
          for (int lane = 0, place = 0; lane < kWidth; ++lane) {
            if (set >> lane / 2 & 1) lanes[set][place++] = lane;
          }
        }
      }
      alignas(32) int32_t lanes[16][kWidth] = {};
    };
    static constexpr Orders kOrders;
    store(&end->value, _mm256_permutevar8x32_ps(entries, *reinterpret_cast<const __m256i*>(kOrders.lanes[own])));
#endif
    end += __builtin_popcount(own);
  };
  append.template operator()<0>(Lanes());
  append.template operator()<kEntries>(Lanes());
#else
  UNROLLED for (int lane = 0; lane < kWidth; ++lane) {
    *end = {values[lane], bits_of(b_rows)[lane]};
    end += bits >> lane & 1;
  }
#endif
  return end;
}

void list_nonzeros(const float* values, int64_t stride, int64_t rows, int64_t columns, const int32_t* b_rows,
                   bool keeps_zeros, SparseEntry* entries, int32_t* starts) {
  SparseEntry* end = entries + *starts;
  const Vec dropped = splat(keeps_zeros ? kNan : 0);  // Nothing equals a NaN.
  for (int64_t row = 0; row < rows; ++row, values += stride) {
    for_each_vector(columns, [&](int64_t i, auto access) INLINED {
      const Vec some = access.load(values + i);
      end = append_lanes(some, access.load(reinterpret_cast<const float*>(b_rows) + i),
                         lane_bits(bits_of(access.or_else(from_bits(some != dropped), 0))), end);
    });
    *++starts = static_cast<int32_t>(end - entries);
  }
}

template <int kVectors>
[[gnu::noinline]] void sparse_rows_of(const SparseBlock& given) {
  const SparseBlock block = given;
  const SparseEntry* entry = block.entries + block.starts[0];
  const IntVec present = first_lanes(block.columns - (kVectors - 1) * kWidth);
  float* c = block.c;
  const void* const* upcoming = block.upcoming;
  for (int64_t i = 0; i < block.rows; ++i, c += block.c_stride) {
    for (int64_t line = 0; line < block.upcoming_per_row; ++line) __builtin_prefetch(*upcoming++, 0, 2);
    const SparseEntry* const end = block.entries + block.starts[i + 1];
    if (entry == end && block.accumulates) continue;
    Vec sums[kVectors];
    UNROLLED for (int v = 0; v < kVectors; ++v) sums[v] = Vec{};
    for (; entry != end; ++entry) {
      const Vec factor = splat(entry->value);
      const float* row = block.b + entry->row;
      asm("" : "+r"(row));  // One addition, not one per vector.
      UNROLLED for (int v = 0; v < kVectors; ++v) sums[v] += factor * load(row + v * kWidth);
    }
    sums[kVectors - 1] = from_bits(bits_of(sums[kVectors - 1]) & present);
    if (block.accumulates) {
      UNROLLED for (int v = 0; v < kVectors; ++v) sums[v] += load(c + v * kWidth);
    }
    UNROLLED for (int v = 0; v < kVectors; ++v) store(c + v * kWidth, sums[v]);
  }
}

template <int kVectors = kMostSparseVectors>
void sparse_rows(const SparseBlock& block) {
  if constexpr (kVectors > 1) {
    if (block.columns <= (kVectors - 1) * kWidth) return sparse_rows<kVectors - 1>(block);
  }
  sparse_rows_of<kVectors>(block);
}

}  // namespace
}  // namespace gradloom::cpu

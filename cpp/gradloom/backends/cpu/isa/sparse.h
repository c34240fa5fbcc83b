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

void list_nonzeros(const float* values, int64_t stride, int64_t rows, int64_t columns, const int32_t* b_rows,
                   bool keeps_zeros, SparseEntry* entries, int32_t* starts) {
  int32_t count = *starts;
  for (int64_t row = 0; row < rows; ++row, values += stride) {
    for (int64_t first = 0; first < columns; first += 64) {
      const int64_t length = smaller(columns - first, 64);
      uint64_t found = keeps_zeros ? ~uint64_t{0} >> (64 - length) : 0;
      for_each_vector(length, [&](int64_t i, auto access)
                                  INLINED { found |= uint64_t{lane_bits(access.load(values + first + i) != 0)} << i; });
      for (; found; found &= found - 1) {
        const int64_t column = first + __builtin_ctzll(found);
        entries[count++] = {values[column], b_rows[column]};
      }
    }
    *++starts = count;
  }
}

template <int kVectors>
[[gnu::noinline]] void sparse_rows_of(const SparseBlock& given) {
  const SparseBlock block = given;
  const SparseEntry* entry = block.entries + block.starts[0];
  const IntVec present = first_lanes(block.columns - (kVectors - 1) * kWidth);
  float* c = block.c;
  for (int64_t i = 0; i < block.rows; ++i, c += block.c_stride) {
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

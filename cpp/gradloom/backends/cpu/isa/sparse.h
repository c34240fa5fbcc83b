// The inner loops of products that skip zeros.
#pragma once

#include "gradloom/backends/cpu/isa/maps.h"

namespace gradloom::cpu {
namespace {

// Enough sums to keep the multipliers busy, in rows short enough that many fit level 1.
constexpr int kSparseVectors = kWidth == 16 ? 8 : 12;

bool all_finite(const float* values, int64_t count) {
  float total;
  float_fold<Sum{}>(&total, values, 1, count);
  return __builtin_isfinite(total);
}

SparseEntry* list_nonzeros(const float* values, int64_t count, SparseEntry* entries) {
  for (int64_t first = 0; first < count; first += 64) {
    uint64_t found = 0;
    for_each_vector(smaller(count - first, 64), [&](int64_t i, auto access) INLINED {
      found |= uint64_t{lane_bits(access.load(values + first + i) != 0)} << i;
    });
    for (; found; found &= found - 1) {
      const auto step = static_cast<int32_t>(first + __builtin_ctzll(found));
      *entries++ = {values[step], step * kSparseVectors * kWidth};
    }
  }
  return entries;
}

template <int kVectors>
void sparse_rows_of(const SparseBlock& given) {
  const SparseBlock block = given;
  const SparseEntry* entry = block.entries + block.starts[0];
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
    if (block.accumulates) {
      UNROLLED for (int v = 0; v < kVectors; ++v) sums[v] += load(c + v * kWidth);
    }
    UNROLLED for (int v = 0; v < kVectors; ++v) store(c + v * kWidth, sums[v]);
  }
}

void sparse_rows(const SparseBlock& block) {
  if (block.columns <= 4 * kWidth) return sparse_rows_of<4>(block);
  if (block.columns <= 8 * kWidth) return sparse_rows_of<8>(block);
  sparse_rows_of<kSparseVectors>(block);
}

}  // namespace
}  // namespace gradloom::cpu

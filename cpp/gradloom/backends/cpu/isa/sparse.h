// The inner loops of products that skip zeros.
#pragma once

#include "gradloom/backends/cpu/isa/packing.h"

namespace gradloom::cpu {
namespace {

// Enough sums to keep the multipliers busy, in rows short enough that many fit level 1.
constexpr int kSparseVectors = kWidth == 16 ? 8 : 12;

// Stops at each row's first nonzero, so a dense matrix costs next to nothing.
void find_live_rows(const float* a, const int64_t* a_rows, int64_t rows, int64_t depth_stride, int64_t depth,
                    int64_t* is_live) {
  for (int64_t m = 0; m < rows;) {
    const float* const row = a + a_rows[m];
    if (m + kWidth <= rows && is_contiguous(a_rows + m, kWidth)) {
      IntVec found{};
      for (int64_t k = 0; k < depth && (k % 8 != 0 || any_lane(~found)); ++k)
        found |= load(row + k * depth_stride) != 0;
      for (int lane = 0; lane < kWidth; ++lane) is_live[m++] = found[lane];
      continue;
    }
    int64_t k = 0;
    while (depth_stride == 1 && k + kWidth <= depth && !any_lane(load(row + k) != 0)) k += kWidth;
    while (k < depth && row[k * depth_stride] == 0) ++k;
    is_live[m++] = k < depth;
  }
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
  for (int64_t line = 0; line < block.lines; ++line, c += block.c_stride) {
    const SparseEntry* const end = block.entries + block.starts[line + 1];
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

// The inner loops of products that skip zeros.
#pragma once

#include "gradloom/backends/cpu/isa/maps.h"
#include "gradloom/backends/cpu/isa/packing.h"

namespace gradloom::cpu {
namespace {

// Enough sums to keep the multipliers busy, in rows short enough that many fit level 1.
constexpr int kSparseVectors = kWidth == 16 ? 8 : 12;

bool all_finite(const float* values, int64_t count) {
  float total;
  float_fold<Sum{}>(&total, values, 1, count);
  return __builtin_isfinite(total);
}

// For rows that are neighbours in memory, at most kRowsAtOnce of them.
constexpr int kRowsAtOnce = 128;
INLINE void find_live_across(const float* a, int64_t rows, int64_t depth_stride, int64_t depth, int64_t* is_live) {
  IntVec found[kRowsAtOnce / kWidth] = {};
  for (int64_t first = 0; first < depth; first += 8) {
    const int64_t end = smaller(first + 8, depth);
    bool are_all_live = true;
    for_each_vector(rows, [&](int64_t m, auto access) INLINED {
      IntVec lanes = found[m / kWidth];
      if (!any_lane(~lanes)) return;
      for (int64_t k = first; k < end; ++k) {
        lanes |= access.or_else(access.load(a + k * depth_stride + m), 1) != 0;
        __builtin_prefetch(a + (k + 16) * depth_stride + m);
      }
      found[m / kWidth] = lanes;
      are_all_live = false;
    });
    if (are_all_live) break;
  }
  for (int64_t m = 0; m < rows; ++m) is_live[m] = found[m / kWidth][m % kWidth];
}

// Stops at each row's first nonzero, so a dense matrix costs next to nothing.
void find_live_rows(const float* a, const int64_t* a_rows, int64_t rows, int64_t depth_stride, int64_t depth,
                    int64_t* is_live) {
  if (is_contiguous(a_rows, rows)) {
    for (int64_t m = 0; m < rows; m += kRowsAtOnce)
      find_live_across(a + a_rows[m], smaller(rows - m, kRowsAtOnce), depth_stride, depth, is_live + m);
    return;
  }
  for (int64_t m = 0; m < rows; ++m) {
    const float* const row = a + a_rows[m];
    int64_t k = 0;
    while (depth_stride == 1 && k + kWidth <= depth && !any_lane(load(row + k) != 0)) k += kWidth;
    while (k < depth && row[k * depth_stride] == 0) ++k;
    is_live[m] = k < depth;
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

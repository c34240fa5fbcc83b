// Copies of a product's operands in the order in which its tiles read them.
#pragma once

#include "gradloom/backends/cpu/isa/products.h"

namespace gradloom::cpu {
namespace {

INLINE bool is_contiguous(const int64_t* offsets, int64_t count) {
  for (int64_t i = 1; i < count; ++i) {
    if (offsets[i] != offsets[0] + i) return false;
  }
  return true;
}

void pack_from_rows(float* out, int64_t panel_stride, int64_t panel_width, const float* b, const int64_t* b_depth,
                    int64_t depth, int64_t columns) {
  // A few rows at a time: the source is read along its rows, and each panel gets whole cache lines.
  constexpr int64_t kRowsAtOnce = 8;
  for (int64_t first = 0; first < depth; first += kRowsAtOnce) {
    const int64_t end = smaller(first + kRowsAtOnce, depth);
    const int64_t ahead = end < depth ? b_depth[end] - b_depth[first] : 0;
    float* panel = out + first * panel_width;
    for (int64_t start = 0; start < columns; start += panel_width, panel += panel_stride) {
      const int64_t present = columns - start;
      float* to = panel;
      for (int64_t k = first; k < end; ++k, to += panel_width) {
        const float* const from = b + start + b_depth[k];
        UNROLLED for (int n = 0; n < kTileVectors * kWidth; n += kWidth) {
          if (n >= panel_width) break;
          // The pieces are too short for the hardware to see a stream.
          if (n % 16 == 0) __builtin_prefetch(from + ahead + n, 0, 2);
          store(to + n, n + kWidth <= present ? load(from + n) : n < present ? load(from + n, present - n) : Vec{});
        }
      }
    }
  }
}

void pack_from_columns(float* panel, int64_t panel_width, const float* b, const int64_t* b_depth, int64_t column_stride,
                       int64_t depth, int64_t columns) {
  const bool is_one_run = is_contiguous(b_depth, depth);
  for (int64_t n = 0; n < panel_width; n += kWidth) {
    const int64_t present = smaller(columns - n, kWidth);
    const float* source = b + n * column_stride;
    for (int64_t k = 0; k < depth;) {
      float* to = panel + k * panel_width + n;
      if (present == kWidth && k + kWidth <= depth && (is_one_run || is_contiguous(b_depth + k, kWidth))) {
        UNROLLED for (int i = 0; i < kWidth / 2; ++i)
            __builtin_prefetch(source + (kWidth + 2 * i + (k / kWidth & 1)) * column_stride + b_depth[k], 0, 2);
        transpose_square(source + b_depth[k], column_stride, to, panel_width);
        k += kWidth;
        continue;
      }
      store(to, Vec{});
      for (int64_t i = 0; i < present; ++i) to[i] = source[i * column_stride + b_depth[k]];
      ++k;
    }
  }
}

void pack_panels(float* out, int64_t panel_stride, int64_t panel_width, const float* b, const int64_t* b_depth,
                 int64_t column_stride, int64_t depth, int64_t columns) {
  if (column_stride == 1) return pack_from_rows(out, panel_stride, panel_width, b, b_depth, depth, columns);
  for (int64_t start = 0; start < columns; start += panel_width, out += panel_stride) {
    pack_from_columns(out, panel_width, b + start * column_stride, b_depth, column_stride, depth, columns - start);
  }
}

using Run = float __attribute__((vector_size(kRun * sizeof(float)), aligned(4)));

INLINE Run& run_at(float* start) { return *reinterpret_cast<Run*>(start); }
INLINE Run run_at(const float* start) { return *reinterpret_cast<const Run*>(start); }

// For an a whose rows are neighbours in memory: turns squares of kRun rows by kRun steps. Returns the rows done.
INLINE int64_t pack_across_rows(const Block& block, float* out, const int64_t* out_rows, int64_t run_step) {
  const int64_t rows = block.rows & -kRun, depth = block.depth & -kRun, *const a_rows = block.a_rows;
  for (int64_t m = 0; m < rows; m += kRun) {
    if (!is_contiguous(a_rows + m, kRun)) return 0;
  }
  constexpr int64_t kStepsAhead = 4 * kRun;
  for (int64_t k = 0; k < depth; k += kRun, out += run_step) {
    const float* steps[kRun];
    UNROLLED for (int i = 0; i < kRun; ++i) steps[i] = block.a + block.a_depth[k + i];
    // The pieces are too short for the hardware to see a stream.
    const int64_t* const ahead = block.a_depth + smaller(k + kStepsAhead, depth - kRun);
    for (int64_t m = 0; m < rows; m += kRun) {
      const int64_t row = a_rows[m];
      __builtin_prefetch(block.a + ahead[m / kRun % kRun] + row);
      const Run s0 = run_at(steps[0] + row), s1 = run_at(steps[1] + row), s2 = run_at(steps[2] + row),
                s3 = run_at(steps[3] + row);
      const Run low01 = __builtin_shufflevector(s0, s1, 0, 4, 1, 5),
                high01 = __builtin_shufflevector(s0, s1, 2, 6, 3, 7),
                low23 = __builtin_shufflevector(s2, s3, 0, 4, 1, 5),
                high23 = __builtin_shufflevector(s2, s3, 2, 6, 3, 7);
      run_at(out + out_rows[m]) = __builtin_shufflevector(low01, low23, 0, 1, 4, 5);
      run_at(out + out_rows[m + 1]) = __builtin_shufflevector(low01, low23, 2, 3, 6, 7);
      run_at(out + out_rows[m + 2]) = __builtin_shufflevector(high01, high23, 0, 1, 4, 5);
      run_at(out + out_rows[m + 3]) = __builtin_shufflevector(high01, high23, 2, 3, 6, 7);
    }
  }
  return rows;
}

template <int kRows>
INLINE void copy_runs(const Block& block, int64_t first, float* out, const int64_t* out_rows, int64_t run_step) {
  const float* from[kRows];
  int64_t to[kRows];
  UNROLLED for (int r = 0; r < kRows; ++r) {
    from[r] = block.a + block.a_rows[first + r];
    to[r] = out_rows[first + r];
  }
  for (const int64_t *k = block.a_depth, *const end = k + (block.depth & -kRun); k != end; k += kRun, out += run_step) {
    const int64_t offset = *k;
    UNROLLED for (int r = 0; r < kRows; ++r) run_at(out + to[r]) = run_at(from[r] + offset);
  }
}

void pack_strips(const Block& given, float* out, const int64_t* out_rows, int64_t run_step) {
  const Block block = given;
  int64_t done = 0;
  if (block.reading != Reading::Elements) {
    for (; done + 4 <= block.rows; done += 4) copy_runs<4>(block, done, out, out_rows, run_step);
    for (; done < block.rows; ++done) copy_runs<1>(block, done, out, out_rows, run_step);
  } else {
    done = pack_across_rows(block, out, out_rows, run_step);
  }
  for (int64_t m = 0; m < block.rows; ++m) {
    for (int64_t k = m < done ? block.depth & -kRun : 0; k < block.depth; ++k)
      out[out_rows[m] + k / kRun * run_step + k % kRun] = block.a[block.a_rows[m] + block.a_depth[k]];
  }
}

}  // namespace
}  // namespace gradloom::cpu

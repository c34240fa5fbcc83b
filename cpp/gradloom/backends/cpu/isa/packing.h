// Copies of a product's operands in the order in which the micro-kernels read them.
#pragma once

#include "gradloom/backends/cpu/isa/micro_kernels.h"

namespace gradloom::cpu {
namespace {

INLINE bool is_contiguous(const int64_t* offsets, int64_t count) {
  for (int64_t i = 1; i < count; ++i) {
    if (offsets[i] != offsets[0] + i) return false;
  }
  return true;
}

template <class Element>
void pack_from_rows(float* out, int64_t panel_stride, int64_t nr, const Element* b, const int64_t* b_rows,
                    int64_t depth, int64_t columns) {
  // A few rows at a time: the source is read along its rows, and each panel gets whole cache lines.
  constexpr int64_t kRowsAtOnce = 8;
  for (int64_t first = 0; first < depth; first += kRowsAtOnce) {
    const int64_t end = smaller(first + kRowsAtOnce, depth);
    const int64_t ahead = end < depth ? b_rows[end] - b_rows[first] : 0;
    float* panel = out + first * nr;
    for (int64_t start = 0; start < columns; start += nr, panel += panel_stride) {
      const int64_t present = columns - start;
      float* to = panel;
      for (int64_t k = first; k < end; ++k, to += nr) {
        const Element* const from = b + start + b_rows[k];
        UNROLLED for (int n = 0; n < kTileVectors * kWidth; n += kWidth) {
          if (n >= nr) break;
          // The pieces are too short for the hardware to see a stream.
          if (n * sizeof(Element) % 64 == 0) __builtin_prefetch(from + ahead + n, 0, 2);
          store(to + n, n + kWidth <= present ? load(from + n) : n < present ? load(from + n, present - n) : Vec{});
        }
      }
    }
  }
}

template <class Element>
void pack_from_columns(float* panel, int64_t nr, const Element* b, const int64_t* b_rows, int64_t column_stride,
                       int64_t depth, int64_t columns) {
  const bool is_one_stretch = is_contiguous(b_rows, depth);
  for (int64_t n = 0; n < nr; n += kWidth) {
    const int64_t present = smaller(columns - n, kWidth);
    const Element* source = b + n * column_stride;
    for (int64_t k = 0; k < depth;) {
      float* to = panel + k * nr + n;
      if (present == kWidth && k + kWidth <= depth && (is_one_stretch || is_contiguous(b_rows + k, kWidth))) {
        UNROLLED for (int i = 0; i < kWidth / 2; ++i)
            __builtin_prefetch(source + (kWidth + 2 * i + (k / kWidth & 1)) * column_stride + b_rows[k], 0, 2);
        transpose_square(source + b_rows[k], column_stride, to, nr);
        k += kWidth;
        continue;
      }
      store(to, Vec{});
      for (int64_t i = 0; i < present; ++i) to[i] = widened(source[i * column_stride + b_rows[k]]);
      ++k;
    }
  }
}

template <class Element>
void pack_b(float* out, int64_t panel_stride, int64_t nr, const void* elements, const int64_t* b_rows,
            int64_t column_stride, int64_t depth, int64_t columns) {
  const auto* const b = static_cast<const Element*>(elements);
  if (column_stride == 1) return pack_from_rows(out, panel_stride, nr, b, b_rows, depth, columns);
  for (int64_t start = 0; start < columns; start += nr, out += panel_stride) {
    pack_from_columns(out, nr, b + start * column_stride, b_rows, column_stride, depth, columns - start);
  }
}

using Group = float __attribute__((vector_size(kKR * sizeof(float)), aligned(4)));

INLINE Group& group_at(float* start) { return *reinterpret_cast<Group*>(start); }
INLINE Group group_at(const float* start) { return *reinterpret_cast<const Group*>(start); }

// For an a whose rows are neighbours in memory: turns squares of kKR rows by kKR steps. Returns the rows done.
INLINE int64_t pack_across_rows(const GemmArgs& args, float* out, const int64_t* out_rows, int64_t group_step) {
  const int64_t rows = args.m & -kKR, depth = args.k & -kKR, *const a_rows = args.a_rows;
  for (int64_t m = 0; m < rows; m += kKR) {
    if (!is_contiguous(a_rows + m, kKR)) return 0;
  }
  constexpr int64_t kStepsAhead = 4 * kKR;
  for (int64_t k = 0; k < depth; k += kKR, out += group_step) {
    const float* steps[kKR];
    UNROLLED for (int i = 0; i < kKR; ++i) steps[i] = args.a + args.a_columns[k + i];
    // The pieces are too short for the hardware to see a stream.
    const int64_t* const ahead = args.a_columns + smaller(k + kStepsAhead, depth - kKR);
    for (int64_t m = 0; m < rows; m += kKR) {
      const int64_t row = a_rows[m];
      __builtin_prefetch(args.a + ahead[m / kKR % kKR] + row);
      const Group s0 = group_at(steps[0] + row), s1 = group_at(steps[1] + row), s2 = group_at(steps[2] + row),
                  s3 = group_at(steps[3] + row);
      const Group low01 = __builtin_shufflevector(s0, s1, 0, 4, 1, 5),
                  high01 = __builtin_shufflevector(s0, s1, 2, 6, 3, 7),
                  low23 = __builtin_shufflevector(s2, s3, 0, 4, 1, 5),
                  high23 = __builtin_shufflevector(s2, s3, 2, 6, 3, 7);
      group_at(out + out_rows[m]) = __builtin_shufflevector(low01, low23, 0, 1, 4, 5);
      group_at(out + out_rows[m + 1]) = __builtin_shufflevector(low01, low23, 2, 3, 6, 7);
      group_at(out + out_rows[m + 2]) = __builtin_shufflevector(high01, high23, 0, 1, 4, 5);
      group_at(out + out_rows[m + 3]) = __builtin_shufflevector(high01, high23, 2, 3, 6, 7);
    }
  }
  return rows;
}

template <int kRows>
INLINE void copy_groups(const GemmArgs& args, int64_t first, float* out, const int64_t* out_rows, int64_t group_step) {
  const float* from[kRows];
  int64_t to[kRows];
  UNROLLED for (int r = 0; r < kRows; ++r) {
    from[r] = args.a + args.a_rows[first + r];
    to[r] = out_rows[first + r];
  }
  for (const int64_t *k = args.a_columns, *const end = k + (args.k & -kKR); k != end; k += kKR, out += group_step) {
    const int64_t offset = *k;
    UNROLLED for (int r = 0; r < kRows; ++r) group_at(out + to[r]) = group_at(from[r] + offset);
  }
}

void pack_a(const GemmArgs& given, float* out, const int64_t* out_rows, int64_t group_step) {
  const GemmArgs args = given;
  int64_t done = 0;
  if (args.a_access != AAccess::Indexed) {
    for (; done + 4 <= args.m; done += 4) copy_groups<4>(args, done, out, out_rows, group_step);
    for (; done < args.m; ++done) copy_groups<1>(args, done, out, out_rows, group_step);
  } else {
    done = pack_across_rows(args, out, out_rows, group_step);
  }
  for (int64_t m = 0; m < args.m; ++m) {
    for (int64_t k = m < done ? args.k & -kKR : 0; k < args.k; ++k)
      out[out_rows[m] + k / kKR * group_step + k % kKR] = args.a[args.a_rows[m] + args.a_columns[k]];
  }
}

}  // namespace
}  // namespace gradloom::cpu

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
void pack_from_rows(float* out, int64_t panel_stride, int64_t nr, const Element* b, const int64_t* b_rows, int64_t k,
                    int64_t n) {
  // A few rows at a time: the source is read along its rows, and each panel gets whole cache lines.
  constexpr int64_t kRowsAtOnce = 8;
  for (int64_t first = 0; first < k; first += kRowsAtOnce) {
    const int64_t end = smaller(first + kRowsAtOnce, k);
    const int64_t ahead = end < k ? b_rows[end] - b_rows[first] : 0;
    float* panel = out + first * nr;
    for (int64_t start = 0; start < n; start += nr, panel += panel_stride) {
      const int64_t present = n - start;
      float* to = panel;
      for (int64_t p = first; p < end; ++p, to += nr) {
        const Element* const from = b + start + b_rows[p];
        UNROLLED for (int j = 0; j < kTileVectors * kWidth; j += kWidth) {
          if (j >= nr) break;
          // The pieces are too short for the hardware to see a stream.
          if (j * sizeof(Element) % 64 == 0) __builtin_prefetch(from + ahead + j, 0, 2);
          store(to + j, j + kWidth <= present ? load(from + j) : j < present ? load(from + j, present - j) : Vec{});
        }
      }
    }
  }
}

template <class Element>
void pack_from_columns(float* panel, int64_t nr, const Element* b, const int64_t* b_rows, int64_t column_stride,
                       int64_t k, int64_t n) {
  const bool is_one_stretch = is_contiguous(b_rows, k);
  for (int64_t j = 0; j < nr; j += kWidth) {
    const int64_t present = smaller(n - j, kWidth);
    const Element* source = b + j * column_stride;
    for (int64_t p = 0; p < k;) {
      float* to = panel + p * nr + j;
      if (present == kWidth && p + kWidth <= k && (is_one_stretch || is_contiguous(b_rows + p, kWidth))) {
        UNROLLED for (int i = 0; i < kWidth / 2; ++i)
            __builtin_prefetch(source + (kWidth + 2 * i + (p / kWidth & 1)) * column_stride + b_rows[p], 0, 2);
        transpose_square(source + b_rows[p], column_stride, to, nr);
        p += kWidth;
        continue;
      }
      store(to, Vec{});
      for (int64_t i = 0; i < present; ++i) to[i] = widened(source[i * column_stride + b_rows[p]]);
      ++p;
    }
  }
}

template <class Element>
void pack_b(float* out, int64_t panel_stride, int64_t nr, const void* elements, const int64_t* b_rows,
            int64_t column_stride, int64_t k, int64_t n) {
  const auto* const b = static_cast<const Element*>(elements);
  if (column_stride == 1) return pack_from_rows(out, panel_stride, nr, b, b_rows, k, n);
  for (int64_t start = 0; start < n; start += nr, out += panel_stride) {
    pack_from_columns(out, nr, b + start * column_stride, b_rows, column_stride, k, n - start);
  }
}

typedef float Group __attribute__((vector_size(kKR * sizeof(float)), aligned(4)));

INLINE Group& group_at(float* start) { return *reinterpret_cast<Group*>(start); }
INLINE Group group_at(const float* start) { return *reinterpret_cast<const Group*>(start); }

// For an a whose rows are neighbours in memory: turns squares of kKR rows by kKR steps. Returns the rows done.
INLINE int64_t pack_across_rows(const GemmArgs& args, float* out, const int64_t* out_rows, int64_t group_step) {
  const int64_t rows = args.m & -kKR, k = args.k & -kKR, *const a_rows = args.a_rows;
  for (int64_t m = 0; m < rows; m += kKR) {
    if (!is_contiguous(a_rows + m, kKR)) return 0;
  }
  constexpr int64_t kStepsAhead = 4 * kKR;
  for (int64_t p = 0; p < k; p += kKR, out += group_step) {
    const float* steps[kKR];
    UNROLLED for (int i = 0; i < kKR; ++i) steps[i] = args.a + args.a_columns[p + i];
    // The pieces are too short for the hardware to see a stream.
    const int64_t* const ahead = args.a_columns + smaller(p + kStepsAhead, k - kKR);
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
  for (const int64_t *p = args.a_columns, *const end = p + (args.k & -kKR); p != end; p += kKR, out += group_step) {
    const int64_t offset = *p;
    UNROLLED for (int r = 0; r < kRows; ++r) group_at(out + to[r]) = group_at(from[r] + offset);
  }
}

[[maybe_unused]] void pack_a(const GemmArgs& given, float* out, const int64_t* out_rows, int64_t group_step) {
  const GemmArgs args = given;
  int64_t done = 0;
  if (args.a_access != AAccess::Indexed) {
    for (; done + 4 <= args.m; done += 4) copy_groups<4>(args, done, out, out_rows, group_step);
    for (; done < args.m; ++done) copy_groups<1>(args, done, out, out_rows, group_step);
  } else {
    done = pack_across_rows(args, out, out_rows, group_step);
  }
  for (int64_t m = 0; m < args.m; ++m) {
    for (int64_t p = m < done ? args.k & -kKR : 0; p < args.k; ++p)
      out[out_rows[m] + p / kKR * group_step + p % kKR] = args.a[args.a_rows[m] + args.a_columns[p]];
  }
}

}  // namespace
}  // namespace gradloom::cpu

// The inner loops of matrix products with a few rows, which read their large operand as it lies.
#pragma once

#include "gradloom/backends/cpu/isa/vector.h"

namespace gradloom::cpu {
namespace {

INLINE float* floats(const Grid& grid) { return static_cast<float*>(grid.data); }
template <class Element>
INLINE const Element* elements(const Grid& grid) {
  return static_cast<const Element*>(grid.data);
}

// The rows of b that are read side by side. More would not fit the ways of a cache set.
constexpr int kStreams = 8;

// Adds `steps` rows of b, each times its factor, to the sums of kRows rows.
template <int kRows, int kVectors>
INLINE void add_scaled_rows(Vec* totals, const float* factors, const auto* b, int64_t b_stride, int64_t steps,
                            auto access) {
  Vec sums[kRows][kVectors];
  UNROLLED for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = totals[i];
  for (int64_t k = 0; k < steps; ++k, b += b_stride) {
    Vec row[kVectors];
    UNROLLED for (int v = 0; v < kVectors; ++v) row[v] = access.load(b + v * kWidth);
    UNROLLED for (int r = 0; r < kRows; ++r) {
      UNROLLED for (int v = 0; v < kVectors; ++v) sums[r][v] += factors[r * kStreams + k] * row[v];
    }
  }
  UNROLLED for (int i = 0; i < kRows * kVectors; ++i) totals[i] = sums[i / kVectors][i % kVectors];
}

// The sums lie in the order in which they are visited. In c, they would compete with b for the same cache sets.
template <class Element, int kRows>
void skinny_rows(const Grid& a, const Grid& b, const Grid& c, int64_t columns, int64_t depth) {
  constexpr int kUpper = kRows > 4 ? kRows / 2 : kRows, kLower = kRows - kUpper, kVectors = kRows == 1 ? 4 : 2;
  const int64_t b_stride = b.row_stride, wide = columns / (kVectors * kWidth) * kVectors * kWidth;
  Vec totals[kMostSkinnySums / kWidth + kRows];
  __builtin_memset(totals, 0, (columns + kWidth - 1) / kWidth * kRows * sizeof(Vec));
  for (int64_t first = 0; first < depth; first += kStreams) {
    const int64_t steps = smaller(depth - first, kStreams);
    float factors[kRows * kStreams];
    for (int r = 0; r < kRows; ++r) {
      for (int64_t k = 0; k < steps; ++k)
        factors[r * kStreams + k] = floats(a)[r * a.row_stride + (first + k) * a.column_stride];
    }
    const Element* const from = elements<Element>(b) + first * b_stride;
    Vec* next = totals;
    const auto add = [&]<int kCount>(int64_t n, auto access) INLINED {
      add_scaled_rows<kUpper, kCount>(next, factors, from + n, b_stride, steps, access);
      if constexpr (kLower > 0)
        add_scaled_rows<kLower, kCount>(next + kUpper * kCount, factors + kUpper * kStreams, from + n, b_stride, steps,
                                        access);
      next += kRows * kCount;
    };
    for (int64_t n = 0; n < wide; n += kVectors * kWidth) add.template operator()<kVectors>(n, Whole());
    for (int64_t n = wide; n < columns; n += kWidth)
      add.template operator()<1>(n, Partial{smaller(columns - n, kWidth)});
  }
  const Vec* next = totals;
  for (int64_t n = 0, vectors; n < columns; n += vectors * kWidth) {
    vectors = n < wide ? kVectors : 1;
    for (int r = 0; r < kRows; ++r) {
      for (int64_t column = n; column < n + vectors * kWidth; column += kWidth)
        store(floats(c) + r * c.row_stride + column, *next++, smaller(columns - column, kWidth));
    }
  }
}

template <class Element>
void skinny_by_rows(const Grid& a, const Grid& b, const Grid& c, int64_t rows, int64_t columns, int64_t depth) {
  constexpr decltype(&skinny_rows<Element, 1>) kByRows[] = {
      skinny_rows<Element, 1>, skinny_rows<Element, 2>, skinny_rows<Element, 3>, skinny_rows<Element, 4>,
      skinny_rows<Element, 5>, skinny_rows<Element, 6>, skinny_rows<Element, 7>, skinny_rows<Element, 8>};
  const int64_t upper = rows > 8 ? rows / 2 : rows;
  kByRows[upper - 1](a, b, c, columns, depth);
  if (upper == rows) return;
  kByRows[rows - upper - 1]({floats(a) + upper * a.row_stride, a.row_stride, a.column_stride}, b,
                            {floats(c) + upper * c.row_stride, c.row_stride, c.column_stride}, columns, depth);
}

template <class Element, int kRows, int kColumns>
[[gnu::noinline]] void dots(const float* a, int64_t a_stride, const Element* b, int64_t b_stride, float* c,
                            const Grid& c_grid, int64_t depth) {
  Vec sums[kRows][kColumns] = {};
  for_each_vector(depth, [&](int64_t k, auto access) INLINED {
    Vec column[kColumns];
    UNROLLED for (int n = 0; n < kColumns; ++n) {
      column[n] = access.load(b + n * b_stride + k);
      // With several rows there is too much arithmetic between the loads for the hardware to fetch far enough ahead.
      if constexpr (kRows > 1) __builtin_prefetch(b + (n + kColumns) * b_stride + k, 0, 2);
    }
    UNROLLED for (int r = 0; r < kRows; ++r) {
      Vec row = access.load(a + r * a_stride + k);
#if defined(WITH_AVX2)
      asm("" : "+x"(row));  // One load, not one per product.
#endif
      UNROLLED for (int n = 0; n < kColumns; ++n) sums[r][n] += row * column[n];
    }
  });
  UNROLLED for (int r = 0; r < kRows; ++r) {
    UNROLLED for (int n = 0; n < kColumns; ++n) c[r * c_grid.row_stride + n * c_grid.column_stride] =
        sum_lanes(sums[r][n]);
  }
}

template <class Element, int kColumns>
INLINE void dots_of_columns(const Grid& a, const Grid& b, const Grid& c, int64_t rows, int64_t column, int64_t depth) {
  constexpr decltype(&dots<Element, 1, 1>) kByRows[] = {dots<Element, 1, kColumns>, dots<Element, 2, kColumns>,
                                                        dots<Element, 3, kColumns>, dots<Element, 4, kColumns>};
  for (int64_t r = 0; r < rows; r += 4) {
    kByRows[smaller(rows - r, 4) - 1](floats(a) + r * a.row_stride, a.row_stride,
                                      elements<Element>(b) + column * b.column_stride, b.column_stride,
                                      floats(c) + r * c.row_stride + column * c.column_stride, c, depth);
  }
}

// One row, which is all a matter of memory. Each quarter of the columns is one unbroken stream. Returns those done.
template <class Element>
int64_t dots_of_one_row(const float* a, const Grid& b, const Grid& c, int64_t columns, int64_t depth) {
  constexpr int kParts = 4;
  const int64_t part = columns / kParts, apart = part * b.column_stride;
  for (int64_t column = 0; column < part; ++column) {
    const Element* const start = elements<Element>(b) + column * b.column_stride;
    Vec even[kParts] = {}, odd[kParts] = {};
    const auto add = [&](Vec(&sums)[kParts], int64_t k, auto access) INLINED {
      const Vec row = access.load(a + k);
      UNROLLED for (int i = 0; i < kParts; ++i) sums[i] += row * access.load(start + i * apart + k);
    };
    int64_t k = 0;
    for (; k + 2 * kWidth <= depth; k += 2 * kWidth) {
      add(even, k, Whole());
      add(odd, k + kWidth, Whole());
    }
    for_each_vector(depth - k, [&](int64_t i, auto access) INLINED { add(even, k + i, access); });
    UNROLLED for (int i = 0; i < kParts; ++i) floats(c)[(i * part + column) * c.column_stride] =
        sum_lanes(even[i] + odd[i]);
  }
  return part * kParts;
}

template <class Element>
void skinny_by_dots(const Grid& a, const Grid& b, const Grid& c, int64_t rows, int64_t columns, int64_t depth) {
  int64_t column = rows == 1 ? dots_of_one_row<Element>(floats(a), b, c, columns, depth) : 0;
  // Narrow weights leave time to spare in reading b, so it is a, in level 2, that must be read less often.
  constexpr int kColumns = sizeof(Element) == 2 && kWidth == 16 ? 6 : 3;
  for (; column + kColumns <= columns; column += kColumns)
    dots_of_columns<Element, kColumns>(a, b, c, rows, column, depth);
  for (; column < columns; ++column) dots_of_columns<Element, 1>(a, b, c, rows, column, depth);
}

}  // namespace
}  // namespace gradloom::cpu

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
  for (int64_t p = 0; p < steps; ++p, b += b_stride) {
    Vec row[kVectors];
    UNROLLED for (int v = 0; v < kVectors; ++v) row[v] = access.load(b + v * kWidth);
    UNROLLED for (int r = 0; r < kRows; ++r) {
      UNROLLED for (int v = 0; v < kVectors; ++v) sums[r][v] += factors[r * kStreams + p] * row[v];
    }
  }
  UNROLLED for (int i = 0; i < kRows * kVectors; ++i) totals[i] = sums[i / kVectors][i % kVectors];
}

// The sums lie in the order in which they are visited. In c, they would compete with b for the same cache sets.
template <class Element, int kRows>
void skinny_rows(const Grid& a, const Grid& b, const Grid& c, int64_t n, int64_t k) {
  constexpr int kUpper = kRows > 4 ? kRows / 2 : kRows, kLower = kRows - kUpper, kVectors = kRows == 1 ? 4 : 2;
  const int64_t b_stride = b.row_stride, wide = n / (kVectors * kWidth) * kVectors * kWidth;
  Vec totals[kMostSkinnySums / kWidth + kRows];
  __builtin_memset(totals, 0, (n + kWidth - 1) / kWidth * kRows * sizeof(Vec));
  for (int64_t first = 0; first < k; first += kStreams) {
    const int64_t steps = smaller(k - first, kStreams);
    float factors[kRows * kStreams];
    for (int r = 0; r < kRows; ++r) {
      for (int64_t p = 0; p < steps; ++p)
        factors[r * kStreams + p] = floats(a)[r * a.row_stride + (first + p) * a.column_stride];
    }
    const Element* const from = elements<Element>(b) + first * b_stride;
    Vec* next = totals;
    const auto add = [&]<int kCount>(int64_t j, auto access) INLINED {
      add_scaled_rows<kUpper, kCount>(next, factors, from + j, b_stride, steps, access);
      if constexpr (kLower > 0)
        add_scaled_rows<kLower, kCount>(next + kUpper * kCount, factors + kUpper * kStreams, from + j, b_stride, steps,
                                        access);
      next += kRows * kCount;
    };
    for (int64_t j = 0; j < wide; j += kVectors * kWidth) add.template operator()<kVectors>(j, Whole());
    for (int64_t j = wide; j < n; j += kWidth) add.template operator()<1>(j, Partial{smaller(n - j, kWidth)});
  }
  const Vec* next = totals;
  for (int64_t j = 0, vectors; j < n; j += vectors * kWidth) {
    vectors = j < wide ? kVectors : 1;
    for (int r = 0; r < kRows; ++r) {
      for (int64_t column = j; column < j + vectors * kWidth; column += kWidth)
        store(floats(c) + r * c.row_stride + column, *next++, smaller(n - column, kWidth));
    }
  }
}

template <class Element>
void skinny_by_rows(const Grid& a, const Grid& b, const Grid& c, int64_t m, int64_t n, int64_t k) {
  constexpr decltype(&skinny_rows<Element, 1>) kByRows[] = {
      skinny_rows<Element, 1>, skinny_rows<Element, 2>, skinny_rows<Element, 3>, skinny_rows<Element, 4>,
      skinny_rows<Element, 5>, skinny_rows<Element, 6>, skinny_rows<Element, 7>, skinny_rows<Element, 8>};
  const int64_t upper = m > 8 ? m / 2 : m;
  kByRows[upper - 1](a, b, c, n, k);
  if (upper == m) return;
  kByRows[m - upper - 1]({floats(a) + upper * a.row_stride, a.row_stride, a.column_stride}, b,
                         {floats(c) + upper * c.row_stride, c.row_stride, c.column_stride}, n, k);
}

template <class Element, int kRows, int kColumns>
[[gnu::noinline]] void dots(const float* a, int64_t a_stride, const Element* b, int64_t b_stride, float* c,
                            const Grid& c_grid, int64_t k) {
  Vec sums[kRows][kColumns] = {};
  for_each_vector(k, [&](int64_t p, auto access) INLINED {
    Vec column[kColumns];
    UNROLLED for (int j = 0; j < kColumns; ++j) {
      column[j] = access.load(b + j * b_stride + p);
      // With several rows there is too much arithmetic between the loads for the hardware to fetch far enough ahead.
      if constexpr (kRows > 1) __builtin_prefetch(b + (j + kColumns) * b_stride + p, 0, 2);
    }
    UNROLLED for (int r = 0; r < kRows; ++r) {
      Vec row = access.load(a + r * a_stride + p);
#if defined(WITH_AVX2)
      asm("" : "+x"(row));  // One load, not one per product.
#endif
      UNROLLED for (int j = 0; j < kColumns; ++j) sums[r][j] += row * column[j];
    }
  });
  UNROLLED for (int r = 0; r < kRows; ++r) {
    UNROLLED for (int j = 0; j < kColumns; ++j) c[r * c_grid.row_stride + j * c_grid.column_stride] =
        sum_lanes(sums[r][j]);
  }
}

template <class Element, int kColumns>
INLINE void dots_of_columns(const Grid& a, const Grid& b, const Grid& c, int64_t m, int64_t column, int64_t k) {
  constexpr decltype(&dots<Element, 1, 1>) kByRows[] = {dots<Element, 1, kColumns>, dots<Element, 2, kColumns>,
                                                        dots<Element, 3, kColumns>, dots<Element, 4, kColumns>};
  for (int64_t r = 0; r < m; r += 4) {
    kByRows[smaller(m - r, 4) - 1](floats(a) + r * a.row_stride, a.row_stride,
                                   elements<Element>(b) + column * b.column_stride, b.column_stride,
                                   floats(c) + r * c.row_stride + column * c.column_stride, c, k);
  }
}

// One row, which is all a matter of memory. Each quarter of the columns is one unbroken stream. Returns those done.
template <class Element>
int64_t dots_of_one_row(const float* a, const Grid& b, const Grid& c, int64_t n, int64_t k) {
  constexpr int kParts = 4;
  const int64_t part = n / kParts, apart = part * b.column_stride;
  for (int64_t column = 0; column < part; ++column) {
    const Element* const start = elements<Element>(b) + column * b.column_stride;
    Vec even[kParts] = {}, odd[kParts] = {};
    const auto add = [&](Vec(&sums)[kParts], int64_t p, auto access) INLINED {
      const Vec row = access.load(a + p);
      UNROLLED for (int i = 0; i < kParts; ++i) sums[i] += row * access.load(start + i * apart + p);
    };
    int64_t p = 0;
    for (; p + 2 * kWidth <= k; p += 2 * kWidth) {
      add(even, p, Whole());
      add(odd, p + kWidth, Whole());
    }
    for_each_vector(k - p, [&](int64_t i, auto access) INLINED { add(even, p + i, access); });
    UNROLLED for (int i = 0; i < kParts; ++i) floats(c)[(i * part + column) * c.column_stride] =
        sum_lanes(even[i] + odd[i]);
  }
  return part * kParts;
}

template <class Element>
void skinny_by_dots(const Grid& a, const Grid& b, const Grid& c, int64_t m, int64_t n, int64_t k) {
  int64_t column = m == 1 ? dots_of_one_row<Element>(floats(a), b, c, n, k) : 0;
  // Narrow weights leave time to spare in reading b, so it is a, in level 2, that must be read less often.
  constexpr int kColumns = sizeof(Element) == 2 && kWidth == 16 ? 6 : 3;
  for (; column + kColumns <= n; column += kColumns) dots_of_columns<Element, kColumns>(a, b, c, m, column, k);
  for (; column < n; ++column) dots_of_columns<Element, 1>(a, b, c, m, column, k);
}

}  // namespace
}  // namespace gradloom::cpu

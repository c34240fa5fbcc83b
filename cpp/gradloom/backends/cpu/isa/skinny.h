// The inner loops of matrix products with a few rows, which read their large operand as it lies.
#pragma once

#include "gradloom/backends/cpu/isa/vector.h"

namespace gradloom::cpu {
namespace {

INLINE float* floats(const Grid& grid) { return static_cast<float*>(grid.data); }

// Adds a few rows of b, each times its element of a, to kRows rows of c, at kVectors vectors of columns.
template <int kRows, int kVectors>
INLINE void add_scaled_vectors(const float* factors, const float* b, int64_t b_stride, float* c, int64_t c_stride,
                               int64_t steps, auto access) {
  Vec sums[kRows][kVectors] = {};
  const int64_t ahead = steps * b_stride;
  for (int64_t k = 0; k < steps; ++k, b += b_stride, factors += kRows) {
    Vec row[kVectors];
    UNROLLED for (int v = 0; v < kVectors; ++v) row[v] = access.load(b + v * kWidth);
    // With several rows there is too much arithmetic between the loads for the hardware to fetch far enough ahead.
    if constexpr (kRows > 1) __builtin_prefetch(b + ahead, 0, 2);
    UNROLLED for (int r = 0; r < kRows; ++r) {
      UNROLLED for (int v = 0; v < kVectors; ++v) sums[r][v] += factors[r] * row[v];
    }
  }
  UNROLLED for (int r = 0; r < kRows; ++r) {
    UNROLLED for (int v = 0; v < kVectors; ++v) sums[r][v] += access.load(c + r * c_stride + v * kWidth);
  }
  UNROLLED for (int r = 0; r < kRows; ++r) {
    UNROLLED for (int v = 0; v < kVectors; ++v) access.store(c + r * c_stride + v * kWidth, sums[r][v]);
  }
}

template <int kRows>
void add_scaled_rows(const Grid& a, const Grid& b, const Grid& c, int64_t columns, int64_t depth) {
  // More rows of b at once save passes over c, and fewer stream better.
  constexpr int kSteps = kRows == 1 ? 8 : kRows < 4 ? 4 : 16, kVectors = kRows == 1 ? 4 : 2;
  float* const to = floats(c);
  const int64_t b_stride = b.row_stride, c_stride = c.row_stride;
  for (int64_t first = 0; first < depth; first += kSteps) {
    const int64_t steps = smaller(depth - first, kSteps);
    float factors[kSteps * kRows];
    for (int64_t k = 0; k < steps; ++k) {
      UNROLLED for (int r = 0; r < kRows; ++r) factors[k * kRows + r] =
          floats(a)[r * a.row_stride + (first + k) * a.column_stride];
    }
    const float* const from = floats(b) + first * b_stride;
    int64_t n = 0;
    for (; steps == kSteps && n + kVectors * kWidth <= columns; n += kVectors * kWidth)
      add_scaled_vectors<kRows, kVectors>(factors, from + n, b_stride, to + n, c_stride, kSteps, Whole());
    for_each_vector(columns - n, [&](int64_t i, auto access) INLINED {
      add_scaled_vectors<kRows, 1>(factors, from + n + i, b_stride, to + n + i, c_stride, steps, access);
    });
  }
}

INLINE Grid from_element(const Grid& grid, int64_t row, int64_t column) {
  return {floats(grid) + row * grid.row_stride + column * grid.column_stride, grid.row_stride, grid.column_stride};
}

void skinny_by_rows(const Grid& a, const Grid& b, const Grid& c, int64_t rows, int64_t columns, int64_t depth) {
  constexpr decltype(&add_scaled_rows<1>) kByRows[] = {add_scaled_rows<1>, add_scaled_rows<2>, add_scaled_rows<3>,
                                                       add_scaled_rows<4>};
  for (int64_t r = 0; r < rows; ++r) __builtin_memset(floats(c) + r * c.row_stride, 0, columns * sizeof(float));
  const int64_t steps = rows > 4 ? 16 : depth;  // So that the later rows find b in cache.
  for (int64_t k = 0; k < depth; k += steps) {
    for (int64_t r = 0; r < rows; r += 4) {
      kByRows[smaller(rows - r, 4) - 1](from_element(a, r, k), from_element(b, k, 0), from_element(c, r, 0), columns,
                                        smaller(depth - k, steps));
    }
  }
}

template <int kRows, int kColumns>
[[gnu::noinline]] void dots(const float* a, int64_t a_stride, const float* b, int64_t b_stride, float* c,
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

template <int kColumns>
INLINE void dots_of_columns(const Grid& a, const Grid& b, const Grid& c, int64_t rows, int64_t column, int64_t depth) {
  constexpr decltype(&dots<1, 1>) kByRows[] = {dots<1, kColumns>, dots<2, kColumns>, dots<3, kColumns>,
                                               dots<4, kColumns>};
  for (int64_t r = 0; r < rows; r += 4) {
    kByRows[smaller(rows - r, 4) - 1](floats(a) + r * a.row_stride, a.row_stride, floats(b) + column * b.column_stride,
                                      b.column_stride, floats(c) + r * c.row_stride + column * c.column_stride, c,
                                      depth);
  }
}

void skinny_by_dots(const Grid& a, const Grid& b, const Grid& c, int64_t rows, int64_t columns, int64_t depth) {
  int64_t column = 0;
  for (; rows == 1 && column + 8 <= columns; column += 8) {
    dots<1, 8>(floats(a), 0, floats(b) + column * b.column_stride, b.column_stride,
               floats(c) + column * c.column_stride, c, depth);
  }
  for (; column + 3 <= columns; column += 3) dots_of_columns<3>(a, b, c, rows, column, depth);
  for (; column < columns; ++column) dots_of_columns<1>(a, b, c, rows, column, depth);
}

}  // namespace
}  // namespace gradloom::cpu

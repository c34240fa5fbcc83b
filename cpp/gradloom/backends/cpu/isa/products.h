// The inner loops of matrix products and convolutions.
#pragma once

#include "gradloom/backends/cpu/isa/math.h"

namespace gradloom::cpu {
namespace {

// A tile's sums, one row of b and one element of a must fit the vector registers, and its rows' pointers the others.
#if GRADLOOM_VECTOR_BYTES == 64 || defined(__aarch64__)
constexpr int kTileVectors = 4;
constexpr int kTileRows[kMaxTileVectors] = {8, 8, kWidth == 4 ? 7 : 8, kWidth == 4 ? 5 : 6};
#else
constexpr int kTileVectors = 3;
constexpr int kTileRows[kMaxTileVectors] = {8, 6, 4, 0};
#endif

// With every register in use, the compiler would shuffle the sums about and load b again for each row.
INLINE void add_product(Vec& sum, Vec a, Vec b) {
#if defined(WITH_AVX2)
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#else
  sum += a * b;
#endif
}

INLINE void finish_vector(const Block& block, Vec sum, int64_t row_offset, int64_t column, auto access) {
  const Finish& finish = block.finish;
  const int64_t offset = row_offset + column;
  if (finish.addend) sum += access.load(finish.addend + offset);
  if (finish.bias) sum += access.load(finish.bias + column);
  if (finish.relu) sum = rectified(sum);
  if (finish.gate) sum = gated(sum, access.load(finish.gate + offset));
  access.store(block.c + offset, sum);
}

// Out of line, as only a matrix's last columns come here.
[[gnu::noinline]] void finish_ragged_tile(const Block& block, const Vec* sums, const int64_t* c_rows, int rows,
                                          int vectors) {
  const Block local = block;
  const int64_t last = (vectors - 1) * kWidth;
  for (int r = 0; r < rows; ++r) {
    for (int64_t column = 0; column < last; column += kWidth) finish_vector(local, *sums++, c_rows[r], column, Whole());
    finish_vector(local, *sums++, c_rows[r], last, Partial{local.columns - last});
  }
}

template <int kRows, int kVectors>
INLINE void finish_tile(const Block& block, Vec (&sums)[kRows][kVectors], const int64_t* c_rows) {
  const auto each = [&](auto body) INLINED {
    UNROLLED for (int r = 0; r < kRows; ++r) {
      const int64_t row = c_rows[r];
      UNROLLED for (int v = 0; v < kVectors; ++v) body(sums[r][v], row + v * kWidth, r, v);
    }
  };
  if (block.columns < kVectors * kWidth) {
    Vec spilled[kRows * kVectors];
    each([&](Vec sum, int64_t, int r, int v) INLINED { spilled[r * kVectors + v] = sum; });
    return finish_ragged_tile(block, spilled, c_rows, kRows, kVectors);
  }
  if (const float* addend = block.finish.addend)
    each([&](Vec& sum, int64_t at, int, int) INLINED { sum += load(addend + at); });
  if (const float* bias = block.finish.bias)
    each([&](Vec& sum, int64_t, int, int v) INLINED { sum += load(bias + v * kWidth); });
  if (block.finish.relu) each([&](Vec& sum, int64_t, int, int) INLINED { sum = at_least(sum, Vec{}); });
  if (const float* gate = block.finish.gate)
    each([&](Vec& sum, int64_t at, int, int) INLINED { sum = gated(sum, load(gate + at)); });
  float* c = block.c;
  each([&](Vec sum, int64_t at, int, int) INLINED { store(c + at, sum); });
}

// The lines that a tile will finish with have its whole depth to arrive.
template <int kRows, int kVectors>
INLINE void prefetch_tile(const float* matrix, const int64_t* rows) {
  UNROLLED for (int r = 0; r < kRows; ++r) {
    UNROLLED for (int column = 0; column < kVectors * kWidth; column += 16)
        __builtin_prefetch(matrix + rows[r] + column);
  }
}

template <int kRows, int kVectors>
void tile(const Block& block) {
  const char* prefetch = block.prefetch;
  for (int64_t first = 0; first < block.rows; first += kRows) {
    if (block.depth >= 32) {
      prefetch_tile<kRows, kVectors>(block.c, block.c_rows + first);
      const float* other = block.finish.gate ? block.finish.gate : block.finish.addend;
      if (other && other != block.c) prefetch_tile<kRows, kVectors>(other, block.c_rows + first);
    }
    const float* a[kRows];
    Vec sums[kRows][kVectors];
    UNROLLED for (int r = 0; r < kRows; ++r) {
      a[r] = block.a + block.a_rows[first + r];
      asm("" : "+r"(a[r]));  // Keeps each row's pointer whole; else the compiler adds its parts in the loop.
      UNROLLED for (int v = 0; v < kVectors; ++v) sums[r][v] = Vec{};
    }
    const float* b = block.b;
    const int64_t b_stride = block.b_stride;
    const auto step = [&](int64_t offset, Vec(&totals)[kRows][kVectors]) INLINED {
      Vec row[kVectors];
      UNROLLED for (int v = 0; v < kVectors; ++v) row[v] = load(b + v * kWidth);
      b += b_stride;
      UNROLLED for (int r = 0; r < kRows; ++r) {
        const Vec factor = splat(a[r][offset]);
        UNROLLED for (int v = 0; v < kVectors; ++v) add_product(totals[r][v], factor, row[v]);
      }
    };
    const int64_t *k = block.a_depth, *const end = k + block.depth;
    if constexpr (kRows * kVectors <= 6) {
      // So few sums would each wait for their own last addition, so odd steps go to a second set.
      Vec odd[kRows][kVectors] = {};
      for (const int64_t* const pairs_end = k + (block.depth & ~1); k != pairs_end; k += 2) {
        step(k[0], sums);
        step(k[1], odd);
      }
      UNROLLED for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] +=
          odd[i / kVectors][i % kVectors];
    } else if constexpr (kVectors > 1) {
      for (const int64_t* const fours_end = k + (block.depth & ~3); k != fours_end; k += 4) {
        __builtin_prefetch(prefetch, 0, 2);
        __builtin_prefetch(prefetch + 64, 0, 2);
        prefetch += block.prefetch_step;
        UNROLLED for (int i = 0; i < 4; ++i) step(k[i], sums);
      }
    }
    for (; k != end; ++k) step(*k, sums);
    finish_tile(block, sums, block.c_rows + first);
  }
}

template <int kRows>
INLINE void channelwise_rows(const Block& block, int64_t first) {
  for_each_vector(block.columns, [&](int64_t column, auto access) INLINED {
    const float* a[kRows];
    Vec sums[kRows] = {};
    UNROLLED for (int r = 0; r < kRows; ++r) a[r] = block.a + block.a_rows[first + r] + column;
    for (int64_t k = 0; k < block.depth; ++k) {
      const Vec factor = access.load(block.b + block.b_depth[k] + column);
      UNROLLED for (int r = 0; r < kRows; ++r) sums[r] += access.load(a[r] + block.a_depth[k]) * factor;
    }
    UNROLLED for (int r = 0; r < kRows; ++r) finish_vector(block, sums[r], block.c_rows[first + r], column, access);
  });
}

void channelwise(const Block& given) {
  const Block block = given;
  int64_t first = 0;
  for (; first + 7 <= block.rows && block.rows != 9; first += 7) channelwise_rows<7>(block, first);
  for (; first + 3 <= block.rows; first += 3) channelwise_rows<3>(block, first);
  for (; first < block.rows; ++first) channelwise_rows<1>(block, first);
}

INLINE float* floats(const Grid& grid) { return static_cast<float*>(grid.data); }

// Adds kSteps rows of b, each times its element of a, to every row of c.
template <int kSteps>
INLINE void add_scaled_rows(const float* a, const Grid& a_grid, const float* b, int64_t b_stride, const Grid& c_grid,
                            int64_t rows, int64_t columns) {
  const int64_t a_row = a_grid.row_stride, a_step = a_grid.column_stride, c_stride = c_grid.row_stride;
  float* const c = floats(c_grid);
  int64_t column = 0;
  for (; column + 2 * kWidth <= columns; column += 2 * kWidth) {
    Vec left[kSteps], right[kSteps];
    UNROLLED for (int k = 0; k < kSteps; ++k) {
      left[k] = load(b + k * b_stride + column);
      right[k] = load(b + k * b_stride + column + kWidth);
      if (rows > 2) __builtin_prefetch(b + (k + kSteps) * b_stride + column, 0, 2);
    }
    for (int64_t r = 0; r < rows; ++r) {
      float* out = c + r * c_stride + column;
      Vec first = load(out), second = load(out + kWidth);
      UNROLLED for (int k = 0; k < kSteps; ++k) {
        const Vec factor = splat(a[r * a_row + k * a_step]);
        first += factor * left[k];
        second += factor * right[k];
      }
      store(out, first);
      store(out + kWidth, second);
    }
  }
  for_each_vector(columns - column, [&](int64_t i, auto access) INLINED {
    for (int64_t r = 0; r < rows; ++r) {
      float* out = c + r * c_stride + column + i;
      Vec sum = access.load(out);
      UNROLLED for (int k = 0; k < kSteps; ++k) sum +=
          a[r * a_row + k * a_step] * access.load(b + k * b_stride + column + i);
      access.store(out, sum);
    }
  });
}

void skinny_by_rows(const Grid& a, const Grid& b, const Grid& c, int64_t rows, int64_t columns, int64_t depth) {
  for (int64_t r = 0; r < rows; ++r) __builtin_memset(floats(c) + r * c.row_stride, 0, columns * sizeof(float));
  int64_t k = 0;
  for (; rows == 1 && k + 8 <= depth; k += 8)
    add_scaled_rows<8>(floats(a) + k * a.column_stride, a, floats(b) + k * b.row_stride, b.row_stride, c, 1, columns);
  for (; k + 4 <= depth; k += 4)
    add_scaled_rows<4>(floats(a) + k * a.column_stride, a, floats(b) + k * b.row_stride, b.row_stride, c, rows,
                       columns);
  for (; k < depth; ++k)
    add_scaled_rows<1>(floats(a) + k * a.column_stride, a, floats(b) + k * b.row_stride, b.row_stride, c, rows,
                       columns);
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
    float* panel = out;
    for (int64_t start = 0; start < columns; start += panel_width, panel += panel_stride) {
      for (int64_t n = 0; n < panel_width; n += kWidth) {
        const int64_t left = columns - start - n;
        const float* source = b + start + n;
        if (left >= kWidth) {
          for (int64_t k = first; k < end; ++k) {
            store(panel + k * panel_width + n, load(source + b_depth[k]));
            // The rows are too short for the hardware to see a stream.
            __builtin_prefetch(source + b_depth[k] + ahead, 0, 2);
          }
        } else {
          for (int64_t k = first; k < end; ++k)
            store(panel + k * panel_width + n, left > 0 ? load(source + b_depth[k], left) : Vec{});
        }
      }
    }
  }
}

void pack_from_columns(float* panel, int64_t panel_width, const float* b, const int64_t* b_depth, int64_t column_stride,
                       int64_t depth, int64_t columns) {
  for (int64_t n = 0; n < panel_width; n += kWidth) {
    const int64_t present = smaller(columns - n, kWidth);
    const float* source = b + n * column_stride;
    for (int64_t k = 0; k < depth;) {
      float* to = panel + k * panel_width + n;
      if (present == kWidth && k + kWidth <= depth && is_contiguous(b_depth + k, kWidth)) {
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

void pack_strips(float* out, int64_t strip_stride, int64_t strip_rows, const float* a, const int64_t* a_rows,
                 const int64_t* a_depth, int64_t rows, int64_t depth) {
  constexpr int64_t kStepsAtOnce = 16;
  for (int64_t first = 0; first < depth; first += kStepsAtOnce) {
    const int64_t end = smaller(first + kStepsAtOnce, depth);
    float* strip = out;
    for (int64_t start = 0; start < rows; start += strip_rows, strip += strip_stride) {
      const int64_t count = smaller(strip_rows, rows - start);
      const float* source = a + a_rows[start];
      if (count <= kWidth && is_contiguous(a_rows + start, count)) {
        for (int64_t k = first; k < end; ++k) store(strip + k * strip_rows, load(source + a_depth[k], count));
        continue;
      }
      for (int64_t k = first; k < end; ++k) {
        for (int64_t r = 0; r < count; ++r) strip[k * strip_rows + r] = a[a_rows[start + r] + a_depth[k]];
      }
    }
  }
}

double spin_fma(int64_t iterations) {
  constexpr int kChains = kTileVectors == 4 ? 16 : 12;
  Vec sums[kChains];
  const Vec factor = splat(1 / static_cast<float>(iterations + 2));
  UNROLLED for (int i = 0; i < kChains; ++i) sums[i] = splat(i);
  for (int64_t step = 0; step < iterations; ++step) {
    UNROLLED for (int i = 0; i < kChains; ++i) sums[i] = sums[i] * factor + factor;
  }
  UNROLLED for (int i = 1; i < kChains; ++i) sums[0] += sums[i];
  return sum_lanes(sums[0]) < 0 ? 0 : 2.0 * kChains * kWidth * static_cast<double>(iterations);
}

}  // namespace
}  // namespace gradloom::cpu

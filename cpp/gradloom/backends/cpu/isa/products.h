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

// One step of depth. `factor(r)` is row r's element of a.
template <int kRows, int kVectors>
INLINE void add_step(Vec (&sums)[kRows][kVectors], const float* b, auto factor) {
  Vec row[kVectors];
  UNROLLED for (int v = 0; v < kVectors; ++v) row[v] = load(b + v * kWidth);
  UNROLLED for (int r = 0; r < kRows; ++r) {
    const Vec repeated = splat(factor(r));
    UNROLLED for (int v = 0; v < kVectors; ++v) add_product(sums[r][v], repeated, row[v]);
  }
}

template <int kLines>
INLINE void fetch_ahead(const char*& next, int64_t step) {
  UNROLLED for (int line = 0; line < kLines; ++line) __builtin_prefetch(next + 64 * line, 0, 2);
  next += step;
}

template <int kRows, int kVectors>
INLINE void add_strip(Vec (&sums)[kRows][kVectors], const Block& block, const int64_t* rows, const char*& prefetch) {
  // A packed a has rows enough for few fetches to cover the next panel.
  constexpr int kColumns = kVectors * kWidth, kLines = kColumns > 32 ? 2 : 1;
  const int64_t prefetch_step = block.prefetch_step;
  const float *strip = block.a + rows[0] + block.a_depth[0], *b = block.b, *const end = b + block.depth * kColumns;
  do {
    fetch_ahead<kLines>(prefetch, prefetch_step);
    UNROLLED for (int i = 0; i < kRun; ++i)
        add_step(sums, b + i * kColumns, [&](int r) INLINED { return strip[r * kRun + i]; });
    strip += kRows * kRun;
  } while ((b += kRun * kColumns) != end);
}

template <Reading kReading, int kRows, int kVectors>
INLINE void add_rows(Vec (&sums)[kRows][kVectors], const Block& block, const int64_t* rows, const char*& prefetch) {
  const float *a[kRows], *b = block.b;
  UNROLLED for (int r = 0; r < kRows; ++r) {
    a[r] = block.a + rows[r];
    asm("" : "+r"(a[r]));  // Keeps each row's pointer whole; else the compiler adds its parts in the loop.
  }
  const int64_t b_stride = block.b_stride, *k = block.a_depth, *const end = k + block.depth;
  const auto step = [&](int64_t offset, Vec(&totals)[kRows][kVectors]) INLINED {
    add_step(totals, b, [&](int r) INLINED { return a[r][offset]; });
    b += b_stride;
  };
  if constexpr (kReading == Reading::Runs) {
    do {
      if constexpr (kVectors > 1) fetch_ahead<2>(prefetch, block.prefetch_step);
      const int64_t offset = *k;
      UNROLLED for (int i = 0; i < kRun; ++i) step(offset + i, sums);
    } while ((k += kRun) != end);
    return;
  } else if constexpr (kRows * kVectors <= 6) {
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
      fetch_ahead<2>(prefetch, block.prefetch_step);
      UNROLLED for (int i = 0; i < 4; ++i) step(k[i], sums);
    }
  }
  for (; k != end; ++k) step(*k, sums);
}

// Each way of reading is a function of its own: with several loops, the compiler moves the sums about.
template <Reading kReading, int kRows, int kVectors>
void tile(const Block& block) {
  const char* prefetch = block.prefetch;
  for (int64_t first = 0; first < block.rows; first += kRows) {
    if (block.depth >= 32) {
      prefetch_tile<kRows, kVectors>(block.c, block.c_rows + first);
      const float* other = block.finish.gate ? block.finish.gate : block.finish.addend;
      if (other && other != block.c) prefetch_tile<kRows, kVectors>(other, block.c_rows + first);
    }
    Vec sums[kRows][kVectors];
    UNROLLED for (int r = 0; r < kRows; ++r) { UNROLLED for (int v = 0; v < kVectors; ++v) sums[r][v] = Vec{}; }
    if constexpr (kReading == Reading::Strips)
      add_strip(sums, block, block.a_rows + first, prefetch);
    else
      add_rows<kReading>(sums, block, block.a_rows + first, prefetch);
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

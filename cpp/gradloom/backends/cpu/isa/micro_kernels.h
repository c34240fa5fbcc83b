// The innermost loops of matrix products and convolutions: each keeps a tile of MR by NR sums in registers.
#pragma once

#include "gradloom/backends/cpu/isa/math.h"

namespace gradloom::cpu {
namespace {

// A tile's sums, one row of b and one element of a must fit the vector registers, and its rows' pointers the others.
#if GRADLOOM_VECTOR_BYTES == 64 || defined(__aarch64__)
constexpr int kTileVectors = 4;
constexpr int kMRs[kMaxTileVectors] = {8, 8, kWidth == 4 ? 7 : 8, kWidth == 4 ? 5 : 6};
#elif defined(WITH_WASM)
// On x86, V8 keeps one of the 16 registers to itself, and a product needs another until it is added.
constexpr int kTileVectors = 3;
constexpr int kMRs[kMaxTileVectors] = {6, 5, 3, 0};
#else
constexpr int kTileVectors = 3;
constexpr int kMRs[kMaxTileVectors] = {8, 6, 4, 0};
#endif

// With every register in use, the compiler would shuffle the sums about and load b again for each row.
INLINE void add_product(Vec& sum, Vec a, Vec b) {
#if defined(GRADLOOM_PAIRS)
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(WITH_AVX2)
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#elif defined(WITH_WASM)
  // V8 keeps the order that it is given, and LLVM would finish one sum before it starts on the next.
  sum += a * b;
  asm volatile("" : "+r"(sum) : : "memory");
#else
  sum += a * b;
#endif
}

INLINE void store_vector(const GemmArgs& args, Vec sum, int64_t row_offset, int64_t column, auto access) {
  const Epilogue& epilogue = args.epilogue;
  const int64_t offset = row_offset + column;
  if (epilogue.addend) sum += access.load(epilogue.addend + offset);
  if (epilogue.bias) sum += access.load(epilogue.bias + column);
  if (epilogue.relu) sum = rectified(sum);
  if (epilogue.gate) sum = gated(sum, access.load(epilogue.gate + offset));
  access.store(args.c + offset, sum);
}

// Out of line, as only a matrix's last columns come here.
[[gnu::noinline, maybe_unused]] void store_ragged_tile(const GemmArgs& args, const Vec* sums, const int64_t* c_rows,
                                                       int rows, int vectors) {
  const GemmArgs local = args;
  const int64_t last = (vectors - 1) * kWidth;
  for (int r = 0; r < rows; ++r) {
    for (int64_t column = 0; column < last; column += kWidth) store_vector(local, *sums++, c_rows[r], column, Whole());
    store_vector(local, *sums++, c_rows[r], last, Partial{local.n - last});
  }
}

template <int kMR, int kVectors>
INLINE void store_tile(const GemmArgs& args, Vec (&sums)[kMR][kVectors], const int64_t* c_rows) {
  const auto each = [&](auto body) INLINED {
    UNROLLED for (int r = 0; r < kMR; ++r) {
      const int64_t row = c_rows[r];
      UNROLLED for (int v = 0; v < kVectors; ++v) body(sums[r][v], row + v * kWidth, r, v);
    }
  };
  if (args.n < kVectors * kWidth) {
    Vec spilled[kMR * kVectors];
    each([&](Vec sum, int64_t, int r, int v) INLINED { spilled[r * kVectors + v] = sum; });
    return store_ragged_tile(args, spilled, c_rows, kMR, kVectors);
  }
  if (const float* addend = args.epilogue.addend)
    each([&](Vec& sum, int64_t at, int, int) INLINED { sum += load(addend + at); });
  if (const float* bias = args.epilogue.bias)
    each([&](Vec& sum, int64_t, int, int v) INLINED { sum += load(bias + v * kWidth); });
  if (args.epilogue.relu) each([&](Vec& sum, int64_t, int, int) INLINED { sum = at_least(sum, Vec{}); });
  if (const float* gate = args.epilogue.gate)
    each([&](Vec& sum, int64_t at, int, int) INLINED { sum = gated(sum, load(gate + at)); });
  float* c = args.c;
  each([&](Vec sum, int64_t at, int, int) INLINED { store(c + at, sum); });
}

// The lines that a tile ends with have all of its K steps to arrive.
template <int kMR, int kVectors>
INLINE void prefetch_tile(const float* matrix, const int64_t* rows) {
  UNROLLED for (int r = 0; r < kMR; ++r) {
    UNROLLED for (int column = 0; column < kVectors * kWidth; column += 16)
        __builtin_prefetch(matrix + rows[r] + column);
  }
}

// One step along K. `factor(r)` is row r's element of a.
template <int kMR, int kVectors>
INLINE void add_step(Vec (&sums)[kMR][kVectors], const float* b, auto factor) {
  Vec row[kVectors];
  UNROLLED for (int v = 0; v < kVectors; ++v) row[v] = load(b + v * kWidth);
  UNROLLED for (int r = 0; r < kMR; ++r) {
    const Vec repeated = splat(factor(r));
    UNROLLED for (int v = 0; v < kVectors; ++v) add_product(sums[r][v], repeated, row[v]);
  }
}

template <int kLines>
INLINE void fetch_ahead(const char*& next, int64_t step) {
  UNROLLED for (int line = 0; line < kLines; ++line) __builtin_prefetch(next + 64 * line, 0, 2);
  next += step;
}

template <int kMR, int kVectors>
INLINE void add_packed_panel(Vec (&sums)[kMR][kVectors], const GemmArgs& args, const int64_t* rows,
                             const char*& prefetch) {
  // A packed a has rows enough for few fetches to cover the next panel.
  constexpr int kColumns = kVectors * kWidth, kLines = kColumns > 32 ? 2 : 1;
  const int64_t prefetch_step = args.prefetch_step;
  const float *panel = args.a + rows[0] + args.a_columns[0], *b = args.b, *const end = b + args.k * kColumns;
  do {
    fetch_ahead<kLines>(prefetch, prefetch_step);
    UNROLLED for (int i = 0; i < kKR; ++i)
        add_step(sums, b + i * kColumns, [&](int r) INLINED { return panel[r * kKR + i]; });
    panel += kMR * kKR;
  } while ((b += kKR * kColumns) != end);
}

template <AAccess kAccess, int kMR, int kVectors>
INLINE void add_rows(Vec (&sums)[kMR][kVectors], const GemmArgs& args, const int64_t* rows, const char*& prefetch) {
  const float *a[kMR], *b = args.b;
  UNROLLED for (int r = 0; r < kMR; ++r) {
    a[r] = args.a + rows[r];
    asm("" : "+r"(a[r]));  // Keeps each row's pointer whole; else the compiler adds its parts in the loop.
  }
  const int64_t b_stride = args.b_stride, *k = args.a_columns, *const end = k + args.k;
  const auto step = [&](int64_t offset, Vec(&totals)[kMR][kVectors]) INLINED {
    add_step(totals, b, [&](int r) INLINED { return a[r][offset]; });
    b += b_stride;
  };
  if constexpr (kAccess == AAccess::Grouped) {
    do {
      if constexpr (kVectors > 1) fetch_ahead<2>(prefetch, args.prefetch_step);
      const int64_t offset = *k;
      UNROLLED for (int i = 0; i < kKR; ++i) step(offset + i, sums);
    } while ((k += kKR) != end);
    return;
  } else if constexpr (kMR * kVectors <= 6) {
    // So few sums would each wait for their own last addition, so odd steps go to a second set.
    Vec odd[kMR][kVectors] = {};
    for (const int64_t* const pairs_end = k + (args.k & ~1); k != pairs_end; k += 2) {
      step(k[0], sums);
      step(k[1], odd);
    }
    UNROLLED for (int i = 0; i < kMR * kVectors; ++i) sums[i / kVectors][i % kVectors] +=
        odd[i / kVectors][i % kVectors];
  } else if constexpr (kVectors > 1) {
    for (const int64_t* const fours_end = k + (args.k & ~3); k != fours_end; k += 4) {
      fetch_ahead<2>(prefetch, args.prefetch_step);
      UNROLLED for (int i = 0; i < 4; ++i) step(k[i], sums);
    }
  }
  for (; k != end; ++k) step(*k, sums);
}

// Each kind of access is a function of its own: with several loops, the compiler moves the sums about.
template <AAccess kAccess, int kMR, int kVectors>
void micro_kernel(const GemmArgs& args) {
  const char* prefetch = args.prefetch;
  for (int64_t first = 0; first < args.m; first += kMR) {
    if (args.k >= 32) {
      prefetch_tile<kMR, kVectors>(args.c, args.c_rows + first);
      const float* other = args.epilogue.gate ? args.epilogue.gate : args.epilogue.addend;
      if (other && other != args.c) prefetch_tile<kMR, kVectors>(other, args.c_rows + first);
    }
    Vec sums[kMR][kVectors];
    UNROLLED for (int r = 0; r < kMR; ++r) { UNROLLED for (int v = 0; v < kVectors; ++v) sums[r][v] = Vec{}; }
    if constexpr (kAccess == AAccess::Packed)
      add_packed_panel(sums, args, args.a_rows + first, prefetch);
    else
      add_rows<kAccess>(sums, args, args.a_rows + first, prefetch);
    store_tile(args, sums, args.c_rows + first);
  }
}

template <int kVectors, bool kReadsPacked, int kMR = kMRs[kVectors - 1]>
constexpr void add_micro_kernels(Kernels& kernels) {
  if constexpr (kMR > 0) {
    kernels.mr[kVectors - 1] = kMRs[kVectors - 1];
    kernels.micro_kernel[kVectors - 1][kMR - 1] = micro_kernel<AAccess::Indexed, kMR, kVectors>;
    if constexpr (kMR == kMRs[kVectors - 1]) {
      kernels.grouped_micro_kernel[kVectors - 1] = micro_kernel<AAccess::Grouped, kMR, kVectors>;
      if constexpr (kReadsPacked)
        kernels.packed_micro_kernel[kVectors - 1] = micro_kernel<AAccess::Packed, kMR, kVectors>;
    }
    add_micro_kernels<kVectors, kReadsPacked, kMR - 1>(kernels);
  } else if constexpr (kVectors < kMaxTileVectors) {
    add_micro_kernels<kVectors + 1, kReadsPacked>(kernels);
  }
}

template <int kMR>
INLINE void channelwise_rows(const GemmArgs& args, int64_t first) {
  for_each_vector(args.n, [&](int64_t column, auto access) INLINED {
    const float* a[kMR];
    Vec sums[kMR] = {};
    UNROLLED for (int r = 0; r < kMR; ++r) a[r] = args.a + args.a_rows[first + r] + column;
    for (int64_t k = 0; k < args.k; ++k) {
      const Vec factor = access.load(args.b + args.b_rows[k] + column);
      UNROLLED for (int r = 0; r < kMR; ++r) sums[r] += access.load(a[r] + args.a_columns[k]) * factor;
    }
    UNROLLED for (int r = 0; r < kMR; ++r) store_vector(args, sums[r], args.c_rows[first + r], column, access);
  });
}

[[maybe_unused]] void channelwise(const GemmArgs& given) {
  const GemmArgs args = given;
  int64_t first = 0;
  for (; first + 7 <= args.m && args.m != 9; first += 7) channelwise_rows<7>(args, first);
  for (; first + 3 <= args.m; first += 3) channelwise_rows<3>(args, first);
  for (; first < args.m; ++first) channelwise_rows<1>(args, first);
}

[[maybe_unused]] double spin_fma(int64_t iterations) {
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

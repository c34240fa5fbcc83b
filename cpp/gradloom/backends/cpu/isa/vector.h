// The vector type that every kernel is written over. GRADLOOM_VECTOR_BYTES sets its width.
//
// All of this folder has internal linkage and calls no inline function of the standard library, so that code for one
// instruction set can never stand in for another's.
#pragma once

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include <type_traits>
#include <utility>

#include "gradloom/backends/cpu/isa/kernels.h"

#define INLINE [[gnu::always_inline]] inline
#define INLINED __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

#if GRADLOOM_VECTOR_BYTES == 64 && defined(__AVX512F__)
#define WITH_AVX512
#elif GRADLOOM_VECTOR_BYTES == 32 && defined(__AVX2__)
#define WITH_AVX2
#endif

namespace gradloom::cpu {
namespace {

constexpr int kWidth = GRADLOOM_VECTOR_BYTES / 4;
using Vec = float __attribute__((vector_size(GRADLOOM_VECTOR_BYTES)));
using IntVec = int32_t __attribute__((vector_size(GRADLOOM_VECTOR_BYTES)));
using UnalignedVec = float __attribute__((vector_size(GRADLOOM_VECTOR_BYTES), aligned(4)));
using Lanes = std::make_index_sequence<kWidth>;

constexpr float kInfinity = __builtin_inff(), kNan = __builtin_nanf("");

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

// Subtracting zero, unlike adding it, changes no value, so the compiler drops it.
INLINE Vec splat(float value) { return value - Vec{}; }
INLINE IntVec bits_of(Vec v) { return reinterpret_cast<IntVec>(v); }
INLINE Vec from_bits(IntVec v) { return reinterpret_cast<Vec>(v); }
INLINE Vec to_float(IntVec v) { return __builtin_convertvector(v, Vec); }

template <size_t... kLane>
INLINE IntVec lane_numbers(std::index_sequence<kLane...>) {
  return IntVec{kLane...};
}
INLINE IntVec first_lanes(int64_t count) { return lane_numbers(Lanes()) < static_cast<int32_t>(count); }

INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
INLINE void store(float* to, Vec v) { *reinterpret_cast<UnalignedVec*>(to) = v; }

// These touch only the first `count` floats, from 0 to kWidth; the other lanes load as zero.
#if defined(WITH_AVX512)
INLINE Vec load(const float* from, int64_t count) { return _mm512_maskz_loadu_ps((1u << count) - 1, from); }
INLINE void store(float* to, Vec v, int64_t count) { _mm512_mask_storeu_ps(to, (1u << count) - 1, v); }
#elif defined(WITH_AVX2)
INLINE Vec load(const float* from, int64_t count) {
  return _mm256_maskload_ps(from, reinterpret_cast<__m256i>(first_lanes(count)));
}
INLINE void store(float* to, Vec v, int64_t count) {
  // AMD's masked store is slow.
  if (count == kWidth)
    store(to, v);
  else if (count == 4)
    _mm_storeu_ps(to, _mm256_castps256_ps128(v));
  else
    _mm256_maskstore_ps(to, reinterpret_cast<__m256i>(first_lanes(count)), v);
}
#else
[[gnu::noinline]] Vec load(const float* from, int64_t count) {
  if (count == kWidth) return load(from);
  Vec v{};
  for (int64_t i = 0; i < count; ++i) v[i] = from[i];
  return v;
}
[[gnu::noinline]] void store(float* to, Vec v, int64_t count) {
  if (count == kWidth) return store(to, v);
  for (int64_t i = 0; i < count; ++i) to[i] = v[i];
}
#endif

// How a loop's body reaches memory: whole vectors, or a last partial one.
struct Whole {
  INLINE Vec load(const float* from) const { return cpu::load(from); }
  INLINE void store(float* to, Vec v) const { cpu::store(to, v); }
  INLINE Vec or_else(Vec v, float) const { return v; }
};

struct Partial {
  int64_t count;
  INLINE Vec load(const float* from) const { return cpu::load(from, count); }
  INLINE void store(float* to, Vec v) const { cpu::store(to, v, count); }
  // Puts `filler` in the lanes past the end.
  INLINE Vec or_else(Vec v, float filler) const { return first_lanes(count) ? v : splat(filler); }
};

// Calls body(index, access) for each vector of `count` floats.
template <class Body>
INLINE void for_each_vector(int64_t count, Body body) {
  int64_t i = 0;
  for (; i + kWidth <= count; i += kWidth) body(i, Whole());
  if (i < count) body(i, Partial{count - i});
}

template <size_t kDistance, size_t... kLane>
INLINE auto swap_lanes(auto v, std::index_sequence<kLane...>) {
  return __builtin_shufflevector(v, v, (kLane ^ kDistance)...);
}

template <size_t kDistance = kWidth / 2>
INLINE auto fold_lanes(auto v, auto combine) {
  v = combine(v, swap_lanes<kDistance>(v, Lanes()));
  if constexpr (kDistance > 1)
    return fold_lanes<kDistance / 2>(v, combine);
  else
    return v[0];
}

INLINE float sum_lanes(Vec v) {
  return fold_lanes(v, [](Vec a, Vec b) INLINED { return a + b; });
}

INLINE bool any_lane(IntVec mask) {
#if defined(WITH_AVX2)
  return _mm256_movemask_ps(from_bits(mask));
#else
  return fold_lanes(mask, [](IntVec a, IntVec b) INLINED { return a | b; });
#endif
}

INLINE bool any_nan(Vec x) {
#if defined(WITH_AVX512)
  return _mm512_cmp_ps_mask(x, x, _CMP_UNORD_Q);
#elif GRADLOOM_VECTOR_BYTES == 16 && defined(__SSE2__)
  return _mm_movemask_ps(_mm_cmpunord_ps(x, x));
#else
  return any_lane(x != x);
#endif
}

// Bit i is set if lane i is.
INLINE uint32_t lane_bits(IntVec mask) {
#if defined(WITH_AVX512)
  return _mm512_movepi32_mask(reinterpret_cast<__m512i>(mask));
#elif defined(WITH_AVX2)
  return _mm256_movemask_ps(from_bits(mask));
#else
  return fold_lanes(mask & (1 << lane_numbers(Lanes())), [](IntVec a, IntVec b) INLINED { return a | b; });
#endif
}

template <size_t kDistance, size_t... kLane>
INLINE void exchange_blocks(Vec& a, Vec& b, std::index_sequence<kLane...>) {
  const Vec low = __builtin_shufflevector(a, b, (kLane & kDistance ? kLane - kDistance + kWidth : kLane)...);
  b = __builtin_shufflevector(a, b, (kLane & kDistance ? kLane + kWidth : kLane + kDistance)...);
  a = low;
}

template <size_t kDistance = kWidth / 2>
INLINE void transpose(Vec (&rows)[kWidth]) {
  UNROLLED for (size_t i = 0; i < kWidth; ++i) {
    if (!(i & kDistance)) exchange_blocks<kDistance>(rows[i], rows[i + kDistance], Lanes());
  }
  if constexpr (kDistance > 1) transpose<kDistance / 2>(rows);
}

// Copies a square of kWidth by kWidth floats, transposed.
[[gnu::noinline]] void transpose_square(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  Vec rows[kWidth];
  UNROLLED for (int i = 0; i < kWidth; ++i) rows[i] = load(from + i * from_stride);
  transpose(rows);
  UNROLLED for (int i = 0; i < kWidth; ++i) store(to + i * to_stride, rows[i]);
}

}  // namespace
}  // namespace gradloom::cpu

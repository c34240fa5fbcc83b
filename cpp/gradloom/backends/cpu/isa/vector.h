// The vector type that every kernel is written over. GRADLOOM_VECTOR_BYTES sets its width.
//
// All the kernels have internal linkage and call no inline function of the standard library, so that code for one
// instruction set can never stand in for another's.
#pragma once

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#elif defined(__wasm_simd128__)
#include <wasm_simd128.h>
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
#elif GRADLOOM_VECTOR_BYTES == 16 && defined(__wasm_simd128__)
#define WITH_WASM
#endif

namespace gradloom::cpu {
namespace {

constexpr int kWidth = GRADLOOM_VECTOR_BYTES / 4;
using Vec = float __attribute__((vector_size(GRADLOOM_VECTOR_BYTES)));
using IntVec = int32_t __attribute__((vector_size(GRADLOOM_VECTOR_BYTES)));
// A typedef, as clang ignores the alignment in an alias.
typedef float UnalignedVec __attribute__((vector_size(GRADLOOM_VECTOR_BYTES), aligned(4)));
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
#elif defined(WITH_WASM)
// Inline, as a call spills every vector register.
INLINE Vec load(const float* from, int64_t count) {
  if (count == kWidth) return load(from);
  if (count < 2) return count ? reinterpret_cast<Vec>(wasm_v128_load32_zero(from)) : Vec{};
  const v128_t pair = wasm_v128_load64_zero(from);
  return reinterpret_cast<Vec>(count == 2 ? pair : wasm_v128_load32_lane(from + 2, pair, 2));
}
INLINE void store(float* to, Vec v, int64_t count) {
  if (count == kWidth) return store(to, v);
  if (count & 2) wasm_v128_store64_lane(to, bits_of(v), 0);
  if (count & 1) to[count - 1] = count == 1 ? v[0] : v[2];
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

// Branch-free twins of the conversions in core/dtype.cpp.
INLINE float as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
INLINE uint32_t as_bits(float value) { return __builtin_bit_cast(uint32_t, value); }
INLINE uint32_t choose(bool condition, uint32_t a, uint32_t b) {
  return (a & -uint32_t{condition}) | (b & ~-uint32_t{condition});
}

INLINE float widen_half(uint16_t bits) {
  const uint32_t size = (bits & 0x7fffu) << 13, rebased = size + (112u << 23);
  const uint32_t subnormal = as_bits(as_float(rebased + (1u << 23)) - 0x1p-14f);
  return as_float((bits & 0x8000u) << 16 |
                  choose(size >= 0x7c00u << 13, size | 0x7f800000u, choose(size < 1u << 23, subnormal, rebased)));
}

INLINE uint16_t narrow_half(float value) {
  const uint32_t size = as_bits(value) & 0x7fffffffu, subnormal = as_bits(as_float(size) + 0.5f) - 0x3f000000u;
  const uint32_t finite =
      choose(size < 0x38800000u, subnormal, (size - (112u << 23) + 0xfffu + (size >> 13 & 1)) >> 13);
  return (as_bits(value) >> 16 & 0x8000u) |
         choose(size >= 0x47800000u, choose(size > 0x7f800000u, 0x7e00u, 0x7c00u), finite);
}

INLINE float widen_brain(uint16_t bits) { return as_float(uint32_t{bits} << 16); }
INLINE uint16_t narrow_brain(float value) {
  return choose(value != value, 0x7fc0u, (as_bits(value) + 0x7fffu + (as_bits(value) >> 16 & 1)) >> 16);
}

// The 16-bit floats, which load as float32.
struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};
typedef uint16_t NarrowVec __attribute__((vector_size(GRADLOOM_VECTOR_BYTES / 2), aligned(2), may_alias));

INLINE float widened(float value) { return value; }
INLINE float widened(Float16 value) { return widen_half(value.bits); }
INLINE float widened(BFloat16 value) { return widen_brain(value.bits); }

INLINE IntVec zero_extended(NarrowVec bits) {
#if defined(WITH_AVX512)
  return reinterpret_cast<IntVec>(_mm512_maskz_cvtepu16_epi32(0xffff, reinterpret_cast<__m256i>(bits)));
#elif defined(WITH_AVX2)
  return reinterpret_cast<IntVec>(_mm256_cvtepu16_epi32(reinterpret_cast<__m128i>(bits)));
#elif GRADLOOM_VECTOR_BYTES == 16 && defined(__SSE2__)
  return reinterpret_cast<IntVec>(_mm_unpacklo_epi16(_mm_set_epi64x(0, reinterpret_cast<int64_t>(bits)), __m128i{}));
#else
  return __builtin_convertvector(bits, IntVec);
#endif
}

INLINE Vec widened(NarrowVec bits, BFloat16) { return from_bits(zero_extended(bits) << 16); }
INLINE Vec widened(NarrowVec bits, Float16) {
#if defined(WITH_AVX512)
  return _mm512_maskz_cvtph_ps(0xffff, reinterpret_cast<__m256i>(bits));
#elif defined(WITH_AVX2)
  return _mm256_cvtph_ps(reinterpret_cast<__m128i>(bits));
#elif GRADLOOM_VECTOR_BYTES == 16 && defined(__aarch64__)
  return reinterpret_cast<Vec>(vcvt_f32_f16(reinterpret_cast<float16x4_t>(bits)));
#else
  // As widen_half, in every lane.
  const IntVec all = zero_extended(bits), size = (all & 0x7fff) << 13, rebased = size + (112 << 23);
  const IntVec subnormal = bits_of(from_bits(rebased + (1 << 23)) - 0x1p-14f);
  return from_bits((all & 0x8000) << 16 | ((size >= 0x7c00 << 13) & 0x7f800000) |
                   (size < 1 << 23 ? subnormal : rebased));
#endif
}

template <class Narrow>
concept Is16Bits = sizeof(Narrow) == 2;

template <Is16Bits Narrow>
INLINE Vec load(const Narrow* from) {
  return widened(*reinterpret_cast<const NarrowVec*>(from), Narrow{});
}

#if defined(WITH_AVX512)
template <Is16Bits Narrow>
INLINE Vec load(const Narrow* from, int64_t count) {
  return widened(reinterpret_cast<NarrowVec>(_mm256_maskz_loadu_epi16((1u << count) - 1, from)), Narrow{});
}
#else
template <Is16Bits Narrow>
[[gnu::noinline]] Vec load(const Narrow* from, int64_t count) {
  if (count == kWidth) return load(from);
  NarrowVec bits{};
  for (int64_t i = 0; i < count; ++i) bits[i] = from[i].bits;
  return widened(bits, Narrow{});
}
#endif

// How a loop's body reaches memory: whole vectors, or a last partial one.
struct Whole {
  INLINE Vec load(const auto* from) const { return cpu::load(from); }
  INLINE void store(float* to, Vec v) const { cpu::store(to, v); }
  INLINE Vec or_else(Vec v, float) const { return v; }
};

struct Partial {
  int64_t count;
  INLINE Vec load(const auto* from) const { return cpu::load(from, count); }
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
#elif defined(WITH_WASM)
  return wasm_v128_any_true(mask);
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
#elif defined(WITH_WASM)
  return wasm_i32x4_bitmask(mask);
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

// Copies a square of kWidth by kWidth elements to floats, transposed.
template <class Element>
[[gnu::noinline]] void transpose_square(const Element* from, int64_t from_stride, float* to, int64_t to_stride) {
  Vec rows[kWidth];
  UNROLLED for (int i = 0; i < kWidth; ++i) rows[i] = load(from + i * from_stride);
  transpose(rows);
  UNROLLED for (int i = 0; i < kWidth; ++i) store(to + i * to_stride, rows[i]);
}

}  // namespace
}  // namespace gradloom::cpu

// Vectors of bytes, held as IntVec, and all that the instruction sets do differently with them. A piece is 16 bytes.
#pragma once

#include "gradloom/backends/cpu/isa/math.h"

#if defined(WITH_AVX512)
#define INTRINSIC(name) _mm512_##name
#elif defined(WITH_AVX2)
#define INTRINSIC(name) _mm256_##name
#endif

namespace gradloom::cpu {
namespace {

constexpr int kPieces = kWidth / 4;
using ByteVec = int8_t __attribute__((vector_size(GRADLOOM_VECTOR_BYTES)));
using UnsignedBytes = uint8_t __attribute__((vector_size(GRADLOOM_VECTOR_BYTES)));
using ShortVec = uint16_t __attribute__((vector_size(GRADLOOM_VECTOR_BYTES)));
using Piece = int8_t __attribute__((vector_size(16)));
using Words = uint64_t __attribute__((vector_size(16)));
#if defined(WITH_AVX512)
using Native = __m512i;
#elif defined(WITH_AVX2)
using Native = __m256i;
#elif defined(__SSE2__)
using Native = __m128i;
#elif defined(WITH_WASM)
using Native = v128_t;
#else
using Native = int8x16_t;
#endif

template <class To>
INLINE To as(auto from) {
  return reinterpret_cast<To>(from);
}
INLINE Native native(IntVec v) { return as<Native>(v); }

template <class Value>
INLINE Value read(const void* from) {
  Value value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

constexpr int32_t each_byte(int value) { return static_cast<int32_t>((value & 255) * 0x01010101u); }
INLINE IntVec add_to_bytes(IntVec v, int value) {
  return as<IntVec>(as<UnsignedBytes>(v) + static_cast<uint8_t>(value));
}

// Calls body.operator()<i>() for each i below kCount.
template <int kCount>
INLINE void unroll(auto body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>)
      INLINED { (body.template operator()<kIndex>(), ...); }(std::make_integer_sequence<int, kCount>());
}

// Piece i is from the i-th offset, as far as a vector has pieces. Equal offsets are neighbours, and cost one load.
template <int k0, int k1, int k2, int k3>
INLINE IntVec pieces(const void* start) {
  const auto* from = static_cast<const char*>(start);
#if defined(WITH_AVX512)
  if constexpr (k1 == k0 + 16 && k2 == k0 + 32 && k3 == k0 + 48) return read<IntVec>(from + k0);
  if constexpr (k1 == k0 + 16 && k2 == k0 && k3 == k1)
    return as<IntVec>(_mm512_maskz_broadcast_i64x4(0xff, read<__m256i>(from + k0)));
  if constexpr (k0 % 16 == 0 && k1 == k0 + 32 && k2 == k0 + 64 && k3 == k0 + 96) {
    // The pieces between them are read too, as their owner wants those next.
    const char* const both = from + k0 / 32 * 32;
    return as<IntVec>(
        _mm512_maskz_shuffle_i32x4(0xffff, read<__m512i>(both), read<__m512i>(both + 64), k0 % 32 ? 0xdd : 0x88));
  }
  __m512i v = _mm512_maskz_broadcast_i32x4(0xffff, read<__m128i>(from + k0));
  if constexpr (k1 != k0) v = _mm512_mask_broadcast_i32x4(v, 0xfff0, read<__m128i>(from + k1));
  if constexpr (k2 != k1) v = _mm512_mask_broadcast_i32x4(v, 0xff00, read<__m128i>(from + k2));
  if constexpr (k3 != k2) v = _mm512_mask_broadcast_i32x4(v, 0xf000, read<__m128i>(from + k3));
  return as<IntVec>(v);
#elif defined(WITH_AVX2)
  if constexpr (k1 == k0 + 16) return read<IntVec>(from + k0);
  if constexpr (k1 == k0) return as<IntVec>(_mm256_broadcastsi128_si256(read<__m128i>(from + k0)));
  return as<IntVec>(_mm256_set_m128i(read<__m128i>(from + k1), read<__m128i>(from + k0)));
#else
  return read<IntVec>(from + k0);
#endif
}

template <int kStride>
INLINE IntVec pieces_every(const void* from) {
  return pieces<0, kStride, 2 * kStride, 3 * kStride>(from);
}

// Each piece's four lanes hold its own number.
template <int k0, int k1, int k2, int k3>
INLINE IntVec per_piece() {
  return []<size_t... kLane>(std::index_sequence<kLane...>) INLINED {
    return IntVec{(kLane < 4 ? k0 : kLane < 8 ? k1 : kLane < 12 ? k2 : k3)...};
  }(Lanes());
}

// Each byte of `indices`, from 0 to 15, picks from the same piece of the table.
INLINE IntVec look_up(IntVec table, IntVec indices) {
#if defined(INTRINSIC)
  return as<IntVec>(INTRINSIC(shuffle_epi8)(native(table), native(indices)));
#elif defined(__aarch64__)
  return as<IntVec>(vqtbl1q_s8(native(table), as<uint8x16_t>(indices)));
#elif defined(WITH_WASM)
  return wasm_i8x16_swizzle(table, indices);
#else
  ByteVec picked;
  for (int i = 0; i < 16; ++i) picked[i] = as<ByteVec>(table)[as<ByteVec>(indices)[i]];
  return as<IntVec>(picked);
#endif
}

INLINE Vec splat_half(const uint8_t* from) { return widened(NarrowVec{} + read<uint16_t>(from), Float16{}); }

// Piece i holds the float16 at i * kStride, four times.
template <int kStride>
INLINE Vec halves_every(const uint8_t* from) {
#if defined(WITH_AVX512)
  constexpr int kLast = 3 * kStride / 2;
  const auto places = as<__m512i>(per_piece<0, kStride / 2, kStride, kLast>());
  const __m512i indices = _mm512_castsi256_si512(_mm512_maskz_cvtepi32_epi16(0xffff, places));
  const __m512i low = read<__m512i>(from);
  const __m512i picked = kLast < 32 ? _mm512_permutexvar_epi16(indices, low)
                                    : _mm512_permutex2var_epi16(
                                          low, indices, _mm512_maskz_loadu_epi16((2u << (kLast & 31)) - 1, from + 64));
  return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(&picked));
#elif defined(WITH_AVX2)
  return _mm256_cvtph_ps(
      _mm_blend_epi32(_mm_set1_epi16(read<int16_t>(from)), _mm_set1_epi16(read<int16_t>(from + kStride)), 0xc));
#else
  return splat_half(from);
#endif
}

// Bytes kPart * kWidth and on.
template <int kPart>
INLINE Vec bytes_as_floats(Piece bytes) {
#if defined(WITH_AVX512)
  return to_float(as<IntVec>(_mm512_maskz_cvtepi8_epi32(0xffff, as<__m128i>(bytes))));
#elif defined(WITH_AVX2)
  return to_float(as<IntVec>(_mm256_cvtepi8_epi32(kPart ? _mm_srli_si128(as<__m128i>(bytes), 8) : as<__m128i>(bytes))));
#else
  constexpr int kHalf = kPart / 2 * 8, kFirst = kPart % 2 * 4;
  const auto doubled = as<ShortVec>(__builtin_shufflevector(
      bytes, bytes, kHalf, kHalf, kHalf + 1, kHalf + 1, kHalf + 2, kHalf + 2, kHalf + 3, kHalf + 3, kHalf + 4,
      kHalf + 4, kHalf + 5, kHalf + 5, kHalf + 6, kHalf + 6, kHalf + 7, kHalf + 7));
  return to_float(as<IntVec>(__builtin_shufflevector(doubled, doubled, kFirst, kFirst, kFirst + 1, kFirst + 1,
                                                     kFirst + 2, kFirst + 2, kFirst + 3, kFirst + 3)) >>
                  24);
#endif
}

// To the nearest, for values from -127 to 127.
INLINE IntVec to_int(Vec x) { return bits_of(x + kRounder) - bits_of(splat(kRounder)); }

// Each piece gets the four lanes of that piece of a, b, c and d, as bytes.
INLINE IntVec narrowed_to_bytes(IntVec a, IntVec b, IntVec c, IntVec d) {
#if defined(INTRINSIC)
  return as<IntVec>(INTRINSIC(packs_epi16)(INTRINSIC(packs_epi32)(native(a), native(b)),
                                           INTRINSIC(packs_epi32)(native(c), native(d))));
#elif defined(__aarch64__)
  const auto shorts = [](IntVec x, IntVec y) INLINED { return vuzp1q_s16(as<int16x8_t>(x), as<int16x8_t>(y)); };
  return as<IntVec>(vuzp1q_s8(as<int8x16_t>(shorts(a, b)), as<int8x16_t>(shorts(c, d))));
#elif defined(WITH_WASM)
  return wasm_i8x16_narrow_i16x8(wasm_i16x8_narrow_i32x4(a, b), wasm_i16x8_narrow_i32x4(c, d));
#else
  return as<IntVec>(_mm_packs_epi16(_mm_packs_epi32(native(a), native(b)), _mm_packs_epi32(native(c), native(d))));
#endif
}

// Products<kIsWide> sums products of a weight's code and a signed byte of x, four to each lane. The codes of wide
// weights take all 8 bits; the others lie from -32 to 31. `add` wants them with kOffset added.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)

template <bool kIsWide>
struct Products {
  static constexpr int kOffset = 128;
  INLINE static IntVec add(IntVec sums, IntVec codes, IntVec x) {
    // With the intrinsic, GCC copies each sum to another register and back.
#if defined(WITH_AVX512)
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "vm"(x));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes), "xm"(x));
#endif
    return sums;
  }
  INLINE static IntVec total(IntVec sums) { return sums; }
  INLINE static IntVec plus(IntVec a, IntVec b) { return a + b; }
  INLINE static IntVec minus(IntVec a, IntVec b) { return a - b; }
};

#elif defined(INTRINSIC)

// Each lane is two 16-bit sums. They may wrap on the way, and fit once the offset is cancelled: for 32 values of 5 bits
// or 16 values of 6 bits.
template <bool kIsWide>
struct Products {
  static constexpr int kOffset = 32;
  INLINE static IntVec plus(IntVec a, IntVec b) { return as<IntVec>(as<ShortVec>(a) + as<ShortVec>(b)); }
  INLINE static IntVec minus(IntVec a, IntVec b) { return as<IntVec>(as<ShortVec>(a) - as<ShortVec>(b)); }
  INLINE static IntVec add(IntVec sums, IntVec codes, IntVec x) {
    sums = plus(sums, as<IntVec>(INTRINSIC(maddubs_epi16)(native(codes), native(x))));
    asm("" : "+v"(sums));  // Else GCC makes all the products first, and spills them.
    return sums;
  }
  INLINE static IntVec total(IntVec sums) {
    return as<IntVec>(INTRINSIC(madd_epi16)(native(sums), INTRINSIC(set1_epi16)(1)));
  }
};

// With an offset, a pair of products would saturate. So the code's sign moves to x.
template <>
struct Products<true> {
  static constexpr int kOffset = 0;
  INLINE static IntVec add(IntVec sums, IntVec codes, IntVec x) {
#if defined(WITH_AVX512)
    const Native signed_x = _mm512_mask_sub_epi8(native(x), _mm512_movepi8_mask(native(codes)), Native{}, native(x));
#else
    const Native signed_x = _mm256_sign_epi8(native(x), native(codes));
#endif
    sums += Products<false>::total(as<IntVec>(INTRINSIC(maddubs_epi16)(INTRINSIC(abs_epi8)(native(codes)), signed_x)));
    asm("" : "+v"(sums));
    return sums;
  }
  INLINE static IntVec total(IntVec sums) { return sums; }
  INLINE static IntVec plus(IntVec a, IntVec b) { return a + b; }
  INLINE static IntVec minus(IntVec a, IntVec b) { return a - b; }
};

#else

template <bool kIsWide>
struct Products {
  static constexpr int kOffset = 0;
  INLINE static IntVec add(IntVec sums, IntVec codes, IntVec x) {
#if defined(__ARM_FEATURE_DOTPROD)
    return vdotq_s32(sums, native(codes), native(x));
#elif defined(__aarch64__)
    const int16x8_t low = vmull_s8(vget_low_s8(native(codes)), vget_low_s8(native(x)));
    return vpadalq_s16(sums, vpaddq_s16(low, vmull_high_s8(native(codes), native(x))));
#elif defined(WITH_WASM)
    const auto odd = [](IntVec v) INLINED { return wasm_i16x8_shr(v, 8); };
    const auto even = [](IntVec v) INLINED { return wasm_i16x8_shr(wasm_i16x8_shl(v, 8), 8); };
    return sums + wasm_i32x4_dot_i16x8(even(codes), even(x)) + wasm_i32x4_dot_i16x8(odd(codes), odd(x));
#else
    const auto odd = [](IntVec v) INLINED { return _mm_srai_epi16(native(v), 8); };
    const auto even = [](IntVec v) INLINED { return _mm_srai_epi16(_mm_slli_epi16(native(v), 8), 8); };
    return sums + as<IntVec>(_mm_madd_epi16(even(codes), even(x))) + as<IntVec>(_mm_madd_epi16(odd(codes), odd(x)));
#endif
  }
  INLINE static IntVec total(IntVec sums) { return sums; }
  INLINE static IntVec plus(IntVec a, IntVec b) { return a + b; }
  INLINE static IntVec minus(IntVec a, IntVec b) { return a - b; }
};

#endif

}  // namespace
}  // namespace gradloom::cpu

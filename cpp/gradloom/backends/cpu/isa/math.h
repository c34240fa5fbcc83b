// Elementary functions on vectors, to a few units in the last place. The polynomials are minimax fits on the ranges
// that the comments give.
#pragma once

#include "gradloom/backends/cpu/isa/vector.h"

namespace gradloom::cpu {
namespace {

using DoubleVec = double __attribute__((vector_size(2 * GRADLOOM_VECTOR_BYTES)));

constexpr double kPi = 3.14159265358979323846, kLn2 = 0.69314718055994530942;
constexpr float kLn2High = 0.693359375f, kLn2Low = static_cast<float>(kLn2 - kLn2High);
// Adding this rounds a float below 2^22 to an integer, which then stands in the low bits.
constexpr float kRounder = 0x1.8p23f;
constexpr int32_t kSignBit = INT32_MIN;

// The lowest power comes first.
template <class V>
INLINE V polynomial(V x, auto first, auto... rest) {
  if constexpr (sizeof...(rest) == 0)
    return first - V{};
  else
    return polynomial(x, rest...) * x + first;
}

INLINE Vec magnitude(Vec x) { return from_bits(bits_of(x) & INT32_MAX); }
INLINE Vec times_sign_of(Vec value, Vec x) { return from_bits(bits_of(value) ^ (bits_of(x) & kSignBit)); }
// Both let a NaN in x through.
#if defined(WITH_AVX512)
INLINE Vec at_least(Vec x, Vec low) { return _mm512_maskz_max_ps(0xffff, low, x); }
INLINE Vec at_most(Vec x, Vec high) { return _mm512_maskz_min_ps(0xffff, high, x); }
#elif defined(WITH_AVX2)
INLINE Vec at_least(Vec x, Vec low) { return _mm256_max_ps(low, x); }
INLINE Vec at_most(Vec x, Vec high) { return _mm256_min_ps(high, x); }
#elif defined(WITH_WASM)
INLINE Vec at_least(Vec x, Vec low) { return from_bits(wasm_f32x4_pmax(bits_of(x), bits_of(low))); }
INLINE Vec at_most(Vec x, Vec high) { return from_bits(wasm_f32x4_pmin(bits_of(x), bits_of(high))); }
#else
INLINE Vec at_least(Vec x, Vec low) { return low > x ? low : x; }
INLINE Vec at_most(Vec x, Vec high) { return high < x ? high : x; }
#endif
INLINE Vec clamped(Vec x, float low, float high) { return at_most(at_least(x, splat(low)), splat(high)); }
// A mask of all ones is a NaN.
INLINE Vec maximum(Vec a, Vec b) { return from_bits(bits_of(at_least(a, b)) | (b != b)); }
INLINE Vec minimum(Vec a, Vec b) { return from_bits(bits_of(at_most(a, b)) | (b != b)); }
INLINE Vec rectified(Vec x) { return x <= 0 ? Vec{} : x; }
INLINE Vec gated(Vec x, Vec gate) { return gate <= 0 ? Vec{} : x; }

INLINE Vec square_root(Vec x) {
#if defined(WITH_AVX512)
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(WITH_AVX2)
  return _mm256_sqrt_ps(x);
#elif GRADLOOM_VECTOR_BYTES == 16 && defined(__SSE2__)
  return _mm_sqrt_ps(x);
#elif GRADLOOM_VECTOR_BYTES == 16 && defined(__aarch64__)
  return vsqrtq_f32(x);
#elif defined(WITH_WASM)
  return from_bits(wasm_f32x4_sqrt(bits_of(x)));
#else
  for (int i = 0; i < kWidth; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
}

// Halves go to the even neighbour.
#if defined(WITH_AVX512)
INLINE Vec nearest(Vec x) { return _mm512_maskz_roundscale_ps(0xffff, x, _MM_FROUND_TO_NEAREST_INT); }
INLINE Vec rounded_down(Vec x) { return _mm512_maskz_roundscale_ps(0xffff, x, _MM_FROUND_TO_NEG_INF); }
#elif defined(WITH_AVX2)
INLINE Vec nearest(Vec x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE Vec rounded_down(Vec x) { return _mm256_floor_ps(x); }
#elif defined(WITH_WASM)
INLINE Vec nearest(Vec x) { return from_bits(wasm_f32x4_nearest(bits_of(x))); }
INLINE Vec rounded_down(Vec x) { return from_bits(wasm_f32x4_floor(bits_of(x))); }
#else
INLINE Vec nearest(Vec x) { return magnitude(x) < 0x1p23f ? times_sign_of(magnitude(x) + 0x1p23f - 0x1p23f, x) : x; }
INLINE Vec rounded_down(Vec x) { return nearest(x) > x ? nearest(x) - 1 : nearest(x); }
#endif
INLINE Vec rounded_up(Vec x) { return -rounded_down(-x); }
INLINE Vec truncated(Vec x) { return times_sign_of(rounded_down(magnitude(x)), x); }

INLINE Vec power_of_two(IntVec n) { return from_bits((n + 127) << 23); }
// In two factors, so that the result may overflow or be subnormal.
INLINE Vec times_power_of_two(Vec x, IntVec n) { return x * power_of_two(n >> 1) * power_of_two(n - (n >> 1)); }

// exp(x) is (1 + fraction) * 2^exponent.
struct Exponential {
  Vec fraction;
  IntVec exponent;
};

INLINE Exponential split_exponential(Vec x) {
  const Vec shifted = x * static_cast<float>(1 / kLn2) + kRounder, n = shifted - kRounder;
  const Vec r = x - n * kLn2High - n * kLn2Low;  // Within 0.35 of zero.
  const Vec curve =
      polynomial(r, 5.000000062e-01f, 1.666654060e-01f, 4.166627549e-02f, 8.367000371e-03f, 1.394712122e-03f);
  return {r * r * curve + r, bits_of(shifted) - bits_of(splat(kRounder))};
}

INLINE Vec exponential(Vec x) {
  const auto [fraction, exponent] = split_exponential(clamped(x, -104, 89));
  // Masked scores are common, and reaching their zero by underflow is slow on Intel.
  return times_power_of_two(x <= -104 ? Vec{} : fraction + 1, exponent);
}

// For x from -80 to 80.
INLINE Vec moderate_expm1(Vec x) {
  const auto [fraction, exponent] = split_exponential(x);
  return power_of_two(exponent) * fraction + (power_of_two(exponent) - 1);
}

INLINE Vec exponential_minus_one(Vec x) { return x > 80 ? exponential(x) : moderate_expm1(clamped(x, -80, 80)); }

INLINE Vec hyperbolic_tangent(Vec x) {
  const Vec grown = moderate_expm1(at_most(magnitude(x), splat(10)) * 2);
  return times_sign_of(grown / (grown + 2), x);
}

INLINE Vec logistic(Vec x) { return 1 / (1 + exponential(-x)); }

// A positive x is (1 + fraction) * 2^exponent, with the fraction from -0.293 to 0.415.
struct Logarithm {
  Vec fraction, exponent;
};

INLINE Logarithm split_logarithm(Vec x) {
  const IntVec is_subnormal = x < 0x1p-126f, bits = bits_of(is_subnormal ? x * 0x1p24f : x);
  const IntVec exponent = (bits - bits_of(splat(0.70710678f))) >> 23;
  return {from_bits(bits - (exponent << 23)) - 1, to_float(exponent - (is_subnormal & 24))};
}

INLINE Vec logarithm(Vec x) {
  const auto [f, exponent] = split_logarithm(x);
  const Vec curve =
      polynomial(f, -4.999999084e-01f, 3.333330898e-01f, -2.500140586e-01f, 2.000294069e-01f, -1.661343569e-01f,
                 1.416559916e-01f, -1.319397533e-01f, 1.298865097e-01f, -7.838352211e-02f);
  const Vec value = f * f * curve + exponent * kLn2Low + f + exponent * kLn2High;
  return x > 0 ? (x == kInfinity ? x : value) : (x == 0 ? splat(-kInfinity) : splat(kNan));
}

INLINE Vec logarithm_of_one_plus(Vec x) {
  const Vec sum = x + 1, lost = (x - (sum - 1)) / sum;
  return logarithm(sum) + (lost == lost ? lost : Vec{});
}

INLINE Vec soft_plus(Vec x) { return rectified(x) + logarithm_of_one_plus(exponential(-magnitude(x))); }

// Below 1, erf(x) / x in x^2. From 1 to 4, the eighth root of 1 - erf(x) in x - 1: GELU subtracts the result from 1
// again, so its last bits matter there.
INLINE Vec error_function(Vec x) {
  const Vec near = x * polynomial(x * x, 1.128379166e+00f, -3.761262714e-01f, 1.128360017e-01f, -2.685444431e-02f,
                                  5.189534854e-03f, -8.020837399e-04f, 7.889107785e-05f);
  const Vec root =
      polynomial(at_most(magnitude(x), splat(4)) - 1, 7.935801913e-01f, -2.617794680e-01f, -4.045036789e-02f,
                 1.867580907e-02f, 2.718845302e-03f, -1.453271042e-03f, 8.905490153e-05f, 1.173782626e-05f);
  const Vec square = root * root, fourth = square * square;
  return magnitude(x) < 1 ? near : times_sign_of(1 - fourth * fourth, x);
}

INLINE DoubleVec widened(Vec x) { return __builtin_convertvector(x, DoubleVec); }
INLINE Vec narrowed(DoubleVec x) { return __builtin_convertvector(x, Vec); }

// a - floor(a / b) * b, exactly.
INLINE Vec floored_remainder(Vec a, Vec b) {
  Vec rest = narrowed(widened(a) - widened(rounded_down(a / b)) * widened(b));
  if (any_lane(~((magnitude(a / b) < 0x1p22f) & (magnitude(b) < kInfinity)))) {
    for (int i = 0; i < kWidth; ++i) rest[i] = __builtin_fmodf(a[i], b[i]);
  }
  // The quotient may have been rounded up to a whole number.
  return (rest != 0) & ((bits_of(rest) ^ bits_of(b)) < 0) ? rest + b : rest;
}

INLINE Vec floored_quotient(Vec a, Vec b) {
  return b == 0 ? a / b : nearest(narrowed((widened(a) - widened(floored_remainder(a, b))) / widened(b)));
}

// sin(x), or cos(x) as the sine a quarter turn later.
template <bool kCosine>
INLINE Vec sine(Vec x) {
  if (any_lane(magnitude(x) > 1e4f)) {
    for (int i = 0; i < kWidth; ++i) x[i] = kCosine ? __builtin_cosf(x[i]) : __builtin_sinf(x[i]);
    return x;
  }
  constexpr float kPhase = kCosine ? 0.5f : 0;
  const Vec shifted = (x * static_cast<float>(1 / kPi) + kPhase) + kRounder;
  const Vec r = narrowed(widened(x) - widened(shifted - kRounder - kPhase) * kPi),
            s = r * r;  // Within a quarter turn of zero.
  const Vec value =
      r * s *
          polynomial(s, -1.666666666e-01f, 8.333332749e-03f, -1.984108158e-04f, 2.753608208e-06f, -2.407129935e-08f) +
      r;
  return from_bits(bits_of(value) ^ (bits_of(shifted) << 31));
}

// The angle of the point (x, y).
INLINE Vec angle(Vec y, Vec x) {
  const Vec across = magnitude(x), up = magnitude(y);
  const Vec t = across == up ? (up == 0 ? Vec{} : splat(1)) : (up < across ? up / across : across / up), s = t * t;
  Vec value = t * s *
                  polynomial(s, -3.333323959e-01f, 1.999571166e-01f, -1.422640541e-01f, 1.072511154e-01f,
                             -7.675833910e-02f, 4.464721906e-02f, -1.723775737e-02f, 3.135277454e-03f) +
              t;
  value = up > across ? static_cast<float>(kPi / 2) - value : value;
  return times_sign_of(bits_of(x) < 0 ? static_cast<float>(kPi) - value : value, y);
}

// In double precision, so that exact powers come out exact.
INLINE Vec power(Vec base, Vec exponent) {
  if (any_lane(~((base > 0) & (base < kInfinity) & (magnitude(exponent) < 1e4f)))) {
    for (int i = 0; i < kWidth; ++i) base[i] = __builtin_powf(base[i], exponent[i]);
    return base;
  }
  const auto [fraction, twos] = split_logarithm(base);
  const DoubleVec f = widened(fraction), s = f / (f + 2);
  const DoubleVec t = widened(exponent) * (widened(twos) * kLn2 +
                                           s * polynomial(s * s, 2., 2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11, 2. / 13));
  const Vec rough = narrowed(t), shifted = clamped(rough, -105, 90) * static_cast<float>(1 / kLn2) + kRounder;
  const DoubleVec r = t - widened(shifted - kRounder) * kLn2;
  const Vec grown =
      narrowed(polynomial(r, 1., 1., 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320, 1. / 362880));
  return times_power_of_two(magnitude(rough) > 105 ? splat(1) : grown, bits_of(shifted) - bits_of(splat(kRounder)));
}

}  // namespace
}  // namespace gradloom::cpu

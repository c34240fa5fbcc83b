// One decoder per quantized format; core/quantized.cpp has the same in plain loops.
//
// A strip is one group of 32 values per piece of a vector. A decoder covers kStrips strips. For half kHalf of the
// groups of strip kStrip it gives vectors of codes, scales and biases, and a value is scale * (code - kOffset) + bias.
#pragma once

#include "gradloom/backends/cpu/isa/bytes.h"
#include "gradloom/backends/cpu/isa/quantized_kernels.h"

namespace gradloom::cpu {
namespace {

constexpr int kStripLength = kGroupLength * kPieces;
#define OF_HALF                    \
  template <int kStrip, int kHalf> \
  INLINE

enum FormatFeature {
  kWideCodes = 1,     // They are signed bytes.
  kScalePerHalf = 2,  // Of a group.
  kBiased = 4,
};

template <int kLength, int kSize, int kCodeOffset, int kFeatures>
struct Decoder {
  static constexpr int kBlockLength = kLength, kBlockBytes = kSize, kOffset = kCodeOffset;
  static constexpr int kValues = kLength > kStripLength ? kLength : kStripLength, kStrips = kValues / kStripLength;
  static constexpr int kBytes = kValues / kLength * kSize;
  static constexpr bool kIsWide = kFeatures & kWideCodes, kHasHalves = kFeatures & kScalePerHalf,
                        kHasBias = kFeatures & kBiased;
  const uint8_t* b;
};

// Formats whose block is one group, and starts with a float16 scale and maybe a bias.
template <int kSize, int kCodeOffset, int kFeatures>
struct SmallBlocks : Decoder<32, kSize, kCodeOffset, kFeatures> {
  OF_HALF Vec scale() const { return halves_every<kSize>(this->b); }
  OF_HALF Vec bias() const { return halves_every<kSize>(this->b + 2); }
  OF_HALF IntVec nibbles() const { return pieces_every<kSize>(this->b + kSize - 16) >> 4 * kHalf & each_byte(15); }
  // The 32 bits before the nibbles are the fifth bits.
  OF_HALF IntVec five_bits() const {
    constexpr int8_t kLow = 2 * kHalf, kHigh = kLow + 1;
    static constexpr int8_t kSource[16] = {kLow,  kLow,  kLow,  kLow,  kLow,  kLow,  kLow,  kLow,
                                           kHigh, kHigh, kHigh, kHigh, kHigh, kHigh, kHigh, kHigh};
    static constexpr uint8_t kBit[16] = {1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128};
    const IntVec bits = look_up(pieces_every<kSize>(this->b + kSize - 20), pieces_every<0>(kSource));
    const auto low = as<ByteVec>(nibbles<kStrip, kHalf>());
    return as<IntVec>(as<ByteVec>(bits & pieces_every<0>(kBit)) != 0 ? low + 16 : low);
  }
};

INLINE IntVec iq4_levels(IntVec nibbles) {
  static constexpr int8_t kLevels[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  return look_up(pieces_every<0>(kLevels), nibbles);
}

struct Q4_0 : SmallBlocks<18, 8, 0> {
  OF_HALF IntVec codes() const { return nibbles<kStrip, kHalf>(); }
};
struct Q4_1 : SmallBlocks<20, 0, kBiased> {
  OF_HALF IntVec codes() const { return nibbles<kStrip, kHalf>(); }
};
struct Q5_0 : SmallBlocks<22, 16, 0> {
  OF_HALF IntVec codes() const { return five_bits<kStrip, kHalf>(); }
};
struct Q5_1 : SmallBlocks<24, 0, kBiased> {
  OF_HALF IntVec codes() const { return five_bits<kStrip, kHalf>(); }
};
struct Q8_0 : SmallBlocks<34, 0, kWideCodes> {
  OF_HALF IntVec codes() const { return pieces_every<34>(b + 2 + 16 * kHalf); }
};
struct IQ4_NL : SmallBlocks<18, 0, kWideCodes> {
  OF_HALF IntVec codes() const { return iq4_levels(nibbles<kStrip, kHalf>()); }
};

// The fields of a strip's half, from bytes that pack them as `field` in core/quantized.cpp says.
template <int kBits, int kRun, int kStrip, int kHalf>
INLINE IntVec fields(const uint8_t* bytes) {
  constexpr int kPerByte = 8 / kBits, kFirst = kStrip * kStripLength + 16 * kHalf;
  constexpr auto at = [](int i) { return i / (kRun * kPerByte) * kRun + i % kRun; };
  constexpr auto shift = [](int i) { return i / kRun % kPerByte * kBits; };
  const IntVec packed = pieces<at(kFirst), at(kFirst + 32), at(kFirst + 64), at(kFirst + 96)>(bytes);
  return packed >> per_piece<shift(kFirst), shift(kFirst + 32), shift(kFirst + 64), shift(kFirst + 96)>() &
         each_byte((1 << kBits) - 1);
}

// A large block's scales or biases: 16 signed bytes, times a float.
struct Factors {
  INLINE Factors(Words bytes, Vec unit) {
    unroll<16 / kWidth>([&]<int kPart>() INLINED { parts[kPart] = bytes_as_floats<kPart>(as<Piece>(bytes)) * unit; });
  }
  // Piece i holds factor kFirst + i * kStep.
  template <int kFirst, int kStep>
  INLINE Vec spread() const {
    return [&]<size_t... kLane>(std::index_sequence<kLane...>) INLINED {
      return __builtin_shufflevector(parts[kFirst / kWidth], Vec{}, (kFirst % kWidth + kLane / 4 * kStep)...);
    }(Lanes());
  }
  OF_HALF Vec of_groups() const { return spread<kStrip * kPieces, 1>(); }
  OF_HALF Vec of_halves() const { return spread<2 * kStrip * kPieces + kHalf, 2>(); }

  Vec parts[16 / kWidth];
};

constexpr uint64_t kEachByte = 0x0101010101010101;
INLINE Words less_32(Words bytes) { return as<Words>(as<Piece>(bytes) - 32); }

struct Q2_K : Decoder<256, 84, 0, kScalePerHalf | kBiased> {
  Factors scales{read<Words>(b) & 15 * kEachByte, splat_half(b + 80)};
  Factors biases{read<Words>(b) >> 4 & 15 * kEachByte, -splat_half(b + 82)};
  OF_HALF IntVec codes() const { return fields<2, 32, kStrip, kHalf>(b + 16); }
  OF_HALF Vec scale() const { return scales.of_halves<kStrip, kHalf>(); }
  OF_HALF Vec bias() const { return biases.of_halves<kStrip, kHalf>(); }
};

struct Q3_K : Decoder<256, 110, 4, kScalePerHalf> {
  INLINE static Words six_bits(uint64_t low, uint64_t high) {
    high |= high >> 2 << 32;
    return (Words{low, low >> 4} & 15 * kEachByte) | (Words{high, high >> 4} & 3 * kEachByte) << 4;
  }
  Factors scales{less_32(six_bits(read<uint64_t>(b + 96), read<uint32_t>(b + 104))), splat_half(b + 108)};
  OF_HALF IntVec codes() const { return fields<2, 32, kStrip, kHalf>(b + 32) | fields<1, 32, kStrip, kHalf>(b) << 2; }
  OF_HALF Vec scale() const { return scales.of_halves<kStrip, kHalf>(); }
};

template <int kSize>
struct SixBitFactors : Decoder<256, kSize, 0, kBiased> {
  INLINE Words six_bits(int which) const {
    const uint32_t own = read<uint32_t>(this->b + 4 + 4 * which), shared = read<uint32_t>(this->b + 12) >> 4 * which;
    return Words{(own & 0x3f3f3f3f) | uint64_t{(shared & 0x0f0f0f0f) | (own >> 2 & 0x30303030)} << 32};
  }
  Factors scales{six_bits(0), splat_half(this->b)}, biases{six_bits(1), -splat_half(this->b + 2)};
  OF_HALF Vec scale() const { return scales.of_groups<kStrip, kHalf>(); }
  OF_HALF Vec bias() const { return biases.of_groups<kStrip, kHalf>(); }
};

struct Q4_K : SixBitFactors<144> {
  OF_HALF IntVec codes() const { return fields<4, 32, kStrip, kHalf>(b + 16); }
};
struct Q5_K : SixBitFactors<176> {
  OF_HALF IntVec codes() const {
    return fields<4, 32, kStrip, kHalf>(b + 48) | fields<1, 32, kStrip, kHalf>(b + 16) << 4;
  }
};

struct Q6_K : Decoder<256, 210, 32, kScalePerHalf> {
  Factors scales{read<Words>(b + 192), splat_half(b + 208)};
  OF_HALF IntVec codes() const { return fields<4, 64, kStrip, kHalf>(b) | fields<2, 32, kStrip, kHalf>(b + 128) << 4; }
  OF_HALF Vec scale() const { return scales.of_halves<kStrip, kHalf>(); }
};

struct IQ4_XS : Decoder<256, 136, 0, kWideCodes> {
  // Fields of kBits that lie side by side get a byte each.
  template <int kBits>
  INLINE static uint64_t bytes_of(uint64_t packed) {
    packed = (packed | packed << (32 - 4 * kBits)) & ((1 << 4 * kBits) - 1) * 0x100000001;
    packed = (packed | packed << (16 - 2 * kBits)) & ((1 << 2 * kBits) - 1) * 0x1000100010001;
    return (packed | packed << (8 - kBits)) & ((1 << kBits) - 1) * kEachByte;
  }
  Factors scales{less_32(Words{bytes_of<4>(read<uint32_t>(b + 4)) | bytes_of<2>(read<uint16_t>(b + 2)) << 4}),
                 splat_half(b)};
  OF_HALF IntVec codes() const { return iq4_levels(fields<4, 16, kStrip, kHalf>(b + 8)); }
  OF_HALF Vec scale() const { return scales.of_groups<kStrip, kHalf>(); }
};

#undef OF_HALF

}  // namespace
}  // namespace gradloom::cpu

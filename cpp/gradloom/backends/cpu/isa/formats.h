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

// The other formats have blocks of 256 values. Their codes can be read in any order: piece i of `codes_at` starts at
// value kFirst + i * kStep.
constexpr int kLargeBlock = 256;
#define AT                         \
  template <int kFirst, int kStep> \
  INLINE

// From bytes that pack fields as `field` in core/quantized.cpp says, to bit kTo of each byte.
template <int kBits, int kRun, int kTo, int kFirst, int kStep>
INLINE IntVec fields(const uint8_t* bytes) {
  constexpr int kPerByte = 8 / kBits;
  constexpr auto value = [](int piece) { return kFirst + piece % kPieces * kStep; };
  constexpr auto at = [=](int piece) { return value(piece) / (kRun * kPerByte) * kRun + value(piece) % kRun; };
  constexpr auto shift = [=](int piece, int sign) {
    const int distance = sign * (value(piece) / kRun % kPerByte * kBits - kTo);
    return distance > 0 ? distance : 0;
  };
  const IntVec packed = pieces<at(0), at(1), at(2), at(3)>(bytes);
  return packed >> per_piece<shift(0, 1), shift(1, 1), shift(2, 1), shift(3, 1)>()
                       << per_piece<shift(0, -1), shift(1, -1), shift(2, -1), shift(3, -1)>() &
         each_byte(((1 << kBits) - 1) << kTo);
}

// Piece i holds lane (kFirst + i * kStep) / kSpan, counted round the vector.
template <int kFirst, int kStep, int kSpan>
INLINE Vec spread_lanes(Vec v) {
  return [&]<size_t... kLane>(std::index_sequence<kLane...>) INLINED {
    return __builtin_shufflevector(v, v, ((kFirst + kLane / 4 * kStep) / kSpan % kWidth)...);
  }(Lanes());
}

// A list of a block's scales and then, if it has them, the minimums that are subtracted.
template <int kCount>
struct Factors {
  // Sets 16 factors to signed bytes times lanes of `units`, each of which serves kPerUnit of them.
  template <int kFirst, int kPerUnit>
  INLINE void set(auto bytes, Vec units) {
    unroll<16 / kWidth>([&]<int kPart>() INLINED {
      if constexpr (kPerUnit < 16)
        parts[kFirst / kWidth + kPart] = spread_lanes<kPart * kWidth, 4, kPerUnit>(units);
      else
        parts[kFirst / kWidth + kPart] = units;
      parts[kFirst / kWidth + kPart] *= bytes_as_floats<kPart>(as<Piece>(bytes));
    });
  }
  // Piece i holds factor (kFirst + i * kStep) / kSpan.
  template <int kFirst, int kStep, int kSpan>
  INLINE Vec spread() const {
    return spread_lanes<kFirst, kStep, kSpan>(parts[kFirst / kSpan / kWidth]);
  }

  Vec parts[kCount / kWidth];
};

template <class Format, int kSize, int kCodeOffset, int kFeatures>
struct LargeBlocks : Decoder<kLargeBlock, kSize, kCodeOffset, kFeatures> {
  // The values that share a scale, and the scales of a block.
  static constexpr int kSpan = kFeatures & kScalePerHalf ? kGroupLength / 2 : kGroupLength;
  static constexpr int kScales = kLargeBlock / kSpan, kFactors = kFeatures & kBiased ? 2 * kScales : 16;

  INLINE explicit LargeBlocks(const uint8_t* block) { this->b = block; }
  template <int kFirst = 0>
  INLINE void set_factors(auto bytes, const uint8_t* unit) {
    factors.template set<kFirst, 16>(bytes, splat_half(unit));
  }
  OF_HALF IntVec codes() const {
    return static_cast<const Format*>(this)->template codes_at<kStrip * kStripLength + 16 * kHalf, kGroupLength>();
  }
  OF_HALF Vec scale() const {
    return factors.template spread<kStrip * kStripLength + 16 * kHalf, kGroupLength, kSpan>();
  }
  OF_HALF Vec bias() const { return -scale<kLargeBlock / kStripLength + kStrip, kHalf>(); }

  Factors<kFactors> factors;
};

constexpr uint64_t kEachByte = 0x0101010101010101;
INLINE Piece less_32(Words bytes) { return as<Piece>(bytes) - 32; }

struct Q2_K : LargeBlocks<Q2_K, 84, 0, kScalePerHalf | kBiased> {
  INLINE explicit Q2_K(const uint8_t* block) : LargeBlocks(block) {
    set_factors(read<Words>(b) & 15 * kEachByte, b + 80);
    set_factors<16>(read<Words>(b) >> 4 & 15 * kEachByte, b + 82);
  }
  AT IntVec codes_at() const { return fields<2, 32, 0, kFirst, kStep>(b + 16); }
};

struct Q3_K : LargeBlocks<Q3_K, 110, 4, kScalePerHalf> {
  INLINE explicit Q3_K(const uint8_t* block) : LargeBlocks(block) {
    const uint64_t low = read<uint64_t>(b + 96), pairs = read<uint32_t>(b + 104), high = pairs | pairs >> 2 << 32;
    set_factors(less_32((Words{low, low >> 4} & 15 * kEachByte) | (Words{high, high >> 4} & 3 * kEachByte) << 4),
                b + 108);
  }
  AT IntVec codes_at() const { return fields<2, 32, 0, kFirst, kStep>(b + 32) | fields<1, 32, 2, kFirst, kStep>(b); }
};

// A block starts with the two units, and three words: four scales, four minimums, and the low bits of the other four of
// each, whose high bits lie above the first four.
template <class Format, int kSize>
struct SixBitFactors : LargeBlocks<Format, kSize, 0, kBiased> {
  INLINE explicit SixBitFactors(const uint8_t* block) : SixBitFactors::LargeBlocks(block) {
    using Quad = uint32_t __attribute__((vector_size(16)));
    const Quad head = read<Quad>(block), low = __builtin_shufflevector(head, head, 1, 3, 2, 3) >> Quad{0, 0, 0, 4},
               high = __builtin_shufflevector(head, head, 1, 1, 2, 2) >> 2;
    this->factors.template set<0, 8>(
        (low & Quad{0x3f3f3f3f, 0x0f0f0f0f, 0x3f3f3f3f, 0x0f0f0f0f}) | (high & Quad{0, 0x30303030, 0, 0x30303030}),
        load(reinterpret_cast<const Float16*>(block)));
  }
};

struct Q4_K : SixBitFactors<Q4_K, 144> {
  using SixBitFactors::SixBitFactors;
  AT IntVec codes_at() const { return fields<4, 32, 0, kFirst, kStep>(b + 16); }
};
struct Q5_K : SixBitFactors<Q5_K, 176> {
  using SixBitFactors::SixBitFactors;
  AT IntVec codes_at() const {
    return fields<4, 32, 0, kFirst, kStep>(b + 48) | fields<1, 32, 4, kFirst, kStep>(b + 16);
  }
};

struct Q6_K : LargeBlocks<Q6_K, 210, 32, kScalePerHalf> {
  INLINE explicit Q6_K(const uint8_t* block) : LargeBlocks(block) { set_factors(read<Piece>(b + 192), b + 208); }
  AT IntVec codes_at() const { return fields<4, 64, 0, kFirst, kStep>(b) | fields<2, 32, 4, kFirst, kStep>(b + 128); }
};

struct IQ4_XS : LargeBlocks<IQ4_XS, 136, 0, kWideCodes> {
  // Fields of kBits that lie side by side get a byte each.
  template <int kBits>
  INLINE static uint64_t bytes_of(uint64_t packed) {
    packed = (packed | packed << (32 - 4 * kBits)) & ((1 << 4 * kBits) - 1) * 0x100000001;
    packed = (packed | packed << (16 - 2 * kBits)) & ((1 << 2 * kBits) - 1) * 0x1000100010001;
    return (packed | packed << (8 - kBits)) & ((1 << kBits) - 1) * kEachByte;
  }
  INLINE explicit IQ4_XS(const uint8_t* block) : LargeBlocks(block) {
    const uint64_t scales = bytes_of<4>(read<uint32_t>(b + 4)) | bytes_of<2>(read<uint16_t>(b + 2)) << 4;
    set_factors(less_32(Words{scales, 32 * kEachByte}), b);
  }
  AT IntVec codes_at() const { return iq4_levels(fields<4, 16, 0, kFirst, kStep>(b + 8)); }
};

#undef AT
#undef OF_HALF

}  // namespace
}  // namespace gradloom::cpu

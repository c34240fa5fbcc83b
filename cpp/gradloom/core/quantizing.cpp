#include "gradloom/core/quantizing.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "gradloom/core/dtype.h"
#include "gradloom/core/errors.h"
#include "gradloom/core/quantized.h"

namespace gradloom {
namespace {

constexpr float kLargestHalf = 65504, kSmallestHalf = 0x1p-24f;
// Smaller values count as zero, or the inverse of their scale would overflow.
constexpr float kNegligible = 1e-30f;

// Returns the value as it is stored.
float store_half(uint8_t* destination, float value) {
  const uint16_t bits = to_float16(value);
  destination[0] = bits & 255;
  destination[1] = bits >> 8;
  return from_float16(bits);
}

// The first value of the largest magnitude.
float signed_peak(const float* values, int count) {
  float size = 0;
  for (int i = 0; i < count; ++i) size = std::max(size, std::fabs(values[i]));
  return size < kNegligible ? 0 : *std::find_if(values, values + count, [&](float x) { return std::fabs(x) == size; });
}

float significant(float value) { return std::fabs(value) < kNegligible ? 0 : value; }

// The formats of 32 values have one usual rounding, and these give its bytes.

void encode_q8_0(const float* values, uint8_t* block) {
  const float scale = std::fabs(signed_peak(values, 32)) / 127, inverse = scale == 0 ? 0 : 1 / scale;
  store_half(block, scale);
  for (int i = 0; i < 32; ++i) {
    const int halves = static_cast<int>(significant(values[i]) * inverse * 2);
    block[2 + i] = static_cast<uint8_t>(halves - halves / 2);  // Ties go away from zero.
  }
}

// Any fifth bits, and then the low four of the two halves, side by side.
template <int kBits>
void store_levels(const int (&levels)[32], uint8_t* destination) {
  uint8_t* const nibbles = destination + (kBits == 5 ? 4 : 0);
  std::fill(destination, nibbles, 0);
  for (int i = 0; i < 16; ++i) nibbles[i] = (levels[i] & 15) | (levels[i + 16] & 15) << 4;
  for (int i = 0; kBits == 5 && i < 32; ++i) destination[i / 8] |= levels[i] >> 4 << i % 8;
}

// Q4_0 and Q5_0. The peak takes the lowest level, which has no counterpart on the other side.
template <int kBits>
void encode_centred(const float* values, uint8_t* block) {
  constexpr int kZero = 1 << (kBits - 1);
  const float scale = signed_peak(values, 32) / -kZero, inverse = scale == 0 ? 0 : 1 / scale;
  store_half(block, scale);
  int levels[32];
  for (int i = 0; i < 32; ++i)
    levels[i] = std::min(2 * kZero - 1, static_cast<int>(significant(values[i]) * inverse + (kZero + 0.5f)));
  store_levels<kBits>(levels, block + 2);
}

void encode_q5_1(const float* values, uint8_t* block) {
  const auto [low, high] = std::ranges::minmax(std::span(values, 32));
  const float scale = significant(high - low) / 31, inverse = scale == 0 ? 0 : 1 / scale;
  store_half(block, scale);
  store_half(block + 2, low);
  int levels[32];
  for (int i = 0; i < 32; ++i) levels[i] = static_cast<int>((values[i] - low) * inverse + 0.5f);
  store_levels<5>(levels, block + 4);
}

// In the K formats, each group of a block has a scale, and perhaps an offset, that are small multiples of the block's
// float16 units. The units follow from the extremes. Each group then tries the multiples near those that span its
// values, so the error that it compares is the one that will be stored.

using Lanes = float __attribute__((vector_size(16)));

// Values that share a scale, and are stored as scale * level + offset with levels from kLowest to kHighest.
template <int kLength, int kLowest, int kHighest>
class Group {
 public:
  explicit Group(const float* values) {
    std::memcpy(values_, values, sizeof(values_));
    Lanes squares = {};
    for (const Lanes& x : values_) squares += x * x;
    // Large weights matter more to a model than their share of the squared error.
    const float emphasis = 0.25f * kLength / (sum(squares) + kNegligible);
    for (int i = 0; i < kParts; ++i) importance_[i] = 1 + values_[i] * values_[i] * emphasis;
  }

  [[gnu::noinline]] float error(float scale, float offset) const {
    const float inverse = 1 / scale;
    Lanes total = {};
#pragma GCC unroll 8
    for (int i = 0; i < kParts; ++i) {
      const Lanes exact = (values_[i] - offset) * inverse, miss = exact - nearest_level(exact);
      total += miss * miss * importance_[i];
    }
    return sum(total) * scale * scale;
  }

  // Counted from the lowest.
  void store_levels(float scale, float offset, uint8_t* levels) const {
    for (int i = 0; i < kParts; ++i) {
      const Lanes level = nearest_level((values_[i] - offset) * (1 / scale)) - lowest_;
      for (int lane = 0; lane < 4; ++lane) levels[4 * i + lane] = static_cast<uint8_t>(level[lane]);
    }
  }

 private:
  static constexpr int kParts = kLength / 4;

  static float sum(Lanes x) { return (x[0] + x[2]) + (x[1] + x[3]); }

  Lanes nearest_level(Lanes x) const {
    x = x > lowest_ ? x : lowest_;
    x = x < highest_ ? x : highest_;
    return x + 0x1.8p23f - 0x1.8p23f;
  }

  Lanes values_[kParts], importance_[kParts];
  // Not constants, for which GCC gives up its minimum and maximum instructions.
  Lanes lowest_ = Lanes{} + float{kLowest}, highest_ = Lanes{} + float{kHighest};
};

// Stores a positive float16 that is not far below `wanted`, even among the subnormal numbers.
float store_unit(uint8_t* destination, float wanted) {
  return store_half(destination, std::clamp(wanted + kSmallestHalf / 2, kSmallestHalf, kLargestHalf));
}

int nearest_within(float value, int least, int most) {
  return static_cast<int>(std::clamp<float>(value, least, most) + 0.5f);
}

// Replaces a block's two units with those of least squared error, now that all its integers are chosen.
void refit_units(const float* values, const uint8_t* levels, const uint8_t* scales, const uint8_t* offsets,
                 uint8_t* block) {
  double aa = 0, ab = 0, bb = 0, ax = 0, bx = 0;  // Sums of products, where x is near a * one unit + b * the other.
  for (int i = 0; i < 256; ++i) {
    const double a = scales[i / 32] * levels[i], b = -offsets[i / 32];
    aa += a * a, ab += a * b, bb += b * b, ax += a * values[i], bx += b * values[i];
  }
  bb = std::max(bb, 1.0);  // With no offsets, any unit will do.
  const double determinant = aa * bb - ab * ab;
  if (determinant <= 0) return;
  const double scale_unit = (ax * bb - bx * ab) / determinant;
  if (scale_unit > kLargestHalf || scale_unit < 64 * kSmallestHalf) return;  // Rounding would undo the gain.
  const double offset_unit = (bx - ab * store_half(block, scale_unit)) / bb;
  store_half(block + 2, std::clamp<double>(offset_unit, -kLargestHalf, kLargestHalf));
}

// Q4_K and Q5_K: 8 groups of 32, whose scales and negated offsets have 6 bits each.
template <int kBits>
void encode_affine_groups(const float* values, uint8_t* block) {
  constexpr int kTop = (1 << kBits) - 1;
  float lows[8], spans[8];
  for (int g = 0; g < 8; ++g) {
    float low = 0, high = values[32 * g];
    for (int i = 32 * g; i < 32 * g + 32; ++i) low = std::min(low, values[i]), high = std::max(high, values[i]);
    lows[g] = low, spans[g] = high - low;
  }
  const float scale_unit = store_unit(block, std::ranges::max(spans) / ((kTop - 1) * 63));
  const float offset_unit = store_unit(block + 2, -std::ranges::min(lows) / 63);

  uint8_t scales[8] = {}, offsets[8] = {}, levels[256];
  for (int g = 0; g < 8; ++g) {
    const Group<32, 0, kTop> group(values + 32 * g);
    const float span = spans[g] / scale_unit;
    float least_error = std::numeric_limits<float>::infinity();
    const int last = nearest_within(span / (kTop - 1) + 0.5f, 1, 63);
    for (int s = nearest_within(span / (kTop + 1.5f) - 0.5f, 1, 63); s <= last; ++s) {
      // From the offset that meets the lowest value to the one that leaves the same room at both ends.
      const float scale = s * scale_unit, room = (scale * kTop - spans[g]) / 2;
      const int first_offset = nearest_within((std::min(room, 0.f) - lows[g]) / offset_unit - 1, 0, 63);
      const int last_offset = nearest_within((std::max(room, 0.f) - lows[g]) / offset_unit + 1, 0, 63);
      for (int o = first_offset; o <= last_offset; ++o) {
        const float error = group.error(scale, -o * offset_unit);
        if (error < least_error) least_error = error, scales[g] = s, offsets[g] = o;
      }
    }
    group.store_levels(scales[g] * scale_unit, -offsets[g] * offset_unit, levels + 32 * g);
  }
  refit_units(values, levels, scales, offsets, block);

  for (int g = 0; g < 4; ++g) {
    block[4 + g] = scales[g] | scales[g + 4] >> 4 << 6;
    block[8 + g] = offsets[g] | offsets[g + 4] >> 4 << 6;
    block[12 + g] = (scales[g + 4] & 15) | (offsets[g + 4] & 15) << 4;
  }
  uint8_t* const nibbles = block + (kBits == 5 ? 48 : 16);
  std::fill(block + 16, nibbles + 128, 0);
  for (int g = 0; g < 8; ++g) {
    for (int i = 0; i < 32; ++i) {
      nibbles[g / 2 * 32 + i] |= (levels[32 * g + i] & 15) << g % 2 * 4;
      if (kBits == 5) block[16 + i] |= levels[32 * g + i] >> 4 << g;
    }
  }
}

// 16 groups of 16, whose scales are signed bytes.
void encode_q6_k(const float* values, uint8_t* block) {
  float peaks[16];
  for (int g = 0; g < 16; ++g) peaks[g] = signed_peak(values + 16 * g, 16);
  const float unit = store_unit(block + 208, std::fabs(signed_peak(peaks, 16)) / (31 * 127));

  uint8_t levels[256];
  for (int g = 0; g < 16; ++g) {
    const Group<16, -32, 31> group(values + 16 * g);
    const int sign = peaks[g] > 0 ? -1 : 1;  // The peak goes to the longer side.
    const float peak = std::fabs(peaks[g]) / unit;
    float least_error = std::numeric_limits<float>::infinity();
    int best = sign;
    const int last = nearest_within(peak / 29 + 0.5f, 1, 127);
    for (int s = nearest_within(peak / 32.5f - 0.5f, 1, 127); s <= last; ++s) {
      const float error = group.error(sign * s * unit, 0);
      if (error < least_error) least_error = error, best = sign * s;
    }
    block[192 + g] = static_cast<uint8_t>(best);
    group.store_levels(best * unit, 0, levels + 16 * g);
  }

  std::fill(block, block + 192, 0);
  for (int run = 0; run < 8; ++run) {
    const int half = run / 4, quarter = run % 4;
    for (int i = 0; i < 32; ++i) {
      block[64 * half + quarter % 2 * 32 + i] |= (levels[32 * run + i] & 15) << quarter / 2 * 4;
      block[128 + 32 * half + i] |= levels[32 * run + i] >> 4 << 2 * quarter;
    }
  }
}

struct Encoder {
  std::string_view name;
  float largest;  // The magnitude that a block's float16 scales reach.
  void (*encode)(const float* values, uint8_t* block);
};

constexpr Encoder kEncoders[] = {
    {"q4_0", kLargestHalf * 8, encode_centred<4>},
    {"q5_0", kLargestHalf * 16, encode_centred<5>},
    {"q5_1", kLargestHalf, encode_q5_1},
    {"q8_0", kLargestHalf * 127, encode_q8_0},
    {"q4_k", kLargestHalf * 63, encode_affine_groups<4>},
    {"q5_k", kLargestHalf * 63, encode_affine_groups<5>},
    {"q6_k", kLargestHalf * 127 * 31, encode_q6_k},
};

template <class Visit>
void for_each_block(std::string_view name, int64_t values, int64_t bytes, Visit visit) {
  const QuantizedFormat& format = quantized_formats()[quantized_format_named(name)];
  if (values % format.block_length || format.bytes_of(values) != bytes)
    fail(values, " values are not ", bytes, " bytes of ", name);
  for (int64_t i = 0; i < values / format.block_length; ++i)
    visit(format, i * format.block_length, i * format.block_bytes);
}

}  // namespace

std::vector<std::string_view> encoded_formats() {
  std::vector<std::string_view> names;
  for (const Encoder& encoder : kEncoders) names.push_back(encoder.name);
  return names;
}

void quantize_blocks(std::string_view name, std::span<const float> values, std::span<uint8_t> blocks) {
  const auto encoder = std::ranges::find(kEncoders, name, &Encoder::name);
  if (encoder == std::end(kEncoders)) fail("there is no encoder for the format ", name);
  for_each_block(name, values.size(), blocks.size(), [&](const QuantizedFormat& format, int64_t value, int64_t byte) {
    // A copy, which no other thread can change after it is checked.
    float checked[kLongestBlock];
    std::copy_n(&values[value], format.block_length, checked);
    for (const float x : std::span(checked, format.block_length)) {
      if (std::fabs(x) <= encoder->largest) continue;
      if (std::isnan(x)) fail(name, " cannot hold NaN");
      fail("the value ", x, " is too large for ", name, ", whose float16 scales reach ", encoder->largest);
    }
    encoder->encode(checked, &blocks[byte]);
  });
}

void expand_blocks(std::string_view name, std::span<const uint8_t> blocks, std::span<float> values) {
  for_each_block(name, values.size(), blocks.size(), [&](const QuantizedFormat& format, int64_t value, int64_t byte) {
    format.expand(&blocks[byte], &values[value]);
  });
}

}  // namespace gradloom

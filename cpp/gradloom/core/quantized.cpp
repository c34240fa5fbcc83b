#include "gradloom/core/quantized.h"

#include <algorithm>

#include "gradloom/core/dtype.h"
#include "gradloom/core/errors.h"

namespace gradloom {
namespace {

constexpr int8_t kIq4Levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

float half_at(const uint8_t* bytes) { return from_float16(bytes[0] | bytes[1] << 8); }

// Field i of an array that packs kBits-bit fields in runs of kRun bytes: first the lowest field of each byte of a run,
// then the next field of each, and so on.
template <int kBits, int kRun>
int field(const uint8_t* bytes, int i) {
  constexpr int kPerByte = 8 / kBits;
  return bytes[i / (kRun * kPerByte) * kRun + i % kRun] >> (i / kRun % kPerByte * kBits) & ((1 << kBits) - 1);
}

// Of Q4_K and Q5_K: 12 bytes hold eight 6-bit scales (which = 0) and eight minimums (which = 1).
int six_bits(const uint8_t* bytes, int group, int which) {
  const uint8_t own = bytes[4 * which + group % 4];
  return group < 4 ? own & 63 : (bytes[4 + group] >> 4 * which & 15) | own >> 6 << 4;
}

float q4_0(const uint8_t* b, int i) { return half_at(b) * (field<4, 16>(b + 2, i) - 8); }
float q4_1(const uint8_t* b, int i) { return half_at(b) * field<4, 16>(b + 4, i) + half_at(b + 2); }
float q5_0(const uint8_t* b, int i) { return half_at(b) * (field<4, 16>(b + 6, i) + 16 * field<1, 1>(b + 2, i) - 16); }
float q5_1(const uint8_t* b, int i) {
  return half_at(b) * (field<4, 16>(b + 8, i) + 16 * field<1, 1>(b + 4, i)) + half_at(b + 2);
}
float q8_0(const uint8_t* b, int i) { return half_at(b) * static_cast<int8_t>(b[2 + i]); }
float q2_k(const uint8_t* b, int i) {
  return half_at(b + 80) * (b[i / 16] & 15) * field<2, 32>(b + 16, i) - half_at(b + 82) * (b[i / 16] >> 4);
}
float q3_k(const uint8_t* b, int i) {
  const int scale = field<4, 8>(b + 96, i / 16) + 16 * field<2, 4>(b + 104, i / 16) - 32;
  return half_at(b + 108) * scale * (field<2, 32>(b + 32, i) + 4 * field<1, 32>(b, i) - 4);
}
float q4_k(const uint8_t* b, int i) {
  return half_at(b) * six_bits(b + 4, i / 32, 0) * field<4, 32>(b + 16, i) -
         half_at(b + 2) * six_bits(b + 4, i / 32, 1);
}
float q5_k(const uint8_t* b, int i) {
  const int code = field<4, 32>(b + 48, i) + 16 * field<1, 32>(b + 16, i);
  return half_at(b) * six_bits(b + 4, i / 32, 0) * code - half_at(b + 2) * six_bits(b + 4, i / 32, 1);
}
float q6_k(const uint8_t* b, int i) {
  return half_at(b + 208) * static_cast<int8_t>(b[192 + i / 16]) *
         (field<4, 64>(b, i) + 16 * field<2, 32>(b + 128, i) - 32);
}
float iq4_nl(const uint8_t* b, int i) { return half_at(b) * kIq4Levels[field<4, 16>(b + 2, i)]; }
float iq4_xs(const uint8_t* b, int i) {
  const int scale = field<4, 1>(b + 4, i / 32) + 16 * field<2, 1>(b + 2, i / 32) - 32;
  return half_at(b) * scale * kIq4Levels[field<4, 16>(b + 8, i)];
}

template <int kLength, float (*kValue)(const uint8_t*, int)>
constexpr QuantizedFormat block_format(std::string_view name, int64_t bytes) {
  return {name, kLength, bytes, [](const uint8_t* block, float* values) {
            for (int i = 0; i < kLength; ++i) values[i] = kValue(block, i);
          }};
}

constexpr QuantizedFormat kFormats[] = {
    block_format<32, q4_0>("q4_0", 18),     block_format<32, q4_1>("q4_1", 20),
    block_format<32, q5_0>("q5_0", 22),     block_format<32, q5_1>("q5_1", 24),
    block_format<32, q8_0>("q8_0", 34),     block_format<256, q2_k>("q2_k", 84),
    block_format<256, q3_k>("q3_k", 110),   block_format<256, q4_k>("q4_k", 144),
    block_format<256, q5_k>("q5_k", 176),   block_format<256, q6_k>("q6_k", 210),
    block_format<32, iq4_nl>("iq4_nl", 18), block_format<256, iq4_xs>("iq4_xs", 136),
};

}  // namespace

std::span<const QuantizedFormat> quantized_formats() { return kFormats; }

int64_t quantized_format_named(std::string_view name) {
  const auto found = std::ranges::find(kFormats, name, &QuantizedFormat::name);
  if (found == std::end(kFormats)) fail("there is no quantized format called ", name);
  return found - kFormats;
}

}  // namespace gradloom

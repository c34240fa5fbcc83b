// Rounding a row of x to 8 bits, and its product with rows of blocks as they lie, which is bound by memory.
#pragma once

#include "gradloom/backends/cpu/isa/formats.h"

namespace gradloom::cpu {
namespace {

// In the order of a decoder's vectors. A group's scale fills its piece.
struct RoundedStrip {
  IntVec codes[2];
  Vec scale;
  Vec sums[2];  // Of each lane's four values, rounded.
};

// Every lane gets the result for its piece.
INLINE auto fold_pieces(auto v, auto combine) {
  v = combine(v, swap_lanes<1>(v, Lanes()));
  return combine(v, swap_lanes<2>(v, Lanes()));
}

// Sizes are compared as integers, so that a NaN is the largest and spoils the scale.
INLINE IntVec larger(IntVec a, IntVec b) { return a > b ? a : b; }
INLINE Vec inverse_scale(IntVec peak) { return from_bits(peak) > 1e-35f ? 127 / from_bits(peak) : Vec{}; }

INLINE RoundedStrip round_strip(const float* x, int64_t count) {
  float padded[kStripLength];
  if (count < kStripLength) {
    for (int64_t i = 0; i < kStripLength; i += kWidth)
      store(padded + i, i < count ? load(x + i, smaller(count - i, kWidth)) : Vec{});
    x = padded;
  }
  Vec values[8];
  IntVec peak{};
  UNROLLED for (int i = 0; i < 8; ++i) {
    values[i] = from_bits(pieces_every<kGroupLength * sizeof(float)>(x + 4 * i));
    peak = larger(peak, bits_of(magnitude(values[i])));
  }
  peak = fold_pieces(peak, larger);
  const Vec inverse = inverse_scale(peak);
  RoundedStrip strip;
  strip.scale = from_bits(peak) * (1.0f / 127);
  UNROLLED for (int half = 0; half < 2; ++half) {
    const auto code = [&](int i) INLINED { return to_int(values[4 * half + i] * inverse); };
    strip.codes[half] = narrowed_to_bytes(code(0), code(1), code(2), code(3));
    using Small = Products<false>;
    strip.sums[half] =
        to_float(Small::total(Small::add(IntVec{}, IntVec{} + each_byte(1), strip.codes[half]))) * strip.scale;
  }
  return strip;
}

void round_for_dots(const float* x, int64_t count, std::byte* out) {
  auto* strips = reinterpret_cast<RoundedStrip*>(out);
  for (int64_t i = 0; i < count; i += kStripLength) *strips++ = round_strip(x + i, count - i);
}

// Adds one decoder's values times x. Only the lanes of `present` count, if that is given.
template <class Format>
INLINE Vec add_decoded(Vec total, const Format& format, const RoundedStrip* x, const IntVec* present = nullptr) {
  using Sums = Products<Format::kIsWide>;
  // Small codes are never negative, so they need no offset of their own.
  constexpr int kAdded = Format::kIsWide ? Sums::kOffset : 0, kOffset = Format::kOffset + kAdded;
  const auto masked = [&](Vec v) INLINED { return present ? from_bits(bits_of(v) & *present) : v; };
  unroll<Format::kStrips>([&]<int kStrip>() INLINED {
    const RoundedStrip& strip = x[kStrip];
    const auto add = [&]<int kHalf>(IntVec sums) INLINED {
      return Sums::add(sums, format.template codes<kStrip, kHalf>() ^ each_byte(kAdded), strip.codes[kHalf]);
    };
    const auto finish = [&]<int kHalf>(IntVec sums, Vec sum_of_x) INLINED {
      Vec product = to_float(Sums::total(sums)) * strip.scale;
      if constexpr (kOffset != 0) product -= sum_of_x * float{kOffset};
      total += product * masked(format.template scale<kStrip, kHalf>());
      if constexpr (Format::kHasBias) total += sum_of_x * masked(format.template bias<kStrip, kHalf>());
    };
    if constexpr (Format::kHasHalves) {
      unroll<2>([&]<int kHalf>() INLINED {
        finish.template operator()<kHalf>(add.template operator()<kHalf>(IntVec{}), strip.sums[kHalf]);
      });
    } else {
      finish.template operator()<0>(add.template operator()<1>(add.template operator()<0>(IntVec{})),
                                    strip.sums[0] + strip.sums[1]);
    }
  });
  return total;
}

// A page ahead, so that its address is translated in time too.
constexpr int kFetchDistance = 4096;
// Neighbouring rows share the loads of x, and are fetched as one stream.
constexpr int kRowsAtOnce = 2;

// A row that ends inside a strip is read up to that strip's end. This many rows come too late for that.
template <class Format>
INLINE int64_t rows_without_room(const BlockRows& blocks) {
  return blocks.values % Format::kValues == 0 ? 0 : (Format::kBytes + blocks.stride - 1) / blocks.stride;
}

template <class Format>
INLINE void dots_of_rows(const uint8_t* row, int64_t stride, int64_t values, const RoundedStrip* x, float* out) {
  Vec totals[kRowsAtOnce] = {};
  const uint8_t* fetched = row + kFetchDistance;
  const auto add = [&](const IntVec* present) INLINED {
    UNROLLED for (int line = 0; line < kRowsAtOnce * Format::kBytes; line += 64) __builtin_prefetch(fetched + line);
    fetched += kRowsAtOnce * Format::kBytes;
    UNROLLED for (int i = 0; i < kRowsAtOnce; ++i) totals[i] =
        add_decoded(totals[i], Format{row + i * stride}, x, present);
  };
  for (; values >= Format::kValues; values -= Format::kValues, row += Format::kBytes, x += Format::kStrips)
    add(nullptr);
  if constexpr (Format::kValues > Format::kBlockLength) {
    const IntVec present = first_lanes(values / kGroupLength * 4);
    if (values > 0) add(&present);
  }
  UNROLLED for (int i = 0; i < kRowsAtOnce; ++i) out[i] = sum_lanes(totals[i]);
}

// Calls body(decoder, index) along a row. Without room after it, its last strip is copied and filled up with zeros.
template <class Format>
INLINE void for_each_decoder(const uint8_t* row, int64_t values, bool has_room, auto body) {
  uint8_t padded[Format::kBytes];
  for (int64_t i = 0; i * Format::kValues < values; ++i) {
    const uint8_t* from = row + i * Format::kBytes;
    const int64_t rest = values - i * Format::kValues;
    if (Format::kValues > Format::kBlockLength && rest < Format::kValues && !has_room) {
      __builtin_memset(padded, 0, sizeof padded);
      for (int block = 0; block < rest / kGroupLength; ++block)
        __builtin_memcpy(padded + block * Format::kBlockBytes, from + block * Format::kBlockBytes, Format::kBlockBytes);
      from = padded;
    }
    body(Format{from}, i);
  }
}

template <class Format>
void dots(const BlockRows& blocks, const std::byte* rounded, float* out) {
  const auto* x = reinterpret_cast<const RoundedStrip*>(rounded);
  const int64_t stride = blocks.stride, values = blocks.values, end = blocks.rows - rows_without_room<Format>(blocks);
  int64_t row = 0;
  for (; row + kRowsAtOnce <= end; row += kRowsAtOnce)
    dots_of_rows<Format>(blocks.data + row * stride, stride, values, x, out + row);
  for (; row < blocks.rows; ++row) {
    Vec total{};
    for_each_decoder<Format>(blocks.data + row * stride, values, false, [&](const Format& format, int64_t i) INLINED {
      total = add_decoded(total, format, x + i * Format::kStrips);
    });
    out[row] = sum_lanes(total);
  }
}

}  // namespace
}  // namespace gradloom::cpu

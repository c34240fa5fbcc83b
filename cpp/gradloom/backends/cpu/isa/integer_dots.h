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

// A large block is multiplied a vector at a time, in the order that is cheapest to decode. If each half of a group has
// a scale, that is the values' own order. Otherwise a vector has the same half of every other group, so that
// neighbouring vectors come from the same bytes, and a group's halves are summed as integers.
template <bool kHasHalves>
struct BlockOrder {
  static constexpr int kVectors = kLargeBlock / (16 * kPieces), kStep = kHasHalves ? 16 : 2 * kGroupLength;
  static constexpr int first(int vector) {
    return kHasHalves ? vector * 16 * kPieces : vector / 4 * 2 * kStripLength + vector % 4 * 16;
  }
};

// x for a large block, in one of those orders. The list matches a block's factors: the scales, and then the negated
// sums of the rounded values.
struct OrderedBlock {
  IntVec codes[kLargeBlock / (16 * kPieces)];
  float list[4 * kLargeBlock / kGroupLength];
};
struct RoundedBlock {
  OrderedBlock by_groups, by_halves;
};
constexpr int kStripsPerBlock = kLargeBlock / kStripLength;

// A row of x is its strips, and then its whole blocks.
struct RoundedRow {
  INLINE RoundedRow(const std::byte* row, int64_t count)
      : strips(reinterpret_cast<const RoundedStrip*>(row)),
        blocks(reinterpret_cast<const RoundedBlock*>(strips + (count + kStripLength - 1) / kStripLength)) {}
  const RoundedStrip* strips;
  const RoundedBlock* blocks;
};

template <bool kHasHalves>
INLINE void put_in_order(const RoundedStrip* strips, OrderedBlock& block) {
  using Order = BlockOrder<kHasHalves>;
  constexpr int kSpan = kHasHalves ? 16 : kGroupLength;
  UNROLLED for (int i = 0; i < kLargeBlock / 16; ++i) {
    const int value = Order::first(i / kPieces) + i % kPieces * Order::kStep;
    const int half = value / 16 % 2, piece = value / kGroupLength % kPieces;
    const RoundedStrip& strip = strips[value / kStripLength];
    __builtin_memcpy(reinterpret_cast<char*>(block.codes) + 16 * i,
                     reinterpret_cast<const char*>(&strip.codes[half]) + 16 * piece, 16);
    const Vec sums = kHasHalves ? strip.sums[half] : strip.sums[0] + strip.sums[1];
    block.list[value / kSpan] = strip.scale[4 * piece];
    block.list[(kLargeBlock + value) / kSpan] =
        -fold_pieces(sums, [](Vec a, Vec b) INLINED { return a + b; })[4 * piece];
  }
}

void round_for_dots(const float* x, int64_t count, std::byte* out) {
  auto* const strips = reinterpret_cast<RoundedStrip*>(out);
  for (int64_t i = 0; i < count; i += kStripLength) strips[i / kStripLength] = round_strip(x + i, count - i);
  auto* const blocks = const_cast<RoundedBlock*>(RoundedRow(out, count).blocks);
  for (int64_t i = 0; count % kLargeBlock == 0 && i < count / kLargeBlock; ++i) {
    put_in_order<false>(strips + i * kStripsPerBlock, blocks[i].by_groups);
    put_in_order<true>(strips + i * kStripsPerBlock, blocks[i].by_halves);
  }
}

// Small codes are never negative, so they need no offset of their own.
template <class Format>
constexpr int kAddedToCodes = Format::kIsWide ? Products<true>::kOffset : 0;

template <class Format>
INLINE IntVec add_products(IntVec sums, IntVec codes, IntVec x) {
  return Products<Format::kIsWide>::add(sums, codes ^ each_byte(kAddedToCodes<Format>), x);
}

// Adds the values of a row's decoder number `index` times x. Only the lanes of `present` count, if that is given.
template <class Format>
INLINE Vec add_decoded(Vec total, const Format& format, RoundedRow x, int64_t index, const IntVec* present = nullptr) {
  using Sums = Products<Format::kIsWide>;
  constexpr int kOffset = Format::kOffset + kAddedToCodes<Format>;
  if constexpr (Format::kBlockLength == kGroupLength) {
    const auto masked = [&](Vec v) INLINED { return present ? from_bits(bits_of(v) & *present) : v; };
    const RoundedStrip& strip = x.strips[index];
    const Vec sum_of_x = strip.sums[0] + strip.sums[1];
    const IntVec first_half = add_products<Format>(IntVec{}, format.template codes<0, 0>(), strip.codes[0]);
    Vec product =
        to_float(Sums::total(add_products<Format>(first_half, format.template codes<0, 1>(), strip.codes[1]))) *
        strip.scale;
    if constexpr (kOffset != 0) product -= sum_of_x * float{kOffset};
    total += product * masked(format.template scale<0, 0>());
    if constexpr (Format::kHasBias) total += sum_of_x * masked(format.template bias<0, 0>());
    return total;
  } else {
    // The scales of x, the offset and the minimums are applied to the list of factors, before that is spread out.
    const OrderedBlock& block = Format::kHasHalves ? x.blocks[index].by_halves : x.blocks[index].by_groups;
    const float* const list = block.list;
    auto factors = format.factors;
    Vec own{};
    bool is_first = true;
    const auto add = [&](Vec term) INLINED { own = is_first ? term : own + term, is_first = false; };
    unroll<Format::kFactors / kWidth>([&]<int kPart>() INLINED {
      constexpr int kFirst = kPart * kWidth;
      if constexpr (kOffset != 0 && kFirst < Format::kScales)
        add(factors.parts[kPart] * (load(list + Format::kScales + kFirst) * float{kOffset}));
      factors.parts[kPart] *= load(list + kFirst);
      if constexpr (Format::kHasBias && kFirst + kWidth > Format::kScales)
        add(lane_numbers(Lanes()) + kFirst < Format::kScales ? Vec{} : factors.parts[kPart]);
    });
    using Order = BlockOrder<Format::kHasHalves>;
    constexpr int kTogether = Format::kSpan / 16;
    unroll<Order::kVectors / kTogether>([&]<int kAt>() INLINED {
      IntVec sums{};
      unroll<kTogether>([&]<int kHalf>() INLINED {
        constexpr int kVector = kAt * kTogether + kHalf;
        sums = add_products<Format>(sums, format.template codes_at<Order::first(kVector), Order::kStep>(),
                                    block.codes[kVector]);
      });
      add(to_float(Sums::total(sums)) *
          factors.template spread<Order::first(kAt * kTogether), Order::kStep, Format::kSpan>());
    });
    return total + own;
  }
}

// Rows that are multiplied together share the loads of x. They lie far apart, as two streams come faster than one.
constexpr int kRowsAtOnce = 2, kFetchDistance = 2048;

// A row that ends inside a strip is read up to that strip's end. This many rows come too late for that.
template <class Format>
INLINE int64_t rows_without_room(const BlockRows& blocks) {
  return blocks.values % Format::kValues == 0 ? 0 : (Format::kBytes + blocks.stride - 1) / blocks.stride;
}

template <class Format>
INLINE void dots_of_rows(const BlockRows& blocks, int64_t first, int64_t gap, RoundedRow x, float* out) {
  const uint8_t* row = blocks.data + first * blocks.stride;
  const int64_t distance = gap * blocks.stride;
  int64_t values = blocks.values, index = 0;
  Vec totals[kRowsAtOnce] = {};
  const auto add = [&](const IntVec* present) INLINED {
    UNROLLED for (int i = 0; i < kRowsAtOnce; ++i) {
      const uint8_t* const own = row + i * distance;
      UNROLLED for (int line = 0; line < Format::kBytes; line += 64) __builtin_prefetch(own + kFetchDistance + line);
      totals[i] = add_decoded(totals[i], Format{own}, x, index, present);
    }
  };
  for (; values >= Format::kValues; values -= Format::kValues, row += Format::kBytes, ++index) add(nullptr);
  if constexpr (Format::kValues > Format::kBlockLength) {
    const IntVec present = first_lanes(values / kGroupLength * 4);
    if (values > 0) add(&present);
  }
  UNROLLED for (int i = 0; i < kRowsAtOnce; ++i) out[first + i * gap] = sum_lanes(totals[i]);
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
  const RoundedRow x(rounded, blocks.values);
  const int64_t gap = (blocks.rows - smaller(rows_without_room<Format>(blocks), blocks.rows)) / kRowsAtOnce;
  for (int64_t row = 0; row < gap; ++row) dots_of_rows<Format>(blocks, row, gap, x, out);
  for (int64_t row = gap * kRowsAtOnce; row < blocks.rows; ++row) {
    Vec total{};
    for_each_decoder<Format>(blocks.data + row * blocks.stride, blocks.values, false,
                             [&](const Format& format, int64_t i)
                                 INLINED { total = add_decoded(total, format, x, i); });
    out[row] = sum_lanes(total);
  }
}

}  // namespace
}  // namespace gradloom::cpu

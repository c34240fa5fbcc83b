// Products of many rows. Weights of any format are unpacked to a panel of 8-bit codes once, and one micro-kernel uses
// that for all the rows.
#pragma once

#include "gradloom/backends/cpu/isa/integer_dots.h"

namespace gradloom::cpu {
namespace {

// A tile's integer sums and its float sums both want registers.
constexpr int kPanelVectors = 2, kPanelMR = kWidth == 16 ? 6 : 4;

// A strip of one row, in no particular format.
struct UnpackedStrip {
  IntVec codes[2];  // Signed.
  Vec factors;      // Each piece has its halves' scales, and then their biases.
};

template <class Format>
[[gnu::noinline]] void unpack(const uint8_t* row, int64_t values, bool has_room, UnpackedStrip* out, int64_t step) {
  for_each_decoder<Format>(row, values, has_room, [&](const Format& format, int64_t) INLINED {
    unroll<Format::kStrips>([&]<int kStrip>() INLINED {
      const IntVec place = lane_numbers(Lanes()) & 3;
      out->codes[0] = add_to_bytes(format.template codes<kStrip, 0>(), -Format::kOffset);
      out->codes[1] = add_to_bytes(format.template codes<kStrip, 1>(), -Format::kOffset);
      Vec biases{};
      if constexpr (Format::kHasBias)
        biases = place == 2 ? format.template bias<kStrip, 0>() : format.template bias<kStrip, 1>();
      out->factors = place > 1    ? biases
                     : place == 0 ? format.template scale<kStrip, 0>()
                                  : format.template scale<kStrip, 1>();
      out += step;
    });
  });
}

[[gnu::noinline]] void expand_strips(const UnpackedStrip* strips, int64_t values, float* out) {
  for (int64_t group = 0; group < values / kGroupLength; ++group) {
    const UnpackedStrip& strip = strips[group / kPieces];
    const auto* factors = reinterpret_cast<const float*>(&strip.factors) + group % kPieces * 4;
    UNROLLED for (int half = 0; half < 2; ++half) {
      const auto codes = read<Piece>(reinterpret_cast<const char*>(&strip.codes[half]) + group % kPieces * 16);
      unroll<16 / kWidth>([&]<int kPart>() INLINED {
        store(out + kPart * kWidth, bytes_as_floats<kPart>(codes) * factors[half] + factors[2 + half]);
      });
      out += 16;
    }
  }
}

template <class Format>
void expand(const BlockRows& blocks, float* out, int64_t out_stride) {
  const int64_t with_room = blocks.rows - rows_without_room<Format>(blocks);
  UnpackedStrip strips[kMostPanelDepth / kStripLength];
  for (int64_t row = 0; row < blocks.rows; ++row) {
    for (int64_t first = 0; first < blocks.values; first += kMostPanelDepth) {
      const int64_t count = smaller(blocks.values - first, kMostPanelDepth);
      unpack<Format>(blocks.data + row * blocks.stride + first / Format::kBlockLength * Format::kBlockBytes, count,
                     row < with_room, strips, 1);
      expand_strips(strips, count, out + row * out_stride + first);
    }
  }
}

// One group of a panel. A lane is a column, and holds four codes of each step.
struct PanelGroup {
  IntVec codes[8][kPanelVectors];
  Vec scales[2][kPanelVectors], biases[2][kPanelVectors];
};

// `shift` is added to every code. Part of it may be `centering`, which the bias makes up for.
[[gnu::noinline]] void transpose_strips(const UnpackedStrip (&rows)[kWidth], int shift, float centering, int vector,
                                        PanelGroup* groups) {
  Vec square[kWidth];
  for (int half = 0; half < 2; ++half) {
    UNROLLED for (int i = 0; i < kWidth; ++i) square[i] = from_bits(add_to_bytes(rows[i].codes[half], shift));
    transpose(square);
    UNROLLED for (int i = 0; i < kWidth; ++i) groups[i / 4].codes[4 * half + i % 4][vector] = bits_of(square[i]);
  }
  UNROLLED for (int i = 0; i < kWidth; ++i) square[i] = rows[i].factors;
  transpose(square);
  UNROLLED for (int i = 0; i < kWidth / 2; ++i) {
    const Vec scale = square[i / 2 * 4 + i % 2];
    groups[i / 2].scales[i % 2][vector] = scale;
    groups[i / 2].biases[i % 2][vector] = square[i / 2 * 4 + 2 + i % 2] + scale * centering;
  }
}

template <class Format>
void pack_rows(const BlockRows& blocks, std::byte* panel) {
  // Codes with a bias start at 0. Centred, 32 of them fit a 16-bit sum.
  constexpr int kCentering = Format::kHasBias && !Format::kHasHalves ? 16 : 0;
  const int64_t with_room = blocks.rows - rows_without_room<Format>(blocks);
  UnpackedStrip strips[kMostPanelDepth / kStripLength][kWidth];
  for (int vector = 0; vector < kPanelVectors; ++vector) {
    for (int lane = 0; lane < kWidth; ++lane) {
      const int64_t row = smaller(vector * kWidth + lane, blocks.rows - 1);
      unpack<Format>(blocks.data + row * blocks.stride, blocks.values, row < with_room, &strips[0][0] + lane, kWidth);
    }
    for (int64_t strip = 0; strip * kStripLength < blocks.values; ++strip) {
      transpose_strips(strips[strip], Products<Format::kIsWide>::kOffset - kCentering, kCentering, vector,
                       reinterpret_cast<PanelGroup*>(panel) + strip * kPieces);
    }
  }
}

void round_columns(const float* rows, int64_t stride, int64_t group, std::byte* panel) {
  PanelGroup& out = reinterpret_cast<PanelGroup*>(panel)[group];
  for (int vector = 0; vector < kPanelVectors; ++vector, rows += kWidth) {
    IntVec peak{};
    for (int row = 0; row < kGroupLength; ++row) peak = larger(peak, bits_of(magnitude(load(rows + row * stride))));
    const Vec inverse = inverse_scale(peak);
    out.scales[0][vector] = from_bits(peak) * (1.0f / 127);
    for (int step = 0; step < 8; ++step) {
      const auto code = [&](int i)
                            INLINED { return bits_of(load(rows + (4 * step + i) * stride) * inverse + kRounder); };
      const IntVec low = (code(0) & 255) | (code(1) & 255) << 8, high = (code(2) & 255) | (code(3) & 255) << 8;
      out.codes[step][vector] = add_to_bytes(low | high << 16, Products<true>::kOffset);
    }
  }
}

void round_for_panels(const float* x, int64_t count, RoundedGroup* out) {
  using Sums = Products<false>;
  for (int64_t i = 0; i < count; i += kStripLength) {
    const RoundedStrip strip = round_strip(x + i, count - i);
    IntVec starts[2];
    Vec sums[2];
    UNROLLED for (int half = 0; half < 2; ++half) {
      const IntVec offsets = Sums::add(IntVec{}, IntVec{} + each_byte(Sums::kOffset), strip.codes[half]);
      starts[half] = fold_pieces(Sums::minus(IntVec{}, offsets), Sums::plus);
      sums[half] = fold_pieces(strip.sums[half], [](Vec a, Vec b) INLINED { return a + b; });
    }
    const IntVec place = lane_numbers(Lanes()) & 3;
    const IntVec rest = place == 0   ? Sums::plus(starts[0], starts[1])
                        : place == 1 ? starts[0]
                                     : bits_of(place == 2 ? sums[0] + sums[1] : sums[0]);
    UNROLLED for (int piece = 0; piece < kPieces; ++piece) {
      if (i + piece * kGroupLength >= count) break;
      const auto copy = [&](void* to, const auto& from)
                            INLINED { __builtin_memcpy(to, reinterpret_cast<const char*>(&from) + 16 * piece, 16); };
      copy(out->codes, strip.codes[0]);
      copy(out->codes + 16, strip.codes[1]);
      copy(reinterpret_cast<char*>(out) + offsetof(RoundedGroup, starts), rest);
      out->scale = strip.scale[4 * piece];
      out += kPanelMR;
    }
  }
}

// Adds kSteps steps of a group, from the start of half kHalf, which have one scale.
template <class Sums, bool kHasBias, int kHalf, int kSteps>
INLINE void add_steps(Vec (&totals)[kPanelMR][kPanelVectors], const RoundedGroup* x, const PanelGroup& weights) {
  IntVec sums[kPanelMR][kPanelVectors];
  UNROLLED for (int r = 0; r < kPanelMR; ++r) {
    const IntVec whole = x[r].starts[0] + IntVec{}, first = x[r].starts[1] + IntVec{};
    const IntVec start = Sums::kOffset == 0 ? IntVec{}
                         : kSteps == 8      ? whole
                         : kHalf == 0       ? first
                                            : Sums::minus(whole, first);
    UNROLLED for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = start;
  }
#if defined(__ARM_FEATURE_DOTPROD)
  // sdot can take any one lane of x, so four steps share a load.
  unroll<kSteps>([&]<int kStep>() INLINED {
    constexpr int kAt = 4 * kHalf + kStep;
    UNROLLED for (int r = 0; r < kPanelMR; ++r) {
      const auto codes = read<Native>(x[r].codes + kAt / 4 * 16);
      UNROLLED for (int v = 0; v < kPanelVectors; ++v) sums[r][v] =
          vdotq_laneq_s32(sums[r][v], native(weights.codes[kAt][v]), codes, kAt % 4);
    }
  });
#else
  UNROLLED for (int step = 4 * kHalf; step < 4 * kHalf + kSteps; ++step) {
    UNROLLED for (int r = 0; r < kPanelMR; ++r) {
      const IntVec codes = read<int32_t>(x[r].codes + 4 * step) + IntVec{};
      UNROLLED for (int v = 0; v < kPanelVectors; ++v) sums[r][v] =
          Sums::add(sums[r][v], weights.codes[step][v], codes);
    }
  }
#endif
  UNROLLED for (int r = 0; r < kPanelMR; ++r) {
    const float sum_of_x = kSteps == 8 ? x[r].sums[0] : kHalf == 0 ? x[r].sums[1] : x[r].sums[0] - x[r].sums[1];
    UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
      totals[r][v] += to_float(Sums::total(sums[r][v])) * (weights.scales[kHalf][v] * x[r].scale);
      if constexpr (kHasBias) totals[r][v] += weights.biases[kHalf][v] * sum_of_x;
    }
  }
}

template <bool kIsWide, bool kHasHalves, bool kHasBias>
void multiply_panel(const PanelArgs& given) {
  const PanelArgs args = given;
  const int64_t tiles = (args.rows + kPanelMR - 1) / kPanelMR, fetched_per_tile = (args.next.rows + tiles - 1) / tiles;
  for (int64_t tile = 0; tile < tiles; ++tile) {
    for (int64_t row = tile * fetched_per_tile; row < smaller((tile + 1) * fetched_per_tile, args.next.rows); ++row) {
      for (int64_t at = 0; at < args.next_bytes; at += 64)
        __builtin_prefetch(args.next.data + row * args.next.stride + at, 0, 2);
    }
    float* const c = args.c + tile * kPanelMR * args.c_stride;
    UNROLLED for (int r = 0; r < kPanelMR; ++r) {
      UNROLLED for (int at = 0; at < kPanelVectors * kWidth; at += 16) __builtin_prefetch(c + r * args.c_stride + at);
    }
    Vec totals[kPanelMR][kPanelVectors];
    UNROLLED for (int i = 0; i < kPanelMR * kPanelVectors; ++i) totals[i / kPanelVectors][i % kPanelVectors] = Vec{};
    const RoundedGroup* x = args.x + tile * args.tile_stride;
    const auto* weights = reinterpret_cast<const PanelGroup*>(args.panel);
    for (const PanelGroup* const end = weights + args.groups; weights != end; ++weights, x += kPanelMR) {
      add_steps<Products<kIsWide>, kHasBias, 0, kHasHalves ? 4 : 8>(totals, x, *weights);
      if constexpr (kHasHalves) add_steps<Products<kIsWide>, kHasBias, 1, 4>(totals, x, *weights);
    }
    const int64_t rows = args.rows - tile * kPanelMR;
    UNROLLED for (int r = 0; r < kPanelMR; ++r) {
      UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
        const int64_t count = args.columns - v * kWidth;
        if (r >= rows || count <= 0) continue;
        float* const to = c + r * args.c_stride + v * kWidth;
        if (count >= kWidth)
          store(to, args.accumulates ? totals[r][v] + load(to) : totals[r][v]);
        else
          store(to, args.accumulates ? totals[r][v] + load(to, count) : totals[r][v], count);
      }
    }
  }
}

}  // namespace
}  // namespace gradloom::cpu

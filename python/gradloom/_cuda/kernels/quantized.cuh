// Kernels over ggml's quantized blocks. A format's decode() gives the 8 values from i on, where i is a multiple of 8.

namespace quantized {

using Byte = unsigned char;
using Eight = Pack<float, 8>;

constexpr uint64 kEachByte = 0x0101010101010101ull;

DEVICE float half_at(const Byte* bytes) { return from_float16(aligned<unsigned short>(bytes)); }

// Field i of an array that holds the lowest kBits of each of kRun bytes first, then their next kBits, and so on.
template <int kBits, int kRun>
DEVICE int field(const Byte* bytes, unsigned i) {
  return bytes[i / (kRun * 8 / kBits) * kRun + i % kRun] >> (i / kRun * kBits % 8) & ((1 << kBits) - 1);
}

// The bits of a byte, as the lowest bits of 8 bytes.
DEVICE uint64 spread(Byte bits) {
  return ((bits * kEachByte & 0x8040201008040201ull) + 0x7f * kEachByte) >> 7 & kEachByte;
}

DEVICE Eight scaled(uint64 codes, int zero, float scale, float offset = 0) {
  Eight values;
#pragma unroll
  for (int j = 0; j < 8; ++j) values.at[j] = scale * float(int(codes >> 8 * j & 255) - zero) + offset;
  return values;
}

// IQ4's 16 levels, each raised by 128, take the place of their numbers.
DEVICE uint64 looked_up(uint64 codes) {
  uint64 levels = 0;
#pragma unroll
  for (int j = 0; j < 64; j += 8) {
    const uint64 table = codes >> j & 8 ? 0xf1d9c5b5a6998d81ull : 0x766a5d4f3f2d1801ull;
    levels |= (table >> (codes >> j & 7) * 8 & 255) << j;
  }
  return levels;
}

// Blocks are aligned to Word, the widest type whose size divides theirs.
template <class Word>
struct Format {
  // Fields i to i + 7, a byte each.
  template <int kBits, int kRun>
  static DEVICE uint64 fields(const Byte* bytes, unsigned i) {
    bytes += i / (kRun * 8 / kBits) * kRun + i % kRun;
    uint64 all = 0;
#pragma unroll
    for (int at = 0; at < 8; at += sizeof(Word)) all |= uint64(aligned<Word>(bytes + at)) << 8 * at;
    return all >> (i / kRun * kBits % 8) & kEachByte * ((1 << kBits) - 1);
  }
};

// Q4_K and Q5_K begin with two units, and 6-bit multiples of each for 8 groups.
DEVICE Eight with_group_scales(const Byte* b, unsigned group, uint64 codes) {
  const auto multiple = [&](int which) {
    const int own = b[4 + 4 * which + group % 4];
    return group < 4 ? own & 63 : (b[8 + group] >> 4 * which & 15) | own >> 6 << 4;
  };
  return scaled(codes, 0, half_at(b) * multiple(0), -half_at(b + 2) * multiple(1));
}

struct q4_0 : Format<unsigned short> {
  static DEVICE Eight decode(const Byte* b, unsigned i) { return scaled(fields<4, 16>(b + 2, i), 8, half_at(b)); }
};

struct q4_1 : Format<unsigned> {
  static DEVICE Eight decode(const Byte* b, unsigned i) {
    return scaled(fields<4, 16>(b + 4, i), 0, half_at(b), half_at(b + 2));
  }
};

struct q5_0 : Format<unsigned short> {
  static DEVICE Eight decode(const Byte* b, unsigned i) {
    return scaled(fields<4, 16>(b + 6, i) | spread(b[2 + i / 8]) << 4, 16, half_at(b));
  }
};

struct q5_1 : Format<uint64> {
  static DEVICE Eight decode(const Byte* b, unsigned i) {
    return scaled(fields<4, 16>(b + 8, i) | spread(b[4 + i / 8]) << 4, 0, half_at(b), half_at(b + 2));
  }
};

struct q8_0 : Format<unsigned short> {
  static DEVICE Eight decode(const Byte* b, unsigned i) {
    return scaled(fields<8, 32>(b + 2, i) ^ 128 * kEachByte, 128, half_at(b));
  }
};

struct q2_k : Format<unsigned> {
  static DEVICE Eight decode(const Byte* b, unsigned i) {
    const int both = b[i / 16];
    return scaled(fields<2, 32>(b + 16, i), 0, half_at(b + 80) * (both & 15), -half_at(b + 82) * (both >> 4));
  }
};

struct q3_k : Format<unsigned short> {
  static DEVICE Eight decode(const Byte* b, unsigned i) {
    const int multiple = field<4, 8>(b + 96, i / 16) + 16 * field<2, 4>(b + 104, i / 16) - 32;
    return scaled(fields<2, 32>(b + 32, i) | fields<1, 32>(b, i) << 2, 4, half_at(b + 108) * multiple);
  }
};

struct q4_k : Format<uint64> {
  static DEVICE Eight decode(const Byte* b, unsigned i) {
    return with_group_scales(b, i / 32, fields<4, 32>(b + 16, i));
  }
};

struct q5_k : Format<uint64> {
  static DEVICE Eight decode(const Byte* b, unsigned i) {
    return with_group_scales(b, i / 32, fields<4, 32>(b + 48, i) | fields<1, 32>(b + 16, i) << 4);
  }
};

struct q6_k : Format<unsigned short> {
  static DEVICE Eight decode(const Byte* b, unsigned i) {
    const int multiple = static_cast<signed char>(b[192 + i / 16]);
    return scaled(fields<4, 64>(b, i) | fields<2, 32>(b + 128, i) << 4, 32, half_at(b + 208) * multiple);
  }
};

struct iq4_nl : Format<unsigned short> {
  static DEVICE Eight decode(const Byte* b, unsigned i) {
    return scaled(looked_up(fields<4, 16>(b + 2, i)), 128, half_at(b));
  }
};

struct iq4_xs : Format<uint64> {
  static DEVICE Eight decode(const Byte* b, unsigned i) {
    const int multiple = field<4, 1>(b + 4, i / 32) + 16 * field<2, 1>(b + 2, i / 32) - 32;
    return scaled(looked_up(fields<4, 16>(b + 8, i)), 128, half_at(b) * multiple);
  }
};

// From `column` on, in the job's (rows, columns) weight. Zeros outside it.
template <class J, class Index>
DEVICE Eight eight_at(const J& job, Index row, Index column) {
  if (row >= J::rows || column >= J::columns) return {};
  const Index block = row * (J::columns / J::block_length) + column / J::block_length;
  return J::Format::decode(job.blocks + block * J::block_bytes, column % J::block_length);
}

}  // namespace quantized

template <class J>
DEVICE void dequantize(const J& job, typename J::Index block) {
  const auto at = (block * kThreads + thread_id()) * 8;
  auto row = at;
  const auto column = peel<J::columns>(row);
  if (row < J::rows) store_pack(job.out + at, quantized::eight_at(job, row, column));
}

// x (tokens, columns) to (tokens, rows), for few tokens. A warp reads one row of the weight, once for all of them.
template <class J>
DEVICE void quantized_rows(const J& job, typename J::Index block) {
  using Index = typename J::Index;
  const Index row = block * (kThreads / kWarp) + thread_id() / kWarp;
  if (row >= J::rows) return;
  float totals[J::tokens] = {};
#pragma unroll 2
  for (Index column = thread_id() % kWarp * 8; column < J::columns; column += kWarp * 8) {
    const auto weights = quantized::eight_at(job, row, column);
#pragma unroll
    for (int token = 0; token < J::tokens; ++token) {
      const float* const source = job.x + token * J::columns + column;
      const auto x = J::x_is_aligned ? load_pack<8>(source) : load_strided<8>(source, 1);
#pragma unroll
      for (int j = 0; j < 8; ++j) totals[token] += x.at[j] * weights.at[j];
    }
  }
#pragma unroll
  for (int token = 0; token < J::tokens; ++token) {
    const float total = sum_threads<kWarp>(totals[token]);
    if (thread_id() % kWarp == 0) job.out[token * J::rows + row] = total;
  }
}

// The same for many tokens or, if transposed, x (tokens, rows) to (tokens, columns). In each round every thread
// expands 8 weights into shared memory.
template <class J>
DEVICE void quantized_tiles(const J& job, typename J::Index block) {
  using Index = typename J::Index;
  using squares::kPitch, squares::kSide;
  constexpr int kDepth = 8 * kThreads / kSide, kRuns = (J::transposed ? kSide : kDepth) / 8;
  constexpr Index kInner = J::transposed ? J::rows : J::columns, kOuter = J::transposed ? J::columns : J::rows;
  const Index first_token = peel<(J::tokens + kSide - 1) / kSide>(block) * kSide, first_outer = block * kSide;
  float *const x_tile = shared_memory<float>(), *const weight_tile = x_tile + kDepth * kPitch;
  const int row = thread_id() / kRuns, column = thread_id() % kRuns * 8;
  squares::Sums sums = {};
  for (Index first = 0; first < kInner; first += kDepth) {
    squares::stage<kDepth, true>(x_tile, [&](int line, int depth) {
      const Index token = first_token + line, inner = first + depth;
      return token < J::tokens && inner < kInner ? job.x[token * kInner + inner] : 0.f;
    });
    if constexpr (J::transposed)
      store_pack(weight_tile + row * kPitch + column, quantized::eight_at(job, first + row, first_outer + column));
    else
      store_strided(weight_tile + column * kPitch + row, quantized::eight_at(job, first_outer + row, first + column),
                    kPitch);
    squares::add_product<kDepth>(sums, x_tile, weight_tile);
  }
  squares::each([&](int i, int j) {
    const Index token = first_token + squares::row(i), outer = first_outer + squares::column(j);
    if (token < J::tokens && outer < kOuter) job.out[token * kOuter + outer] = sums.at[i][j];
  });
}

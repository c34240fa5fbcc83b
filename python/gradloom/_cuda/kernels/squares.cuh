// Products of square tiles in shared memory, for kernels that make their operands as they go. A tile lies depth by
// depth, and each thread holds 4 by 4 sums. The whole block calls these.

namespace squares {

constexpr int kSide = 64, kPitch = kSide + 4;

struct Sums {
  float at[4][4];
};

DEVICE int row(int i) { return thread_id() / 16 * 4 + i; }
DEVICE int column(int j) { return thread_id() % 16 * 4 + j; }

template <class Visit>
DEVICE void each(Visit visit) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
#pragma unroll
    for (int j = 0; j < 4; ++j) visit(i, j);
  }
}

// Fills a tile from load(line, depth). Neighbouring threads go along the depth, or else along the lines.
template <int kDepth, bool kAlongDepth, class Load>
DEVICE void stage(float* tile, Load load) {
  for (int at = thread_id(); at < kSide * kDepth; at += kThreads) {
    const int line = kAlongDepth ? at / kDepth : at % kSide, depth = kAlongDepth ? at % kDepth : at / kSide;
    tile[depth * kPitch + line] = load(line, depth);
  }
}

// Waits until both tiles are filled, and leaves them free to be filled again.
template <int kDepth>
DEVICE void add_product(Sums& sums, const float* rows, const float* columns) {
  __syncthreads();
#pragma unroll 8
  for (int depth = 0; depth < kDepth; ++depth) {
    const auto a = load_pack<4>(rows + depth * kPitch + row(0)), b = load_pack<4>(columns + depth * kPitch + column(0));
    each([&](int i, int j) { sums.at[i][j] += a.at[i] * b.at[j]; });
  }
  __syncthreads();
}

}  // namespace squares

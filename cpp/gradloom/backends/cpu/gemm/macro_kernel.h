// The loops over one block's panels and tiles, and the prefetching that goes on meanwhile.
#pragma once

#include <array>

#include "gradloom/backends/cpu/gemm/config.h"

namespace gradloom::cpu {

// Far memory that later work will read. It is fetched while the multipliers are busy and memory would be idle.
class Prefetcher {
 public:
  // Ignored beyond a few spans.
  void add(const std::byte* start, int64_t bytes);
  int64_t bytes() const;
  // Computes `tiles` tiles of `mr` rows, which fetch `step` bytes per KR steps.
  void run_tiles(MicroKernel kernel, GemmArgs args, int64_t mr, int64_t tiles, int64_t step);

 private:
  struct Span {
    const char* start;
    int64_t bytes;
  };
  std::array<Span, 6> spans_;
  size_t count_ = 0;
};

// The large operands of a product and of its epilogue whose rows go with the rows of the result.
class RowStreams {
 public:
  RowStreams(const KernelStep& product, const GemmProblem& problem);

  // The rows after a block's are probably its thread's next. This is the block's share of what they will read.
  Prefetcher past(const Frame& frame, Range m, Range n, Range k) const;

 private:
  struct Stream {
    int operand;
    int64_t row_bytes;
  };
  std::vector<Stream> streams_;
  int64_t m_, n_, k_;
};

// The same epilogue, for the columns from `columns` on.
inline Epilogue shifted(Epilogue epilogue, int64_t columns) {
  for (const float** pointer : {&epilogue.addend, &epilogue.bias, &epilogue.gate}) {
    if (*pointer) *pointer += columns;
  }
  return epilogue;
}

// Runs the micro-kernels over `n` columns of a block, whose panels of b lie `panel_stride` apart.
void macro_kernel(const Tile& tile, GemmArgs args, int64_t n, int64_t panel_stride, Prefetcher* prefetcher = nullptr);

}  // namespace gradloom::cpu

// Far memory that later work will read. It is fetched while the multipliers are busy and memory would be idle.
#pragma once

#include <array>

#include "gradloom/backends/cpu/gemm/product_form.h"

namespace gradloom::cpu {

class Lookahead {
 public:
  // Ignored beyond a few spans.
  void add(const std::byte* start, int64_t bytes);
  int64_t bytes() const;
  // Runs `tiles` tiles of `height` rows, which fetch `step` bytes per run of depth.
  void run_tiles(void (*tile)(const Block&), Block block, int64_t height, int64_t tiles, int64_t step);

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
  RowStreams(const KernelStep& product, const ProductForm& form, bool epilogue_is_map);

  // The rows after a block's are probably its thread's next. This is the block's share of what they will read.
  Lookahead past(const Frame& frame, Range m, Range n, Range k) const;

 private:
  struct Stream {
    int operand;
    int64_t row_bytes;
  };
  std::vector<Stream> streams_;
  int64_t rows_, columns_, depth_;
};

}  // namespace gradloom::cpu

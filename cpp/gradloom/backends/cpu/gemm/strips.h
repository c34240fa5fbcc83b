// A block of a product's a, packed into a thread's scratch memory in strips of one tile's rows.
#pragma once

#include "gradloom/backends/cpu/gemm/blocking.h"

namespace gradloom::cpu {

class Strips {
 public:
  // The start of the memory. It describes the rows that the rest holds.
  struct Contents {
    int64_t owner;  // Names the tasks that have these rows, or is -1.
    int64_t live_rows;
  };

  Strips(const Blocking& blocking, const Panels& panels);

  int64_t bytes() const { return floats_at_ + byte_size(DType::Float32, block_floats_ * blocks_); }
  static Contents& contents(std::byte* memory) { return *reinterpret_cast<Contents*>(memory); }

  // Orders the next rows to be packed so that those of nothing but zeros come last, after the live ones. A layer's
  // gradient has such rows for padding, and its transpose for units that no sample activates.
  void put_zero_rows_last(const float* a, const Offsets& rows, Range m, const Offsets& depth, std::byte* memory) const;
  void keep_order(int64_t rows, std::byte* memory) const { contents(memory).live_rows = rows; }

  // Points the block at the strips of the `index`-th block of depth, and its c_rows at their order. With `packs`, it
  // first copies them from the block's own a.
  void place(Block& block, int64_t index, bool packs, std::byte* memory) const;

 private:
  // The place of each row among the packed ones, and room for a reordered table of offsets.
  int64_t* places(std::byte* memory) const { return reinterpret_cast<int64_t*>(memory + sizeof(Contents)); }
  int64_t* spare_table(std::byte* memory) const { return places(memory) + rows_.count(); }

  const Kernels& kernels_;
  int64_t strip_rows_, block_floats_, blocks_, floats_at_;
  Offsets rows_, depth_;
};

}  // namespace gradloom::cpu

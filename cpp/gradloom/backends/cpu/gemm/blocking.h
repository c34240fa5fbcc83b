// How a product is cut up: among threads, for the caches, and into tiles of registers.
#pragma once

#include "gradloom/backends/cpu/gemm/lookahead.h"
#include "gradloom/backends/cpu/gemm/product_form.h"

namespace gradloom::cpu {

// One of `shares` even pieces of `total`, cut at multiples of `unit`. The larger come last, with the partial unit.
inline Range share_of(int64_t total, int64_t unit, int64_t shares, int64_t share) {
  const auto edge = [&](int64_t index) { return std::min(total, ceil_div(total, unit) * index / shares * unit); };
  return shares == 1 ? Range{0, total} : Range{edge(share), edge(share + 1)};
}

// An empty range still has one block, as a product with no depth must write its zeros.
template <class Body>
void for_each_block(Range range, int64_t size, const Body& body) {
  int64_t first = range.first;
  do body(Range{first, std::min(first + size, range.end)});
  while ((first += size) < range.end);
}

// Packed b is panels of [depth][width], one after another. It depends on the number of columns alone.
struct Panels {
  Panels(const ProductForm& form, const Kernels& preferred);

  // Runs the tile kernels over `columns` columns of a block, whose panels lie `panel_stride` apart.
  void multiply(Block block, int64_t columns, int64_t panel_stride, Lookahead* lookahead = nullptr) const;

  const Kernels& kernels;
  int64_t vectors, width, count;
  int64_t tile_rows;

 private:
  // Leaves the block at the panel after these.
  void multiply_alike(Block& block, int64_t panels, int64_t columns, int64_t panel_stride, Lookahead* lookahead,
                      int64_t bytes_per_panel) const;
};

// Where each part's panels start when all of b is packed, and last their end.
Ints packed_part_starts(const ProductForm& form, const Panels& panels);

// The same finish, for the columns from `columns` on.
Finish shifted(Finish finish, int64_t columns);

// b is packed by an earlier step, by all threads before they start on the product, or by each task for itself.
enum class Source { InPlace, PackedBefore, PackedTogether, PackedPerBlock };

struct Blocking {
  // With `buffers_sums`, the sums go to scratch memory, for an epilogue that is a map.
  Blocking(const ProductForm& form, const Panels& panels, const Setting& setting, bool b_is_packed, bool buffers_sums,
           bool may_split_depth);

  // Each matrix becomes this many tasks.
  int64_t row_shares = 1, column_shares = 1, depth_shares = 1;
  bool is_serial;
  // A task works through blocks of these sizes. `span_rows` are finished before the next ones are begun.
  int64_t task_depth, span_rows, block_rows, block_columns, block_depth;
  Source b_source;
  bool packs_a;
  bool keeps_a;  // A thread holds all of a task's packed a, which its next task may need too.

 private:
  void size_blocks(const ProductForm& form, const Panels& panels, bool is_long, bool buffers_sums);
};

}  // namespace gradloom::cpu

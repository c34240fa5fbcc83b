// How a product is cut up: among threads, for the caches, and into tiles of registers.
#pragma once

#include "gradloom/backends/cpu/product_form.h"

namespace gradloom::cpu {

// Packed b is panels of [depth][width], one after another. It depends on the number of columns alone.
struct Panels {
  Panels(const ProductForm& form, const Kernels& preferred);

  // Runs the tile kernels over `columns` columns of a block, whose panels lie `panel_stride` apart.
  void multiply(Block block, int64_t columns, int64_t panel_stride) const;

  const Kernels& kernels;
  int64_t vectors, width, count;
  int64_t tile_rows;

 private:
  // Leaves the block at the panel after these.
  void multiply_alike(Block& block, int64_t panels, int64_t columns, int64_t panel_stride) const;
};

// The same finish, for the columns from `columns` on.
Finish shifted(Finish finish, int64_t columns);

enum class Source { InPlace, PackedBefore, PackedPerBlock };

struct Blocking {
  // With `buffers_sums`, the sums go to scratch memory, for an epilogue that is a map.
  Blocking(const ProductForm& form, const Panels& panels, const Setting& setting, bool b_is_packed, bool buffers_sums,
           bool may_split_depth);

  // Each matrix becomes this many tasks.
  int64_t row_shares = 1, column_shares = 1, depth_shares = 1;
  bool is_serial;
  // A task works through blocks of these sizes. `span_rows` are finished before the next ones are begun.
  int64_t span_rows, block_rows, block_columns, block_depth;
  Source b_source;
  bool packs_a;
};

}  // namespace gradloom::cpu

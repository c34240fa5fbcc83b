#include "gradloom/backends/cpu/gemm/strips.h"

namespace gradloom::cpu {

Strips::Strips(const Blocking& blocking, const Panels& panels)
    : kernels_(panels.kernels),
      strip_rows_(panels.tile_rows),
      blocks_(blocking.keeps_a ? ceil_div(blocking.task_depth, blocking.block_depth) : 1),
      floats_at_(round_up(sizeof(Contents) + 2 * blocking.block_rows * sizeof(int64_t), 64)) {
  // The odd stride keeps the strips out of each other's cache sets.
  const int64_t strips = blocking.block_rows / strip_rows_,
                stride = (ceil_div(strip_rows_ * blocking.block_depth, 16) | 1) * 16;
  block_floats_ = strips * stride;
  (rows_ = Offsets({{strips, stride}, {strip_rows_, kRun}})).tabulate();
  (depth_ = Offsets({{blocking.block_depth / kRun, strip_rows_ * kRun}, {kRun, 1}})).tabulate();
}

void Strips::put_zero_rows_last(const float* a, const Offsets& rows, Range m, const Offsets& depth,
                                std::byte* memory) const {
  const int64_t* const starts = rows.range(m.first, m.size(), spare_table(memory));
  int64_t* const is_live = places(memory);
  kernels_.find_live_rows(a + depth.at(0), starts, m.size(), depth.inner_stride(), depth.count(), is_live);
  int64_t live = 0, zero = m.size();
  for (int64_t row = 0; row < m.size(); ++row) places(memory)[row] = is_live[row] ? live++ : --zero;
  contents(memory).live_rows = std::min(round_up(live, strip_rows_), m.size());
}

void Strips::place(Block& block, int64_t index, bool packs, std::byte* memory) const {
  float* const packed = reinterpret_cast<float*>(memory + floats_at_) + (blocks_ > 1 ? index * block_floats_ : 0);
  const int64_t* const rows = rows_.range(0, block.rows, nullptr);
  const bool is_reordered = contents(memory).live_rows < block.rows;
  const int64_t* const place_of = places(memory);
  int64_t* const table = spare_table(memory);
  if (packs) {
    for (int64_t row = 0; is_reordered && row < block.rows; ++row) table[row] = rows[place_of[row]];
    kernels_.pack_strips(block, packed, is_reordered ? table : rows, strip_rows_ * kRun);
  }
  if (is_reordered) {
    for (int64_t row = 0; row < block.rows; ++row) table[place_of[row]] = block.c_rows[row];
    block.c_rows = table;
  }
  block.a = packed;
  block.a_rows = rows;
  block.a_depth = depth_.range(0, block.depth, nullptr);
  block.reading = Reading::Strips;
}

}  // namespace gradloom::cpu

#include "gradloom/backends/cpu/blocking.h"

#include <array>
#include <cmath>

#include "gradloom/backends/cpu/machine.h"

namespace gradloom::cpu {
namespace {

// What a panel of b, or a block of sums, may take of level 2.
constexpr int64_t kPanelFloats = 24 << 10;

// The size of the blocks when `total` is cut evenly into multiples of `unit` of about `limit` at most.
int64_t even_block(int64_t total, int64_t limit, int64_t unit) {
  total = std::max<int64_t>(total, 1);
  return round_up(ceil_div(total, ceil_div(total, std::max(limit, unit))), unit);
}

// Picks the shares with which the last thread finishes first, by a rough model in cycles.
void share_out(Blocking& blocking, const ProductForm& form, const Panels& panels, const Setting& setting,
               bool may_split_depth) {
  const int64_t matrices = form.c_items.count() * std::ssize(form.parts),
                strips = ceil_div(form.rows(), panels.tile_rows);
  const double per_product = (form.is_channelwise ? 1.0 : 0.5) / panels.kernels.width;
  const double per_b = blocking.b_source == Source::PackedPerBlock ? (form.b_column_stride == 1 ? 0.5 : 0.8) : 0.15;
  const auto task_cycles = [&](int64_t row_shares, int64_t column_shares, int64_t depth_shares) {
    const auto rows = static_cast<double>(ceil_div(form.rows(), row_shares)),
               depth = static_cast<double>(ceil_div(form.depth(), depth_shares));
    const auto columns = static_cast<double>(ceil_div(panels.count, column_shares) * panels.width);
    return rows * columns * (depth + 8) * per_product + depth * (columns * per_b + rows * 0.3) + 500;
  };
  const double all_cycles = task_cycles(1, 1, 1) * static_cast<double>(matrices);
  // Over a long product, cores that share their hardware with other work drift far apart.
  const bool is_long = setting.threads > 1 && all_cycles > 4e6 * static_cast<double>(setting.threads);
  const int64_t wanted = task_count(setting, all_cycles) * (is_long ? 2 : 1);
  blocking.is_serial = wanted == 1;
  const int64_t threads = std::min(wanted, setting.threads),
                most = ceil_div(wanted, matrices) * (matrices % threads ? 2 : 1);
  // Sharing the depth costs a pass over the result and any epilogue, so it is for results too small to share.
  may_split_depth = may_split_depth && form.rows() * form.columns <= 4096 * threads;
  double best = INFINITY;
  for (int64_t depth_shares = 1;
       depth_shares <= (may_split_depth ? std::clamp<int64_t>(form.depth() / 128, 1, threads) : 1); ++depth_shares) {
    for (int64_t row_shares = 1; row_shares <= std::min(strips, most / depth_shares); ++row_shares) {
      for (int64_t column_shares = 1; column_shares <= std::min(panels.count, most / depth_shares / row_shares);
           ++column_shares) {
        const int64_t rounds = ceil_div(matrices * row_shares * column_shares * depth_shares, threads);
        double cycles = static_cast<double>(rounds) * task_cycles(row_shares, column_shares, depth_shares);
        // Threads never run equally fast, and with smaller tasks less is left waiting for the slowest.
        if (threads > 1) cycles *= 1 + (is_long ? 0.5 : 0.06) / static_cast<double>(rounds);
        if (depth_shares > 1)
          cycles += 3000 + static_cast<double>(form.rows() * form.columns * (depth_shares + 1) / threads);
        if (cycles >= best) continue;
        best = cycles;
        blocking.row_shares = row_shares;
        blocking.column_shares = column_shares;
        blocking.depth_shares = depth_shares;
      }
    }
  }
}

Source source_of_b(const ProductForm& form, const Panels& panels, bool is_packed) {
  if (is_packed) return Source::PackedBefore;
  const bool is_a_panel = form.parts.size() == 1 && form.b_column_stride == 1 && form.columns == panels.width &&
                          form.parts[0].b_depth.stride() == panels.width;
  return is_a_panel || form.is_channelwise ? Source::InPlace : Source::PackedPerBlock;
}

// Copying a pays only where it would be read across its cache lines, and several panels reuse the copy.
bool is_worth_packing_a(const ProductForm& form, int64_t panels) {
  const ProductForm::Part& part = form.parts[0];
  return !form.is_channelwise && part.a_rows.inner_stride() == 1 && std::abs(part.a_depth.inner_stride()) >= 16 &&
         panels >= 4;
}

}  // namespace

Panels::Panels(const ProductForm& form, const Kernels& preferred)
    : kernels(form.columns <= preferred.width / 2 ? narrower(preferred) : preferred) {
  const int64_t needed = ceil_div(form.columns, kernels.width);
  vectors = ceil_div(needed, ceil_div(needed, kernels.tile_vectors));
  width = vectors * kernels.width;
  count = ceil_div(form.columns, width);
  tile_rows = form.is_channelwise ? 7 : kernels.tile_rows[vectors - 1];
}

Finish shifted(Finish finish, int64_t columns) {
  for (const float** pointer : {&finish.addend, &finish.bias, &finish.gate}) {
    if (*pointer) *pointer += columns;
  }
  return finish;
}

void Panels::multiply(Block block, int64_t columns, int64_t panel_stride) const {
  const int64_t whole = columns / width;
  if (whole > 0) multiply_alike(block, whole, width, panel_stride);
  if (whole * width < columns) multiply_alike(block, 1, columns - whole * width, panel_stride);
}

void Panels::multiply_alike(Block& block, int64_t panels, int64_t columns, int64_t panel_stride) const {
  const int64_t kind = (columns - 1) / kernels.width, rows = block.rows;
  const int64_t tile = kernels.tile_rows[kind], tiles = ceil_div(rows, tile);
  // A last tile of very few rows would leave the multipliers idle, so the last two share their rows evenly.
  const int64_t tail = rows == tiles * tile ? 0 : rows - std::max<int64_t>(tiles - 2, 0) * tile,
                lower = tail > tile ? tail / 2 : tail, upper = tail - lower;
  struct Group {
    int64_t rows, height, tiles;
  };
  const Group groups[] = {{rows - tail, tile, tiles - (lower > 0) - (upper > 0)}, {upper, upper, 1}, {lower, lower, 1}};
  block.columns = columns;
  // The next panel is fetched evenly over this one's tiles.
  block.prefetch_step = std::min<int64_t>(ceil_div(16 * width, tiles), 128);
  for (int64_t panel = 0; panel < panels; ++panel) {
    block.prefetch = reinterpret_cast<const char*>(block.b + panel_stride);
    for (const Group& group : groups) {
      if (group.rows == 0) continue;
      block.rows = group.rows;
      kernels.tile[kind][group.height - 1](block);
      block.a_rows += group.rows;
      block.c_rows += group.rows;
      block.prefetch += group.tiles * (block.depth / 4) * block.prefetch_step;
    }
    block.a_rows -= rows;
    block.c_rows -= rows;
    block.b += panel_stride;
    block.c += width;
    block.finish = shifted(block.finish, width);
  }
  block.rows = rows;
}

Blocking::Blocking(const ProductForm& form, const Panels& panels, const Setting& setting, bool b_is_packed,
                   bool buffers_sums, bool may_split_depth)
    : b_source(source_of_b(form, panels, b_is_packed)) {
  share_out(*this, form, panels, setting, may_split_depth && form.parts.size() == 1 && form.c_items.count() == 1);
  // What one task covers.
  const int64_t rows = ceil_div(ceil_div(form.rows(), panels.tile_rows), row_shares) * panels.tile_rows;
  const int64_t columns = ceil_div(panels.count, column_shares) * panels.width;
  int64_t depth = 0;
  for (const ProductForm::Part& part : form.parts)
    depth = std::max(depth, ceil_div(part.a_depth.count(), depth_shares));
  packs_a = is_worth_packing_a(form, columns / panels.width);
  const bool packs_b = b_source == Source::PackedPerBlock;
  const int64_t cache_floats = core_cache_bytes() / 4;

  // A block of a and a panel of b share level 2. Deep blocks revisit c least; but shallow ones are better for an a that
  // lies across its cache lines, and for a b that is packed only to be used on a few rows.
  const bool goes_deep = std::abs(form.parts[0].a_depth.inner_stride()) < 16 && !(packs_b && rows <= 64);
  const int64_t depth_limit = goes_deep ? std::clamp<int64_t>(kPanelFloats / panels.width, 384, 1024) : 256;
  block_depth = even_block(depth, form.is_channelwise ? 64 : depth_limit, 8);

  int64_t row_limit = 960;
  if (panels.count > 1 && !form.is_channelwise) {
    // Where all of b is near, short blocks write c in long runs.
    const bool b_is_near = depth <= block_depth && depth * columns <= cache_floats / 4;
    row_limit = b_is_near ? 96 : std::min<int64_t>(cache_floats * 3 / 8 / block_depth, 240);
  }

  int64_t column_limit = packs_b ? std::max<int64_t>(cache_floats / block_depth, 512) : columns;
  // With a single block of rows, b is packed in small pieces, which are used while they are in cache.
  if (packs_b && rows <= row_limit && depth > 64) column_limit = form.b_column_stride == 1 ? 256 : 96;
  if (buffers_sums) {
    // The epilogue streams its operands from far memory, which is fastest in whole rows.
    column_limit = std::clamp<int64_t>(cache_floats / 2 / block_depth, 1024, 8192);
    if (depth <= 64) row_limit = std::min(row_limit, kPanelFloats / std::min(column_limit, columns));
  }
  block_columns = even_block(columns, column_limit, panels.width);
  block_rows = even_block(rows, row_limit, panels.tile_rows);
  // Rows share a packed block of b, unless their unfinished sums would outgrow the scratch memory.
  span_rows = !packs_b ? block_rows : buffers_sums && depth > block_depth ? even_block(rows, 600, block_rows) : rows;
}

}  // namespace gradloom::cpu

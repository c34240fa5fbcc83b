#include "gradloom/backends/cpu/gemm/blocking.h"

#include <array>
#include <cmath>

#include "gradloom/backends/cpu/runtime/machine.h"

namespace gradloom::cpu {
namespace {

// What a panel of b, or a block of sums, may take of level 2.
constexpr int64_t kPanelFloats = 24 << 10;

// The most of b that all threads pack together. A larger one outgrows level 3, and tasks pack their own blocks.
constexpr int64_t kMostSharedFloats = 1200 << 10;

int64_t deepest_block(const Panels& panels) { return std::clamp<int64_t>(kPanelFloats / panels.width, 384, 1024); }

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

// Whether each thread has most of a millisecond's work, on enough rows to cut it that way.
bool is_long_product(const ProductForm& form, const Panels& panels, const Setting& setting) {
  const double vector_products =
      static_cast<double>(form.rows()) * static_cast<double>(form.columns * form.depth()) / panels.kernels.width;
  return !form.is_channelwise && form.rows() >= 160 && form.depth() > 64 && panels.count >= 2 &&
         vector_products >= 2e6 * static_cast<double>(setting.threads);
}

// Cores that share their hardware with other work drift far apart, and small tasks let the faster ones make up for it.
// They cost next to nothing: b is packed once for all, and a thread keeps its packed rows of a from task to task.
void share_out_finely(Blocking& blocking, const ProductForm& form, const Panels& panels, const Setting& setting) {
  constexpr int64_t kTasksPerThread = 12, kMostRows = 96;
  const int64_t block_bytes = core_cache_bytes() * 3 / 10,
                row_bytes = 4 * even_block(form.depth(), deepest_block(panels), 8);
  blocking.is_serial = setting.threads == 1;
  blocking.row_shares = ceil_div(form.rows(), std::min(block_bytes / row_bytes, kMostRows));
  if (blocking.is_serial) return;
  const int64_t wanted = ceil_div(setting.threads * kTasksPerThread, blocking.row_shares);
  blocking.column_shares = std::min(wanted + (wanted * blocking.row_shares) % 2, panels.count / 2);
}

Source source_of_b(const ProductForm& form, const Panels& panels, bool is_packed) {
  if (is_packed) return Source::PackedBefore;
  const bool is_a_panel = form.parts.size() == 1 && form.b_column_stride == 1 && form.columns == panels.width &&
                          form.parts[0].b_depth.stride() == panels.width;
  return is_a_panel || form.is_channelwise ? Source::InPlace : Source::PackedPerBlock;
}

// Copying a pays where many panels reuse the copy, and sooner if it would be read across its cache lines.
bool is_worth_packing_a(const ProductForm& form, int64_t panels) {
  const ProductForm::Part& part = form.parts[0];
  if (form.is_channelwise) return false;
  if (part.a_depth.has_runs()) return panels >= 12 && form.depth() >= 128;
  return part.a_rows.inner_stride() == 1 && std::abs(part.a_depth.inner_stride()) >= 16 && panels >= 4;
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

Ints packed_part_starts(const ProductForm& form, const Panels& panels) {
  Ints starts{0};
  for (const ProductForm::Part& part : form.parts)
    starts.push_back(starts.back() + form.b_items.count() * panels.count * panels.width * part.b_depth.count());
  return starts;
}

Finish shifted(Finish finish, int64_t columns) {
  for (const float** pointer : {&finish.addend, &finish.bias, &finish.gate}) {
    if (*pointer) *pointer += columns;
  }
  return finish;
}

void Panels::multiply(Block block, int64_t columns, int64_t panel_stride, Lookahead* lookahead) const {
  const int64_t whole = columns / width, share = lookahead ? ceil_div(lookahead->bytes(), ceil_div(columns, width)) : 0;
  if (whole > 0) multiply_alike(block, whole, width, panel_stride, lookahead, share);
  if (whole * width < columns) multiply_alike(block, 1, columns - whole * width, panel_stride, lookahead, share);
}

void Panels::multiply_alike(Block& block, int64_t panels, int64_t columns, int64_t panel_stride, Lookahead* lookahead,
                            int64_t bytes_per_panel) const {
  const int64_t kind = (columns - 1) / kernels.width, rows = block.rows;
  const int64_t tile = kernels.tile_rows[kind], tiles = ceil_div(rows, tile);
  // A last tile of very few rows would leave the multipliers idle, so the last two share their rows evenly.
  const int64_t tail = rows == tiles * tile ? 0 : rows - std::max<int64_t>(tiles - 2, 0) * tile,
                lower = tail > tile ? tail / 2 : tail, upper = tail - lower;
  const int64_t full_tiles = tiles - (lower > 0) - (upper > 0);
  const Reading reading = block.depth == 0 || block.depth % kRun != 0 ? Reading::Elements : block.reading;
  const bool reads_strips = reading == Reading::Strips && kind + 1 == vectors;
  const auto full_tile = reads_strips                   ? kernels.tile_of_strips[kind]
                         : reading == Reading::Elements ? kernels.tile[kind][tile - 1]
                                                        : kernels.tile_of_runs[kind];

  // The next panel is fetched evenly over this one's tiles, or over as few as can do it if others are to look ahead.
  const int64_t run_bytes = kRun * width * sizeof(float), most_step = reads_strips && width <= 32 ? 64 : 128;
  const int64_t looking = bytes_per_panel > 0 && block.depth >= 4 * kRun
                              ? std::max<int64_t>(full_tiles - ceil_div(run_bytes, most_step), 0)
                              : 0;
  const int64_t looking_step =
      looking > 0 ? std::min(ceil_div(bytes_per_panel, looking * (block.depth / kRun)), most_step) : 0;
  block.prefetch_step = std::min(ceil_div(run_bytes, tiles - looking), most_step);
  block.columns = columns;
  const auto pass = [&](int64_t count) {
    block.a_rows += count;
    block.c_rows += count;
  };
  const auto run = [&](int64_t height, int64_t count) {
    if ((block.rows = height * count) == 0) return;
    (height == tile ? full_tile : kernels.tile[kind][height - 1])(block);
    pass(block.rows);
    block.prefetch += count * (block.depth / kRun) * block.prefetch_step;
  };
  for (int64_t panel = 0; panel < panels; ++panel) {
    block.prefetch = reinterpret_cast<const char*>(block.b + panel_stride);
    if (looking > 0) lookahead->run_tiles(full_tile, block, tile, looking, looking_step);
    pass(looking * tile);
    run(tile, full_tiles - looking);
    run(upper, 1);
    run(lower, 1);
    pass(-rows);
    block.b += panel_stride;
    block.c += width;
    block.finish = shifted(block.finish, width);
  }
  block.rows = rows;
}

Blocking::Blocking(const ProductForm& form, const Panels& panels, const Setting& setting, bool b_is_packed,
                   bool buffers_sums, bool may_split_depth)
    : b_source(source_of_b(form, panels, b_is_packed)) {
  const bool is_one_matrix = form.parts.size() == 1 && form.c_items.count() == 1;
  bool is_long = is_one_matrix && is_long_product(form, panels, setting);
  if (is_long && b_source == Source::PackedPerBlock) {
    is_long = packed_part_starts(form, panels).back() <= kMostSharedFloats;
    if (is_long) b_source = Source::PackedTogether;
  }
  if (is_long) share_out_finely(*this, form, panels, setting);
  is_long = is_long && row_shares * column_shares >= 2 * setting.threads;
  if (!is_long) share_out(*this, form, panels, setting, may_split_depth && is_one_matrix);
  size_blocks(form, panels, is_long, buffers_sums);
}

void Blocking::size_blocks(const ProductForm& form, const Panels& panels, bool is_long, bool buffers_sums) {
  // What one task covers.
  const int64_t rows = ceil_div(ceil_div(form.rows(), panels.tile_rows), row_shares) * panels.tile_rows;
  const int64_t columns = ceil_div(panels.count, column_shares) * panels.width;
  int64_t depth = 0;
  for (const ProductForm::Part& part : form.parts)
    depth = std::max(depth, ceil_div(ceil_div(part.a_depth.count(), kRun), depth_shares) * kRun);
  task_depth = depth;
  packs_a = is_worth_packing_a(form, is_long ? panels.count : columns / panels.width);
  const bool packs_b = b_source == Source::PackedPerBlock;
  const int64_t cache_floats = core_cache_bytes() / 4;

  // A block of a and a panel of b share level 2. Deep blocks revisit c least; but shallow ones are better for an a that
  // lies across its cache lines, and for a b that is packed only to be used on a few rows.
  const bool goes_deep = is_long || (std::abs(form.parts[0].a_depth.inner_stride()) < 16 && !(packs_b && rows <= 64));
  block_depth = even_block(depth, form.is_channelwise ? 64 : goes_deep ? deepest_block(panels) : 256, 8);

  int64_t row_limit = is_long ? rows : 960;
  if (panels.count > 1 && !form.is_channelwise && !is_long) {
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
  keeps_a = packs_a && rows <= block_rows && rows * depth <= 4 * cache_floats;
}

}  // namespace gradloom::cpu

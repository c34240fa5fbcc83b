// The gradient of 3x3 filters by Winograd's method. There is one GEMM per point: the input channels are its rows, the
// output channels its columns, and it sums over the tiles.
#include "gradloom/backends/cpu/gemm/jobs.h"
#include "gradloom/backends/cpu/gemm/macro_kernel.h"
#include "gradloom/backends/cpu/gemm/partial_sums.h"
#include "gradloom/backends/cpu/gemm/winograd_tiles.h"

namespace gradloom::cpu {
namespace {

// A task has a block of the channels and a shard of the tiles. It transforms a few tiles at a time, so that all points
// of both operands stay in its cache, and adds what they give to the filters.
class WinogradGradientJob final : public Job {
 public:
  WinogradGradientJob(const GemmProblem& problem, const Tile& tile, const WinogradConfig& config,
                      const Setting& setting)
      : tile_(tile),
        config_(config),
        tiles_(problem, config.side),
        m_(problem.plain->images.channels),
        n_(problem.n),
        sums_over_batch_(problem.sums_over_batch),
        partial_sums_(9 * m_ * n_, config.k_shards, setting) {
    const int64_t row_stride = staggered(ceil_div(ceil_div(m_, kMaxWidth), config.m_shards) * kMaxWidth),
                  panels = ceil_div(tile.panels(n_), config.n_shards);
    input_stride_ = config.kc * row_stride | kMaxWidth;
    result_stride_ = config.kc * tile.nr | kMaxWidth;
    sums_stride_ = mc() * tile.nr | kMaxWidth;
    scratch_bytes =
        byte_size(DType::Float32, config.points() * (input_stride_ + sums_stride_ + panels * result_stride_));
    workspace_bytes = partial_sums_.bytes();
    channels_ = setting.tables->table_of({{{mc(), 1}}});
    input_tiles_ = setting.tables->table_of({{{config.kc, row_stride}}});
    sums_rows_ = setting.tables->table_of({{{mc(), tile.nr}}});
  }

  void run(const Frame& frame) const override {
    const int64_t m_shards = config_.m_shards, n_shards = config_.n_shards;
    frame.for_each_task(m_shards * n_shards * config_.k_shards, [&](int64_t task, std::byte* scratch) {
      const int64_t k_shard = task / (m_shards * n_shards);
      const Range rows = shard_of(m_, kMaxWidth, m_shards, task / n_shards % m_shards),
                  columns = shard_of(n_, tile_.nr, n_shards, task % n_shards);
      float* const out = partial_sums_.of_shard(frame, frame.workspace, k_shard);
      bool adds = sums_over_batch_ && frame.accumulates;
      for_each_block(shard_of(tiles_.count(), 1, config_.k_shards, k_shard), config_.kc, [&](Range tiles) {
        add_tiles(frame, tiles, rows, columns, reinterpret_cast<float*>(scratch), out, std::exchange(adds, true));
      });
    });
    partial_sums_.add_up(frame, frame.workspace);
  }

 private:
  int64_t mc() const { return 2 * tile_.mr; }

  void add_tiles(const Frame& frame, Range tiles, Range rows, Range columns, float* inputs, float* out,
                 bool adds) const {
    const Winograd& transforms = config_.transforms(tile_);
    const int64_t points = config_.points(), nr = tile_.nr;
    float *const sums = inputs + points * input_stride_, *const results = sums + points * sums_stride_;
    const auto panel_of = [&](Range n) { return results + (n.first - columns.first) / nr * points * result_stride_; };
    for (int64_t i = 0; i < tiles.size(); ++i) {
      transforms.input(frame.operand(0) + rows.first, tiles_.inputs(tiles.first + i).offsets, rows.size(),
                       inputs + input_tiles_[i], input_stride_);
      const WinogradTiles::Pixels pixels = tiles_.results(tiles.first + i);
      for_each_block(columns, nr, [&](Range n) {
        transforms.result_gradient(frame.operand(1) + n.first, pixels.offsets, n.size(), panel_of(n) + i * nr,
                                   result_stride_);
      });
    }
    int64_t taps[9];
    for (int64_t tap = 0; tap < 9; ++tap) taps[tap] = tap * m_ * n_;
    GemmArgs args{.a_rows = channels_.get(),
                  .a_columns = input_tiles_.get(),
                  .a_access = AAccess::Indexed,
                  .b_stride = nr,
                  .c_rows = sums_rows_.get(),
                  .k = tiles.size()};
    for_each_block(columns, nr, [&](Range n) {
      for_each_block(rows, mc(), [&](Range m) {
        args.m = m.size();
        for (int64_t point = 0; point < points; ++point) {
          args.a = inputs + point * input_stride_ + m.first - rows.first;
          args.b = panel_of(n) + point * result_stride_;
          args.c = sums + point * sums_stride_;
          macro_kernel(tile_, args, round_up(n.size(), tile_.kernels->width), result_stride_);
        }
        for (int64_t row = m.first; row < m.end; ++row) {
          float* const c = out + row * n_ + n.first;
          transforms.filter_gradient(sums + sums_rows_[row - m.first], sums_stride_,
                                     {.c = c, .c_rows = taps, .n = n.size(), .epilogue = {adds ? c : nullptr}});
        }
      });
    });
  }

  Tile tile_;
  WinogradConfig config_;
  WinogradTiles tiles_;
  int64_t m_, n_;
  bool sums_over_batch_;
  PartialSums partial_sums_;
  int64_t input_stride_, result_stride_, sums_stride_;
  OffsetTables::Table channels_, input_tiles_, sums_rows_;
};

}  // namespace

JobPtr winograd_gradient_job(const GemmProblem& problem, const Tile& tile, const WinogradConfig& config,
                             const Setting& setting) {
  return std::make_unique<WinogradGradientJob>(problem, tile, config, setting);
}

}  // namespace gradloom::cpu

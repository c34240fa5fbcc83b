// 3x3 convolution, and its input's gradient, by Winograd's method: up to four times fewer products, for a few bits of
// precision. A tile here is a square of output pixels, and a row of the GEMMs, of which there is one per point.
#include "gradloom/backends/cpu/gemm/jobs.h"
#include "gradloom/backends/cpu/gemm/macro_kernel.h"
#include "gradloom/backends/cpu/gemm/winograd_tiles.h"

namespace gradloom::cpu {
namespace {

// Transformed weights are [panel][point][input channel][NR], in the order in which a task reads them.
class FilterTransform {
 public:
  FilterTransform(const GemmProblem& problem, const Tile& tile, const WinogradConfig& config, const Setting& setting)
      : transform_(config.transforms(tile).filter),
        pack_(problem.b_type.kernels_in(*tile.kernels).pack_b),
        type_(problem.b_type),
        rows_(problem.parts[0].b_rows),
        is_turned_(problem.plain->is_turned),
        column_stride_(problem.b_column_stride),
        n_(problem.n),
        k_(problem.plain->images.channels),
        nr_(tile.nr),
        points_(config.points()),
        tasks_(task_count(setting, static_cast<double>(points_ * k_ * n_) / 4)) {}

  int64_t point_stride() const { return k_ * nr_ | kMaxWidth; }
  int64_t panel_floats() const { return points_ * point_stride(); }
  int64_t floats() const { return ceil_div(n_, nr_) * panel_floats(); }

  void one_panel(const Frame& frame, int64_t column, Range inputs, float* panel) const {
    constexpr int64_t kTaps = 9;
    const int64_t tap_stride = kInputs * nr_ + kMaxWidth;
    alignas(64) float taps[kTaps * (kInputs * kMaxTileVectors + 1) * kMaxWidth];
    int64_t room[kInputs];
    for_each_block(inputs, kInputs, [&](Range block) {
      for (int64_t tap = 0; tap < kTaps; ++tap) {
        pack_(taps + (is_turned_ ? kTaps - 1 - tap : tap) * tap_stride, 0, nr_,
              type_.at(frame.operands[1], column * column_stride_),
              rows_.range(tap * k_ + block.first, block.size(), room), column_stride_, block.size(),
              std::min(nr_, n_ - column));
      }
      transform_(taps, tap_stride, block.size() * nr_, panel + block.first * nr_, point_stride());
    });
  }

  void all_panels(const Frame& frame, float* out) const {
    const int64_t blocks = ceil_div(k_, kInputs);
    frame.for_each_range(ceil_div(n_, nr_) * blocks, tasks_, [&](int64_t first, int64_t end, std::byte*) {
      for (int64_t item = first; item < end; ++item) {
        const int64_t panel = item / blocks, input = item % blocks * kInputs;
        one_panel(frame, panel * nr_, {input, std::min(input + kInputs, k_)}, out + panel * panel_floats());
      }
    });
  }

 private:
  static constexpr int64_t kInputs = kMaxWidth;  // Taken at once, so that turned filters are transposed in squares.

  decltype(Winograd::filter) transform_;
  decltype(OperandKernels::pack_b) pack_;
  ElementType type_;
  Offsets rows_;
  bool is_turned_;
  int64_t column_stride_, n_, k_, nr_, points_, tasks_;
};

// A task transforms a shard of the tiles, and then takes them through its panels one by one, to the finished output.
class WinogradJob final : public Job {
 public:
  WinogradJob(const GemmProblem& problem, const Tile& tile, const WinogradConfig& config, const Setting& setting)
      : tile_(tile),
        config_(config),
        epilogue_(*problem.register_epilogue),
        tiles_(problem, config.side),
        filters_(problem, tile, config, setting),
        n_(problem.n),
        k_(problem.plain->images.channels) {
    const int64_t m = ceil_div(tiles_.count(), config.m_shards), row_stride = staggered(k_);
    input_stride_ = m * row_stride | kMaxWidth;
    sums_stride_ = m * tile.nr | kMaxWidth;
    const int64_t own_panel = config.b_source == BSource::PackedPerBlock ? filters_.panel_floats() : 0;
    scratch_bytes = byte_size(DType::Float32, config.points() * (input_stride_ + sums_stride_) + own_panel);
    if (config.b_source == BSource::PackedTogether) workspace_bytes = byte_size(DType::Float32, filters_.floats());
    input_rows_ = setting.tables->table_of({{{m, row_stride}}});
    sums_rows_ = setting.tables->table_of({{{m, tile.nr}}});
    channels_ = setting.tables->table_of({{{k_, 1}}});
  }

  void run(const Frame& frame) const override {
    float* weights = frame.operand(1);
    if (config_.b_source == BSource::PackedTogether)
      filters_.all_panels(frame, weights = reinterpret_cast<float*>(frame.workspace));
    frame.for_each_task(config_.m_shards * config_.n_shards, [&](int64_t task, std::byte* scratch) {
      run_task(frame, weights, shard_of(tiles_.count(), 1, config_.m_shards, task / config_.n_shards),
               shard_of(n_, tile_.nr, config_.n_shards, task % config_.n_shards), reinterpret_cast<float*>(scratch));
    });
  }

 private:
  void run_task(const Frame& frame, const float* weights, Range tiles, Range columns, float* inputs) const {
    const Winograd& transforms = config_.transforms(tile_);
    const int64_t m = tiles.size(), nr = tile_.nr, points = config_.points();
    for (int64_t i = 0; i < m; ++i)
      transforms.input(frame.operand(0), tiles_.inputs(tiles.first + i).offsets, k_, inputs + input_rows_[i],
                       input_stride_);
    float *const sums = inputs + points * input_stride_, *const own_panel = sums + points * sums_stride_;
    GemmArgs args{.a_rows = input_rows_.get(),
                  .a_columns = channels_.get(),
                  .a_access = AAccess::Grouped,
                  .b_stride = nr,
                  .c_rows = sums_rows_.get(),
                  .m = m,
                  .k = k_};
    for (int64_t column = columns.first; column < columns.end; column += nr) {
      const bool is_own = config_.b_source == BSource::PackedPerBlock;
      if (is_own) filters_.one_panel(frame, column, {0, k_}, own_panel);
      const float* const panel = is_own ? own_panel : weights + column / nr * filters_.panel_floats();
      for (int64_t point = 0; point < points; ++point) {
        args.a = inputs + point * input_stride_;
        args.b = panel + point * filters_.point_stride();
        args.c = sums + point * sums_stride_;
        macro_kernel(tile_, args, std::min(nr, round_up(n_ - column, tile_.kernels->width)), filters_.point_stride());
      }
      const auto operand = [&](int index) { return index < 0 ? nullptr : frame.operand(index) + column; };
      for (int64_t i = 0; i < m; ++i) {
        transforms.output(sums + sums_rows_[i], sums_stride_,
                          {.c = operand(epilogue_.output),
                           .c_rows = tiles_.results(tiles.first + i).offsets,
                           .n = std::min(nr, n_ - column),
                           .epilogue = {operand(epilogue_.addend), operand(epilogue_.bias), epilogue_.relu,
                                        operand(epilogue_.gate)}});
      }
    }
  }

  Tile tile_;
  WinogradConfig config_;
  EpilogueOperands epilogue_;
  WinogradTiles tiles_;
  FilterTransform filters_;
  int64_t n_, k_, input_stride_, sums_stride_;
  OffsetTables::Table input_rows_, sums_rows_, channels_;
};

}  // namespace

JobPtr winograd_job(const GemmProblem& problem, const Tile& tile, const WinogradConfig& config,
                    const Setting& setting) {
  return std::make_unique<WinogradJob>(problem, tile, config, setting);
}

int64_t winograd_packed_floats(const GemmProblem& problem, const Tile& tile, const WinogradConfig& config,
                               const Setting& setting) {
  return FilterTransform(problem, tile, config, setting).floats();
}

JobPtr winograd_pack_job(const GemmProblem& problem, const Tile& tile, const WinogradConfig& config,
                         const Setting& setting) {
  return make_job([filters = FilterTransform(problem, tile, config, setting)](const Frame& frame) {
    filters.all_panels(frame, frame.operand(2));
  });
}

}  // namespace gradloom::cpu

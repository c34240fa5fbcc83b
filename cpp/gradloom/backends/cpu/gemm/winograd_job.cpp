// 3x3 convolution by Winograd's method: up to four times fewer products, for a few bits of precision. Only with
// fast_math. A tile here is a square of output pixels, and a row of the GEMMs, of which there is one per point.
#include "gradloom/backends/cpu/gemm/jobs.h"
#include "gradloom/backends/cpu/gemm/macro_kernel.h"

namespace gradloom::cpu {
namespace {

const Winograd& transforms_of(const Tile& tile, const WinogradConfig& config) {
  return tile.kernels->winograd[config.side / 4];
}

// A task transforms a shard of the tiles, and then takes them through its panels one by one, to the finished output.
class WinogradJob final : public Job {
 public:
  WinogradJob(const GemmProblem& problem, const Tile& tile, const WinogradConfig& config, const Setting& setting)
      : tile_(tile),
        config_(config),
        transforms_(transforms_of(tile, config)),
        epilogue_(*problem.register_epilogue),
        images_(problem.plain_3x3->images),
        n_(problem.n),
        height_(problem.plain_3x3->height),
        width_(problem.plain_3x3->width),
        tiles_down_(ceil_div(height_, config.side)),
        tiles_across_(ceil_div(width_, config.side)),
        tiles_(images_.batch * tiles_down_ * tiles_across_) {
    images_.padded_height = tiles_down_ * config.side + 2;
    images_.padded_width = tiles_across_ * config.side + 2;
    workspace_bytes = images_.bytes();
    padding_tasks_ = images_.tasks(setting);

    const int64_t m = ceil_div(tiles_, config.m_shards), row_stride = staggered(images_.channels);
    input_stride_ = m * row_stride | kMaxWidth;
    sums_stride_ = m * tile.nr | kMaxWidth;
    scratch_bytes = byte_size(DType::Float32, config.points() * (input_stride_ + sums_stride_));
    input_rows_ = setting.tables->table_of({{{m, row_stride}}});
    sums_rows_ = setting.tables->table_of({{{m, tile.nr}}});
    channels_ = setting.tables->table_of({{{images_.channels, 1}}});
  }

  void run(const Frame& frame) const override {
    images_.fill(frame, *tile_.kernels, padding_tasks_);
    frame.for_each_task(config_.m_shards * config_.n_shards, [&](int64_t task, std::byte* scratch) {
      run_task(frame, task / config_.n_shards, task % config_.n_shards, reinterpret_cast<float*>(scratch));
    });
  }

 private:
  struct Corner {
    int64_t image, row, column;
  };

  Corner corner_of(int64_t tile) const {
    return {tile / tiles_across_ / tiles_down_, tile / tiles_across_ % tiles_down_ * config_.side,
            tile % tiles_across_ * config_.side};
  }

  void run_task(const Frame& frame, int64_t m_shard, int64_t n_shard, float* inputs) const {
    const int64_t first = Frame::shard_start(tiles_, config_.m_shards, m_shard),
                  m = Frame::shard_start(tiles_, config_.m_shards, m_shard + 1) - first, k = images_.channels,
                  nr = tile_.nr, points = config_.points();
    for (int64_t i = 0; i < m; ++i) {
      const auto [image, row, column] = corner_of(first + i);
      const float* corner = reinterpret_cast<float*>(frame.workspace) + image * images_.image_size() +
                            row * images_.row_size() + column * k;
      transforms_.input(corner, images_.row_size(), k, inputs + input_rows_[i], input_stride_);
    }
    float* const sums = inputs + points * input_stride_;
    GemmArgs args{.a_rows = input_rows_.get(),
                  .a_columns = channels_.get(),
                  .a_access = AAccess::Grouped,
                  .b_stride = nr,
                  .c_rows = sums_rows_.get(),
                  .m = m,
                  .k = k};
    const Range columns = shard_of(n_, nr, config_.n_shards, n_shard);
    for (int64_t column = columns.first; column < columns.end; column += nr) {
      for (int64_t point = 0; point < points; ++point) {
        args.a = inputs + point * input_stride_;
        args.b = frame.operand(1) + (column * points + point * nr) * k;
        args.c = sums + point * sums_stride_;
        macro_kernel(tile_, args, std::min(nr, round_up(n_ - column, tile_.kernels->width)), k * nr);
      }
      for (int64_t i = 0; i < m; ++i) store_tile(frame, corner_of(first + i), column, sums + sums_rows_[i]);
    }
  }

  void store_tile(const Frame& frame, Corner corner, int64_t first_column, const float* sums) const {
    int64_t pixels[16], *pixel = pixels;
    for (int64_t row = corner.row; row < corner.row + config_.side; ++row) {
      for (int64_t column = corner.column; column < corner.column + config_.side; ++column)
        *pixel++ = row < height_ && column < width_ ? ((corner.image * height_ + row) * width_ + column) * n_ : -1;
    }
    const auto operand = [&](int index) { return index < 0 ? nullptr : frame.operand(index) + first_column; };
    transforms_.output(
        sums, sums_stride_,
        {.c = operand(epilogue_.output),
         .c_rows = pixels,
         .n = std::min(tile_.nr, n_ - first_column),
         .epilogue = {operand(epilogue_.addend), operand(epilogue_.bias), epilogue_.relu, operand(epilogue_.gate)}});
  }

  Tile tile_;
  WinogradConfig config_;
  const Winograd& transforms_;
  EpilogueOperands epilogue_;
  PaddedImages images_;
  int64_t n_, height_, width_, tiles_down_, tiles_across_, tiles_;
  int64_t padding_tasks_, input_stride_, sums_stride_;
  OffsetTables::Table input_rows_, sums_rows_, channels_;
};

}  // namespace

JobPtr winograd_job(const GemmProblem& problem, const Tile& tile, const WinogradConfig& config,
                    const Setting& setting) {
  return std::make_unique<WinogradJob>(problem, tile, config, setting);
}

// Packed weights are [panel][point][input channel][NR], in the order in which a task reads them.
JobPtr winograd_pack_job(const GemmProblem& problem, const Tile& tile, const WinogradConfig& config,
                         const Setting& setting) {
  constexpr int64_t kTaps = 9;
  const int64_t n = problem.n, k = problem.plain_3x3->images.channels, nr = tile.nr, points = config.points();
  const int64_t tasks = task_count(setting, static_cast<double>(points * k * n));
  return make_job([=, type = problem.b_type](const Frame& frame) {
    frame.for_each_range(tile.panels(n) * k, tasks, [&](int64_t first, int64_t end, std::byte*) {
      float taps[kTaps * kMaxTileVectors * kMaxWidth];
      for (int64_t item = first; item < end; ++item) {
        const int64_t column = item / k * nr, input = item % k, outputs = std::min(nr, n - column);
        type.loader_in (*tile.kernels)({type.at(frame.operands[1], input * n + column), k * n, 1}, {taps, nr, 1}, kTaps,
                                       outputs);
        transforms_of(tile, config)
            .filter(taps, nr, outputs, nr, frame.operand(2) + column * points * k + input * nr, k * nr);
      }
    });
  });
}

}  // namespace gradloom::cpu

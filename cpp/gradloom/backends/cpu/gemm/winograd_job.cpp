// 3x3 convolution by Winograd's method: up to four times fewer products, for a few bits of precision. Only with
// fast_math.
#include <numeric>

#include "gradloom/backends/cpu/gemm/blocking.h"
#include "gradloom/backends/cpu/runtime/machine.h"
#include "gradloom/ops/convolution.h"

namespace gradloom::cpu {
namespace {

// With fewer channels the transforms cost more than the products that they save.
constexpr int64_t kLeastChannels = 24;

// Packed weights are [panel][point][input channel][panel width], in the order in which a task reads them.
JobPtr filter_job(const KernelStep& step, const Setting& setting, int64_t tile) {
  const Panels panels(ProductForm(step), setting.kernels);
  const int64_t outputs = step.inputs[1].layout.shape[0], inputs = step.inputs[1].layout.shape[1],
                points = (tile + 2) * (tile + 2);
  const int64_t tasks = task_count(setting, static_cast<double>(points * inputs * outputs));
  return make_job([=](const Frame& frame) {
    frame.for_each_range(panels.count * inputs, tasks, [&](int64_t first, int64_t end, std::byte*) {
      for (int64_t item = first; item < end; ++item) {
        const int64_t panel = item / inputs, input = item % inputs, column = panel * panels.width;
        panels.kernels.winograd[tile / 4].filter(
            frame.operand(1) + input * outputs + column, inputs * outputs, outputs - column, panels.width,
            frame.operand(2) + (panel * points * inputs + input) * panels.width, inputs * panels.width);
      }
    });
  });
}

// A task transforms a batch of tiles, and then takes them through its panels one by one, to the finished output.
class WinogradJob final : public Job {
 public:
  WinogradJob(const KernelStep& step, const Setting& setting, int64_t tile)
      : panels_(ProductForm(step), setting.kernels),
        transforms_(panels_.kernels.winograd[tile / 4]),
        finish_(*FinishOperands::of(step)),
        tile_(tile),
        points_((tile + 2) * (tile + 2)),
        outputs_(step.shape()[1]),
        height_(step.shape()[2]),
        width_(step.shape()[3]),
        tiles_down_(ceil_div(height_, tile)),
        tiles_across_(ceil_div(width_, tile)),
        tiles_(step.shape()[0] * tiles_down_ * tiles_across_) {
    const Shape& x = step.inputs[0].layout.shape;
    const Window window = Window::of(step.attrs);
    images_ = {
        x[0], x[2], x[3], x[1], window.before[0], window.before[1], tiles_down_ * tile + 2, tiles_across_ * tile + 2};
    workspace_bytes = byte_size(DType::Float32, images_.batch * images_.image_size());
    padding_tasks_ = task_count(setting, 0.1 * static_cast<double>(workspace_bytes));

    // Every batch reads all the weights, so a batch may outgrow the cache rather than be very small.
    const int64_t row_stride = round_up(x[1], kMaxWidth) | kMaxWidth;
    const int64_t most_tiles =
        std::clamp<int64_t>(core_cache_bytes() / 2 / byte_size(DType::Float32, points_ * row_stride), 25, 96);
    batches_ = ceil_div(tiles_, most_tiles);
    if (batches_ > setting.threads) batches_ = std::min(round_up(batches_, setting.threads), tiles_);
    column_shares_ = batches_ % setting.threads == 0
                         ? 1
                         : std::min(panels_.count, setting.threads / std::gcd(batches_, setting.threads));
    const int64_t batch_tiles = ceil_div(tiles_, batches_);
    input_stride_ = batch_tiles * row_stride | kMaxWidth;
    sums_stride_ = batch_tiles * panels_.width | kMaxWidth;
    scratch_bytes = byte_size(DType::Float32, points_ * (input_stride_ + sums_stride_));
    for (int64_t row = 0; row < batch_tiles; ++row) {
      input_rows_.push_back(row * row_stride);
      sums_rows_.push_back(row * panels_.width);
    }
    depth_ = first_axes(x[1]);
  }

  void run(const Frame& frame) const override {
    frame.for_each_range(images_.batch * images_.height, padding_tasks_, [&](int64_t first, int64_t end, std::byte*) {
      images_.fill(panels_.kernels, frame.operand(0), reinterpret_cast<float*>(frame.workspace), first, end);
    });
    frame.for_each_task(batches_ * column_shares_, [&](int64_t task, std::byte* scratch) {
      run_batch(frame, task / column_shares_, task % column_shares_, reinterpret_cast<float*>(scratch));
    });
  }

 private:
  struct Corner {
    int64_t image, row, column;
  };

  Corner corner_of(int64_t tile) const {
    return {tile / tiles_across_ / tiles_down_, tile / tiles_across_ % tiles_down_ * tile_,
            tile % tiles_across_ * tile_};
  }

  void run_batch(const Frame& frame, int64_t batch, int64_t share, float* inputs) const {
    const int64_t first = Frame::shard_start(tiles_, batches_, batch),
                  count = Frame::shard_start(tiles_, batches_, batch + 1) - first, channels = images_.channels;
    for (int64_t i = 0; i < count; ++i) {
      const auto [image, row, column] = corner_of(first + i);
      const float* corner = reinterpret_cast<float*>(frame.workspace) + image * images_.image_size() +
                            row * images_.row_size() + column * channels;
      transforms_.input(corner, images_.row_size(), channels, inputs + input_rows_[i], input_stride_);
    }
    float* const sums = inputs + points_ * input_stride_;
    Block block{.a_rows = input_rows_.data(),
                .a_depth = depth_.data(),
                .reading = Reading::Runs,
                .b_stride = panels_.width,
                .c_rows = sums_rows_.data(),
                .rows = count,
                .depth = channels};
    // The larger shares come last, where the narrow panel is.
    for (int64_t panel = panels_.count * share / column_shares_; panel < panels_.count * (share + 1) / column_shares_;
         ++panel) {
      const int64_t columns =
          std::min(panels_.width, round_up(outputs_ - panel * panels_.width, panels_.kernels.width));
      for (int64_t point = 0; point < points_; ++point) {
        block.a = inputs + point * input_stride_;
        block.b = frame.operand(1) + (panel * points_ + point) * channels * panels_.width;
        block.c = sums + point * sums_stride_;
        panels_.multiply(block, columns, channels * panels_.width);
      }
      for (int64_t i = 0; i < count; ++i)
        finish_tile(frame, corner_of(first + i), panel * panels_.width, sums + sums_rows_[i]);
    }
  }

  void finish_tile(const Frame& frame, Corner corner, int64_t first_column, const float* sums) const {
    int64_t pixels[16], *pixel = pixels;
    for (int64_t row = corner.row; row < corner.row + tile_; ++row) {
      for (int64_t column = corner.column; column < corner.column + tile_; ++column) {
        *pixel++ =
            row < height_ && column < width_ ? ((corner.image * height_ + row) * width_ + column) * outputs_ : -1;
      }
    }
    const auto operand = [&](int index) { return index < 0 ? nullptr : frame.operand(index) + first_column; };
    transforms_.output(
        sums, sums_stride_,
        {.c = operand(finish_.output),
         .c_rows = pixels,
         .columns = std::min(panels_.width, outputs_ - first_column),
         .finish = {operand(finish_.addend), operand(finish_.bias), finish_.relu, operand(finish_.gate)}});
  }

  Panels panels_;
  const Winograd& transforms_;
  FinishOperands finish_;
  int64_t tile_, points_, outputs_, height_, width_, tiles_down_, tiles_across_, tiles_;
  PaddedImages images_;
  int64_t padding_tasks_, batches_, column_shares_, input_stride_, sums_stride_;
  Ints input_rows_, sums_rows_, depth_;
};

}  // namespace

int64_t winograd_tile(const KernelStep& step, const Setting& setting) {
  if (!setting.fast_math || step.op != &kConv || step.attrs.one("groups") != 1) return 0;
  const Window window = Window::of(step.attrs);
  const Shape &filter = step.inputs[1].layout.shape,
              &result = step.attrs.list("shape");  // Of the whole batch, so that slices agree.
  if (window.kernel != Window::Pair{3, 3} || window.stride != Window::Pair{1, 1} ||
      window.dilation != Window::Pair{1, 1} || std::min(filter[0], filter[1]) < kLeastChannels) {
    return 0;
  }
  // Fetching a weight from memory takes about as long as using it on a dozen tiles.
  const auto cost = [&](int64_t side, int64_t points) {
    return points * std::max<int64_t>(result[0] * ceil_div(result[2], side) * ceil_div(result[3], side), 12);
  };
  const int64_t tile = cost(4, 36) < cost(2, 16) ? 4 : 2;
  return cost(tile, (tile + 2) * (tile + 2)) * 5 < cost(1, 9) * 4 ? tile : 0;
}

JobPtr winograd_job(const KernelStep& step, const Setting& setting) {
  return std::make_unique<WinogradJob>(step, setting, winograd_tile(step, setting));
}

JobPtr winograd_pack_job(const KernelStep& step, const Setting& setting) {
  return filter_job(step, setting, winograd_tile(step, setting));
}

}  // namespace gradloom::cpu

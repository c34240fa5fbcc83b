#include <cstring>
#include <map>
#include <utility>

#include "gradloom/backends/cpu/primitives/primitives.h"
#include "gradloom/backends/cpu/runtime/machine.h"
#include "gradloom/ops/window.h"

namespace gradloom::cpu {
namespace {

// The input positions under one window, as a first one and a count; the rest lies in the padding.
std::pair<int64_t, int64_t> taps_inside(const Window& window, int axis, int64_t position, int64_t size) {
  const int64_t start = window.source(axis, position, 0), dilation = window.dilation[axis];
  const int64_t first = start < 0 ? ceil_div(-start, dilation) : 0,
                end = std::min(window.kernel[axis], start < size ? ceil_div(size - start, dilation) : 0);
  return {end > first ? start + first * dilation : 0, std::max<int64_t>(end - first, 0)};
}

// One sample of a pooling op's operands, each of which has the size of an image or of a pooled one.
struct Sample {
  const Frame& frame;
  int64_t image_offset, pooled_offset;

  float* image(size_t operand) const { return frame.operand(operand) + image_offset; }
  float* pooled(size_t operand) const { return frame.operand(operand) + pooled_offset; }
};

enum class Produces { Pooled, Images };
using PoolFunction = void (*)(const Kernels&, const Pooling&, const Sample&);

class PoolingJob final : public Job {
 public:
  PoolingJob(const KernelStep& step, const Setting& setting, Produces produces, PoolFunction function)
      : function_(function),
        output_(step.inputs.size()),
        is_gradient_(produces == Produces::Images),
        kernels_(step.shape()[1] <= 8 ? narrower(setting.kernels) : setting.kernels) {
    const Shape &images = is_gradient_ ? step.shape() : step.inputs[0].layout.shape,
                &pooled = is_gradient_ ? step.inputs[0].layout.shape : step.shape();
    const Window window = Window::of(step.attrs);
    batch_ = images[0];
    image_size_ = element_count(images) / batch_;
    pooled_size_ = element_count(pooled) / batch_;
    group_windows(window, images, pooled);
    bool tiles_exactly = true;
    for (int axis = 0; axis < 2; ++axis) {
      tiles_exactly &= window.kernel[axis] == window.stride[axis] && window.dilation[axis] == 1 &&
                       window.source(axis, pooled[2 + axis], 0) >= images[2 + axis];
    }
    pooling_ = {groups_.data(), std::ssize(groups_),
                images[1],      window.stride[1] * images[1],
                !tiles_exactly, static_cast<float>(step.attrs.has("scale") ? step.attrs.real("scale") : 0)};
    const auto taps = static_cast<double>(std::min(window.kernel[0] * window.kernel[1], images[2] * images[3]));
    tasks_ = task_count(setting, 0.25 * taps * static_cast<double>(element_count(pooled)));
    // An image is shared among threads only where no two windows write the same element.
    pieces_ =
        is_gradient_ && !tiles_exactly ? 1 : std::min<int64_t>(batch_ % tasks_ == 0 ? 1 : tasks_, std::ssize(groups_));
  }

  void run(const Frame& frame) const override {
    frame.for_each_range(batch_ * pieces_, tasks_, [&](int64_t first, int64_t end, std::byte*) {
      for (int64_t item = first; item < end; ++item) {
        Pooling piece = pooling_;
        const int64_t start = Frame::shard_start(piece.group_count, pieces_, item % pieces_);
        piece.group_count = Frame::shard_start(piece.group_count, pieces_, item % pieces_ + 1) - start;
        piece.groups += start;
        const Sample sample{frame, item / pieces_ * image_size_, item / pieces_ * pooled_size_};
        if (is_gradient_ && piece.accumulates) std::memset(sample.image(output_), 0, image_size_ * sizeof(float));
        function_(kernels_, piece, sample);
      }
    });
  }

 private:
  void group_windows(const Window& window, const Shape& images, const Shape& pooled) {
    const int64_t channels = images[1], most_rows = std::min(window.kernel[0], ceil_div(images[2], window.dilation[0]));
    for (int64_t row = 0; row < pooled[2]; ++row) {
      const auto [top, height] = taps_inside(window, 0, row, images[2]);
      bool was_whole = false;
      for (int64_t column = 0; column < pooled[3]; ++column) {
        const auto [left, width] = taps_inside(window, 1, column, images[3]);
        const bool is_whole = width == window.kernel[1];
        if (std::exchange(was_whole, is_whole) && is_whole) {
          ++groups_.back().windows;
          continue;
        }
        Ints& taps = taps_[width];
        for (int64_t i = std::ssize(taps); i < most_rows * width; ++i)
          taps.push_back((i / width * window.dilation[0] * images[3] + i % width * window.dilation[1]) * channels);
        groups_.push_back({(top * images[3] + left) * channels, (row * pooled[3] + column) * channels, 1, taps.data(),
                           height * width});
      }
    }
  }

  PoolFunction function_;
  size_t output_;
  bool is_gradient_;
  const Kernels& kernels_;
  int64_t batch_, image_size_, pooled_size_, tasks_, pieces_;
  std::map<int64_t, Ints> taps_;  // By the columns that lie inside. A window with fewer rows uses the first part.
  std::vector<WindowGroup> groups_;
  Pooling pooling_;
};

}  // namespace

JobPtr max_pool_job(const KernelStep& step, const Setting& setting) {
  return std::make_unique<PoolingJob>(step, setting, Produces::Pooled, [](auto& kernels, auto& pooling, auto& sample) {
    kernels.max_pool(pooling, sample.image(0), sample.pooled(1));
  });
}

JobPtr max_pool_pick_job(const KernelStep& step, const Setting& setting) {
  return std::make_unique<PoolingJob>(step, setting, Produces::Pooled, [](auto& kernels, auto& pooling, auto& sample) {
    kernels.max_pool_pick(pooling, sample.image(0), sample.image(1), sample.pooled(2));
  });
}

JobPtr max_pool_grad_job(const KernelStep& step, const Setting& setting) {
  return std::make_unique<PoolingJob>(step, setting, Produces::Images, [](auto& kernels, auto& pooling, auto& sample) {
    kernels.max_pool_grad(pooling, sample.pooled(0), sample.image(1), sample.image(2));
  });
}

JobPtr sum_pool_job(const KernelStep& step, const Setting& setting) {
  return std::make_unique<PoolingJob>(step, setting, Produces::Pooled, [](auto& kernels, auto& pooling, auto& sample) {
    kernels.sum_pool(pooling, sample.image(0), sample.pooled(1));
  });
}

JobPtr sum_pool_grad_job(const KernelStep& step, const Setting& setting) {
  return std::make_unique<PoolingJob>(step, setting, Produces::Images, [](auto& kernels, auto& pooling, auto& sample) {
    kernels.sum_pool_grad(pooling, sample.pooled(0), sample.image(1));
  });
}

}  // namespace gradloom::cpu

#include "gradloom/backends/cpu/quantized/quantized.h"

#include <numeric>

#include "gradloom/backends/cpu/gemm/macro_kernel.h"
#include "gradloom/backends/cpu/isa/quantized_kernels.h"
#include "gradloom/backends/cpu/primitives/primitives.h"
#include "gradloom/backends/cpu/runtime/machine.h"
#include "gradloom/core/quantized.h"

namespace gradloom::cpu {
namespace {

// Up to this many rows of x, decoding the weights for each costs less than packing them.
constexpr int64_t kMostRowsForDots = 3;
// A task's rows and columns of the result. They stay in the level-2 cache with its part of x.
constexpr int64_t kMostTaskRows = 576, kMostTaskColumns = 256;

const FormatKernels& kernels_of(const QuantizedFormat& format, const Setting& setting) {
  return *find_named(setting.kernels.quantized->formats, format.name);
}

// One matrix of a step, and its product.
struct Weights {
  BlockRows part(const Frame& frame, Range row_range, Range value_range) const {
    return {frame.operand<uint8_t>(input) + row_range.first * stride + format.bytes_of(value_range.first),
            row_range.size(), stride, value_range.size()};
  }

  const QuantizedFormat& format;
  const FormatKernels& kernels;
  size_t input, output;
  int64_t rows, stride, columns;  // The last is of the result.
};

// The rows and columns of one result.
struct Task {
  size_t matrix;
  Range rows, columns;
};

class QuantizedProduct : public Job {
 protected:
  QuantizedProduct(const KernelStep& step, const Setting& setting)
      : kernels_(setting.kernels),
        integers_(*setting.kernels.quantized),
        m_(step.inputs[0].layout.shape[0]),
        k_(step.inputs[0].layout.shape[1]),
        is_transposed_(step.attrs.flag("transposed")) {
    for (size_t i = 0; i < step.outputs.size(); ++i) {
      const QuantizedFormat& format = quantized_formats()[step.attrs.list("formats")[i]];
      const Shape& shape = step.inputs[i + 1].layout.shape;
      matrices_.push_back({format, kernels_of(format, setting), i + 1, step.inputs.size() + i, shape[0], shape[1],
                           step.outputs[i].layout.shape[1]});
      all_columns_ += matrices_.back().columns;
    }
  }

  // Cuts the results into tasks whose columns start at multiples of `unit`. They are about equal and, where the sizes
  // allow, a multiple of the threads in number.
  void divide(const Setting& setting, int64_t unit, int64_t row_unit, int64_t most_columns) {
    const int64_t wanted = task_count(setting, static_cast<double>(all_columns_ * k_) * (m_ + 8) / 64);
    const int64_t count =
        round_up(std::max(wanted, ceil_div(all_columns_, most_columns)), wanted > 1 ? setting.threads : 1);
    const int64_t units = ceil_div(all_columns_, unit);
    const int64_t row_parts = std::max(ceil_div(m_, kMostTaskRows), units < wanted ? ceil_div(wanted, units) : 1);
    const int64_t rows = round_up(ceil_div(m_, row_parts), row_unit);
    for (int64_t row = 0; row < m_; row += rows) {
      for (size_t i = 0; i < matrices_.size(); ++i) {
        const int64_t columns = matrices_[i].columns, own_units = ceil_div(columns, unit);
        const int64_t parts = std::min(own_units, ceil_div(count * columns, all_columns_));
        const auto start = [&](int64_t part) { return std::min(own_units * part / parts * unit, columns); };
        for (int64_t part = 0; part < parts; ++part) {
          tasks_.push_back({i, {row, std::min(row + rows, m_)}, {start(part), start(part + 1)}});
          widest_ = std::max(widest_, tasks_.back().columns.size());
        }
      }
    }
  }

  // Even parts of K, of whole blocks.
  int64_t depth_within(int64_t most) const { return round_up(ceil_div(k_, ceil_div(k_, most)), kLongestBlock); }

  const Kernels& kernels_;
  const QuantizedKernels& integers_;
  int64_t m_, k_, all_columns_ = 0, widest_ = 0;
  bool is_transposed_;
  std::vector<Weights> matrices_;
  std::vector<Task> tasks_;
};

// A few rows of x. Each weight is read once, where it lies, and all the matrices' rows are shared out as one list.
class DotsJob final : public QuantizedProduct {
 public:
  DotsJob(const KernelStep& step, const Setting& setting)
      : QuantizedProduct(step, setting),
        rounds_(setting.fast_math),
        row_bytes_(ceil_div(k_, integers_.strip_length) * integers_.dots_strip_bytes),
        task_count_(task_count(setting, static_cast<double>(all_columns_ * k_ * m_) / 8)) {
    if (rounds_)
      workspace_bytes = m_ * row_bytes_;
    else
      scratch_bytes = kExpandedRows * k_ * sizeof(float);
  }

  void run(const Frame& frame) const override {
    for (int64_t row = 0; rounds_ && row < m_; ++row)
      integers_.round_for_dots(frame.operand(0) + row * k_, k_, frame.workspace + row * row_bytes_);
    frame.for_each_range(all_columns_, task_count_, [&](int64_t first, int64_t end, std::byte* scratch) {
      for (const Weights& matrix : matrices_) {
        multiply(frame, matrix, {std::max<int64_t>(first, 0), std::min(end, matrix.rows)}, scratch);
        first -= matrix.rows;
        end -= matrix.rows;
      }
    });
  }

 private:
  static constexpr int64_t kExpandedRows = 4, kCachedBytes = 64 << 10;

  void multiply(const Frame& frame, const Weights& matrix, Range rows, std::byte* scratch) const {
    const int64_t step = !rounds_ ? kExpandedRows : m_ == 1 ? matrix.rows : ceil_div(kCachedBytes, matrix.stride);
    for (int64_t first = rows.first; first < rows.end; first += step) {
      const BlockRows blocks = matrix.part(frame, {first, std::min(first + step, rows.end)}, {0, k_});
      float* const out = frame.operand(matrix.output) + first;
      if (rounds_) {
        for (int64_t row = 0; row < m_; ++row)
          matrix.kernels.dots(blocks, frame.workspace + row * row_bytes_, out + row * matrix.columns);
        continue;
      }
      matrix.kernels.expand(blocks, reinterpret_cast<float*>(scratch), k_);
      kernels_.float32.skinny_by_dots({frame.operand(0), k_, 1}, {scratch, 1, k_}, {out, matrix.columns, 1}, m_,
                                      blocks.rows, k_);
    }
  }

  bool rounds_;
  int64_t row_bytes_, task_count_;
};

// Under fast math: x is rounded to 8 bits once, and multiplied by panels of integers.
class IntegerPanelsJob final : public QuantizedProduct {
 public:
  IntegerPanelsJob(const KernelStep& step, const Setting& setting)
      : QuantizedProduct(step, setting),
        groups_(ceil_div(k_, kGroupLength)),
        depth_(depth_within(kMostPanelDepth)),
        panel_bytes_(depth_ / integers_.strip_length * integers_.panel_strip_bytes),
        rounding_tasks_(task_count(setting, static_cast<double>(m_ * k_) / 2)) {
    const int64_t unit = is_transposed_ ? std::lcm(integers_.nr, matrices_[0].format.block_length) : integers_.nr;
    workspace_bytes = round_up(m_, integers_.mr) * groups_ * sizeof(RoundedGroup);
    // If all of x stays in the cache anyway, small tasks let the threads finish together.
    const bool is_cached = !is_transposed_ && workspace_bytes < core_cache_bytes() * 3 / 4;
    divide(setting, unit, integers_.mr, is_cached ? unit : kMostTaskColumns);
    scratch_bytes =
        is_transposed_ ? widest_ / integers_.nr * panel_bytes_ + kGroupLength * widest_ * sizeof(float) : panel_bytes_;
  }

  void run(const Frame& frame) const override {
    const int64_t mr = integers_.mr;
    frame.for_each_range(ceil_div(m_, mr), rounding_tasks_, [&](int64_t first, int64_t end, std::byte*) {
      // The last tile is filled up with copies of the last row.
      for (int64_t row = first * mr; row < end * mr; ++row) {
        integers_.round_for_panels(
            frame.operand(0) + std::min(row, m_ - 1) * k_, k_,
            reinterpret_cast<RoundedGroup*>(frame.workspace) + row / mr * mr * groups_ + row % mr);
      }
    });
    frame.for_each_task(std::ssize(tasks_), [&](int64_t task, std::byte* scratch) {
      for (int64_t first = 0; first < k_; first += depth_)
        multiply(frame, tasks_[task], {first, std::min(first + depth_, k_)}, scratch);
    });
  }

 private:
  void multiply(const Frame& frame, const Task& task, Range depth, std::byte* scratch) const {
    const Weights& matrix = matrices_[task.matrix];
    const int64_t nr = integers_.nr;
    const Range next_depth{depth.end, std::min(depth.end + depth_, k_)};
    PanelArgs args{.x = reinterpret_cast<RoundedGroup*>(frame.workspace) + task.rows.first * groups_ +
                        depth.first / kGroupLength * integers_.mr,
                   .tile_stride = groups_ * integers_.mr,
                   .rows = task.rows.size(),
                   .groups = ceil_div(depth.size(), kGroupLength),
                   .panel = scratch,
                   .c_stride = matrix.columns,
                   .accumulates = depth.first > 0};
    const auto columns_from = [&](int64_t first) { return Range{first, std::min(first + nr, matrix.columns)}; };
    if (is_transposed_) round_columns(frame, matrix, depth, task.columns, scratch);
    for (int64_t first = task.columns.first; first < task.columns.end; first += nr) {
      const Range columns = columns_from(first);
      const bool is_last = columns.end == task.columns.end;
      args.c = frame.operand(matrix.output) + task.rows.first * matrix.columns + first;
      args.columns = columns.size();
      if (is_transposed_) {
        args.next = is_last ? matrix.part(frame, next_depth, task.columns) : BlockRows{};
      } else {
        matrix.kernels.pack_rows(matrix.part(frame, columns, depth), scratch);
        // After a task, its thread probably takes the next columns.
        args.next = is_last && depth.end < k_ ? matrix.part(frame, columns_from(task.columns.first), next_depth)
                                              : matrix.part(frame, columns_from(columns.end),
                                                            is_last ? Range{0, std::min(depth_, k_)} : depth);
      }
      args.next_bytes = matrix.format.bytes_of(args.next.values);
      (is_transposed_ ? integers_.multiply_rounded_panel : matrix.kernels.multiply_panel)(args);
      if (is_transposed_) args.panel += panel_bytes_;
    }
  }

  // A block's scale runs along the result's columns here, and a sum needs one along K. So the weights are rounded anew.
  void round_columns(const Frame& frame, const Weights& matrix, Range depth, Range columns, std::byte* panels) const {
    const int64_t width = columns.size(), count = width / integers_.nr;
    auto* const values = reinterpret_cast<float*>(panels + count * panel_bytes_);
    for (int64_t first = depth.first; first < depth.end; first += kGroupLength) {
      const Range rows{first, std::min(first + kGroupLength, depth.end)};
      matrix.kernels.expand(matrix.part(frame, rows, columns), values, width);
      std::fill(values + rows.size() * width, values + kGroupLength * width, 0.0f);
      for (int64_t i = 0; i < count; ++i) {
        integers_.round_columns(values + i * integers_.nr, width, (first - depth.first) / kGroupLength,
                                panels + i * panel_bytes_);
      }
    }
  }

  int64_t groups_, depth_, panel_bytes_, rounding_tasks_;
};

// The exact product: a block of the weights is expanded, and goes to the float32 micro-kernels.
class FloatPanelsJob final : public QuantizedProduct {
 public:
  FloatPanelsJob(const KernelStep& step, const Setting& setting)
      : QuantizedProduct(step, setting),
        tile_{&kernels_, kernels_.mr[vectors() - 1], vectors() * kernels_.width},
        depth_(depth_within(kMostDepth)) {
    divide(setting, is_transposed_ ? std::lcm(tile_.nr, matrices_[0].format.block_length) : tile_.nr, 1,
           kMostTaskColumns);
    widest_ = round_up(widest_, tile_.nr);
    scratch_bytes = 2 * widest_ * depth_ * sizeof(float);
    x_rows_ = multiples(k_);
    steps_ = multiples(1, depth_);
    weight_rows_ = is_transposed_ ? multiples(widest_, depth_) : steps_;
    for (const Weights& matrix : matrices_) result_rows_.push_back(multiples(matrix.columns));
  }

  void run(const Frame& frame) const override {
    frame.for_each_task(std::ssize(tasks_), [&](int64_t task, std::byte* scratch) {
      for (int64_t first = 0; first < k_; first += depth_)
        multiply(frame, tasks_[task], {first, std::min(first + depth_, k_)}, reinterpret_cast<float*>(scratch));
    });
  }

 private:
  static constexpr int64_t kMostDepth = 256;

  // A power of two, so that panels divide blocks.
  int vectors() const { return kernels_.tile_vectors == 4 ? 4 : 2; }

  std::vector<int64_t> multiples(int64_t step, int64_t count = 0) const {
    std::vector<int64_t> offsets(count ? count : std::min(m_, kMostTaskRows));
    for (size_t i = 0; i < offsets.size(); ++i) offsets[i] = i * step;
    return offsets;
  }

  void multiply(const Frame& frame, const Task& task, Range depth, float* values) const {
    const Weights& matrix = matrices_[task.matrix];
    float* const panels = values + widest_ * depth_;
    float* const c = frame.operand(matrix.output) + task.rows.first * matrix.columns + task.columns.first;
    if (is_transposed_)
      matrix.kernels.expand(matrix.part(frame, depth, task.columns), values, widest_);
    else
      matrix.kernels.expand(matrix.part(frame, task.columns, depth), values, depth_);
    kernels_.float32.pack_b(panels, depth_ * tile_.nr, tile_.nr, values, weight_rows_.data(),
                            is_transposed_ ? 1 : depth_, depth.size(), task.columns.size());
    macro_kernel(tile_,
                 {.a = frame.operand(0) + task.rows.first * k_ + depth.first,
                  .a_rows = x_rows_.data(),
                  .a_columns = steps_.data(),
                  .a_access = AAccess::Grouped,
                  .b = panels,
                  .b_stride = tile_.nr,
                  .c = c,
                  .c_rows = result_rows_[task.matrix].data(),
                  .m = task.rows.size(),
                  .k = depth.size(),
                  .epilogue = {.addend = depth.first > 0 ? c : nullptr}},
                 task.columns.size(), depth_ * tile_.nr);
  }

  Tile tile_;
  int64_t depth_;
  std::vector<int64_t> x_rows_, steps_, weight_rows_;
  std::vector<std::vector<int64_t>> result_rows_;
};

}  // namespace

JobPtr dequantize_job(const KernelStep& step, const Setting& setting) {
  const QuantizedFormat& format = quantized_formats()[step.attrs.one("format")];
  const auto expand = kernels_of(format, setting).expand;
  const int64_t length = format.block_length, bytes = format.block_bytes;
  return range_job(setting, element_count(step.shape()) / length, static_cast<double>(length) / 2,
                   [=](const Frame& frame, int64_t first, int64_t end, std::byte*) {
                     expand(
                         {frame.operand<uint8_t>(0) + first * bytes, 1, (end - first) * bytes, (end - first) * length},
                         frame.operand(1) + first * length, 0);
                   });
}

JobPtr quantized_matmul_job(const KernelStep& step, const Setting& setting) {
  const bool is_thin = step.shape()[0] <= kMostRowsForDots;
  if (is_thin && !step.attrs.flag("transposed")) return std::make_unique<DotsJob>(step, setting);
  if (!is_thin && setting.fast_math) return std::make_unique<IntegerPanelsJob>(step, setting);
  return std::make_unique<FloatPanelsJob>(step, setting);
}

}  // namespace gradloom::cpu

// The gradient of filters, where the images or the results' gradient are sparse. Each channel of the sparse operand
// lists its nonzero pixels, and each of those adds the other operand's patch around it, a row of the filters at a time.
#include "gradloom/backends/cpu/gemm/sparse_parts.h"

namespace gradloom::cpu {
namespace {

// A task has some channels of each operand, and a shard of the lines. Its sums are [panel][tap row][sparse channel],
// each with that row's taps and the panel's channels.
class SparseFilterGradient final : public SparseWay {
 public:
  SparseFilterGradient(const KernelStep& step, const GemmProblem& problem, const SparseConfig& config,
                       const Setting& setting)
      : SparseWay(config, setting, {config.is_transposed, problem.a_type, 0, 1}, 1,
                  element_count(step.inputs[config.is_transposed].layout.shape)),
        operands_(problem, config.is_transposed),
        tap_rows_(problem.plain->filter_height),
        tap_columns_(problem.plain->filter_width),
        inputs_(problem.plain->images.channels),
        most_m_(ceil_div(ceil_div(operands_.sparse.channels, kMaxWidth), config.m_shards) * kMaxWidth),
        span_(round_up(tap_columns_ * config.nr, kernels_.width)),
        line_floats_(operands_.dense.padded_width * config.nr) {
    const int64_t pixels = config.kc * operands_.sparse.width,
                  panels = ceil_div(ceil_div(operands_.dense.channels, config.nr), config.n_shards),
                  padded_lines = config.kc + (ceil_div(config.kc, operands_.sparse.height) + 1) * (tap_rows_ - 1);
    sums_floats_ = round_up(panels * tap_rows_ * most_m_ * span_, kMaxWidth);
    if (config.k_shards > 1) workspace_bytes = byte_size(DType::Float32, tasks() * sums_floats_);
    room_ = {take<float>(padded_lines * line_floats_ + kMaxWidth),
             take<float>(kMaxWidth * staggered(pixels)),
             take<int32_t>(pixels),
             take<int32_t>(most_m_ + 1),
             take<float>(config.k_shards > 1 ? 0 : sums_floats_),
             take<float>(most_m_ * panels * config.nr)};
    results_stride_ = std::min(config.is_transposed ? most_m_ : panels * config.nr, problem.n);
    prepare_results(step, problem, results_stride_, results_stride_);
    room_.entries = take_entries(most_m_ * pixels);
  }

  void run(const Frame& frame) const override {
    const int64_t k_shards = config_.k_shards, blocks = tasks() / k_shards;
    const auto sums_of = [&](int64_t task) { return at(frame.workspace, 0) + task * sums_floats_; };
    frame.for_each_task(tasks(), [&](int64_t task, std::byte* scratch) {
      float* const sums = k_shards > 1 ? sums_of(task) : at(scratch, room_.sums);
      const Range shard = shard_of(operands_.sparse.batch * operands_.sparse.height, 1, k_shards, task / blocks);
      for_each_block(shard, config_.kc, [&](Range lines) {
        add_lines(frame, task % blocks, lines, lines.first > shard.first, sums, scratch);
      });
      if (k_shards == 1) store(frame, task, sums, scratch);
    });
    if (k_shards == 1) return;
    frame.for_each_task(blocks, [&](int64_t block, std::byte* scratch) {
      float* const sums = sums_of(block);
      for (int64_t other = block + blocks; other < tasks(); other += blocks)
        add_(sums, {sums, -1}, {sums_of(other), -1}, {sums, -1}, sums_floats_);
      store(frame, block, sums, scratch);
    });
  }

 private:
  int64_t tasks() const { return config_.m_shards * config_.n_shards * config_.k_shards; }
  Range sparse_channels(int64_t block) const {
    return shard_of(operands_.sparse.channels, kMaxWidth, config_.m_shards, block % config_.m_shards);
  }
  Range dense_channels(int64_t block) const {
    return shard_of(operands_.dense.channels, config_.nr, config_.n_shards, block / config_.m_shards);
  }
  int64_t sums_at(int64_t column, int64_t tap_row) const {
    return (column / config_.nr * tap_rows_ + tap_row) * most_m_ * span_;
  }
  // The first line of the padded dense operand that a line of the sparse one meets.
  int64_t padded_line(int64_t line) const { return line + line / operands_.sparse.height * (tap_rows_ - 1); }

  void add_lines(const Frame& frame, int64_t block, Range lines, bool accumulates, float* sums,
                 std::byte* scratch) const {
    const Range m = sparse_channels(block), columns = dense_channels(block);
    float* const patches = at(scratch, room_.patches);
    list(frame, m, lines, false, scratch);
    bool keeps_zeros = false;
    for_each_block(columns, config_.nr, [&](Range n) {
      if (!pad(frame, lines, n, patches) && !keeps_zeros) list(frame, m, lines, keeps_zeros = true, scratch);
      for (int64_t tap_row = 0; tap_row < tap_rows_; ++tap_row) {
        kernels_.sparse_rows({at<SparseEntry>(scratch, room_.entries), at<int32_t>(scratch, room_.starts), m.size(),
                              patches + tap_row * line_floats_, tap_columns_ * config_.nr,
                              sums + sums_at(n.first - columns.first, tap_row), span_, accumulates});
      }
    });
  }

  void list(const Frame& frame, Range m, Range lines, bool keeps_zeros, std::byte* scratch) const {
    const int64_t width = operands_.sparse.width, channels = operands_.sparse.channels, pixels = lines.size() * width;
    int32_t *const places = at<int32_t>(scratch, room_.places), *const starts = at<int32_t>(scratch, room_.starts);
    for (int64_t line = 0; line < lines.size(); ++line) {
      const int64_t first = (padded_line(lines.first + line) - padded_line(lines.first)) * line_floats_;
      for (int64_t x = 0; x < width; ++x) places[line * width + x] = static_cast<int32_t>(first + x * config_.nr);
    }
    float* const by_channel = at(scratch, room_.by_channel);
    *starts = 0;
    for_each_block(m, kMaxWidth, [&](Range some) {
      // Going back to a whole square keeps the transposition in vectors.
      const int64_t first = std::max(std::min(some.first, some.end - kMaxWidth), int64_t{0}),
                    stride = staggered(pixels);
      copy({frame.operand(values_.operand) + lines.first * width * channels + first, 1, channels},
           {by_channel, stride, 1}, some.end - first, pixels);
      kernels_.list_nonzeros(by_channel + (some.first - first) * stride, stride, some.size(), pixels, places,
                             keeps_zeros, at<SparseEntry>(scratch, room_.entries), starts + some.first - m.first);
    });
  }

  // Copies a panel of the dense lines that these meet, with their padding, and says whether all of it is finite.
  bool pad(const Frame& frame, Range lines, Range n, float* out) const {
    const PaddedImages& dense = operands_.dense;
    const Range padded{padded_line(lines.first), padded_line(lines.end - 1) + tap_rows_},
        inside = Range{0, dense.padded_width}.within({dense.left, dense.left + dense.width});
    std::fill_n(out, padded.size() * line_floats_, 0.0f);
    const bool is_whole = dense.channels == config_.nr;
    for (int64_t line = padded.first; line < padded.end; ++line) {
      const int64_t y = line % dense.padded_height - dense.top;
      if (y < 0 || y >= dense.height || inside.size() == 0) continue;
      const int64_t pixel = (line / dense.padded_height * dense.height + y) * dense.width + inside.first - dense.left;
      copy({frame.operand(1 - values_.operand) + pixel * dense.channels + n.first, dense.channels, 1},
           {out + (line - padded.first) * line_floats_ + inside.first * config_.nr, config_.nr, 1},
           is_whole ? 1 : inside.size(), is_whole ? inside.size() * n.size() : n.size());
    }
    return kernels_.all_finite(out, padded.size() * line_floats_);
  }

  void store(const Frame& frame, int64_t block, float* sums, std::byte* scratch) const {
    const bool is_transposed = config_.is_transposed;
    const Range m = sparse_channels(block), columns = dense_channels(block), rows = is_transposed ? columns : m;
    const int64_t taps = tap_rows_ * tap_columns_;
    float* const results = at(scratch, room_.results);
    for (int64_t tap = 0; tap < taps; ++tap) {
      // Seen from the images, the filters are turned round.
      const int64_t own = is_transposed ? tap : taps - 1 - tap;
      for_each_block({0, columns.size()}, config_.nr, [&](Range n) {
        const Grid from{sums + sums_at(n.first, own / tap_columns_) + own % tap_columns_ * config_.nr, span_, 1};
        copy(from,
             is_transposed ? Grid{results + n.first * results_stride_, 1, results_stride_}
                           : Grid{results + n.first, results_stride_, 1},
             m.size(), n.size());
      });
      write_results(frame, results, {tap * inputs_ + rows.first, tap * inputs_ + rows.end}, is_transposed ? m : columns,
                    scratch);
    }
  }

  GradientOperands operands_;
  int64_t tap_rows_, tap_columns_, inputs_, most_m_, span_, line_floats_, sums_floats_, results_stride_;
  struct {
    int64_t patches, by_channel, places, starts, sums, results, entries = 0;
  } room_{};  // Offsets into a thread's scratch memory.
};

}  // namespace

GradientOperands::GradientOperands(const GemmProblem& problem, bool is_transposed) {
  const GemmProblem::Plain& conv = *problem.plain;
  sparse = conv.images;
  dense = {sparse.batch,
           conv.height,
           conv.width,
           problem.n,
           conv.filter_height - 1 - sparse.top,
           conv.filter_width - 1 - sparse.left};
  if (is_transposed) std::swap(sparse, dense);
  dense.padded_height = sparse.height + conv.filter_height - 1;
  dense.padded_width = sparse.width + conv.filter_width - 1;
}

std::unique_ptr<SparseWay> sparse_filter_gradient(const KernelStep& step, const GemmProblem& problem, const Tile&,
                                                  const SparseConfig& config, const Setting& setting) {
  return std::make_unique<SparseFilterGradient>(step, problem, config, setting);
}

}  // namespace gradloom::cpu

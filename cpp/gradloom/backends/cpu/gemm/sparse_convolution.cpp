// A convolution of sparse images, or the gradient of its input from a sparse gradient. A nonzero is listed once, and is
// spread over all the results that it reaches. Those of one row of the filters are neighbours, so it meets them as one
// long row of weights.
#include "gradloom/backends/cpu/gemm/sparse_parts.h"
#include "gradloom/backends/cpu/runtime/machine.h"

namespace gradloom::cpu {
namespace {

// A task has some lines of the results, counted over all images, and takes them through its panels one by one.
class SparseConvolution final : public SparseWay {
 public:
  SparseConvolution(const KernelStep& step, const GemmProblem& problem, const Tile& tile, const SparseConfig& config,
                    const Setting& setting)
      : SparseWay(config, setting, {0, problem.a_type, 0, 1}, 1, element_count(step.inputs[0].layout.shape)),
        conv_(*problem.plain),
        tile_(tile),
        b_rows_(problem.parts[0].b_rows),
        b_is_packed_(problem.b_is_packed),
        fetches_ahead_(tile.is_plain() && byte_size(DType::Float32, problem.k() * problem.n) > core_cache_bytes() / 8),
        b_column_stride_(problem.b_column_stride),
        n_(problem.n),
        block_stride_(round_up(conv_.filter_width * config.nr, kernels_.width)),
        line_floats_((conv_.images.width + conv_.filter_width - 1) * config.nr),
        block_rows_(rows_at_every(block_stride_, config.kc)) {
    int64_t most_lines = 0, most_inputs = 0;
    for (int64_t shard = 0; shard < config.m_shards; ++shard) {
      most_lines = std::max(most_lines, lines_of(shard).size());
      most_inputs = std::max(most_inputs, inputs_of(lines_of(shard)).size() * conv_.images.width);
    }
    room_ = {take<float>(config.kc * block_stride_), take<float>(most_lines * line_floats_ + kMaxWidth),
             take<int32_t>(ceil_div(conv_.images.channels, config.kc) * most_inputs + 1),
             take<const void*>(kMostUpcoming + most_lines * conv_.images.width)};
    prepare_results(step, problem, config.nr, config.nr);
    room_.entries = take_entries(most_inputs * conv_.images.channels);
  }

  void run(const Frame& frame) const override {
    frame.for_each_task(config_.m_shards * config_.n_shards, [&](int64_t task, std::byte* scratch) {
      const Range lines = lines_of(task / config_.n_shards), inputs = inputs_of(lines);
      list(frame, inputs, false, scratch);
      bool keeps_zeros = false;
      for_each_block(shard_of(n_, config_.nr, config_.n_shards, task % config_.n_shards), config_.nr, [&](Range n) {
        while (!multiply_panel(frame, lines, inputs, n, keeps_zeros, scratch))
          list(frame, inputs, keeps_zeros = true, scratch);
        store_panel(frame, lines, n, scratch);
      });
    });
  }

 private:
  static constexpr int64_t kMostUpcoming = 1024;

  Range lines_of(int64_t shard) const {
    return shard_of(conv_.images.batch * conv_.height, 1, config_.m_shards, shard);
  }

  // The lines of the images that those of the results need.
  Range inputs_of(Range lines) const {
    const PaddedImages& images = conv_.images;
    const auto edge = [&](int64_t line, int64_t past) {
      return line / conv_.height * images.height +
             std::clamp<int64_t>(line % conv_.height + past - images.top, 0, images.height);
    };
    return {edge(lines.first, 0), edge(lines.end - 1, conv_.filter_height)};
  }

  // By blocks of channels, and within those by pixel.
  void list(const Frame& frame, Range inputs, bool keeps_zeros, std::byte* scratch) const {
    const int64_t channels = conv_.images.channels, pixels = inputs.size() * conv_.images.width;
    int32_t* const starts = at<int32_t>(scratch, room_.starts);
    *starts = 0;
    for_each_block({0, channels}, config_.kc, [&](Range k) {
      kernels_.list_nonzeros(frame.operand(0) + inputs.first * conv_.images.width * channels + k.first, channels,
                             pixels, k.size(), block_rows_.data(), keeps_zeros, at<SparseEntry>(scratch, room_.entries),
                             starts + k.first / config_.kc * pixels);
    });
  }

  // The weights of one row of taps, some channels and a panel.
  struct Block {
    int64_t tap_row;
    Range k, n;
  };

  // Calls body(from, to, rows, columns). A pixel reaches its leftmost result through the last tap of a row.
  void for_each_piece(const Frame& frame, const Block& block, float* out, const auto& body) const {
    const auto& [tap_row, k, n] = block;
    const int64_t width = conv_.filter_width, taps = conv_.filter_height * width;
    for (int64_t place = 0; place < width; ++place) {
      const int64_t tap = (tap_row + 1) * width - 1 - place,
                    first = (conv_.is_turned ? taps - 1 - tap : tap) * conv_.images.channels + k.first;
      const Grid to{out + place * config_.nr, block_stride_, 1};
      if (b_is_packed_) {
        for_each_packed_piece(tile_, frame.operand(1), b_rows_.count(), {first, first + k.size()}, n, to, body);
        continue;
      }
      float* const corner = frame.operand(1) + b_rows_.at(first) + n.first * b_column_stride_;
      body(Grid{corner, b_rows_.inner_stride(), b_column_stride_}, to, k.size(), n.size());
    }
  }

  Block after(Block block) const {
    const int64_t channels = conv_.images.channels;
    if (++block.tap_row < conv_.filter_height) return block;
    if (block.k.end < channels) return {0, {block.k.end, std::min(block.k.end + config_.kc, channels)}, block.n};
    return {0, {0, config_.kc}, {block.n.end, std::min(block.n.end + config_.nr, n_)}};
  }

  // Lists the block's cache lines in whole multiples of `pixels`, and returns the multiple.
  int64_t list_lines(const Frame& frame, const Block& block, int64_t pixels, std::byte* scratch) const {
    const void** const lines = at<const void*>(scratch, room_.upcoming);
    int64_t count = 0;
    for_each_piece(frame, block, at(scratch, room_.block), [&](Grid from, const Grid&, int64_t rows, int64_t columns) {
      if (from.column_stride != 1) std::swap(rows, columns), std::swap(from.row_stride, from.column_stride);
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t column = 0; column < columns && count < kMostUpcoming; column += kMaxWidth)
          lines[count++] = static_cast<float*>(from.data) + row * from.row_stride + column;
      }
    });
    std::fill(lines + count, lines + round_up(count, pixels), scratch);
    return ceil_div(count, pixels);
  }

  // Gives up if zeros were left out and a weight is not finite.
  bool multiply_panel(const Frame& frame, Range lines, Range inputs, Range n, bool keeps_zeros,
                      std::byte* scratch) const {
    const PaddedImages& images = conv_.images;
    float *const weights = at(scratch, room_.block), *const sums = at(scratch, room_.sums);
    std::fill_n(weights, config_.kc * block_stride_, 0.0f);
    std::fill_n(sums, lines.size() * line_floats_, 0.0f);
    SparseBlock args{.entries = at<SparseEntry>(scratch, room_.entries),
                     .rows = images.width,
                     .b = weights,
                     .columns = conv_.filter_width * config_.nr,
                     .c_stride = config_.nr,
                     .accumulates = true};
    for (Block block{0, {0, config_.kc}, n}; block.n == n; block = after(block)) {
      for_each_piece(frame, block, weights, kernels_.load[static_cast<int>(DType::Float32)]);
      if (!keeps_zeros && !kernels_.all_finite(weights, block.k.size() * block_stride_)) return false;
      const int32_t* const starts =
          at<int32_t>(scratch, room_.starts) + block.k.first / config_.kc * inputs.size() * images.width;
      if (fetches_ahead_)
        args.upcoming_per_row = list_lines(frame, after(block), ceil_div(lines.size(), 2) * images.width, scratch);
      args.upcoming = at<const void*>(scratch, room_.upcoming);
      int64_t done = 0;
      for (int64_t line = lines.first, image = line / conv_.height, y = line % conv_.height; line < lines.end; ++line) {
        if (const int64_t source = y + block.tap_row - images.top; source >= 0 && source < images.height) {
          if (done++ == ceil_div(lines.size(), 2)) args.upcoming_per_row = 0;
          args.starts = starts + (image * images.height + source - inputs.first) * images.width;
          args.c = sums + (line - lines.first) * line_floats_;
          kernels_.sparse_rows(args);
          args.upcoming += args.upcoming_per_row * images.width;
        }
        if (++y == conv_.height) y = 0, ++image;
      }
    }
    return true;
  }

  void store_panel(const Frame& frame, Range lines, Range n, std::byte* scratch) const {
    float* sums = at(scratch, room_.sums) + (conv_.filter_width - 1 - conv_.images.left) * config_.nr;
    const int64_t together = line_floats_ == conv_.width * config_.nr ? lines.size() : 1;
    for (int64_t line = lines.first; line < lines.end; line += together, sums += line_floats_)
      write_results(frame, sums, {line * conv_.width, (line + together) * conv_.width}, n, scratch);
  }

  GemmProblem::Plain conv_;
  Tile tile_;
  Offsets b_rows_;
  bool b_is_packed_, fetches_ahead_;
  int64_t b_column_stride_, n_, block_stride_, line_floats_;
  std::vector<int32_t> block_rows_;
  struct {
    int64_t block, sums, starts, upcoming, entries = 0;
  } room_{};  // Offsets into a thread's scratch memory.
};

}  // namespace

std::unique_ptr<SparseWay> sparse_convolution(const KernelStep& step, const GemmProblem& problem, const Tile& tile,
                                              const SparseConfig& config, const Setting& setting) {
  return std::make_unique<SparseConvolution>(step, problem, tile, config, setting);
}

}  // namespace gradloom::cpu

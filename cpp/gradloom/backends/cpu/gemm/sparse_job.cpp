// Matrix products in which one operand turns out to be mostly zeros, as one-hot rows and many images are. Each run
// samples both operands, and skips the zeros of one if that is faster. Only the order of the sums changes.
#include <utility>

#include "gradloom/backends/cpu/gemm/blocking.h"
#include "gradloom/backends/cpu/maps/map_program.h"
#include "gradloom/ops/matmul.h"

namespace gradloom::cpu {
namespace {

// Below this many multiply-adds, sampling would be a noticeable part of a dense product.
constexpr double kLeastProducts = 16e6;
// The most that a task covers at once.
constexpr int64_t kMostLines = 256, kMostGroups = 8, kMostChunks = 16;
// A chunk of depth by a group of columns of the dense operand stays in level 1.
constexpr int64_t kPieceFloats = 6144;

// A product as `lines` rows of a sparse operand times a dense one. If b is the sparse one, that is the transpose.
class SparseProduct {
 public:
  SparseProduct(const KernelStep& step, const ProductForm& form, const Setting& setting, bool is_transposed)
      : kernels_(setting.kernels),
        is_transposed_(is_transposed),
        lines_(is_transposed ? form.columns : form.rows()),
        columns_(is_transposed ? form.rows() : form.columns),
        depth_(form.depth()),
        group_(kernels_.sparse_vectors * kernels_.width),
        chunk_(kPieceFloats / group_) {
    const ProductForm::Part& part = form.parts[0];
    sparse_ = {part.a_rows.inner_stride(), part.a_depth.inner_stride()};
    dense_ = {form.b_column_stride, part.b_depth.inner_stride()};
    if (is_transposed) std::swap(sparse_, dense_);
    if (step.has_packed_weights) panel_width_ = Panels(form, kernels_).width;
    const int64_t groups = ceil_div(columns_, group_);
    line_shares_ = ceil_div(lines_, kMostLines);
    const int64_t wanted = setting.threads > 1 ? 2 * setting.threads : 1;
    column_shares_ = std::clamp(ceil_div(wanted, line_shares_), ceil_div(groups, kMostGroups), groups);
    line_shares_ = std::max(line_shares_, std::min(ceil_div(wanted, column_shares_), lines_ / 32));
    lay_out_scratch(step, setting);
  }

  int64_t scratch_bytes() const { return room_.end; }

  // The time that it would take, as a share of a dense product's, by a rough model in cycles.
  double cost(double density) const {
    const auto lines = static_cast<double>(lines_), columns = static_cast<double>(columns_),
               depth = static_cast<double>(depth_);
    const double listing = ((sparse_.down == 1 ? 0.6 : 1.2) + 3 * density) * lines * depth *
                           static_cast<double>(column_shares_),
                 copying = 0.7 * depth * columns * static_cast<double>(line_shares_),
                 per_vector = depth * density * 0.8 + static_cast<double>(ceil_div(depth_, chunk_)) * 3.5,
                 sums = lines * columns * (per_vector / kernels_.width + (is_transposed_ ? 1 : 0.4));
    return (listing + copying + sums) / (0.55 * lines * columns * depth / kernels_.width);
  }

  // From samples at fixed places, so that equal operands always take the same path.
  double sampled_cost(const Frame& frame) const {
    constexpr int kRounds = 8, kSamples = 48;
    uint64_t state = 0;
    const auto below = [&](int64_t count) {
      state = state * 6364136223846793005 + 1442695040888963407;
      return static_cast<int64_t>((state >> 33) * count >> 31);
    };
    int nonzeros = 0, samples = 0;
    while (samples < kRounds * kSamples && 2 * nonzeros <= samples) {
      for (const int end = samples + kSamples; samples < end; ++samples) {
        const int64_t line = below(lines_);
        nonzeros += *sparse_at(frame, line, below(depth_)) != 0;
      }
    }
    return cost(static_cast<double>(nonzeros) / samples);
  }

  void run(const Frame& frame) const {
    frame.for_each_task(line_shares_ * column_shares_, [&](int64_t task, std::byte* scratch) {
      run_task(frame, share_of(lines_, 1, line_shares_, task / column_shares_),
               share_of(columns_, group_, column_shares_, task % column_shares_), scratch);
    });
  }

 private:
  struct Strides {
    int64_t across, down;  // Between lines or columns, and along the depth.
  };

  // The entries of line i are those from starts[i] to starts[i + 1].
  struct Lists {
    SparseEntry* entries;
    int32_t* starts;
  };

  void lay_out_scratch(const KernelStep& step, const Setting& setting) {
    const int64_t lines = ceil_div(lines_, line_shares_),
                  columns = ceil_div(ceil_div(columns_, group_), column_shares_) * group_,
                  chunks = std::min(ceil_div(depth_, chunk_), kMostChunks) + 1;
    sums_stride_ = columns | 16;
    results_stride_ = is_transposed_ ? lines : sums_stride_;
    const auto take = [&](int64_t bytes) { return std::exchange(room_.end, room_.end + round_up(bytes, 64)); };
    room_.piece = take(kPieceFloats * sizeof(float));
    room_.starts = take((chunks * lines + 1) * sizeof(int32_t));
    room_.sums = take(lines * sums_stride_ * sizeof(float));
    if (step.epilogue) {
      const int64_t block_columns = is_transposed_ ? lines : std::min(columns, columns_);
      room_.epilogue = take(epilogue_.emplace(step, setting.kernels, results_stride_, block_columns).scratch_bytes());
      if (is_transposed_) room_.results = take(lines * columns * sizeof(float));
    }
    room_.entries = take((chunks * lines * chunk_ + 1) * sizeof(SparseEntry));
  }

  void copy(const Grid& from, const Grid& to, int64_t rows, int64_t columns) const {
    kernels_.load[static_cast<int>(DType::Float32)](from, to, rows, columns);
  }

  // Lists a few chunks of depth, one after another. `buffer` has room for a piece.
  void list_nonzeros(const Frame& frame, Range lines, Range depth, float* buffer, Lists lists) const {
    SparseEntry* end = lists.entries;
    *lists.starts = 0;
    for_each_block(depth, chunk_, [&](Range chunk) {
      for_each_block(lines, group_, [&](Range some) {
        float* values = sparse_at(frame, some.first, chunk.first);
        int64_t stride = sparse_.across;
        if (sparse_.down != 1) {
          copy({values, stride, sparse_.down}, {buffer, chunk_, 1}, some.size(), chunk.size());
          values = buffer;
          stride = chunk_;
        }
        for (int64_t line = 0; line < some.size(); ++line) {
          end = kernels_.list_nonzeros(values + line * stride, chunk.size(), end);
          *++lists.starts = static_cast<int32_t>(end - lists.entries);
        }
      });
    });
  }

  void list_all(const Frame& frame, Range lines, Range chunk, Lists lists) const {
    int32_t count = *lists.starts;
    for (int64_t line = lines.first; line < lines.end; ++line) {
      for (int64_t step = 0; step < chunk.size(); ++step)
        lists.entries[count++] = {*sparse_at(frame, line, chunk.first + step), static_cast<int32_t>(step * group_)};
      *++lists.starts = count;
    }
  }

  float* sparse_at(const Frame& frame, int64_t line, int64_t step) const {
    return frame.operand(is_transposed_) + line * sparse_.across + step * sparse_.down;
  }

  // Copies a piece of the dense operand, and says whether all of it is finite.
  bool copy_piece(const Frame& frame, Range chunk, Range columns, float* piece) const {
    float* const dense = frame.operand(!is_transposed_);
    if (columns.size() < group_) std::fill_n(piece, chunk.size() * group_, 0.0f);
    if (panel_width_ == 0) {
      copy({dense + chunk.first * dense_.down + columns.first * dense_.across, dense_.down, dense_.across},
           {piece, group_, 1}, chunk.size(), columns.size());
    }
    for (int64_t column = columns.first; panel_width_ > 0 && column < columns.end;) {
      const int64_t within = column % panel_width_, count = std::min(panel_width_ - within, columns.end - column);
      copy({dense + (column - within) * depth_ + chunk.first * panel_width_ + within, panel_width_, 1},
           {piece + column - columns.first, group_, 1}, chunk.size(), count);
      column += count;
    }
    return kernels_.all_finite(piece, chunk.size() * group_);
  }

  void run_task(const Frame& frame, Range lines, Range columns, std::byte* scratch) const {
    auto* const piece = reinterpret_cast<float*>(scratch + room_.piece);
    auto* const sums = reinterpret_cast<float*>(scratch + room_.sums);
    const Lists first{reinterpret_cast<SparseEntry*>(scratch + room_.entries),
                      reinterpret_cast<int32_t*>(scratch + room_.starts)};
    for_each_block({0, depth_}, kMostChunks * chunk_, [&](Range depth) {
      list_nonzeros(frame, lines, depth, piece, first);
      const Lists spare{first.entries, first.starts + ceil_div(depth.size(), chunk_) * lines.size()};
      for_each_block(columns, group_, [&](Range group) {
        for_each_block(depth, chunk_, [&](Range chunk) {
          const int32_t* starts = first.starts + (chunk.first - depth.first) / chunk_ * lines.size();
          // Zero times infinity or NaN is NaN, so there no zero may be skipped.
          if (!copy_piece(frame, chunk, group, piece)) {
            list_all(frame, lines, chunk, spare);
            starts = spare.starts;
          }
          kernels_.sparse_rows({first.entries, starts, lines.size(), piece, group.size(),
                                sums + group.first - columns.first, sums_stride_, chunk.first > 0});
        });
      });
    });
    finish(frame, lines, columns, scratch);
  }

  void finish(const Frame& frame, Range lines, Range columns, std::byte* scratch) const {
    auto* results = reinterpret_cast<float*>(scratch + room_.sums);
    const auto [m, n] = is_transposed_ ? std::pair(columns, lines) : std::pair(lines, columns);
    const Grid sums = is_transposed_ ? Grid{results, 1, sums_stride_} : Grid{results, sums_stride_, 1};
    if (!epilogue_) {
      const int64_t stride = is_transposed_ ? lines_ : columns_;
      return copy(sums, {frame.operand(2) + m.first * stride + n.first, stride, 1}, m.size(), n.size());
    }
    if (is_transposed_) {
      results = reinterpret_cast<float*>(scratch + room_.results);
      copy(sums, {results, results_stride_, 1}, m.size(), n.size());
    }
    epilogue_->run(frame.operands + FinishOperands::kFirst, results, m.first, m.size(), n.first, n.size(),
                   scratch + room_.epilogue);
  }

  const Kernels& kernels_;
  bool is_transposed_;
  int64_t lines_, columns_, depth_, group_, chunk_;
  Strides sparse_, dense_;
  int64_t panel_width_ = 0;  // If the dense operand is packed.
  int64_t line_shares_, column_shares_, sums_stride_, results_stride_;
  std::optional<BlockEpilogue> epilogue_;
  struct {
    int64_t piece, starts, sums, epilogue, results, entries, end;
  } room_{};  // Offsets into a thread's scratch memory.
};

// The model is rough, so it must promise a clear gain.
constexpr double kMostCost = 0.85;

class SparseOrDenseJob final : public Job {
 public:
  SparseOrDenseJob(std::vector<SparseProduct> ways, JobPtr dense) : ways_(std::move(ways)), dense_(std::move(dense)) {
    workspace_bytes = dense_->workspace_bytes;
    scratch_bytes = dense_->scratch_bytes;
    for (const SparseProduct& way : ways_) scratch_bytes = std::max(scratch_bytes, way.scratch_bytes());
  }

  void run(const Frame& frame) const override {
    const SparseProduct* best = nullptr;
    double least = kMostCost;
    for (const SparseProduct& way : ways_) {
      if (const double cost = way.sampled_cost(frame); cost < least) {
        least = cost;
        best = &way;
      }
    }
    best ? best->run(frame) : dense_->run(frame);
  }

 private:
  std::vector<SparseProduct> ways_;
  JobPtr dense_;
};

}  // namespace

JobPtr skipping_zeros(JobPtr dense, const KernelStep& step, const Setting& setting) {
  if (step.op != &kMatmul || step.sums_over_batch || step.shape().size() != 2) return dense;
  const int64_t depth = step.inputs[0].layout.shape[1];
  if (static_cast<double>(element_count(step.shape())) * static_cast<double>(depth) < kLeastProducts) return dense;
  const ProductForm form(step);
  std::vector<SparseProduct> ways;
  for (const bool is_transposed : {false, true}) {
    if (is_transposed && step.has_packed_weights) continue;
    SparseProduct way(step, form, setting, is_transposed);
    if (way.cost(0) < kMostCost) ways.push_back(std::move(way));
  }
  return ways.empty() ? std::move(dense) : std::make_unique<SparseOrDenseJob>(std::move(ways), std::move(dense));
}

}  // namespace gradloom::cpu

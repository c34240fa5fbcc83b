// Matrix products in which one operand turns out to be mostly zeros, as one-hot rows and many images are. Each run
// samples both operands, and skips the zeros of one if that is faster. Only the order of the sums changes.
#include <atomic>

#include "gradloom/backends/cpu/gemm/jobs.h"
#include "gradloom/backends/cpu/maps/map_program.h"

namespace gradloom::cpu {
namespace {

std::atomic<int64_t> sparse_products = 0;

// A sparse float32 a times a dense b. Both are named after any transposition.
class SparseProduct {
 public:
  SparseProduct(const KernelStep& step, const GemmProblem& problem, const Tile& tile, const SparseConfig& config,
                const Setting& setting)
      : kernels_(setting.kernels),
        config_(config),
        pair_(problem, config.is_transposed),
        packed_nr_(problem.b_is_packed ? tile.nr : 0) {
    lay_out_scratch(step);
  }

  int64_t scratch_bytes() const { return room_.end; }

  // From samples at fixed places, so that equal operands always take the same path. A dense operand shows in one round.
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
        const int64_t row = below(pair_.m);
        nonzeros += *a_at(frame, row, below(pair_.k)) != 0;
      }
    }
    return config_.cost(static_cast<double>(nonzeros) / samples);
  }

  void run(const Frame& frame) const {
    sparse_products.fetch_add(1, std::memory_order_relaxed);
    frame.for_each_task(config_.m_shards * config_.n_shards, [&](int64_t task, std::byte* scratch) {
      run_task(frame, shard_of(pair_.m, 1, config_.m_shards, task / config_.n_shards),
               shard_of(pair_.n, config_.nr, config_.n_shards, task % config_.n_shards), scratch);
    });
  }

 private:
  // The entries of row i are those from starts[i] to starts[i + 1].
  struct Lists {
    SparseEntry* entries;
    int32_t* starts;
  };

  void lay_out_scratch(const KernelStep& step) {
    const int64_t nr = config_.nr, kc = config_.kc, m = ceil_div(pair_.m, config_.m_shards),
                  n = ceil_div(ceil_div(pair_.n, nr), config_.n_shards) * nr,
                  blocks = std::min(ceil_div(pair_.k, kc), SparseConfig::kListedBlocks) + 1;
    sums_stride_ = staggered(n);
    results_stride_ = config_.is_transposed ? m : sums_stride_;
    const auto take = [&](int64_t bytes) { return reserve(room_.end, bytes); };
    room_.block = take(kc * nr * sizeof(float));
    room_.starts = take((blocks * m + 1) * sizeof(int32_t));
    room_.sums = take(m * sums_stride_ * sizeof(float));
    if (step.epilogue) {
      const int64_t columns = config_.is_transposed ? m : std::min(n, pair_.n);
      room_.epilogue = take(epilogue_.emplace(step, kernels_, results_stride_, columns).scratch_bytes());
      if (config_.is_transposed) room_.results = take(m * n * sizeof(float));
    }
    room_.entries = take((blocks * m * kc + 1) * sizeof(SparseEntry));
  }

  void copy(const Grid& from, const Grid& to, int64_t rows, int64_t columns) const {
    kernels_.load[static_cast<int>(DType::Float32)](from, to, rows, columns);
  }

  float* a_at(const Frame& frame, int64_t row, int64_t column) const {
    return static_cast<float*>(pair_.a.from(frame, row, column).data);
  }

  // Lists a few blocks of K, one after another. `buffer` has room for KC by NR floats.
  void list_nonzeros(const Frame& frame, Range m, Range steps, float* buffer, Lists lists) const {
    SparseEntry* end = lists.entries;
    *lists.starts = 0;
    for_each_block(steps, config_.kc, [&](Range k) {
      for_each_block(m, config_.nr, [&](Range rows) {
        Grid values = pair_.a.from(frame, rows.first, k.first);
        if (values.column_stride != 1) {
          const Grid by_rows{buffer, config_.kc, 1};
          copy(std::exchange(values, by_rows), by_rows, rows.size(), k.size());
        }
        for (int64_t row = 0; row < rows.size(); ++row) {
          end = kernels_.list_nonzeros(static_cast<float*>(values.data) + row * values.row_stride, k.size(), end);
          *++lists.starts = static_cast<int32_t>(end - lists.entries);
        }
      });
    });
  }

  void list_all(const Frame& frame, Range m, Range k, Lists lists) const {
    int32_t count = *lists.starts;
    for (int64_t row = m.first; row < m.end; ++row) {
      for (int64_t step = 0; step < k.size(); ++step)
        lists.entries[count++] = {*a_at(frame, row, k.first + step), static_cast<int32_t>(step * config_.nr)};
      *++lists.starts = count;
    }
  }

  // Copies a block of b, and says whether all of it is finite.
  bool copy_block(const Frame& frame, Range k, Range n, float* block) const {
    const int64_t nr = config_.nr;
    if (n.size() < nr) std::fill_n(block, k.size() * nr, 0.0f);
    if (packed_nr_ == 0)
      pair_.b.type.loader_in(kernels_)(pair_.b.from(frame, k.first, n.first), {block, nr, 1}, k.size(), n.size());
    for (int64_t column = n.first; packed_nr_ > 0 && column < n.end;) {
      const int64_t within = column % packed_nr_, count = std::min(packed_nr_ - within, n.end - column);
      copy({frame.operand(1) + (column - within) * pair_.k + k.first * packed_nr_ + within, packed_nr_, 1},
           {block + column - n.first, nr, 1}, k.size(), count);
      column += count;
    }
    return kernels_.all_finite(block, k.size() * nr);
  }

  void run_task(const Frame& frame, Range m, Range columns, std::byte* scratch) const {
    const int64_t kc = config_.kc;
    auto* const block = reinterpret_cast<float*>(scratch + room_.block);
    auto* const sums = reinterpret_cast<float*>(scratch + room_.sums);
    const Lists first{reinterpret_cast<SparseEntry*>(scratch + room_.entries),
                      reinterpret_cast<int32_t*>(scratch + room_.starts)};
    for_each_block({0, pair_.k}, SparseConfig::kListedBlocks * kc, [&](Range steps) {
      list_nonzeros(frame, m, steps, block, first);
      const Lists spare{first.entries, first.starts + ceil_div(steps.size(), kc) * m.size()};
      for_each_block(columns, config_.nr, [&](Range n) {
        for_each_block(steps, kc, [&](Range k) {
          const int32_t* starts = first.starts + (k.first - steps.first) / kc * m.size();
          // Zero times infinity or NaN is NaN, so there no zero may be skipped.
          if (!copy_block(frame, k, n, block)) {
            list_all(frame, m, k, spare);
            starts = spare.starts;
          }
          kernels_.sparse_rows({first.entries, starts, m.size(), block, n.size(), sums + n.first - columns.first,
                                sums_stride_, k.first > 0});
        });
      });
    });
    if (config_.is_transposed)
      store(frame, columns, m, {sums, 1, sums_stride_}, scratch);
    else
      store(frame, m, columns, {sums, sums_stride_, 1}, scratch);
  }

  // `m` and `n` are the output's.
  void store(const Frame& frame, Range m, Range n, const Grid& sums, std::byte* scratch) const {
    if (!epilogue_) {
      const int64_t stride = config_.is_transposed ? pair_.m : pair_.n;
      return copy(sums, {frame.operand(2) + m.first * stride + n.first, stride, 1}, m.size(), n.size());
    }
    auto* const results = reinterpret_cast<float*>(scratch + (config_.is_transposed ? room_.results : room_.sums));
    if (config_.is_transposed) copy(sums, {results, results_stride_, 1}, m.size(), n.size());
    epilogue_->run(frame.operands + EpilogueOperands::kFirst, results, m.first, m.size(), n.first, n.size(),
                   scratch + room_.epilogue);
  }

  const Kernels& kernels_;
  SparseConfig config_;
  MatrixPair pair_;
  int64_t packed_nr_;  // The width of b's panels, or 0 if it is not packed.
  int64_t sums_stride_, results_stride_;
  std::optional<MapEpilogue> epilogue_;
  struct {
    int64_t block, starts, sums, epilogue, results, entries, end;
  } room_{};  // Offsets into a thread's scratch memory.
};

class SparseOrDenseJob final : public Job {
 public:
  SparseOrDenseJob(std::vector<SparseProduct> ways, JobPtr dense) : ways_(std::move(ways)), dense_(std::move(dense)) {
    workspace_bytes = dense_->workspace_bytes;
    scratch_bytes = dense_->scratch_bytes;
    for (const SparseProduct& way : ways_) scratch_bytes = std::max(scratch_bytes, way.scratch_bytes());
  }

  void run(const Frame& frame) const override {
    const SparseProduct* best = nullptr;
    double least = 1;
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

JobPtr sparse_or_dense_job(const KernelStep& step, const GemmProblem& problem, const ProductConfig& config,
                           const Setting& setting, JobPtr dense) {
  std::vector<SparseProduct> ways;
  for (const SparseConfig& way : config.sparse) ways.emplace_back(step, problem, config.tile, way, setting);
  return std::make_unique<SparseOrDenseJob>(std::move(ways), std::move(dense));
}

int64_t sparse_product_count() { return sparse_products; }

}  // namespace gradloom::cpu

// A sparse float32 a times a dense b. Both are named after any transposition.
#include "gradloom/backends/cpu/gemm/sparse_parts.h"

namespace gradloom::cpu {
namespace {

class SparseMatmul final : public SparseWay {
 public:
  SparseMatmul(const KernelStep& step, const GemmProblem& problem, const MatrixPair& pair, const Tile& tile,
               const SparseConfig& config, const Setting& setting)
      : SparseWay(config, setting, pair.a, pair.m, pair.k),
        pair_(pair),
        tile_(tile),
        b_is_packed_(problem.b_is_packed),
        block_rows_(rows_at_every(config.nr, config.kc)) {
    const int64_t nr = config.nr, kc = config.kc, m = ceil_div(pair.m, config.m_shards),
                  n = ceil_div(ceil_div(pair.n, nr), config.n_shards) * nr,
                  blocks = std::min(ceil_div(pair.k, kc), SparseConfig::kListedBlocks) + 1;
    sums_stride_ = staggered(n);
    results_stride_ = config.is_transposed ? m : sums_stride_;
    room_ = {take<float>(kc * nr), take<int32_t>(blocks * m + 1), take<float>(m * sums_stride_),
             take<float>(config.is_transposed ? m * n : 0)};
    prepare_results(step, problem, results_stride_, config.is_transposed ? m : std::min(n, pair.n));
    room_.entries = take_entries(blocks * m * kc);
  }

  void run(const Frame& frame) const override {
    frame.for_each_task(config_.m_shards * config_.n_shards, [&](int64_t task, std::byte* scratch) {
      run_task(frame, shard_of(pair_.m, 1, config_.m_shards, task / config_.n_shards),
               shard_of(pair_.n, config_.nr, config_.n_shards, task % config_.n_shards), scratch);
    });
  }

 private:
  // It may overwrite the block of b.
  void list_block(const Frame& frame, Range m, Range k, bool keeps_zeros, int32_t* starts, std::byte* scratch) const {
    for_each_block(m, config_.nr, [&](Range rows) {
      Grid values = pair_.a.from(frame, rows.first, k.first);
      if (values.column_stride != 1) {
        const Grid by_rows{scratch + room_.block, config_.kc, 1};
        copy(std::exchange(values, by_rows), by_rows, rows.size(), k.size());
      }
      kernels_.list_nonzeros(static_cast<float*>(values.data), values.row_stride, rows.size(), k.size(),
                             block_rows_.data(), keeps_zeros, at<SparseEntry>(scratch, room_.entries),
                             starts + rows.first - m.first);
    });
  }

  // Says whether all of the block is finite.
  bool copy_block(const Frame& frame, Range k, Range n, float* block) const {
    const Grid to{block, config_.nr, 1};
    if (n.size() < config_.nr) std::fill_n(block, k.size() * config_.nr, 0.0f);
    if (b_is_packed_)
      for_each_packed_piece(tile_, frame.operand(1), pair_.k, k, n, to,
                            kernels_.load[static_cast<int>(DType::Float32)]);
    else
      pair_.b.type.loader_in(kernels_)(pair_.b.from(frame, k.first, n.first), to, k.size(), n.size());
    return kernels_.all_finite(block, k.size() * config_.nr);
  }

  void run_task(const Frame& frame, Range m, Range columns, std::byte* scratch) const {
    const int64_t kc = config_.kc;
    float *const block = at(scratch, room_.block), *const sums = at(scratch, room_.sums);
    int32_t* const first_starts = at<int32_t>(scratch, room_.starts);
    for_each_block({0, pair_.k}, SparseConfig::kListedBlocks * kc, [&](Range steps) {
      const auto starts_of = [&](int64_t step) { return first_starts + ceil_div(step - steps.first, kc) * m.size(); };
      *first_starts = 0;
      for_each_block(steps, kc, [&](Range k) { list_block(frame, m, k, false, starts_of(k.first), scratch); });
      for_each_block(columns, config_.nr, [&](Range n) {
        for_each_block(steps, kc, [&](Range k) {
          int32_t* starts = starts_of(k.first);
          if (!copy_block(frame, k, n, block)) {
            list_block(frame, m, k, true, starts = starts_of(steps.end), scratch);
            copy_block(frame, k, n, block);
          }
          kernels_.sparse_rows({at<SparseEntry>(scratch, room_.entries), starts, m.size(), block, n.size(),
                                sums + n.first - columns.first, sums_stride_, k.first > 0});
        });
      });
    });
    if (!config_.is_transposed) return write_results(frame, sums, m, columns, scratch);
    float* const results = at(scratch, room_.results);
    copy({sums, 1, sums_stride_}, {results, results_stride_, 1}, columns.size(), m.size());
    write_results(frame, results, columns, m, scratch);
  }

  MatrixPair pair_;
  Tile tile_;
  bool b_is_packed_;
  std::vector<int32_t> block_rows_;
  int64_t sums_stride_, results_stride_;
  struct {
    int64_t block, starts, sums, results, entries = 0;
  } room_{};  // Offsets into a thread's scratch memory.
};

}  // namespace

std::unique_ptr<SparseWay> sparse_matmul(const KernelStep& step, const GemmProblem& problem, const Tile& tile,
                                         const SparseConfig& config, const Setting& setting) {
  return std::make_unique<SparseMatmul>(step, problem, MatrixPair(problem, config.is_transposed), tile, config,
                                        setting);
}

}  // namespace gradloom::cpu

// Products in which one operand turns out to be mostly zeros, as one-hot rows, a ReLU's results and a max pool's
// gradient are. Each run samples the operands, and skips the zeros of one if that is faster. Only the order of the sums
// changes. Zero times infinity or NaN is NaN, so beside those the zeros are kept.
#include <atomic>
#include <cmath>

#include "gradloom/backends/cpu/gemm/jobs.h"
#include "gradloom/backends/cpu/gemm/sparse_parts.h"

namespace gradloom::cpu {
namespace {

std::atomic<int64_t> sparse_products = 0;

class SparseOrDenseJob final : public Job {
 public:
  SparseOrDenseJob(std::vector<std::unique_ptr<SparseWay>> ways, JobPtr dense)
      : ways_(std::move(ways)), dense_(std::move(dense)) {
    workspace_bytes = dense_->workspace_bytes;
    scratch_bytes = dense_->scratch_bytes;
    for (const auto& way : ways_) {
      workspace_bytes = std::max(workspace_bytes, way->workspace_bytes);
      scratch_bytes = std::max(scratch_bytes, way->scratch_bytes);
    }
  }

  void run(const Frame& frame) const override {
    const Job* best = dense_.get();
    double least = 1;
    for (const auto& way : ways_) {
      if (const double cost = way->sampled_cost(frame); cost < least) {
        least = cost;
        best = way.get();
      }
    }
    if (least < 1) sparse_products.fetch_add(1, std::memory_order_relaxed);
    best->run(frame);
  }

 private:
  std::vector<std::unique_ptr<SparseWay>> ways_;
  JobPtr dense_;
};

}  // namespace

SparseWay::SparseWay(const SparseConfig& config, const Setting& setting, MatrixPair::Matrix values, int64_t rows,
                     int64_t columns)
    : kernels_(setting.kernels),
      config_(config),
      values_(values),
      rows_(rows),
      columns_(columns),
      add_(find_named(setting.kernels.float_maps, "add")) {}

double SparseWay::sampled_cost(const Frame& frame) const {
  constexpr int kRounds = 6, kSamples = 32;
  constexpr double kSlack = 0.6;  // Rounds go on while the cost is less clear than this, over their number.
  uint64_t state = 0;
  const auto below = [&](int64_t count) {
    state = state * 6364136223846793005 + 1442695040888963407;
    return static_cast<int64_t>((state >> 33) * count >> 31);
  };
  int nonzeros = 0;
  for (int round = 1;; ++round) {
    for (int sample = 0; sample < kSamples; ++sample) {
      const int64_t row = below(rows_);
      nonzeros += *static_cast<float*>(values_.from(frame, row, below(columns_)).data) != 0;
    }
    const double cost = config_.cost(static_cast<double>(nonzeros) / (round * kSamples));
    if (round == kRounds || std::abs(cost - 1) * round > kSlack) return cost;
  }
}

void SparseWay::prepare_results(const KernelStep& step, const GemmProblem& problem, int64_t stride, int64_t columns) {
  sums_stride_ = stride;
  output_stride_ = problem.n;
  sums_over_batch_ = problem.sums_over_batch;
  if (step.epilogue)
    epilogue_room_ = take<std::byte>(epilogue_.emplace(step, kernels_, stride, columns).scratch_bytes());
}

void SparseWay::write_results(const Frame& frame, float* sums, Range m, Range n, std::byte* scratch) const {
  if (epilogue_) {
    return epilogue_->run(frame.operands + EpilogueOperands::kFirst, sums, m.first, m.size(), n.first, n.size(),
                          scratch + epilogue_room_);
  }
  float* out = frame.operand(2) + m.first * output_stride_ + n.first;
  if (!sums_over_batch_ || !frame.accumulates)
    return copy({sums, sums_stride_, 1}, {out, output_stride_, 1}, m.size(), n.size());
  const int64_t together = n.size() == sums_stride_ && n.size() == output_stride_ ? m.size() : 1;
  for (int64_t row = 0; row < m.size(); row += together, out += output_stride_, sums += sums_stride_)
    add_(out, {out, -1}, {sums, -1}, {sums, -1}, together * n.size());
}

std::vector<int32_t> rows_at_every(int64_t step, int64_t count) {
  std::vector<int32_t> rows(count);
  for (int64_t i = 0; i < count; ++i) rows[i] = static_cast<int32_t>(i * step);
  return rows;
}

JobPtr sparse_or_dense_job(const KernelStep& step, const GemmProblem& problem, const ProductConfig& config,
                           const Setting& setting, JobPtr dense) {
  const auto make = !problem.plain               ? sparse_matmul
                    : problem.is_filter_gradient ? sparse_filter_gradient
                                                 : sparse_convolution;
  std::vector<std::unique_ptr<SparseWay>> ways;
  for (const SparseConfig& way : config.sparse) ways.push_back(make(step, problem, config.tile, way, setting));
  return std::make_unique<SparseOrDenseJob>(std::move(ways), std::move(dense));
}

int64_t sparse_product_count() { return sparse_products; }

}  // namespace gradloom::cpu

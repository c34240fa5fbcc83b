// Matrix products with a few rows or columns. The large operand is read once, as it lies.
#include "gradloom/backends/cpu/gemm/jobs.h"
#include "gradloom/backends/cpu/maps/map_program.h"

namespace gradloom::cpu {
namespace {

class SkinnyJob final : public Job {
 public:
  SkinnyJob(const KernelStep& step, const GemmProblem& problem, const SkinnyConfig& config, const Setting& setting)
      : config_(config),
        pair_(problem, config.is_transposed),
        items_{problem.a_items, problem.b_items, problem.c_items},
        blocks_(ceil_div(pair_.n, config.nc)) {
    const OperandKernels& kernels = pair_.b.type.kernels_in(setting.kernels);
    kernel_ = config.kernel == SkinnyConfig::Kernel::ByDots ? kernels.skinny_by_dots : kernels.skinny_by_rows;
    if (!step.epilogue) return;
    epilogue_.emplace(step, setting.kernels, problem.n,
                      config.is_transposed ? problem.n : std::min(config.nc, problem.n));
    workspace_bytes = byte_size(DType::Float32, element_count(step.shape()));
    scratch_bytes = epilogue_->scratch_bytes();
  }

  void run(const Frame& frame) const override {
    frame.for_each_range(items_[2].count() * blocks_, config_.tasks,
                         [&](int64_t first, int64_t end, std::byte* scratch) {
                           for (int64_t block = first; block < end; ++block)
                             run_block(frame, block / blocks_, block % blocks_ * config_.nc, scratch);
                         });
  }

 private:
  void run_block(const Frame& frame, int64_t item, int64_t start, std::byte* scratch) const {
    const auto& [m, n, k, a, b] = pair_;
    const int64_t count = std::min(config_.nc, n - start);
    const auto [row_stride, column_stride] =
        config_.is_transposed ? std::array<int64_t, 2>{1, m} : std::array<int64_t, 2>{n, 1};
    float* const sums = (epilogue_ ? reinterpret_cast<float*>(frame.workspace) : frame.operand(2)) +
                        items_[2].at(item) + start * column_stride;
    kernel_(a.from(frame, 0, 0, items_[a.operand].at(item)), b.from(frame, 0, start, items_[b.operand].at(item)),
            {sums, row_stride, column_stride}, m, count, k);
    if (!epilogue_) return;
    std::byte* const* const operands = frame.operands + EpilogueOperands::kFirst;
    if (config_.is_transposed)
      epilogue_->run(operands, sums, item * n + start, count, 0, m, scratch);
    else
      epilogue_->run(operands, sums, item * m, m, start, count, scratch);
  }

  SkinnyConfig config_;
  MatrixPair pair_;
  Offsets items_[3];  // By operand.
  int64_t blocks_;
  SkinnyKernel kernel_;
  std::optional<MapEpilogue> epilogue_;
};

}  // namespace

JobPtr skinny_job(const KernelStep& step, const GemmProblem& problem, const SkinnyConfig& config,
                  const Setting& setting) {
  return std::make_unique<SkinnyJob>(step, problem, config, setting);
}

}  // namespace gradloom::cpu

#include "gradloom/backends/cpu/gemm/gemm.h"

#include "gradloom/backends/cpu/gemm/jobs.h"
#include "gradloom/backends/cpu/gemm/packing.h"

namespace gradloom::cpu {
namespace {

ProductConfig config_once_packed(GemmProblem problem, const Setting& setting) {
  problem.b_is_packed = true;
  return choose_config(problem, setting);
}

}  // namespace

JobPtr product_job(const KernelStep& step, const GemmProblem& problem, const ProductConfig& config,
                   const Setting& setting) {
  JobPtr dense;
  if (const auto* winograd = std::get_if<WinogradConfig>(&config.algorithm))
    dense =
        (problem.is_filter_gradient ? winograd_gradient_job : winograd_job)(problem, config.tile, *winograd, setting);
  else if (const auto* skinny = std::get_if<SkinnyConfig>(&config.algorithm))
    dense = skinny_job(step, problem, *skinny, setting);
  else
    dense = blocked_job(step, problem, config.tile, std::get<BlockedConfig>(config.algorithm), setting);
  return config.sparse.empty() ? std::move(dense)
                               : sparse_or_dense_job(step, problem, config, setting, std::move(dense));
}

JobPtr product_job(const KernelStep& step, const Setting& setting) {
  const GemmProblem problem(step);
  return product_job(step, problem, choose_config(problem, setting), setting);
}

JobPtr pack_job(const PackStep& step, const Setting& setting) {
  const GemmProblem problem(step.product);
  const ProductConfig config = config_once_packed(problem, setting);
  if (const auto* winograd = std::get_if<WinogradConfig>(&config.algorithm))
    return winograd_pack_job(problem, config.tile, *winograd, setting);
  const BPacker packer(problem, config.tile, setting);
  return make_job([=](const Frame& frame) { packer.run(frame, problem, frame.operand(2)); });
}

bool takes_narrow_inputs(const KernelStep& product, const Setting& setting) {
  return element_count(product.shape()) > 0 && should_read_narrow(GemmProblem(product), setting);
}

bool takes_epilogue(const KernelStep& product, const Setting& setting) {
  return should_take_epilogue(GemmProblem(product), setting, product.inputs[0].batch_axis >= 0);
}

// The addend is read by the same tile that first writes its place.
int replaceable_input(const KernelStep& product) {
  const auto epilogue = EpilogueOperands::of(product);
  return epilogue && epilogue->addend >= 0 ? epilogue->addend - EpilogueOperands::kFirst : -1;
}

int64_t packed_bytes(const GemmProblem& problem, const ProductConfig& config, const Setting& setting) {
  const auto* winograd = std::get_if<WinogradConfig>(&config.algorithm);
  return byte_size(DType::Float32, winograd ? winograd_packed_floats(problem, config.tile, *winograd, setting)
                                            : BPacker(problem, config.tile, setting).floats());
}

// Apart from Winograd's side, nothing in the form depends on M, so graphs of all batch sizes share one packed copy.
std::optional<PackedForm> packed_form(const KernelStep& product, const Setting& setting) {
  const GemmProblem problem(product);
  // The second input of a filter's gradient is a batch, not weights.
  if (problem.is_filter_gradient || !should_pack_b_before(problem, setting)) return std::nullopt;
  const ProductConfig config = config_once_packed(problem, setting);
  const auto* winograd = std::get_if<WinogradConfig>(&config.algorithm);
  const int64_t bytes = packed_bytes(problem, config, setting);
  if (bytes == 0) return std::nullopt;
  Ints format{winograd ? winograd->side : 0, config.tile.nr, static_cast<int64_t>(config.tile.kernels->packing),
              problem.n, problem.b_column_stride};
  problem.b_items.describe(format);
  for (const GemmProblem::Part& part : problem.parts) part.b_rows.describe(format);
  return PackedForm{bytes, format, winograd != nullptr};
}

}  // namespace gradloom::cpu

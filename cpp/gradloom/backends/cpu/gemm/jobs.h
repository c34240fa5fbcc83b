// One job per algorithm. The step gives only the epilogue's program.
#pragma once

#include "gradloom/backends/cpu/gemm/config.h"

namespace gradloom::cpu {

// Carries out any config that suits the problem.
JobPtr product_job(const KernelStep& step, const GemmProblem& problem, const ProductConfig& config,
                   const Setting& setting);

JobPtr blocked_job(const KernelStep& step, const GemmProblem& problem, const Tile& tile, const BlockedConfig& config,
                   const Setting& setting);
JobPtr skinny_job(const KernelStep& step, const GemmProblem& problem, const SkinnyConfig& config,
                  const Setting& setting);
JobPtr winograd_job(const GemmProblem& problem, const Tile& tile, const WinogradConfig& config, const Setting& setting);
JobPtr winograd_gradient_job(const GemmProblem& problem, const Tile& tile, const WinogradConfig& config,
                             const Setting& setting);
int64_t winograd_packed_floats(const GemmProblem& problem, const Tile& tile, const WinogradConfig& config,
                               const Setting& setting);
JobPtr winograd_pack_job(const GemmProblem& problem, const Tile& tile, const WinogradConfig& config,
                         const Setting& setting);
// Runs `dense` unless one of the config's sparse ways is cheaper for the operands at hand.
JobPtr sparse_or_dense_job(const KernelStep& step, const GemmProblem& problem, const ProductConfig& config,
                           const Setting& setting, JobPtr dense);

// The size of b once it is packed for this config.
int64_t packed_bytes(const GemmProblem& problem, const ProductConfig& config, const Setting& setting);

// How many times this process has run a product by a sparse way. Results cannot tell.
int64_t sparse_product_count();

}  // namespace gradloom::cpu

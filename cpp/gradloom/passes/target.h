// What a backend asks of the passes.
#pragma once

#include <functional>

#include "gradloom/passes/steps.h"

namespace gradloom {

// Every question may be left unanswered. The default asks for fused maps and no more.
struct Target {
  bool optimizes = true;
  // Whether the backend implements this kernel op. If not, the op's decomposition runs in its place.
  std::function<bool(const OpDef&)> has_kernel{};
  // Whether it can run this product, which has a float16 or bfloat16 input, converting as it reads.
  std::function<bool(const KernelStep&)> takes_narrow_inputs{};
  // Whether it can run this product with the epilogue that it carries.
  std::function<bool(const KernelStep&)> takes_epilogue{};
  // An input of the epilogue that the backend can overwrite with the output as it goes, or -1. A residual sum then
  // touches one block of memory instead of two.
  std::function<int(const KernelStep&)> replaceable_input{};
  // How it would pack this product's weights, or nothing to leave them as they are.
  std::function<std::optional<PackedForm>(const KernelStep&)> packed_form{};
  // The threads that can each carry a slice of the batch, or 0 not to slice, and the cache that each has to itself.
  int64_t threads = 0;
  int64_t cache_bytes = 0;
  // A dead buffer's memory is reused only once this many more bytes have died, so that a backend which runs
  // independent steps side by side does not find them waiting for each other's memory.
  int64_t arena_slack = 0;
};

}  // namespace gradloom

// A Plan is all that a backend sees: steps in order, and where every buffer lies.
#pragma once

#include "gradloom/core/graph.h"
#include "gradloom/passes/steps.h"

namespace gradloom {

inline constexpr int64_t kBufferAlignment = 64;

struct Plan {
  std::vector<BufferInfo> buffers;
  // Runs before the first run, and again after an invariant leaf that it reads has changed.
  std::vector<Step> setup;
  std::vector<Step> steps;
  std::vector<SlicedRun> sliced_runs;  // Over `steps`, in order.
  std::vector<Operand> outputs;

  int64_t arena_bytes = 0, persistent_bytes = 0;
  // Thread i's Slice buffers lie i * slice_bytes after those of thread 0. They are part of the arena.
  int64_t slice_bytes = 0;

  // Each buffer's address in the backend's memory; empty until that is allocated.
  std::vector<std::byte*> addresses;
  std::byte* address_of(const Operand& operand) const {
    return addresses[operand.buffer] + byte_size(operand.dtype, operand.layout.offset);
  }
};

// Runs the passes that `target` asks for, verifying after each, and plans the memory.
Plan make_plan(const Graph& graph, const Target& target);
// Sets the places' sizes and the buffers' offsets, so that buffers alive at once never overlap, unless a step
// takes over the buffer that it names as replaceable.
void plan_memory(Plan& plan, int64_t arena_slack = 0);

}  // namespace gradloom

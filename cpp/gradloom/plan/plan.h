// A Plan is all that a backend sees: steps in order, and where every buffer lies.
#pragma once

#include <algorithm>

#include "gradloom/core/graph.h"
#include "gradloom/passes/target.h"

namespace gradloom {

inline constexpr int64_t kBufferAlignment = 64;

inline int64_t padded_size(const BufferInfo& buffer) {
  return round_up(std::max<int64_t>(buffer.bytes, 1), kBufferAlignment);
}

struct Plan : Schedule {
  int64_t arena_bytes = 0, persistent_bytes = 0;
  // Thread i's Slice buffers lie i * slice_bytes after those of thread 0. They are part of the arena.
  int64_t slice_bytes = 0;

  // Each buffer's address in the backend's memory; empty until that is allocated.
  std::vector<std::byte*> addresses;
  std::byte* address_of(const Operand& operand) const {
    return addresses[operand.buffer] + byte_size(operand.dtype, operand.layout.offset);
  }
};

// No plan that was tried fits a graph's memory budget.
struct BudgetError : MemoryError {
  using MemoryError::MemoryError;
};

// Tight placement takes longer, and gives up the slack and the reuse of warm memory for a smaller arena.
enum class Placement { InOrder, Tight };

// Runs the passes that `target` asks for, verifying after each, and plans the memory.
Plan make_plan(const Graph& graph, const Target& target);
// Sets the places' sizes and the buffers' offsets, so that buffers alive at once never overlap, unless a step
// takes over the buffer that it names as replaceable.
void plan_memory(Plan& plan, int64_t arena_slack = 0, Placement placement = Placement::InOrder);

}  // namespace gradloom

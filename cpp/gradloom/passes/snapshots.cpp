#include <algorithm>

#include "gradloom/core/leaves.h"
#include "gradloom/passes/passes.h"

namespace gradloom {
namespace {

bool overlaps(const BufferInfo& a, const BufferInfo& b) {
  const std::byte *first = a.leaf.storage().buffer()->data(), *second = b.leaf.storage().buffer()->data();
  return a.bytes > 0 && b.bytes > 0 && std::less()(first, second + b.bytes) && std::less()(second, first + a.bytes);
}

// The leaves that are not written, but lie in memory which the run writes under another name.
std::vector<bool> aliased_leaves(const Schedule& schedule) {
  const auto& buffers = schedule.buffers;
  std::vector<bool> is_aliased(buffers.size()), is_written(buffers.size());
  Indices shared;
  for (int buffer = 0; buffer < std::ssize(buffers); ++buffer) {
    if (buffers[buffer].leaf && buffers[buffer].leaf.storage().is_shared()) shared.push_back(buffer);
  }
  if (shared.size() < 2) return is_aliased;
  for (const Step& step : schedule.steps) {
    for (int buffer : step.writes()) is_written[buffer] = true;
  }
  for (int target : shared) {
    for (int other : shared) {
      if (!is_written[target] || other == target || !overlaps(buffers[target], buffers[other])) continue;
      if (is_written[other])
        fail("the graph writes both ", buffers[target].leaf, " and ", buffers[other].leaf, ", which share memory");
      is_aliased[other] = true;
    }
  }
  return is_aliased;
}

}  // namespace

void snapshot_leaves(Schedule& schedule, bool is_frozen) {
  const std::vector<bool> is_aliased = aliased_leaves(schedule);
  if (!is_frozen && std::ranges::count(is_aliased, true) == 0) return;
  std::vector<int> copy_of(schedule.buffers.size(), -1);
  const auto redirect = [&](Operand& operand) {
    const BufferInfo source = schedule.buffers[operand.buffer];
    if (source.place != Place::Leaf || source.bytes == 0) return;
    const bool can_change = !source.leaf.made_by(kConstant) || source.leaf.storage().is_shared();
    if (!is_aliased[operand.buffer] && !(is_frozen && source.is_invariant && can_change)) return;
    if (copy_of[operand.buffer] < 0) {
      const Layout flat = Layout::row_major({source.leaf.count()});
      const Operand copy = schedule.new_operand(operand.dtype, flat);
      schedule.setup.push_back(copy_step({operand.buffer, operand.dtype, flat}, copy));
      copy_of[operand.buffer] = copy.buffer;
    }
    operand.buffer = copy_of[operand.buffer];
  };
  for_each_step(schedule.steps, [&](Step& step) {
    if (auto* pack = step.as<PackStep>()) return redirect(pack->product.inputs[1]);
    std::ranges::for_each(step.computation()->inputs, redirect);
    if (KernelStep* product = step.product(); product && product->epilogue)
      std::ranges::for_each(product->epilogue->inputs, redirect);
  });
}

}  // namespace gradloom

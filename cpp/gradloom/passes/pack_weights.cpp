#include <algorithm>
#include <map>

#include "gradloom/passes/passes.h"

namespace gradloom {
namespace {

// Products with equal keys can share their packed weights.
using PackKey = std::tuple<int, int64_t, Ints, Ints, const OpDef*, std::vector<std::pair<std::string_view, Ints>>>;

PackKey key_of(const Step& product) {
  const auto& [buffer, dtype, layout, batch_axis] = product.inputs[1];
  return {buffer, layout.offset, layout.shape, layout.strides, product.kernel, product.attrs.lists};
}

bool has_weights(const Step& step) {
  return step.kernel && step.kernel->is_product && !step.is_setup && step.inputs[1].batch_axis < 0;
}

}  // namespace

void pack_weights(Schedule& schedule, const Target& target) {
  if (!target.packed_bytes) return;
  // A sliced product counts once per slice, and its weights are packed before its run starts.
  std::vector<size_t> earliest(schedule.steps.size());
  std::vector<int64_t> repeats(schedule.steps.size(), 1);
  for (size_t position = 0; position < earliest.size(); ++position) earliest[position] = position;
  for (const SlicedRun& run : schedule.sliced_runs) {
    std::fill_n(earliest.begin() + run.first, run.count, run.first);
    std::fill_n(repeats.begin() + run.first, run.count, run.slices);
  }
  std::map<PackKey, int64_t> uses;
  for (size_t position = 0; position < earliest.size(); ++position) {
    if (has_weights(schedule.steps[position])) uses[key_of(schedule.steps[position])] += repeats[position];
  }

  std::map<PackKey, int> packed;
  std::multimap<size_t, Step> packs;
  for (size_t position = 0; position < earliest.size(); ++position) {
    Step& product = schedule.steps[position];
    if (!has_weights(product)) continue;
    const PackKey key = key_of(product);
    const bool is_invariant = schedule.buffers[product.inputs[1].buffer].is_invariant;
    const int64_t bytes = is_invariant || uses[key] > 1 ? target.packed_bytes(product) : 0;
    if (bytes == 0) continue;
    if (!packed.contains(key)) {
      Step pack{.kernel = product.kernel,
                .attrs = product.attrs,
                .inputs = product.inputs,
                .packs_weights = true,
                .is_setup = is_invariant};
      pack.inputs[0].batch_axis = -1;
      pack.outputs = {schedule.new_operand(DType::UInt8, Layout::row_major({bytes}))};
      pack.attrs = product.attrs.with("product shape", product.shape());
      packed[key] = pack.outputs[0].buffer;
      packs.emplace(earliest[position], std::move(pack));
    }
    product.inputs[1].buffer = packed[key];
    product.has_packed_weights = true;
  }

  std::vector<Step> steps;
  auto pack = packs.begin();
  auto run = schedule.sliced_runs.begin();
  for (size_t position = 0; position < earliest.size(); ++position) {
    for (; pack != packs.end() && pack->first == position; ++pack) steps.push_back(std::move(pack->second));
    if (run != schedule.sliced_runs.end() && run->first == position) (run++)->first = steps.size();
    steps.push_back(std::move(schedule.steps[position]));
  }
  schedule.steps = std::move(steps);
}

}  // namespace gradloom

#include <algorithm>
#include <map>

#include "gradloom/passes/passes.h"

namespace gradloom {
namespace {

// A smaller model stays in cache, where converting its weights on every run would show, and its memory would not.
constexpr int64_t kSmallModelBytes = 2 << 20;

// Thin matrices, such as adapters, cost little to pack for this many rows. If there are many, no copies are kept.
constexpr int64_t kMostThinSide = 64, kRowsToRepayPacking = 64;

bool is_thin_and_repaid(const KernelStep& product) {
  const Shape& weights = product.inputs[1].layout.shape;
  return weights.size() == 2 && std::min(weights[0], weights[1]) <= kMostThinSide &&
         product.shape()[0] >= kRowsToRepayPacking;
}

// Weights in memory, and the op that reads them.
using Use = std::tuple<int, int64_t, Ints, Ints, const OpDef*>;

Use use_of(const KernelStep& product) {
  const auto& [buffer, dtype, layout, batch_axis] = product.inputs[1];
  return {buffer, layout.offset, layout.shape, layout.strides, product.op};
}

KernelStep* with_weights(Step& step) {
  KernelStep* product = step.product();
  return product && product->inputs[1].batch_axis < 0 ? product : nullptr;
}

class WeightPacker {
 public:
  WeightPacker(Schedule& schedule, const Target& target, int64_t most_arena_bytes)
      : schedule_(schedule), target_(target), most_arena_bytes_(most_arena_bytes) {
    for (Step& step : schedule.steps) {
      auto* region = step.as<Region>();
      if (!region) {
        count(step, 1);
        continue;
      }
      for (Step& inner : region->steps) count(inner, region->slices);
    }
    Steps steps = std::exchange(schedule.steps, {});
    schedule.steps.reserve(steps.size());
    for (Step& step : steps) {
      if (auto* region = step.as<Region>())
        for (Step& inner : region->steps) pack(inner);
      else
        pack(step);
      schedule.steps.push_back(std::move(step));
    }
    add_to_setup();
  }

 private:
  // Each pack comes right after the last step that computes its weights, whose memory the next such step can then
  // reuse.
  void add_to_setup() {
    Steps reversed;
    const auto take_packs_of = [&](int buffer) {
      for (Step& pack : std::exchange(kept_[buffer], {})) reversed.push_back(std::move(pack));
    };
    for (auto step = schedule_.setup.rbegin(); step != schedule_.setup.rend(); ++step) {
      std::ranges::for_each(step->writes(), take_packs_of);
      reversed.push_back(std::move(*step));
    }
    for (const auto& entry : kept_) take_packs_of(entry.first);
    schedule_.setup.assign(std::make_move_iterator(reversed.rbegin()), std::make_move_iterator(reversed.rend()));
  }

  void count(Step& step, int64_t repeats) {
    const KernelStep* product = with_weights(step);
    if (!product) return;
    const Operand& weights = product->inputs[1];
    int64_t& uses = uses_[use_of(*product)];
    if (uses == 0 && weights.dtype != DType::Float32)
      widened_bytes_ += byte_size(DType::Float32, weights.layout.count());
    if (uses == 0 && is_thin_and_repaid(*product)) thin_bytes_ += byte_size(DType::Float32, weights.layout.count());
    uses += repeats;
  }

  void pack(Step& step) {
    KernelStep* product = with_weights(step);
    if (!product) return;
    Operand& weights = product->inputs[1];
    const Use use = use_of(*product);
    const bool is_invariant = schedule_.buffers[weights.buffer].is_invariant, is_reused = uses_[use] > 1;
    const auto form = is_invariant || is_reused ? target_.packed_form(*product) : std::nullopt;
    if (!form) return;
    // Packed weights are float32, and keeping those beside narrower ones would undo what these save.
    const bool is_kept =
        is_invariant &&
        (weights.dtype == DType::Float32 || form->saves_arithmetic || widened_bytes_ < kSmallModelBytes) &&
        (thin_bytes_ < kSmallModelBytes || !is_thin_and_repaid(*product));
    if (!is_kept && (!is_reused || form->bytes > most_arena_bytes_)) return;
    const auto [entry, is_new] = packed_.try_emplace({use, *form});
    if (is_new) {
      PackStep pack{*product, *form, schedule_.new_operand(DType::UInt8, Layout::row_major({form->bytes}))};
      pack.product.epilogue.reset();
      entry->second = pack.output.buffer;
      (is_kept ? kept_[weights.buffer] : schedule_.steps).push_back(std::move(pack));
    }
    weights.buffer = entry->second;
    product->has_packed_weights = true;
  }

  Schedule& schedule_;
  const Target& target_;
  int64_t most_arena_bytes_;
  std::map<int, Steps> kept_;  // The setup's packs, by the buffer that they read.
  std::map<Use, int64_t> uses_;
  int64_t widened_bytes_ = 0;  // Of all the narrow weights.
  int64_t thin_bytes_ = 0;
  std::map<std::pair<Use, PackedForm>, int> packed_;
};

}  // namespace

void pack_weights(Schedule& schedule, const Target& target, int64_t most_arena_bytes) {
  if (target.packed_form) WeightPacker{schedule, target, most_arena_bytes};
}

}  // namespace gradloom

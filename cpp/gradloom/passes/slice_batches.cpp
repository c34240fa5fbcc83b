#include <algorithm>
#include <numeric>
#include <set>
#include <unordered_map>
#include <utility>

#include "gradloom/ops/elementwise.h"
#include "gradloom/passes/map_shapes.h"
#include "gradloom/passes/passes.h"

namespace gradloom {
namespace {

// For each input and output of a step, the axis that has the batch, or -1.
struct Cut {
  std::vector<int> inputs, outputs;
  bool sums = false;
};

int64_t bytes_of(const Operand& operand) { return byte_size(operand.dtype, operand.layout.count()); }

std::vector<Cut> possible_cuts(const Step& whole) {
  const Computation& step = *whole.computation();
  const Cut along_first{std::vector<int>(step.inputs.size()), std::vector<int>(step.outputs.size())};
  if (const auto* map = whole.as<MapStep>()) {
    Cut cut = along_first;
    for (size_t i = 0; i < step.outputs.size(); ++i) {
      if (!map->results[i].combine || step.outputs[i].layout.strides[0] != 0) continue;
      if (map->results[i].combine->name != "add") return {};
      cut.sums = true;
    }
    return {cut};
  }
  const KernelStep& kernel = *whole.as<KernelStep>();
  Shapes shapes;
  for (const Operand& input : step.inputs) shapes.push_back(input.layout.shape);
  std::vector<Cut> cuts;
  for (const auto& [inputs, output] : divisions_of(*kernel.op, shapes, step.shape(), kernel.attrs)) {
    // The batch is outermost in what a step gives or, if it sums, in what it reads last.
    const bool sums = output == Division::kWhole;
    if (inputs[0] == Division::kWhole || (sums ? inputs.back() : output) != 0) continue;
    cuts.push_back({{inputs.begin(), inputs.end()}, std::vector<int>(step.outputs.size(), sums ? -1 : 0), sums});
  }
  return cuts;
}

// What every slice reads or adds to in full.
int64_t shared_bytes(const Step& step, const Cut& cut) {
  const auto* kernel = step.as<KernelStep>();
  if (!kernel) return 0;
  return cut.sums ? bytes_of(kernel->outputs[0]) : cut.inputs.back() < 0 ? bytes_of(kernel->inputs.back()) : 0;
}

int64_t extent_of(const Step& step, const Cut& cut) {
  const auto& inputs = step.computation()->inputs;
  return inputs.empty() ? step.shape()[0] : inputs[0].layout.shape[cut.inputs[0]];
}

class Slicer {
 public:
  Slicer(Schedule& schedule, const Target& target)
      : schedule_(schedule), target_(target), readers_(schedule.buffers.size()) {
    for (const Step& step : schedule.steps) {
      for (int buffer : step.reads()) ++readers_[buffer];
    }
    for (Step& step : std::exchange(schedule.steps, {})) place(std::move(step));
    close_region();
  }

 private:
  enum class State { Sliced, Unfinished };

  // A step runs before the open region if it needs nothing from it, in it if it can be cut, and else after it.
  void place(Step step) {
    const bool writes_leaf = schedule_.writes_leaf(step), is_product = step.product();
    const bool follows_region = std::ranges::any_of(step.reads(), [&](int buffer) { return states_.contains(buffer); });
    if (region_.empty()) {
      if (!is_product || !join(step)) schedule_.steps.push_back(std::move(step));
      return;
    }
    const bool is_milestone =
        std::ranges::any_of(step.writes(), [&](int buffer) { return schedule_.buffers[buffer].is_milestone; });
    if (!follows_region && !writes_leaf && !is_milestone) return schedule_.steps.push_back(std::move(step));
    if (follows_region && !writes_leaf && join(step)) return;
    if (is_product || is_milestone) {
      close_region();
      return place(std::move(step));
    }
    for (int buffer : step.writes()) states_[buffer] = State::Unfinished;
    after_.push_back(std::move(step));
  }

  // The threads must get nearly equal shares, and weights must stay in cache beside a slice.
  bool is_worthwhile(const Step& step, const Cut& cut, int64_t batch) const {
    const int64_t threads = target_.threads, weights = shared_bytes(step, cut);
    if (batch < std::max<int64_t>(threads, 2) || round_up(batch, threads) * 8 > batch * 9) return false;
    return weights <= target_.cache_bytes / 2;
  }

  bool can_open_region(const Step& step) const {
    const std::vector<Cut> cuts = possible_cuts(step);
    return !cuts.empty() && !cuts[0].sums && is_worthwhile(step, cuts[0], extent_of(step, cuts[0]));
  }

  // Whether cutting the operand along `axis` cuts its whole buffer into consecutive pieces.
  bool is_batch_major(const Operand& operand, int axis) const {
    if (axis < 0) return false;
    const Layout& layout = operand.layout;
    const auto [low, high] = layout.slice(axis, 0, 1).bounds();
    return low >= 0 && high <= layout.strides[axis] &&
           byte_size(operand.dtype, layout.strides[axis] * layout.shape[axis]) ==
               schedule_.buffers[operand.buffer].bytes;
  }

  bool finds_its_inputs(const Computation& step, const Cut& cut) const {
    for (size_t i = 0; i < step.inputs.size(); ++i) {
      const auto state = states_.find(step.inputs[i].buffer);
      if (state != states_.end() && (state->second != State::Sliced || !is_batch_major(step.inputs[i], cut.inputs[i])))
        return false;
    }
    return true;
  }

  bool join(Step& step) {
    if (region_.empty() && !can_open_region(step)) return false;
    for (const Cut& cut : possible_cuts(step)) {
      const int64_t batch = std::gcd(batch_, extent_of(step, cut));
      if (!is_worthwhile(step, cut, batch) || !finds_its_inputs(*step.computation(), cut)) continue;
      batch_ = batch;
      const auto& outputs = step.computation()->outputs;
      for (size_t i = 0; i < outputs.size(); ++i) {
        const bool is_sliced =
            is_batch_major(outputs[i], cut.outputs[i]) && !schedule_.buffers[outputs[i].buffer].is_assembled;
        states_[outputs[i].buffer] = is_sliced ? State::Sliced : State::Unfinished;
      }
      region_.emplace_back(std::move(step), cut);
      return true;
    }
    return false;
  }

  // Gives each shard its own copy of a sum over the batch, and returns the step that adds the copies up.
  MapStep split_sum(Operand& output, int64_t shards) {
    const int64_t count = schedule_.buffers[output.buffer].bytes / item_size(output.dtype);
    // Each shard's copy has its own cache lines.
    Operand partial = schedule_.new_operand(output.dtype, Layout::row_major({shards, round_up(count, 16)}));
    schedule_.buffers[partial.buffer].holds_partial_sums = true;
    partial.layout = partial.layout.slice(1, 0, count);
    MapStep total = copy_step(partial, {std::exchange(output.buffer, partial.buffer), output.dtype,
                                        Layout::row_major({count}).broadcast({shards, count})});
    total.results[0].combine = &elementwise_op("add");
    normalize_map(total);
    return total;
  }

  // Slices are as large as the cache allows, given that about half of a region's buffers are alive at once; and larger
  // if reading the weights anew for each would cost more.
  int64_t slices_per_thread(const std::set<int>& private_buffers) const {
    int64_t all_bytes = 1, weights = 0;
    for (int buffer : private_buffers) all_bytes += schedule_.buffers[buffer].bytes;
    for (const auto& [step, cut] : region_) {
      weights += shared_bytes(step, cut);
    }
    const int64_t slice_bytes = std::max(2 * target_.cache_bytes, 2 * weights);
    return std::clamp<int64_t>(ceil_div(all_bytes / target_.threads, slice_bytes), 1, batch_ / target_.threads);
  }

  // Several shards let threads of unequal speed finish together, but each has its own partial sums.
  int64_t shards_per_thread(int64_t slices) const {
    constexpr int64_t kMostShards = 12;
    int64_t sums = 1;
    for (const auto& [step, cut] : region_) sums += cut.sums ? shared_bytes(step, cut) : 0;
    const int64_t most = std::clamp<int64_t>(target_.cache_bytes / sums, 1, kMostShards);
    return target_.threads == 1 ? 1 : ceil_div(slices, ceil_div(slices, most));
  }

  std::set<int> buffers_private_to_region() const {
    std::unordered_map<int, int> readers_inside;
    for (const auto& [step, cut] : region_) {
      for (int buffer : step.reads()) ++readers_inside[buffer];
    }
    std::set<int> buffers;
    for (const auto& [buffer, state] : states_) {
      if (state == State::Sliced && readers_inside[buffer] == readers_[buffer] && !schedule_.buffers[buffer].is_output)
        buffers.insert(buffer);
    }
    return buffers;
  }

  // A product with only its epilogue is better shared out by the backend.
  bool gains_from_slicing() const { return region_.size() > 2; }

  void close_region() {
    Steps totals;
    if (gains_from_slicing()) {
      const std::set<int> private_buffers = buffers_private_to_region();
      const int64_t wanted = slices_per_thread(private_buffers), shards_each = shards_per_thread(wanted),
                    shards = shards_each * target_.threads;
      const int64_t slices = std::min(ceil_div(wanted, shards_each), batch_ / shards) * shards;
      Region region{{}, batch_, slices, shards, target_.threads};
      for (int buffer : private_buffers) schedule_.buffers[buffer].place = Place::Slice;
      for (auto& [whole, cut] : region_) {
        Computation& step = *whole.computation();
        step.sums_over_batch = cut.sums;
        for (size_t i = 0; i < step.inputs.size(); ++i) step.inputs[i].batch_axis = cut.inputs[i];
        for (size_t i = 0; i < step.outputs.size(); ++i) {
          Operand& output = step.outputs[i];
          output.batch_axis = cut.outputs[i];
          if (cut.sums && (output.batch_axis < 0 || output.layout.strides[0] == 0))
            totals.push_back(split_sum(output, shards));
        }
        region.steps.push_back(std::move(whole));
      }
      schedule_.steps.push_back(std::move(region));
    } else {
      for (auto& [step, cut] : region_) schedule_.steps.push_back(std::move(step));
    }
    for (auto* steps : {&totals, &after_}) std::ranges::move(*steps, std::back_inserter(schedule_.steps));
    region_.clear();
    after_.clear();
    states_ = {};
    batch_ = 0;
  }

  Schedule& schedule_;
  const Target& target_;
  std::vector<int> readers_;
  // The open region, the steps that wait for it, and the buffers that either writes.
  std::vector<std::pair<Step, Cut>> region_;
  Steps after_;
  std::unordered_map<int, State> states_;
  int64_t batch_ = 0;
};

}  // namespace

void slice_batches(Schedule& schedule, const Target& target) {
  if (target.threads > 0) Slicer{schedule, target};
}

}  // namespace gradloom

#include <algorithm>

#include "gradloom/passes/map_shapes.h"
#include "gradloom/passes/passes.h"

namespace gradloom {
namespace {

// These bound the registers of a fused map, and keep fusion linear in time.
constexpr size_t kMaxInstructions = 64, kMaxOperands = 28;
// A map of up to this many elements may run early, as holding its result costs next to nothing.
constexpr int64_t kSmallMap = 4096;

bool is_same(const Operand& a, const Operand& b) { return a.buffer == b.buffer && a.layout.same_elements(b.layout); }

// Gives both maps one shape, in which they meet the elements of a buffer that they share at the same index.
bool align_on(MapStep& first, const std::vector<Operand>& of_first, MapStep& second,
              const std::vector<Operand>& of_second) {
  for (const Operand& early : of_first) {
    const auto late = std::ranges::find(of_second, early.buffer, &Operand::buffer);
    if (late == of_second.end()) continue;
    if (is_same(early, *late)) return true;
    permute_map(first, early.layout.order());
    permute_map(second, late->layout.order());
    return reshape_map(first, Shape(second.shape())) || reshape_map(second, Shape(first.shape()));
  }
  return false;
}

// The second map reads what the first makes, or replaces what it reads.
bool align(MapStep& first, MapStep& second) {
  return align_on(first, first.outputs, second, second.inputs) || align_on(first, first.inputs, second, second.outputs);
}

std::optional<std::vector<bool>> folded_axes(const MapStep& map) {
  const auto found = std::ranges::find_if(map.results, [](const Result& result) { return result.combine != nullptr; });
  if (found == map.results.end()) return std::nullopt;
  const Layout& layout = map.outputs[found - map.results.begin()].layout;
  std::vector<bool> folded;
  for (int64_t axis = 0; axis < layout.rank(); ++axis)
    folded.push_back(layout.shape[axis] > 1 && layout.strides[axis] == 0);
  return folded;
}

// Whether `writer` stores, in memory that `reader` loads, anything but the very element that is loaded.
bool crosses(const MapStep& writer, const MapStep& reader) {
  for (size_t i = 0; i < writer.outputs.size(); ++i) {
    for (const Operand& input : reader.inputs) {
      if (input.buffer == writer.outputs[i].buffer && (writer.results[i].combine || !is_same(input, writer.outputs[i])))
        return true;
    }
  }
  return false;
}

int append(MapStep& map, Instruction instruction) {
  const auto known = std::ranges::find_if(map.code, [&](const Instruction& other) {
    return other.kind == instruction.kind && other.dtype == instruction.dtype && other.op == instruction.op &&
           other.args == instruction.args && other.constant.same_bits(instruction.constant);
  });
  if (known != map.code.end()) return static_cast<int>(known - map.code.begin());
  map.code.push_back(std::move(instruction));
  return static_cast<int>(map.code.size()) - 1;
}

// Counts, for each buffer, the operands that read it.
using Readers = std::vector<int>;

class Fusion {
 public:
  Fusion(const Schedule& schedule, Steps& steps, Readers& readers)
      : schedule_(schedule), steps_(steps), readers_(readers), follows_network_(readers.size()) {
    for (const Step& step : steps) {
      for (int buffer : step.writes()) follows_network_[buffer] = schedule.buffers[buffer].place == Place::Leaf;
    }
    for (const Step& step : steps) {
      if (!step.product() && !follows_network(*step.computation())) continue;
      for (int buffer : step.writes()) follows_network_[buffer] = true;
    }
  }

  // Moves producers down into their consumer, wherever nothing in between needs them.
  void sink() {
    for_each_map([&](int position) {
      Indices producers;
      for (int buffer : steps_[position].reads()) producers.push_back(last_write_[buffer]);
      std::ranges::sort(producers, std::greater());
      producers.erase(std::unique(producers.begin(), producers.end()), producers.end());
      const auto move_down = [&](int earlier) {
        const MapStep* map = map_at(earlier);
        if (map && !writes_milestone(*map) && last_conflict(*map) <= earlier) join(earlier, position, position);
      };
      for (int producer : producers) move_down(producer);
      // An update of a leaf also takes in the map that reads the old value, as Lion's step does of its momentum.
      for (int buffer : steps_[position].writes()) {
        const MapStep* reader = map_at(last_read_[buffer]);
        const bool is_update = schedule_.buffers[buffer].place == Place::Leaf && map_at(position)->code.size() > 1;
        if (is_update && reader && !reader->reduces()) move_down(last_read_[buffer]);
      }
      return position;
    });
  }

  // Moves up into their producer the copies, sums and small maps that had to wait for other consumers.
  void raise() {
    for_each_map([&](int position) {
      const MapStep& map = *map_at(position);
      const bool is_copy = map.code.size() == 1;
      if (!is_copy && !(map.reduces() && map.outputs.size() == 1) && element_count(map.shape()) > kSmallMap)
        return position;
      // Storing a piece early would hold the whole buffer for as long as the piece would have waited.
      const auto is_mostly_zeros = [&](const Operand& output) {
        return schedule_.buffers[output.buffer].is_mostly_zeros;
      };
      if (std::ranges::any_of(map.outputs, is_mostly_zeros)) return position;
      const int producer = last_conflict(map);
      if (producer < last_fallible_ && schedule_.writes_leaf(steps_[position])) return position;
      return map_at(producer) && join(producer, position, producer) ? producer : position;
    });
  }

 private:
  MapStep* map_at(int position) const { return position < 0 ? nullptr : steps_[position].as<MapStep>(); }

  bool writes_milestone(const MapStep& map) const {
    return std::ranges::any_of(map.outputs,
                               [&](const Operand& out) { return schedule_.buffers[out.buffer].is_milestone; });
  }

  // `visit` returns where the map has gone.
  template <class Visit>
  void for_each_map(Visit visit) {
    last_read_.assign(readers_.size(), -1);
    last_write_.assign(readers_.size(), -1);
    last_fallible_ = -1;
    for (int position = 0; position < std::ssize(steps_); ++position) {
      const auto* kernel = steps_[position].as<KernelStep>();
      if (kernel && kernel->op->may_fail) last_fallible_ = position;
      const int home = kernel ? position : visit(position);
      for (int buffer : steps_[home].reads()) last_read_[buffer] = std::max(last_read_[buffer], home);
      for (int buffer : steps_[home].writes()) last_write_[buffer] = std::max(last_write_[buffer], home);
    }
    std::erase_if(steps_, [](const Step& step) { return step.computation()->outputs.empty(); });
  }

  // The last step so far that `step` cannot pass.
  int last_conflict(const MapStep& step) const {
    int last = -1;
    for (const Operand& input : step.inputs) last = std::max(last, last_write_[input.buffer]);
    for (const Operand& output : step.outputs) last = std::max(last, last_read_[output.buffer]);
    return last;
  }

  void count_reads(const MapStep& step, int change) {
    for (const Operand& input : step.inputs) readers_[input.buffer] += change;
  }

  bool follows_network(const Computation& step) const {
    return std::ranges::any_of(step.inputs, [&](const Operand& input) { return follows_network_[input.buffer]; });
  }

  // What the data alone decides, such as how many labels count, must not wait for the network. A loss's divisor would
  // make the backward pass wait for the forward pass of the whole batch, and so split a region in two.
  bool would_hold_up_others(const MapStep& early, const MapStep& late) const {
    const auto has_other_readers = [&](const Operand& output) {
      return readers_[output.buffer] > std::ranges::count(late.inputs, output.buffer, &Operand::buffer);
    };
    return !follows_network(early) && follows_network(late) && std::ranges::any_of(early.outputs, has_other_readers);
  }

  bool join(int first, int second, int home) {
    const MapStep &early = *map_at(first), &late = *map_at(second);
    if (early.outputs.empty() || would_hold_up_others(early, late) ||
        element_count(early.shape()) != element_count(late.shape()) ||
        early.code.size() + late.code.size() > kMaxInstructions ||
        early.inputs.size() + early.outputs.size() + late.inputs.size() + late.outputs.size() > kMaxOperands) {
      return false;
    }
    MapStep joined = early, consumer = late;
    if (!align(joined, consumer) || crosses(joined, consumer) || crosses(consumer, joined)) return false;
    if (const auto a = folded_axes(joined), b = folded_axes(consumer); a && b && a != b) return false;
    count_reads(joined, -1);
    count_reads(consumer, -1);
    absorb(joined, consumer);
    count_reads(joined, 1);
    drop_unread_outputs(joined);
    *map_at(first) = *map_at(second) = {};
    *map_at(home) = std::move(joined);
    return true;
  }

  static int load(MapStep& map, const Operand& input, size_t own_outputs) {
    for (size_t i = 0; i < own_outputs; ++i) {
      if (is_same(map.outputs[i], input)) return map.results[i].value;
    }
    const auto index = std::ranges::find_if(map.inputs, [&](const Operand& other) { return is_same(other, input); }) -
                       map.inputs.begin();
    if (index == std::ssize(map.inputs)) map.inputs.push_back(input);
    return append(map, {Instruction::Kind::Load, input.dtype, {static_cast<int>(index)}});
  }

  static void absorb(MapStep& map, const MapStep& consumer) {
    Indices values;
    for (Instruction instruction : consumer.code) {
      if (instruction.kind == Instruction::Kind::Load) {
        values.push_back(load(map, consumer.inputs[instruction.args[0]], map.outputs.size()));
        continue;
      }
      for (int& arg : instruction.args) arg = values[arg];
      values.push_back(append(map, std::move(instruction)));
    }
    map.outputs.insert(map.outputs.end(), consumer.outputs.begin(), consumer.outputs.end());
    for (const Result& result : consumer.results)
      map.results.push_back({values[result.value], result.combine, result.neutral});
    if (!consumer.name.empty()) map.name = consumer.name;
  }

  void drop_unread_outputs(MapStep& map) const {
    for (size_t i = map.outputs.size(); i-- > 0;) {
      const int buffer = map.outputs[i].buffer;
      if (readers_[buffer] > 0 || schedule_.buffers[buffer].is_output || schedule_.buffers[buffer].place == Place::Leaf)
        continue;
      map.outputs.erase(map.outputs.begin() + i);
      map.results.erase(map.results.begin() + i);
    }
  }

  const Schedule& schedule_;
  Steps& steps_;
  Readers& readers_;
  // For each buffer, whether it comes from a product or from a leaf that the graph writes.
  std::vector<bool> follows_network_;
  std::vector<int> last_read_, last_write_;
  int last_fallible_ = -1;
};

}  // namespace

void fuse_maps(Schedule& schedule) {
  Readers readers(schedule.buffers.size());
  for (const Steps* steps : {&schedule.setup, &schedule.steps}) {
    for (const Step& step : *steps) {
      for (int buffer : step.reads()) ++readers[buffer];
    }
  }
  for (Steps* steps : {&schedule.setup, &schedule.steps}) {
    Fusion fusion(schedule, *steps, readers);
    fusion.sink();
    fusion.raise();
    for (Step& step : *steps) {
      if (auto* map = step.as<MapStep>()) normalize_map(*map);
    }
  }
}

}  // namespace gradloom

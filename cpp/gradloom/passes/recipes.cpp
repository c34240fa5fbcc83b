#include "gradloom/passes/recipes.h"

#include <algorithm>
#include <map>
#include <set>
#include <span>

#include "gradloom/passes/map_shapes.h"

namespace gradloom {
namespace {

// Rough rates, which only have to rank the steps. A step's start costs as much as moving so many bytes.
constexpr double kMultiplyAddsPerByte = 4, kInstructionsPerByte = 4, kStartBytes = 16 << 10;

// How many products each element of the output adds up, if it is such a sum.
int64_t terms_per_element(const KernelStep& kernel) {
  if (kernel.inputs.size() < 2) return 0;
  const Layout &first = kernel.inputs[0].layout, &second = kernel.inputs[1].layout;
  if (kernel.op->name.ends_with("matmul")) return first.shape.back();
  if (kernel.op->name.starts_with("attention")) return 2 * second.shape[second.rank() - 2];
  return kernel.op->is_product ? second.count() / std::max<int64_t>(kernel.shape()[1], 1) : 0;
}

// The part of the map that computes the outputs which it `keeps`. It loads those that it `finds` in memory.
template <class Keeps, class Finds>
MapStep part_of(const MapStep& map, const Keeps& keeps, const Finds& finds) {
  std::vector<bool> is_needed(map.code.size());
  std::vector<const Operand*> sources(map.code.size());
  for (size_t i = 0; i < map.outputs.size(); ++i) {
    const int buffer = map.outputs[i].buffer, value = map.results[i].value;
    if (keeps(buffer))
      is_needed[value] = true;
    else if (!map.results[i].combine && finds(buffer))
      sources[value] = &map.outputs[i];
  }
  for (size_t value = map.code.size(); value-- > 0;) {
    const Instruction& instruction = map.code[value];
    if (instruction.kind == Instruction::Kind::Load) sources[value] = &map.inputs[instruction.args[0]];
    if (!is_needed[value] || sources[value]) continue;
    for (int arg : instruction.args) is_needed[arg] = true;
  }
  MapStep part{{.name = map.name}};
  Indices renumbered(map.code.size());
  for (size_t value = 0; value < map.code.size(); ++value) {
    if (!is_needed[value]) continue;
    renumbered[value] = static_cast<int>(part.code.size());
    if (const Operand* source = sources[value]) {
      part.code.push_back({Instruction::Kind::Load, source->dtype, {static_cast<int>(part.inputs.size())}});
      part.inputs.push_back(*source);
    } else {
      for (int& arg : part.code.emplace_back(map.code[value]).args) arg = renumbered[arg];
    }
  }
  for (size_t i = 0; i < map.outputs.size(); ++i) {
    if (!keeps(map.outputs[i].buffer)) continue;
    part.outputs.push_back(map.outputs[i]);
    Result& result = part.results.emplace_back(map.results[i]);
    result.value = renumbered[result.value];
    if (result.combine && map.sums_over_batch && part.outputs.back().layout.strides[0] == 0)
      part.sums_over_batch = true;
  }
  return part;
}

const MapStep* map_in(const Step& step) {
  const auto* kernel = step.as<KernelStep>();
  return kernel && kernel->epilogue ? &*kernel->epilogue : step.as<MapStep>();
}

class Cookbook {
 public:
  explicit Cookbook(const Schedule& schedule) : schedule_(schedule), writers_(schedule.buffers.size()) {
    for (int position = 0; position < std::ssize(schedule.steps); ++position) {
      const std::span whole(&schedule.steps[position], 1);
      for_each_step(whole, [&](const Step& step) {
        for (int buffer : step.writes()) writers_[buffer].push_back(static_cast<int>(steps_.size()));
        steps_.push_back({&step, position});
      });
    }
  }

  std::vector<Recipe> recipes(int buffer) const {
    std::vector<Recipe> found;
    if (info(buffer).place != Place::Arena || writers_[buffer].empty()) return found;
    for (auto recipe : {repeated(buffer), derived(buffer)}) {
      if (recipe) found.push_back(completed(std::move(*recipe)));
    }
    return found;
  }

 private:
  // A step, maybe of a region, and the position in the run of the step or its region.
  struct Located {
    const Step* step;
    int position;
  };

  const BufferInfo& info(int buffer) const { return schedule_.buffers[buffer]; }
  bool is_plain(int buffer) const {
    return info(buffer).place == Place::Arena && !info(buffer).is_assembled && !info(buffer).holds_partial_sums;
  }

  // Such as an activation from the product's own result, where the epilogue has stored both.
  std::optional<Recipe> derived(int buffer) const {
    const auto [step, position] = steps_[writers_[buffer][0]];
    const MapStep* whole = map_in(*step);
    if (!is_plain(buffer) || !whole || whole->outputs.size() < 2 || whole->reduces()) return std::nullopt;
    MapStep map =
        part_of(*whole, [&](int other) { return other == buffer; }, [&](int other) { return is_plain(other); });
    bool reads_sibling = false;
    for (Operand& input : map.inputs) {
      if (info(input.buffer).place == Place::Tile || info(input.buffer).place == Place::Slice) return std::nullopt;
      reads_sibling |= std::ranges::count(whole->outputs, input.buffer, &Operand::buffer) > 0;
      input.batch_axis = -1;
    }
    if (!reads_sibling || map.code.size() == 1) return std::nullopt;
    map.outputs[0].batch_axis = -1;
    normalize_map(map);
    return Recipe{{std::move(map)}, position, 2 * writers_[buffer][0] + 1};
  }

  // A product is costly, so it keeps the other outputs that come with it.
  std::optional<Step> trimmed(Step step, const std::set<int>& wanted) const {
    const auto is_wanted = [&](int buffer) { return wanted.contains(buffer); };
    const auto nothing = [](int) { return false; };
    if (auto* map = step.as<MapStep>()) return part_of(*map, is_wanted, nothing);
    auto* kernel = step.as<KernelStep>();
    if (!kernel) return step;
    if (kernel->op->is_opaque) return std::nullopt;
    if (!kernel->epilogue) return schedule_.writes_leaf(step) ? std::nullopt : std::optional(std::move(step));
    MapStep part =
        part_of(*kernel->epilogue, [&](int buffer) { return is_wanted(buffer) || is_plain(buffer); }, nothing);
    if (part.outputs.size() == kernel->epilogue->outputs.size()) return step;
    if (!std::ranges::count(part.inputs, kernel->outputs[0].buffer, &Operand::buffer)) return part;
    kernel->epilogue = std::move(part);
    kernel->replaceable = -1;
    return step;
  }

  // The steps of a region are repeated in the same slices, along with those that make their Slice buffers.
  std::optional<Recipe> repeated(int buffer) const {
    std::map<int, std::set<int>, std::greater<>> wanted;
    for (int writer : writers_[buffer]) wanted[writer].insert(buffer);
    Recipe recipe{{}, steps_[writers_[buffer].back()].position, 2 * writers_[buffer].back()};
    int previous = -1;
    for (const auto& [index, outputs] : wanted) {
      const auto [original, position] = steps_[index];
      std::optional<Step> step = trimmed(*original, outputs);
      if (!step) return std::nullopt;
      for (int input : step->reads()) {
        if (info(input).place == Place::Slice) wanted[writers_[input][0]].insert(input);
      }
      Steps* list = &recipe.steps;
      if (const auto* region = schedule_.steps[position].as<Region>()) {
        if (std::exchange(previous, position) != position)
          list->push_back(Region{{}, region->batch, region->slices, region->shards, region->threads});
        list = &list->back().as<Region>()->steps;
      }
      list->push_back(std::move(*step));
    }
    std::ranges::reverse(recipe.steps);
    for (Step& step : recipe.steps) {
      if (auto* region = step.as<Region>()) std::ranges::reverse(region->steps);
    }
    return recipe;
  }

  Recipe completed(Recipe recipe) const {
    recipe.deadline = static_cast<int>(schedule_.steps.size());
    for_each_step(recipe.steps, [&](const Step& step) {
      recipe.cost += cost_of(step, schedule_);
      for (int input : step.reads()) {
        if (info(input).is_read_before_written() && !writers_[input].empty())
          recipe.deadline = std::min(recipe.deadline, steps_[writers_[input][0]].position);
      }
    });
    return recipe;
  }

  const Schedule& schedule_;
  std::vector<Located> steps_;
  std::vector<Indices> writers_;  // For each buffer, indices into `steps_`.
};

}  // namespace

double cost_of(const Step& step, const Schedule& schedule) {
  double cost = kStartBytes;
  for (const Indices& used : {step.reads(), step.writes()}) {
    for (int buffer : used) cost += static_cast<double>(schedule.buffers[buffer].bytes);
  }
  if (const auto* map = step.as<MapStep>())
    cost += static_cast<double>(element_count(map->shape()) * std::ssize(map->code)) / kInstructionsPerByte;
  if (const auto* kernel = step.as<KernelStep>()) {
    const auto terms = static_cast<double>(terms_per_element(*kernel));
    for (const Operand& output : kernel->outputs)
      cost += static_cast<double>(output.layout.count()) * terms / kMultiplyAddsPerByte;
  }
  return cost;
}

std::vector<std::vector<Recipe>> recipes_of(const Schedule& schedule) {
  const Cookbook cookbook(schedule);
  std::vector<std::vector<Recipe>> recipes;
  for (int buffer = 0; buffer < std::ssize(schedule.buffers); ++buffer) recipes.push_back(cookbook.recipes(buffer));
  return recipes;
}

}  // namespace gradloom

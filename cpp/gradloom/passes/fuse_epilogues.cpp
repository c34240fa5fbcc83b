#include <algorithm>
#include <utility>

#include "gradloom/passes/map_shapes.h"
#include "gradloom/passes/passes.h"

namespace gradloom {
namespace {

// The product's output as a matrix in memory.
Shape rows_and_columns(const KernelStep& product) {
  const Layout& layout = product.outputs[0].layout;
  const int64_t columns = layout.shape[order_of(product.op->output_arrangement, layout.rank()).back()];
  return {layout.count() / columns, columns};
}

// `product` with `map` as its epilogue, if the map reads each of its results once and overwrites none of its inputs.
std::optional<KernelStep> with_epilogue(KernelStep product, MapStep map, int tile_buffer, bool is_needed_later) {
  const int buffer = product.outputs[0].buffer;
  const Layout tile = Layout::row_major(rows_and_columns(product));
  if (element_count(map.shape()) != tile.count()) return std::nullopt;
  for (const Operand& output : map.outputs) {
    if (std::ranges::count(product.inputs, output.buffer, &Operand::buffer)) return std::nullopt;
  }
  permute_map(map, std::ranges::find(map.inputs, buffer, &Operand::buffer)->layout.order());
  if (!reshape_map(map, tile.shape)) return std::nullopt;
  for (int value = 0; value < std::ssize(map.code); ++value) {
    if (map.code[value].kind != Instruction::Kind::Load) continue;
    Operand& input = map.inputs[map.code[value].args[0]];
    if (input.buffer != buffer) continue;
    if (!input.layout.same_elements(tile)) return std::nullopt;
    if (std::exchange(is_needed_later, false)) {
      map.outputs.push_back(input);
      map.results.push_back({value});
    }
    input.buffer = tile_buffer;
  }
  product.outputs[0].buffer = tile_buffer;
  if (!map.name.empty()) product.name = map.name;
  product.epilogue = std::move(map);
  return product;
}

int replaceable_buffer(const Schedule& schedule, const KernelStep& product, int input) {
  if (input < 0) return -1;
  const Operand &old = product.epilogue->inputs[input], &output = product.epilogue->outputs[0];
  const bool coincides = old.dtype == output.dtype && old.layout.same_elements(output.layout) &&
                         schedule.covers_buffer(old) && schedule.covers_buffer(output);
  return coincides && std::ranges::count(Step(product).reads(), old.buffer) == 1 ? old.buffer : -1;
}

// In a region, the epilogue's rows are cut with the batch.
void cut_rows(MapStep& epilogue) {
  for (auto* operands : {&epilogue.inputs, &epilogue.outputs}) {
    for (Operand& operand : *operands) operand.batch_axis = 0;
  }
}

// A map or a kernel, and the list that it stands in.
struct Placed {
  Step* step;
  const Steps* list;
};

void list_steps(Steps& steps, std::vector<Placed>& all) {
  for (Step& step : steps) {
    if (auto* region = step.as<Region>())
      list_steps(region->steps, all);
    else
      all.push_back({&step, &steps});
  }
}

void drop_emptied_steps(Steps& steps) {
  for (Step& step : steps) {
    if (auto* region = step.as<Region>()) drop_emptied_steps(region->steps);
  }
  std::erase_if(steps, [](const Step& step) { return step.computation() && step.computation()->outputs.empty(); });
}

}  // namespace

void fuse_epilogues(Schedule& schedule, const Target& target) {
  if (!target.takes_epilogue) return;
  std::vector<Placed> all;
  list_steps(schedule.setup, all);
  list_steps(schedule.steps, all);
  const size_t buffer_count = schedule.buffers.size();
  std::vector<int> first_reader(buffer_count, -1), last_reader(buffer_count, -1), last_writer(buffer_count, -1);
  for (int position = 0; position < std::ssize(all); ++position) {
    for (int buffer : all[position].step->reads()) {
      if (first_reader[buffer] < 0) first_reader[buffer] = position;
      last_reader[buffer] = position;
    }
    for (int buffer : all[position].step->writes()) last_writer[buffer] = position;
  }
  const auto is_milestone = [&](int buffer) { return schedule.buffers[buffer].is_milestone; };
  int next_milestone = static_cast<int>(all.size());
  // Last product first: of two that meet in one map, as at a residual sum, the later one has less far to move.
  for (int position = static_cast<int>(all.size()) - 1; position >= 0; --position) {
    const auto [step, list] = all[position];
    const int milestone_after = next_milestone;
    if (std::ranges::any_of(step->writes(), is_milestone)) next_milestone = position;
    const KernelStep* product = step->product();
    if (!product || product->sums_over_batch) continue;
    const int buffer = product->outputs[0].buffer, home = first_reader[buffer];
    const MapStep* map = home < 0 || all[home].list != list ? nullptr : all[home].step->as<MapStep>();
    if (!map || map->outputs.empty() || map->reduces()) continue;
    if (is_milestone(buffer) && home > milestone_after) continue;
    const auto is_replaced_on_the_way = [&](int input) {
      return last_writer[input] > position && last_writer[input] < home;
    };
    if (std::ranges::any_of(step->reads(), is_replaced_on_the_way)) continue;
    const bool is_needed_later = last_reader[buffer] > home || schedule.buffers[buffer].is_output;
    auto fused = with_epilogue(*product, *map, static_cast<int>(schedule.buffers.size()), is_needed_later);
    if (!fused || !target.takes_epilogue(*fused)) continue;
    if (product->inputs[0].batch_axis >= 0)
      cut_rows(*fused->epilogue);
    else if (target.replaceable_input)
      fused->replaceable = replaceable_buffer(schedule, *fused, target.replaceable_input(*fused));
    schedule.buffers.push_back(
        {.place = Place::Tile, .bytes = byte_size(DType::Float32, product->outputs[0].layout.count())});
    // The product now reads its inputs later.
    for (int input : step->reads()) last_reader[input] = std::max(last_reader[input], home);
    *all[home].step = std::move(*fused);
    *step = MapStep();
  }
  drop_emptied_steps(schedule.setup);
  drop_emptied_steps(schedule.steps);
}

}  // namespace gradloom

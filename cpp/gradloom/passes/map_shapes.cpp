#include "gradloom/passes/map_shapes.h"

#include <algorithm>

namespace gradloom {
namespace {

std::vector<Layout*> layouts_of(MapStep& map) {
  std::vector<Layout*> layouts;
  for (Operand& operand : map.outputs) layouts.push_back(&operand.layout);
  for (Operand& operand : map.inputs) layouts.push_back(&operand.layout);
  return layouts;
}

}  // namespace

void permute_map(MapStep& map, const Ints& axes) {
  if (std::ranges::is_sorted(axes)) return;
  for (Layout* layout : layouts_of(map)) *layout = layout->permute(axes);
}

bool reshape_map(MapStep& map, const Shape& shape) {
  if (map.shape() == shape) return true;
  const auto layouts = layouts_of(map);
  std::vector<Layout> reshaped;
  for (const Layout* layout : layouts) {
    auto result = layout->reshape(shape);
    if (!result) return false;
    reshaped.push_back(std::move(*result));
  }
  for (size_t i = 0; i < layouts.size(); ++i) *layouts[i] = std::move(reshaped[i]);
  return true;
}

void normalize_map(MapStep& map) {
  const auto layouts = layouts_of(map);
  const auto leader = std::ranges::find_if(layouts, [](const Layout* layout) { return !layout->repeats_elements(); });
  if (leader != layouts.end()) permute_map(map, (*leader)->order());
  Shape joined;
  int64_t previous = -1;
  for (int64_t axis = 0; axis < std::ssize(map.shape()); ++axis) {
    const int64_t size = map.shape()[axis];
    if (size == 1) continue;
    const auto follows = [&](const Layout* layout) {
      return layout->strides[previous] == layout->strides[axis] * size;
    };
    if (previous >= 0 && std::ranges::all_of(layouts, follows))
      joined.back() *= size;
    else
      joined.push_back(size);
    previous = axis;
  }
  reshape_map(map, joined.empty() ? Shape{1} : joined);
}

}  // namespace gradloom

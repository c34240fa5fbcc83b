#include "gradloom/core/op.h"

#include <algorithm>

namespace gradloom {

Divisions divisions_of(const OpDef& op, const Shapes& inputs, const Shape& output, const Attrs& attrs) {
  if (op.kind == OpKind::Elementwise || op.kind == OpKind::Identity) return along_all_but({}, inputs, output);
  return op.divisions ? op.divisions(inputs, output, attrs) : Divisions();
}

Divisions along_all_but(const Ints& excluded, const Shapes& inputs, const Shape& output) {
  Divisions divisions;
  for (int64_t axis = 0; axis < std::ssize(output); ++axis) {
    if (std::ranges::count(excluded, axis)) continue;
    Division& division = divisions.emplace_back(Division{{}, axis});
    for (const Shape& input : inputs)
      division.inputs.push_back(std::max(axis + std::ssize(input) - std::ssize(output), Division::kWhole));
  }
  return divisions;
}

}  // namespace gradloom

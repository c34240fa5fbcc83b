// Changing the shape that a map runs over. Its operands change together, so it computes the same.
#pragma once

#include "gradloom/passes/steps.h"

namespace gradloom {

void permute_map(MapStep& map, const Ints& axes);
// Leaves the map as it is, and returns false, if an operand's strides do not allow the shape.
bool reshape_map(MapStep& map, const Shape& shape);
// Puts the axes in the order of memory and joins those that every operand allows. At least one axis remains.
void normalize_map(MapStep& map);

}  // namespace gradloom

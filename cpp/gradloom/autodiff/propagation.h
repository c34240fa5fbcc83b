// The walk from results back to their sources, on which `grad` and the transforms are built.
#pragma once

#include "gradloom/core/node_map.h"

namespace gradloom {

// Adds the floats in `order` that a gradient can go through on its way to those that are `varying`.
void mark_varying(const Tensors& order, NodeSet& varying);

// The gradient of each wanted tensor, given one for each result. Any of the three may be undefined, for none.
// `order` is the results' topological order, at least as far back as the wanted tensors.
Tensors pull_back(const Tensors& order, const Tensors& results, const Tensors& incoming, const Tensors& wanted);
Tensors pull_back(const Tensors& results, const Tensors& incoming, const Tensors& wanted);

}  // namespace gradloom

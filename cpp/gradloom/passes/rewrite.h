// Rebuilding a graph node by node.
#pragma once

#include <functional>

#include "gradloom/core/graph.h"

namespace gradloom {

// Gets each node in order, and that node rebuilt over its inputs' replacements; gives its own replacement.
using Rewrite = std::function<Tensor(const Tensor& original, const Tensor& rebuilt)>;
Graph rewritten(const Graph& graph, const Rewrite& rewrite);

// Whether a leaf keeps its value from run to run unless something outside this graph changes it.
std::function<bool(const Tensor&)> invariant_leaves(const Graph& graph);

}  // namespace gradloom

// Rebuilding a graph node by node.
#pragma once

#include <functional>

#include "gradloom/core/graph.h"

namespace gradloom {

// Gets each node in order, and that node rebuilt over its inputs' replacements; gives its own replacement.
using Rewrite = std::function<Tensor(const Tensor& original, const Tensor& rebuilt)>;
// A node for which `is_end` holds is not rebuilt, and what lies behind it is not visited.
Graph rewritten(const Graph& graph, const Rewrite& rewrite, const TensorTest& is_end = {});

// Whether a leaf keeps its value from run to run unless something outside this graph changes it.
TensorTest invariant_leaves(const Graph& graph);

}  // namespace gradloom

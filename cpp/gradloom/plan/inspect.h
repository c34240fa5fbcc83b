// Looking at a graph.
#pragma once

#include "gradloom/plan/runner.h"

namespace gradloom {

// One line per node, then the number of steps and the size of the arena.
std::string describe(Runner& runner);
// In Graphviz's DOT language.
std::string to_dot(const Graph& graph);
// The first node that holds a NaN, given what the leaves hold now; undefined if none does. Nothing is written.
Tensor first_nan(const Graph& graph);

}  // namespace gradloom

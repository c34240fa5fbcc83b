// What the writer and the reader of saved graphs agree on.
#pragma once

#include "gradloom/core/graph.h"

namespace gradloom::graph_format {

// Rises when an older reader would misread a file. An op or a statement that it does not know makes it refuse anyway.
inline constexpr int64_t kVersion = 1;

inline constexpr std::string_view kVersionKey = "gradloom.graph.version", kNodesKey = "gradloom.graph.nodes",
                                  kStatementsKey = "gradloom.graph.statements";
// In a node's line, the rest after this is its name.
inline constexpr std::string_view kNameMark = " # ";

// The statements that put one node on one of a graph's lists.
inline constexpr std::pair<std::string_view, Tensors Graph::*> kLists[] = {
    {"output", &Graph::outputs},
    {"check", &Graph::checked},
    {"parameter", &Graph::params},
    {"optimizer_state", &Graph::optimizer_state}};
inline constexpr std::pair<std::string_view, bool Graph::*> kFlags[] = {{"accumulates", &Graph::accumulates},
                                                                        {"frozen", &Graph::frozen}};

// An input must have a name, which no other leaf has. Throws ValueError.
void check_input_names(const Tensors& nodes);

}  // namespace gradloom::graph_format

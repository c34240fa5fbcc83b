// Hash tables keyed by node, for walks over large graphs.
#pragma once

#include <memory_resource>
#include <unordered_map>
#include <unordered_set>

#include "gradloom/core/tensor.h"

namespace gradloom {

// Nodes that are near each other in a graph were mostly made at nearly the same time. Hashed by that order, with the
// entries in one pool, a walk stays in cache however large the graph is.
struct ByCreation {
  size_t operator()(const Node* node) const { return node->id; }
};

// Its memory is freed only when it is.
template <class Table>
class Pooled : private std::pmr::monotonic_buffer_resource, public Table {
 public:
  Pooled() : Table(static_cast<std::pmr::memory_resource*>(this)) {}
};

template <class Value>
using NodeMap = Pooled<std::pmr::unordered_map<const Node*, Value, ByCreation>>;
using NodeSet = Pooled<std::pmr::unordered_set<const Node*, ByCreation>>;

}  // namespace gradloom

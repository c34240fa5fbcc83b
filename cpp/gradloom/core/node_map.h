// Hash tables keyed by node, for walks over large graphs.
#pragma once

#include <bitset>
#include <memory_resource>
#include <unordered_map>

#include "gradloom/core/tensor.h"

namespace gradloom {

// Nodes that are near each other in a graph were mostly made at nearly the same time. Hashed by that order, with the
// entries in one pool, a walk visits memory nearly in order.
struct ByCreation {
  size_t operator()(const Node* node) const { return node->id; }
};

// A table whose entries come from one pool, which is freed only with the table.
template <class Table>
class Pooled : private std::pmr::monotonic_buffer_resource, public Table {
 public:
  Pooled() : Table(static_cast<std::pmr::memory_resource*>(this)) {}
};

template <class Value>
using NodeMap = Pooled<std::pmr::unordered_map<const Node*, Value, ByCreation>>;

// A bit for each node, in pages of consecutive ids.
class NodeSet {
 public:
  // Says whether the node is new.
  bool insert(const Node* node) {
    auto bit = pages_[node->id / kPageSize][node->id % kPageSize];
    const bool is_new = !bit;
    bit = true;
    return is_new;
  }
  bool contains(const Node* node) const {
    const auto page = pages_.find(node->id / kPageSize);
    return page != pages_.end() && page->second[node->id % kPageSize];
  }
  bool empty() const { return pages_.empty(); }

 private:
  static constexpr uint64_t kPageSize = 256;
  std::unordered_map<uint64_t, std::bitset<kPageSize>> pages_;
};

}  // namespace gradloom

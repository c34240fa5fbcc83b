// Where the rows or columns of a matrix lie in memory, and ranges of them.
#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <optional>

#include "gradloom/backends/cpu/isa/kernels.h"
#include "gradloom/core/shape.h"

namespace gradloom::cpu {

struct Range {
  int64_t first, end;

  int64_t size() const { return end - first; }
  // Empty, and still within this range, if the two do not meet.
  Range within(Range other) const {
    const int64_t start = std::clamp(other.first, first, end);
    return {start, std::clamp(other.end, start, end)};
  }
  bool operator==(const Range&) const = default;
};

// One of `shards` even pieces of `total`, cut at multiples of `unit`. The larger come last, with the partial unit.
inline Range shard_of(int64_t total, int64_t unit, int64_t shards, int64_t shard) {
  const auto edge = [&](int64_t index) { return std::min(total, ceil_div(total, unit) * index / shards * unit); };
  return shards == 1 ? Range{0, total} : Range{edge(shard), edge(shard + 1)};
}

// An empty range still has one block, as a product with K = 0 must write its zeros.
template <class Body>
void for_each_block(Range range, int64_t size, const Body& body) {
  int64_t first = range.first;
  do body(Range{first, std::min(first + size, range.end)});
  while ((first += size) < range.end);
}

class OffsetTables;

// The offsets of the indices of a few nested loops, outermost first.
class Offsets {
 public:
  struct Loop {
    int64_t count, stride;
  };

  Offsets(const std::vector<Loop>& loops = {}, int64_t base = 0);

  int64_t count() const { return count_; }
  // The step between all neighbours, if there is one.
  std::optional<int64_t> stride() const;
  int64_t inner_stride() const { return loops_.back().stride; }
  // Whether, from a multiple of KR on, every KR offsets are neighbours.
  bool is_grouped() const { return inner_stride() == 1 && (loops_.size() == 1 || loops_.back().count % kKR == 0); }
  int64_t at(int64_t index) const;
  // From the lowest offset to just past the highest.
  Range bounds() const;
  // Of rising offsets: no two that are `steps` apart differ by more.
  int64_t most_rise(int64_t steps) const;
  // `count` offsets from `first` on: from the table if there is one, else written to `room`.
  const int64_t* range(int64_t first, int64_t count, int64_t* room) const;
  // Appends numbers that determine the offsets.
  void describe(Ints& numbers) const;
  // Takes a table of all the offsets, if one can be spared.
  void tabulate(OffsetTables& tables);

 private:
  friend OffsetTables;

  std::vector<Loop> loops_;
  int64_t base_, count_ = 1;
  std::shared_ptr<const int64_t[]> table_;
};

// The tables of all of a backend's jobs. Offsets that differ only in the length of their outermost loop, as those of
// two batch sizes do, share one. Used under the context's lock; a table lasts while a job holds it.
class OffsetTables {
 public:
  using Table = std::shared_ptr<const int64_t[]>;

  Table table_of(const Offsets& offsets) { return find(offsets, true); }
  // Null if the table would be very long, or if many graphs of different shapes have used up the room for tables.
  Table table_if_affordable(const Offsets& offsets) { return find(offsets, false); }

 private:
  struct Entry {
    std::weak_ptr<const int64_t[]> table;
    int64_t length;
  };

  Table find(Offsets offsets, bool is_required);

  std::map<Ints, Entry> entries_;
};

}  // namespace gradloom::cpu

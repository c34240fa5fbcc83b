#include "gradloom/backends/cpu/gemm/offsets.h"

#include <bit>

namespace gradloom::cpu {

Offsets::Offsets(const std::vector<Loop>& loops, int64_t base) : base_(base) {
  for (const Loop& loop : loops) {
    count_ *= loop.count;
    if (loop.count == 1) continue;
    if (!loops_.empty() && loops_.back().stride == loop.count * loop.stride)
      loops_.back() = {loops_.back().count * loop.count, loop.stride};
    else
      loops_.push_back(loop);
  }
  if (loops_.empty()) loops_.push_back({1, 1});
}

std::optional<int64_t> Offsets::stride() const {
  return loops_.size() == 1 ? std::optional(inner_stride()) : std::nullopt;
}

int64_t Offsets::at(int64_t index) const {
  int64_t offset = base_;
  for (auto loop = loops_.rbegin(); index > 0; index /= (loop++)->count) offset += index % loop->count * loop->stride;
  return offset;
}

Range Offsets::bounds() const {
  Range bounds{base_, base_ + 1};
  for (const auto& [count, stride] : loops_) (stride < 0 ? bounds.first : bounds.end) += (count - 1) * stride;
  return bounds;
}

int64_t Offsets::most_rise(int64_t steps) const {
  int64_t rise = 0, covered = 0;
  for (auto loop = loops_.rbegin(); loop != loops_.rend(); ++loop) {
    rise += steps * std::max<int64_t>(loop->stride - covered, 0);
    steps = ceil_div(steps, loop->count);
    covered = loop->count * loop->stride;
  }
  return rise;
}

const int64_t* Offsets::range(int64_t first, int64_t count, int64_t* room) const {
  if (table_) return table_.get() + first;
  const auto [inner_count, stride] = loops_.back();
  for (int64_t done = 0; done < count;) {
    const int64_t end = std::min(count, done + inner_count - (first + done) % inner_count);
    for (int64_t offset = at(first + done); done < end; offset += stride) room[done++] = offset;
  }
  return room;
}

void Offsets::describe(Ints& numbers) const {
  numbers.insert(numbers.end(), {base_, std::ssize(loops_)});
  for (const auto& [count, stride] : loops_) numbers.insert(numbers.end(), {count, stride});
}

void Offsets::tabulate(OffsetTables& tables) { table_ = tables.table_if_affordable(*this); }

OffsetTables::Table OffsetTables::find(Offsets offsets, bool is_required) {
  // Reading a longer table from far memory is no faster than computing a block's offsets.
  constexpr int64_t kLongestTable = 16 << 10;
  // 4 MB: several times what the largest networks need for one shape.
  constexpr int64_t kMostOffsets = 512 << 10;
  if (offsets.count_ == 0 || (offsets.count_ > kLongestTable && !is_required)) return nullptr;
  // A table serves every outermost loop up to a power of two.
  int64_t& outermost = offsets.loops_[0].count;
  const int64_t inner = offsets.count_ / outermost;
  outermost = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(outermost)));
  const int64_t length = offsets.count_ = outermost * inner;
  Ints key;
  offsets.describe(key);
  if (const auto found = entries_.find(key); found != entries_.end()) {
    if (Table table = found->second.table.lock()) return table;
  }
  std::erase_if(entries_, [](const auto& entry) { return entry.second.table.expired(); });
  int64_t total = length;
  for (const auto& entry : entries_) total += entry.second.length;
  if (total > kMostOffsets && !is_required) return nullptr;
  const std::shared_ptr<int64_t[]> table(new int64_t[length]);
  offsets.table_ = nullptr;
  offsets.range(0, length, table.get());
  entries_[key] = {table, length};
  return table;
}

}  // namespace gradloom::cpu

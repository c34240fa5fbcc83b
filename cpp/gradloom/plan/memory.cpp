#include <algorithm>
#include <deque>
#include <map>
#include <set>

#include "gradloom/passes/recomputation.h"
#include "gradloom/plan/plan.h"

namespace gradloom {
namespace {

// Hands out offsets by best fit, and grows where no gap is large enough.
class OffsetAllocator {
 public:
  int64_t size() const { return size_; }

  int64_t take(int64_t bytes) {
    if (const auto fit = by_size_.lower_bound({bytes, 0}); fit != by_size_.end()) {
      const auto [length, start] = *fit;
      remove_gap(start);
      if (length > bytes) add_gap(start + bytes, length - bytes);
      return start;
    }
    int64_t start = size_;
    if (!gaps_.empty() && gaps_.rbegin()->first + gaps_.rbegin()->second == size_)
      remove_gap(start = gaps_.rbegin()->first);
    if (__builtin_add_overflow(start, bytes, &size_) || size_ > int64_t{1} << 60)
      fail<MemoryError>("the graph needs more than 2**60 bytes");
    return start;
  }

  void give_back(int64_t start, int64_t bytes) {
    if (gaps_.contains(start + bytes)) bytes += remove_gap(start + bytes);
    if (auto before = gaps_.lower_bound(start);
        before != gaps_.begin() && (--before)->first + before->second == start) {
      start = before->first;
      bytes += remove_gap(start);
    }
    add_gap(start, bytes);
  }

 private:
  void add_gap(int64_t start, int64_t bytes) {
    gaps_[start] = bytes;
    by_size_.insert({bytes, start});
  }

  int64_t remove_gap(int64_t start) {
    const int64_t bytes = gaps_.extract(start).mapped();
    by_size_.erase({bytes, start});
    return bytes;
  }

  int64_t size_ = 0;
  std::map<int64_t, int64_t> gaps_;
  std::set<std::pair<int64_t, int64_t>> by_size_;
};

// For each buffer, the first and the last step that use it.
using Lifetimes = std::map<int, std::pair<size_t, size_t>>;

// A region counts as one step, as its shards pass through it at their own pace.
Lifetimes lifetimes_of(const std::vector<BufferInfo>& buffers, Place place, const Steps& steps) {
  Lifetimes lifetimes;
  for (size_t position = 0; position < steps.size(); ++position) {
    for (const auto& used : {steps[position].reads(), steps[position].writes()}) {
      for (int buffer : used) {
        if (buffers[buffer].place == place) lifetimes.try_emplace(buffer, position, 0).first->second.second = position;
      }
    }
  }
  return lifetimes;
}

// Places the buffers of `place` that these steps use, and returns the bytes that they need.
int64_t place_buffers(std::vector<BufferInfo>& buffers, Place place, const Steps& steps, int64_t slack = 0) {
  const Lifetimes lifetimes = lifetimes_of(buffers, place, steps);
  std::vector<std::vector<int>> born(steps.size()), dying(steps.size());
  for (const auto& [buffer, lifetime] : lifetimes) {
    born[lifetime.first].push_back(buffer);
    if (!buffers[buffer].is_output) dying[lifetime.second].push_back(buffer);
  }
  OffsetAllocator allocator;
  std::deque<int> dead;
  int64_t dead_bytes = 0;
  for (size_t position = 0; position < steps.size(); ++position) {
    for (int buffer : born[position]) {
      const KernelStep* product = steps[position].product();
      const int old = product ? product->replaceable : -1;
      buffers[buffer].offset =
          std::erase(dying[position], old) ? buffers[old].offset : allocator.take(padded_size(buffers[buffer]));
    }
    for (int buffer : dying[position]) dead_bytes += padded_size(buffers[dead.emplace_back(buffer)]);
    for (; !dead.empty() && dead_bytes - padded_size(buffers[dead[0]]) >= slack; dead.pop_front()) {
      allocator.give_back(buffers[dead[0]].offset, padded_size(buffers[dead[0]]));
      dead_bytes -= padded_size(buffers[dead[0]]);
    }
  }
  return allocator.size();
}

// Memory that one buffer holds, or several that replace each other.
struct Block {
  size_t first, last;
  int64_t bytes, offset = 0;
};

// Puts each block in turn as low as it fits among those that are alive with it. Returns the bytes that they need.
int64_t stack_blocks(const std::vector<Block*>& order) {
  std::vector<Block> placed;  // By offset.
  int64_t size = 0;
  for (Block* block : order) {
    block->offset = 0;
    for (const Block& other : placed) {
      if (other.offset >= block->offset + block->bytes) break;
      if (other.first <= block->last && block->first <= other.last)
        block->offset = std::max(block->offset, other.offset + other.bytes);
    }
    placed.insert(std::ranges::upper_bound(placed, block->offset, {}, &Block::offset), *block);
    size = std::max(size, block->offset + block->bytes);
  }
  return size;
}

// Places the arena's buffers anew, with all lifetimes in view, if that takes less than their `size` so far.
int64_t place_tightly(Plan& plan, int64_t size) {
  std::vector<BufferInfo>& buffers = plan.buffers;
  const Steps& steps = plan.steps;
  constexpr size_t kMostBlocks = 12'000;  // The time grows with their square.
  const Lifetimes lifetimes = lifetimes_of(buffers, Place::Arena, steps);
  if (lifetimes.size() > kMostBlocks) return size;
  std::deque<Block> blocks;
  std::map<int, Block*> block_of;
  std::vector<Block*> order;
  for (size_t position = 0; position < steps.size(); ++position) {
    Block* freed = nullptr;
    for (int old : replaceable_buffers(plan, steps[position])) {
      if (block_of.contains(old) && lifetimes.at(old).second == position && !buffers[old].is_output)
        freed = block_of[old];
    }
    for (int buffer : steps[position].writes()) {
      if (!lifetimes.contains(buffer) || block_of.contains(buffer)) continue;
      if (!freed) order.push_back(&blocks.emplace_back(Block{position, position, padded_size(buffers[buffer])}));
      Block* block = block_of[buffer] = freed ? std::exchange(freed, nullptr) : order.back();
      block->last = buffers[buffer].is_output ? steps.size() : lifetimes.at(buffer).second;
    }
  }
  // Neither order is always the better one.
  const auto by_size = [](const Block* block) { return std::pair(block->bytes, block->last - block->first); };
  const auto by_length = [](const Block* block) { return std::pair(block->last - block->first, block->bytes); };
  const auto attempt = [&](const auto& key) {
    std::ranges::stable_sort(order, std::greater(), key);
    const int64_t needed = stack_blocks(order);
    if (needed >= size) return;
    size = needed;
    for (const auto& [buffer, block] : block_of) buffers[buffer].offset = block->offset;
  };
  attempt(by_size);
  attempt(by_length);
  return size;
}

// Their memory comes from the context's SetupCache.
void mark_persistent_buffers(Plan& plan) {
  std::vector<bool> is_from_setup(plan.buffers.size());
  for (const Step& step : plan.setup) {
    for (int buffer : step.writes()) is_from_setup[buffer] = true;
  }
  for (const Step& step : plan.steps) {
    for (int buffer : step.reads()) {
      BufferInfo& info = plan.buffers[buffer];
      if (!is_from_setup[buffer] || info.place == Place::Persistent) continue;
      info.place = Place::Persistent;
      plan.persistent_bytes += padded_size(info);
    }
  }
}

// A Slice buffer is declared at the size of the whole batch; only the largest slice of it is ever stored.
int64_t place_slice_buffers(std::vector<BufferInfo>& buffers, const Step& step) {
  const Region& region = *step.as<Region>();
  for (int buffer : step.writes()) {
    BufferInfo& info = buffers[buffer];
    if (info.place == Place::Slice) info.bytes = info.bytes / region.batch * ceil_div(region.batch, region.slices);
  }
  return place_buffers(buffers, Place::Slice, region.steps);
}

}  // namespace

void plan_memory(Plan& plan, int64_t arena_slack, Placement placement) {
  mark_persistent_buffers(plan);
  int64_t whole_bytes = place_buffers(plan.buffers, Place::Arena, plan.steps, arena_slack);
  if (placement == Placement::Tight) whole_bytes = place_tightly(plan, whole_bytes);
  int64_t threads = 0;
  for (const Step& step : plan.steps) {
    if (!step.as<Region>()) continue;
    threads = std::max(threads, step.as<Region>()->threads);
    plan.slice_bytes = std::max(plan.slice_bytes, place_slice_buffers(plan.buffers, step));
  }
  for (BufferInfo& buffer : plan.buffers) {
    if (buffer.place == Place::Slice) buffer.offset += whole_bytes;
  }
  plan.arena_bytes =
      std::max(whole_bytes + threads * plan.slice_bytes, place_buffers(plan.buffers, Place::Arena, plan.setup));
}

}  // namespace gradloom

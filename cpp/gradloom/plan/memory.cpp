#include <algorithm>
#include <deque>
#include <map>
#include <set>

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

int64_t padded_size(const BufferInfo& buffer) { return round_up(std::max<int64_t>(buffer.bytes, 1), kBufferAlignment); }

// Places the buffers of `place` that these steps use, and returns the bytes that they need.
int64_t place_buffers(std::vector<BufferInfo>& buffers, Place place, const std::vector<Step>& steps,
                      const std::vector<SlicedRun>& runs, int64_t slack = 0) {
  // Lanes pass through a sliced run at their own pace, so a whole buffer that it uses lives for all of the run.
  std::vector<size_t> from(steps.size()), until(steps.size());
  for (size_t position = 0; position < steps.size(); ++position) from[position] = until[position] = position;
  for (const SlicedRun& run : place == Place::Slice ? std::vector<SlicedRun>() : runs) {
    std::fill_n(from.begin() + run.first, run.count, run.first);
    std::fill_n(until.begin() + run.first, run.count, run.first + run.count - 1);
  }
  std::map<int, std::pair<size_t, size_t>> lifetimes;
  for (size_t position = 0; position < steps.size(); ++position) {
    for (const auto& used : {steps[position].reads(), steps[position].writes()}) {
      for (int buffer : used) {
        if (buffers[buffer].place == place)
          lifetimes.try_emplace(buffer, from[position], 0).first->second.second = until[position];
      }
    }
  }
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
      const int old = steps[position].replaceable;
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

void place_persistent_buffers(Plan& plan) {
  std::vector<bool> is_from_setup(plan.buffers.size());
  for (const Step& step : plan.setup) {
    for (int buffer : step.writes()) is_from_setup[buffer] = true;
  }
  OffsetAllocator allocator;
  for (const Step& step : plan.steps) {
    for (int buffer : step.reads()) {
      BufferInfo& info = plan.buffers[buffer];
      if (!is_from_setup[buffer] || info.place == Place::Persistent) continue;
      info.place = Place::Persistent;
      info.offset = allocator.take(padded_size(info));
    }
  }
  plan.persistent_bytes = allocator.size();
}

// A Slice buffer is declared at the size of the whole batch; only the largest slice of it is ever stored.
void shrink_slice_buffers(Plan& plan) {
  std::set<int> shrunk;
  for (const SlicedRun& run : plan.sliced_runs) {
    for (size_t position = run.first; position < run.first + run.count; ++position) {
      for (int buffer : plan.steps[position].writes()) {
        BufferInfo& info = plan.buffers[buffer];
        if (info.place == Place::Slice && shrunk.insert(buffer).second)
          info.bytes = info.bytes / run.batch * ceil_div(run.batch, run.slices);
      }
    }
  }
}

}  // namespace

void plan_memory(Plan& plan, int64_t arena_slack) {
  place_persistent_buffers(plan);
  shrink_slice_buffers(plan);
  const int64_t whole_bytes = place_buffers(plan.buffers, Place::Arena, plan.steps, plan.sliced_runs, arena_slack);
  plan.slice_bytes = place_buffers(plan.buffers, Place::Slice, plan.steps, plan.sliced_runs);
  int64_t threads = 0;
  for (const SlicedRun& run : plan.sliced_runs) threads = std::max(threads, run.threads);
  for (BufferInfo& buffer : plan.buffers) {
    if (buffer.place == Place::Slice) buffer.offset += whole_bytes;
  }
  plan.arena_bytes =
      std::max(whole_bytes + threads * plan.slice_bytes, place_buffers(plan.buffers, Place::Arena, plan.setup, {}));
}

}  // namespace gradloom

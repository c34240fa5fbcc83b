#include <algorithm>
#include <span>

#include "gradloom/passes/passes.h"

namespace gradloom {
namespace {

constexpr int64_t kSettingsBytes = 16 << 10;

Indices distinct(Indices list) {
  std::ranges::sort(list);
  list.erase(std::unique(list.begin(), list.end()), list.end());
  return list;
}

class EarlyRelease {
 public:
  explicit EarlyRelease(const Schedule& schedule)
      : schedule_(schedule),
        nodes_(schedule.steps.size()),
        readers_(schedule.buffers.size()),
        writers_(schedule.buffers.size()) {
    for (int step = 0; step < std::ssize(nodes_); ++step) link(step);
    for (const auto& readers : readers_) unread_.push_back(static_cast<int>(readers.size()));
    is_begun_.resize(schedule.buffers.size());
  }

  Indices order() {
    for (int step = 0; step < std::ssize(nodes_); ++step) {
      if (!nodes_[step].has_run) run(step);
      for (size_t i = 0; i < affected_.size(); ++i) {
        const Node& node = nodes_[affected_[i]];
        if (!node.has_run && node.waits_for == 0 && is_urgent(node)) run(affected_[i]);
      }
      affected_.clear();
    }
    return order_;
  }

 private:
  struct Node {
    Indices reads, writes, followers;
    int waits_for = 0;
    bool has_run = false;
    bool is_setting = false;  // A small map of leaves, such as an optimizer's step size, which many may wait for.
  };

  // Steps that may fail keep their order, and their place before the writes of leaves. A gradient cannot fail on
  // indices that its loss has checked.
  void link(int step) {
    const std::span whole(&schedule_.steps[step], 1);
    Node& node = nodes_[step];
    node.reads = distinct(whole[0].reads());
    node.writes = distinct(whole[0].writes());
    bool may_fail = false;
    for_each_step(whole, [&](const Step& inner) {
      const auto* kernel = inner.as<KernelStep>();
      if (kernel && kernel->op->may_fail)
        may_fail |= !only_rechecks(kernel->attrs) || schedule_.buffers[kernel->outputs[0].buffer].is_output;
    });
    const auto follow = [&](int earlier) {
      nodes_[earlier].followers.push_back(step);
      ++node.waits_for;
    };
    if (last_fallible_ >= 0 && (may_fail || schedule_.writes_leaf(whole[0]))) follow(last_fallible_);
    if (may_fail) last_fallible_ = step;
    for (int buffer : node.reads) {
      if (!writers_[buffer].empty()) follow(writers_[buffer].back());
    }
    for (int buffer : node.writes) {
      std::ranges::for_each(readers_[buffer], follow);
      if (!writers_[buffer].empty()) follow(writers_[buffer].back());
      writers_[buffer].push_back(step);
    }
    for (int buffer : node.reads) readers_[buffer].push_back(step);
    const auto is_setting = [&](int buffer) { return bytes_of(buffer) == 0 || nodes_[writers_[buffer][0]].is_setting; };
    int64_t taken = 0;
    for (int buffer : node.writes) taken += bytes_of(buffer);
    node.is_setting = whole[0].as<MapStep>() && taken > 0 && taken <= kSettingsBytes && !node.reads.empty() &&
                      std::ranges::all_of(node.reads, is_setting);
    if (node.is_setting) affected_.push_back(step);
  }

  int64_t bytes_of(int buffer) const {
    const BufferInfo& info = schedule_.buffers[buffer];
    return info.place == Place::Arena && !writers_[buffer].empty() ? info.bytes : 0;
  }

  // It frees as much as it takes, or boils its inputs down, as a weight's gradient does.
  bool is_urgent(const Node& node) const {
    int64_t read = 0, freed = 0, taken = 0;
    for (int buffer : node.reads) {
      read += bytes_of(buffer);
      if (unread_[buffer] == 1 && !schedule_.buffers[buffer].is_output) freed += bytes_of(buffer);
    }
    for (int buffer : node.writes) taken += is_begun_[buffer] ? 0 : bytes_of(buffer);
    return node.is_setting || freed > taken || read > 8 * taken;
  }

  void run(int step) {
    Node& node = nodes_[step];
    node.has_run = true;
    order_.push_back(step);
    for (int buffer : node.writes) is_begun_[buffer] = true;
    for (int follower : node.followers) {
      if (--nodes_[follower].waits_for == 0) affected_.push_back(follower);
    }
    for (int buffer : node.reads) {
      if (--unread_[buffer] == 1) affected_.insert(affected_.end(), readers_[buffer]);
    }
  }

  const Schedule& schedule_;
  std::vector<Node> nodes_;
  std::vector<Indices> readers_, writers_;
  std::vector<int> unread_;  // For each buffer, its readers that have not run.
  std::vector<bool> is_begun_;
  int last_fallible_ = -1;
  Indices order_, affected_;
};

}  // namespace

void release_early(Schedule& schedule) {
  Steps steps;
  for (int step : EarlyRelease(schedule).order()) steps.push_back(std::move(schedule.steps[step]));
  schedule.steps = std::move(steps);
}

}  // namespace gradloom

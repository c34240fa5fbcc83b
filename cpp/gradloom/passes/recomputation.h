// Trades time for memory: a buffer is dropped between two uses, and its recipe runs before the second.
#pragma once

#include <span>

#include "gradloom/passes/recipes.h"

namespace gradloom {

// Under a budget: the buffers whose memory a step's one output may take, if nothing reads them afterwards.
Indices replaceable_buffers(const Schedule& schedule, const Step& step);

// A series of schedules, each of which recomputes a little more than the one before. It does not depend on any budget,
// so a budget that one of them meets is met whenever it is asked for. Stage 0 is the schedule as it was given.
class Recomputation {
 public:
  explicit Recomputation(Schedule schedule);

  // Adds a stage that has fewer bytes alive at its peak than all before it, or returns false.
  bool advance();
  int stage() const { return stage_; }
  // The most that is alive at once in the latest stage.
  int64_t peak_bytes() const { return least_peak_; }
  // What the latest stage adds, roughly, as a share of the time of a run.
  double extra_time() const;
  // A stage, less the recipes that it can do without while no more than `most_bytes` are alive.
  Schedule schedule_at(int stage, int64_t most_bytes) const;

 private:
  // One of the schedule's steps, or a recipe. Its buffers are those of the arena that the run writes.
  struct Task {
    const Recipe* recipe = nullptr;
    Indices reads{}, writes{};
    Indices replaceable{};
  };
  struct Entry {
    int task;
    int stage;  // The first that has it.
  };
  using Sequence = std::vector<Entry>;
  struct Lifetimes;
  class Search;

  Task task_of(std::span<const Step> steps) const;
  Sequence without_needless_recipes(Sequence sequence, int64_t most_bytes) const;

  Schedule schedule_;
  std::vector<std::vector<Recipe>> recipes_;
  std::vector<int64_t> bytes_;         // For each buffer; 0 unless it is in the arena and the run writes it.
  std::vector<Task> tasks_;            // The schedule's steps come first.
  std::vector<Indices> ways_to_make_;  // For each buffer, the tasks of its recipes, in their order.
  Sequence sequence_;
  double run_cost_ = 1;
  int stage_ = 0;
  bool is_exhausted_ = false;
  int64_t least_peak_ = 0;
};

}  // namespace gradloom

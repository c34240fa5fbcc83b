// A job is a step made ready for the CPU: its loops are laid out, and running it allocates nothing.
#pragma once

#include <algorithm>

#include "gradloom/backends/cpu/isa/kernels.h"
#include "gradloom/backends/cpu/runtime/choice.h"
#include "gradloom/backends/cpu/runtime/thread_pool.h"
#include "gradloom/passes/steps.h"

namespace gradloom::cpu {

class OffsetTables;

// What a job is prepared for. Inside a region it has one thread.
struct Setting {
  const Kernels& kernels;
  int64_t threads;
  bool fast_math;
  std::shared_ptr<OffsetTables> tables;
  Choice choice{};  // Empty unless the tuner has one for this step.
};

// What one run of a job works on.
struct Frame {
  // The addresses of the step's inputs and outputs, then of its epilogue's.
  std::byte* const* operands;
  std::byte* workspace;  // Shared by the job's threads.
  std::byte* scratch;    // Thread i has its own from i * scratch_stride on.
  int64_t scratch_stride;
  ThreadPool* pool;  // Null inside a region.
  bool accumulates;  // Sums over the batch add to what their outputs hold.

  template <class Element = float>
  Element* operand(size_t index) const {
    return reinterpret_cast<Element*>(operands[index]);
  }

  // Calls body(task, scratch).
  template <class Body>
  void for_each_task(int64_t tasks, const Body& body) const {
    if (pool) return pool->run(tasks, [&](int64_t task, int thread) { body(task, scratch + thread * scratch_stride); });
    for (int64_t task = 0; task < tasks; ++task) body(task, scratch);
  }

  template <class Body>
  void for_each_scratch(const Body& body) const {
    for (int thread = 0; thread < (pool ? pool->threads() : 1); ++thread) body(scratch + thread * scratch_stride);
  }

  // Cuts `count` items into `tasks` even ranges, and calls body(first, end, scratch).
  template <class Body>
  void for_each_range(int64_t count, int64_t tasks, const Body& body) const {
    tasks = std::min(tasks, count);
    for_each_task(tasks, [&](int64_t task, std::byte* own) {
      body(shard_start(count, tasks, task), shard_start(count, tasks, task + 1), own);
    });
  }

  static int64_t shard_start(int64_t count, int64_t shards, int64_t shard) {
    return count / shards * shard + std::min(shard, count % shards);
  }
};

class Job {
 public:
  virtual ~Job() = default;
  virtual void run(const Frame& frame) const = 0;

  int64_t workspace_bytes = 0, scratch_bytes = 0;
};
using JobPtr = std::unique_ptr<Job>;
using JobMaker = JobPtr(const KernelStep& step, const Setting& setting);

// How many tasks to cut a job into, given its rough cost in cycles. Small jobs stay on one thread; large ones get a few
// tasks per thread, so that a thread which falls behind can be helped.
inline int64_t task_count(const Setting& setting, double cycles) {
  constexpr double kLeastCycles = 4000;            // Handing a task to another thread costs about this much.
  constexpr double kLeastCyclesOnceShared = 1000;  // All threads hear of a job at once, so more of them cost little.
  constexpr double kCyclesWorthSharing = 60000, kMostTasksPerThread = 4;
  if (setting.threads == 1 || cycles < 2 * kLeastCycles) return 1;
  const auto threads = static_cast<double>(setting.threads);
  if (cycles < threads * kLeastCyclesOnceShared) return static_cast<int64_t>(cycles / kLeastCyclesOnceShared);
  return setting.threads *
         static_cast<int64_t>(std::clamp(cycles / threads / kCyclesWorthSharing, 1.0, kMostTasksPerThread));
}

// Lays out a job's scratch memory: adds `bytes` to `total`, from a cache line on, and returns where they start.
inline int64_t reserve(int64_t& total, int64_t bytes) { return std::exchange(total, total + round_up(bytes, 64)); }

// Null if the list has no such name.
template <class Function>
Function find_named(const Named<Function>* list, std::string_view name) {
  while (list->name && name != list->name) ++list;
  return list->function;
}

template <class Function>
JobPtr make_job(Function function, int64_t scratch_bytes = 0) {
  struct FunctionJob final : Job {
    explicit FunctionJob(Function given) : body(std::move(given)) {}
    void run(const Frame& frame) const override { body(frame); }
    Function body;
  };
  JobPtr job = std::make_unique<FunctionJob>(std::move(function));
  job->scratch_bytes = scratch_bytes;
  return job;
}

}  // namespace gradloom::cpu

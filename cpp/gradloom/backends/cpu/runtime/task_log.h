// Shows how work divides among more threads than the machine has cores.
#pragma once

#include <chrono>
#include <string>
#include <vector>

namespace gradloom {

// While one lives, the tasks that its thread would share out run on that thread instead, and each is timed.
class TaskLog {
 public:
  struct Step {
    std::string label;
    double serial_seconds = 0;
    std::vector<std::vector<double>> phases{};  // The seconds of each task. The threads meet after each phase.
  };

  TaskLog() { current = this; }
  TaskLog(const TaskLog&) = delete;
  ~TaskLog() { current = nullptr; }

  template <class Label>
  void begin_step(const Label& label) {
    steps_.back().serial_seconds += lap();
    steps_.push_back({label()});
    lap();
  }

  template <class Body>
  void run_phase(int64_t tasks, const Body& body) {
    steps_.back().serial_seconds += lap();
    std::vector<double>& seconds = steps_.back().phases.emplace_back(tasks);
    lap();
    for (int64_t task = 0; task < tasks; ++task) {
      body(task);
      seconds[task] = lap();
    }
  }

  std::vector<Step> finish() {
    steps_.back().serial_seconds += lap();
    return std::move(steps_);
  }

  static constexpr const char* kBetweenRuns = "feeding and reading";
  static inline thread_local TaskLog* current = nullptr;

 private:
  using Clock = std::chrono::steady_clock;

  double lap() {
    const Clock::time_point before = last_;
    last_ = Clock::now();
    return std::chrono::duration<double>(last_ - before).count();
  }

  std::vector<Step> steps_{{kBetweenRuns}};
  Clock::time_point last_ = Clock::now();
};

}  // namespace gradloom

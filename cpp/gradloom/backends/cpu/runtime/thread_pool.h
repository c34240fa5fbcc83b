// Threads that spin briefly between jobs and then sleep.
#pragma once

#include <cstdint>
#include <memory>

namespace gradloom {

class ThreadPool {
 public:
  // The caller counts as one of the threads. The others start on first use, and again in a forked child.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return threads_; }

  // Calls body(task, thread) once for each task, and rethrows the first exception. Each thread starts on its own share
  // of the tasks and then takes from the others', so a thread that has no core holds up nothing it has not begun.
  // One call at a time.
  template <class Body>
  void run(int64_t tasks, const Body& body) {
    if (tasks > 1 && threads_ > 1) {
      return distribute(tasks, &body, [](const void* erased, int64_t task, int thread) {
        (*static_cast<const Body*>(erased))(task, thread);
      });
    }
    for (int64_t task = 0; task < tasks; ++task) body(task, 0);
  }

 private:
  struct Team;
  using Call = void (*)(const void* body, int64_t task, int thread);

  void distribute(int64_t tasks, const void* body, Call call);
  void abandon_team_after_fork();

  int threads_;
  std::unique_ptr<Team> team_;
};

}  // namespace gradloom

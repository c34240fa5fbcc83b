// Threads that spin briefly between jobs and then sleep.
#pragma once

#include <cstdint>
#include <memory>

namespace gradloom {

class ThreadPool {
 public:
  // Calls function(data) on at most `threads` threads at once, and returns when all have.
  using Lender = void (*)(void (*function)(void*), void* data, unsigned threads, unsigned flags);

  // The caller counts as one of the threads. The others start on first use, and again in a forked child; or each job
  // borrows them from a `lender`, whose idle threads would otherwise spin on the same cores.
  explicit ThreadPool(int threads, Lender lender = nullptr);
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
  Lender lender_;
  std::unique_ptr<Team> team_;
};

}  // namespace gradloom

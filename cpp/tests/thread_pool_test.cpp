// The thread pool. Tasks write plain memory, so that ThreadSanitizer sees any ordering that the pool fails to give.
#include "gradloom/backends/cpu/runtime/thread_pool.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <barrier>
#include <chrono>
#include <numeric>
#include <stdexcept>
#include <thread>
#include <vector>

namespace gradloom {
namespace {

TEST_CASE("each task runs once, and no two threads share a number") {
  for (const int threads : {1, 2, 3, 9}) {
    ThreadPool pool(threads);
    for (const int64_t tasks : {0, 1, 2, 8, 9, 10, 1001}) {
      std::vector<int64_t> runs(tasks), by_thread(threads);
      pool.run(tasks, [&](int64_t task, int thread) {
        ++runs.at(task);
        ++by_thread.at(thread);
      });
      CHECK(std::ranges::count(runs, 1) == tasks);
      CHECK(std::reduce(by_thread.begin(), by_thread.end()) == tasks);
    }
  }
}

TEST_CASE("a pool works on the threads that it is lent, even if they are fewer than it asks for") {
  const auto lend_three = [](void (*function)(void*), void* data, unsigned, unsigned) {
    std::thread first(function, data), second(function, data);
    function(data);
    first.join();
    second.join();
  };
  ThreadPool pool(4, lend_three);
  for (int round = 0; round < 20; ++round) {
    std::vector<int> runs(101), by_thread(3);
    pool.run(101, [&](int64_t task, int thread) {
      ++runs.at(task);
      ++by_thread.at(thread);
    });
    CHECK(std::ranges::count(runs, 1) == 101);
    CHECK(std::reduce(by_thread.begin(), by_thread.end()) == 101);
  }
}

TEST_CASE("a job sees what the caller and the job before it wrote") {
  constexpr int kJobs = 2000, kTasks = 7;
  ThreadPool pool(4);
  std::vector<int> before(kTasks), after(kTasks);
  for (int job = 0; job < kJobs; ++job) {
    pool.run(kTasks, [&](int64_t task, int) { after[task] = before[(task + 3) % kTasks] + 1; });
    before.swap(after);
  }
  CHECK(std::ranges::count(before, kJobs) == kTasks);
}

TEST_CASE("all threads work at once, also after they have slept") {
  ThreadPool pool(4);
  std::barrier meeting(4);
  for (int round = 0; round < 20; ++round) {
    std::vector<int> met(4);
    pool.run(4, [&](int64_t, int thread) {
      meeting.arrive_and_wait();
      ++met[thread];
      // Long enough for the caller to fall asleep too.
      if (thread == 1) std::this_thread::sleep_for(std::chrono::milliseconds(2));
    });
    CHECK(std::ranges::count(met, 1) == 4);
    std::this_thread::sleep_for(std::chrono::microseconds(100 * round));
  }
}

TEST_CASE("an exception reaches the caller, and the pool goes on") {
  ThreadPool pool(3);
  const auto fail_odd = [](int64_t task, int) {
    if (task % 2) throw std::out_of_range("odd");
  };
  for (int round = 0; round < 50; ++round) {
    CHECK_THROWS_AS(pool.run(20, fail_odd), std::out_of_range);
    std::vector<int> runs(20);
    pool.run(20, [&](int64_t task, int) { ++runs[task]; });
    CHECK(std::ranges::count(runs, 1) == 20);
  }
}

TEST_CASE("pools come and go side by side") {
  std::vector<std::vector<int>> runs(3, std::vector<int>(5));
  std::vector<std::thread> callers;
  for (std::vector<int>& counts : runs) {
    callers.emplace_back([&counts] {
      for (int round = 0; round < 30; ++round) ThreadPool(3).run(5, [&](int64_t task, int) { ++counts[task]; });
    });
  }
  for (std::thread& caller : callers) caller.join();
  for (const std::vector<int>& counts : runs) CHECK(std::ranges::count(counts, 30) == 5);
}

}  // namespace
}  // namespace gradloom

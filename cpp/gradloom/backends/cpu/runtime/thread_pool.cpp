#include "gradloom/backends/cpu/runtime/thread_pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <utility>
#include <vector>

#include "gradloom/backends/cpu/runtime/subnormals.h"
#include "gradloom/backends/cpu/runtime/task_log.h"
#include "gradloom/core/system.h"

namespace gradloom {
namespace {

// Long enough to span the Python between two training steps.
constexpr std::chrono::microseconds kSpinTime{400};
constexpr int kSpinsPerYield = 64;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// A place where threads wait for a condition on atomics. They yield while they spin, as the thread that they wait for
// may need this core.
class Gate {
 public:
  template <class Condition>
  void wait(const Condition& holds) {
    std::chrono::steady_clock::time_point deadline{};
    for (int spin = 1; !holds(); ++spin) {
      relax();
      if (spin % kSpinsPerYield != 0) continue;
      const auto now = std::chrono::steady_clock::now();
      if (spin == kSpinsPerYield) deadline = now + kSpinTime;
      if (now > deadline) return sleep(holds);
      std::this_thread::yield();
    }
  }

  // Call after making the condition true. Says whether anyone was asleep.
  bool open() {
    if (sleepers_ == 0) return false;
    {
      const std::lock_guard held(mutex_);
    }
    wake_.notify_all();
    return true;
  }

 private:
  template <class Condition>
  void sleep(const Condition& holds) {
    std::unique_lock held(mutex_);
    ++sleepers_;
    wake_.wait(held, holds);
    --sleepers_;
  }

  std::atomic<int> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace

struct ThreadPool::Team {
  // The next task in the low half, and the end in the high half. Whoever claims a task may read the job, which cannot
  // change until that task is done; so a worker that wakes late needs no handshake.
  struct alignas(64) Share {
    std::atomic<uint64_t> tasks = 0;
  };

  Team(int threads, bool has_workers) : shares(threads) {
    try {
      for (int thread = 1; has_workers && thread < threads; ++thread)
        workers.emplace_back([this, thread] { serve(thread); });
    } catch (const std::system_error&) {
      // The system allows no more threads; those that exist take over the others' shares.
    }
  }

  ~Team() {
    stopping = true;
    ++job_number;
    job_posted.open();
    for (std::thread& worker : workers) worker.join();
  }

  void serve(int thread) {
    for (uint64_t seen = 0; !stopping;) {
      job_posted.wait([&] { return job_number != seen || stopping; });
      seen = job_number;
      // A scheduler may wake a thread on its waker's core while others idle, and take a tenth of a second to part them.
      if (const int core = os::current_core(); core == callers_core)
        os::leave_core(core, static_cast<int>(shares.size()));
      work(thread);
    }
  }

  // The caller keeps the first share, and with it the data in its cache.
  void work_on_loan(Lender lender) {
    caller = std::this_thread::get_id();
    arrivals = 0;
    const auto join = [](void* erased) {
      Team& team = *static_cast<Team*>(erased);
      team.work(std::this_thread::get_id() == team.caller ? 0 : ++team.arrivals);
    };
    lender(join, this, static_cast<unsigned>(shares.size()), 0);
  }

  void work(int thread) {
    int64_t done = 0;
    for (size_t i = 0; i < shares.size(); ++i) {
      std::atomic<uint64_t>& share = shares[(thread + i) % shares.size()].tasks;
      for (uint64_t range = share; static_cast<uint32_t>(range) < range >> 32;) {
        // A thief takes from the end, which leaves the owner the data that is in its cache.
        if (!share.compare_exchange_weak(range, i == 0 ? range + 1 : range - (uint64_t{1} << 32))) continue;
        attempt(i == 0 ? static_cast<uint32_t>(range) : (range >> 32) - 1, thread);
        ++done;
        range = share;
      }
    }
    if (done > 0 && (unfinished -= done) == 0) job_done.open();
  }

  void attempt(int64_t task, int thread) {
    const cpu::FlushScope like_caller(flushes);
    try {
      call(body, task, thread);
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  }

  const int forks_at_birth = os::fork_count();
  std::vector<Share> shares;
  std::vector<std::thread> workers;
  const void* body = nullptr;
  Call call = nullptr;
  bool flushes = false;
  std::exception_ptr error;
  std::thread::id caller;
  std::atomic<int> arrivals = 0;
  std::atomic<bool> failed = false, stopping = false;
  alignas(64) std::atomic<uint64_t> job_number = 0;
  std::atomic<int> callers_core = -1;
  alignas(64) std::atomic<int64_t> unfinished = 0;
  alignas(64) Gate job_posted;
  Gate job_done;
};

ThreadPool::ThreadPool(int threads, Lender lender) : threads_(threads), lender_(lender) {}

ThreadPool::~ThreadPool() { abandon_team_after_fork(); }

// A child has the team's memory and none of its threads, so it can neither use nor join them.
void ThreadPool::abandon_team_after_fork() {
  if (team_ && team_->forks_at_birth != os::fork_count()) static_cast<void>(team_.release());
}

void ThreadPool::distribute(int64_t tasks, const void* body, Call call) {
  if (tasks > INT32_MAX) throw std::length_error("a job has more than 2**31 tasks");
  if (TaskLog* log = TaskLog::current)
    return log->run_phase(tasks, [&](int64_t task) { call(body, task, static_cast<int>(task * threads_ / tasks)); });
  abandon_team_after_fork();
  const bool is_new = !team_;
  if (is_new) team_ = std::make_unique<Team>(threads_, !lender_);
  Team& team = *team_;
  team.body = body;
  team.call = call;
  team.flushes = cpu::FlushScope::is_flushing();
  team.unfinished = tasks;
  team.callers_core.store(os::current_core(), std::memory_order_relaxed);
  const auto start_of = [&](int64_t thread) {
    return static_cast<uint64_t>((tasks * thread + threads_ - 1) / threads_);
  };
  for (int thread = 0; thread < threads_; ++thread)
    team.shares[thread].tasks.store(start_of(thread) | start_of(thread + 1) << 32, std::memory_order_release);
  if (lender_) {
    team.work_on_loan(lender_);
  } else {
    ++team.job_number;
    // A worker that wakes on this core needs a moment of it to move away.
    if (team.job_posted.open() || is_new) std::this_thread::yield();
    team.work(0);
  }
  team.job_done.wait([&] { return team.unfinished == 0; });
  if (team.failed) {
    team.failed = false;
    std::rethrow_exception(std::exchange(team.error, nullptr));
  }
}

}  // namespace gradloom

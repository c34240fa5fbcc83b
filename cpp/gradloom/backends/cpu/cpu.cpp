#include "gradloom/backends/cpu/cpu.h"

#include <chrono>
#include <cstring>

#include "gradloom/backends/cpu/gemm/gemm.h"
#include "gradloom/backends/cpu/gemm/offsets.h"
#include "gradloom/backends/cpu/gemm/tuning.h"
#include "gradloom/backends/cpu/kernel_table.h"
#include "gradloom/backends/cpu/runtime/executable.h"
#include "gradloom/backends/cpu/runtime/machine.h"
#include "gradloom/core/host_buffer.h"

namespace gradloom {
namespace cpu {
namespace {

using Tally = std::shared_ptr<std::atomic<int64_t>>;

// Copies large feeds and results on all threads. Its callers hold the context's lock, as the pool requires.
class CpuBuffer final : public HostBuffer {
 public:
  CpuBuffer(int64_t bytes, std::weak_ptr<ThreadPool> pool, Tally tally)
      : HostBuffer(bytes), pool_(std::move(pool)), tally_(std::move(tally)), counted_(bytes) {
    *tally_ += counted_;
  }
  ~CpuBuffer() override { *tally_ -= counted_; }

  void write(int64_t offset, const void* source, int64_t bytes) override {
    copy(data() + offset, static_cast<const std::byte*>(source), bytes);
  }
  void read(int64_t offset, void* destination, int64_t bytes) const override {
    copy(static_cast<std::byte*>(destination), data() + offset, bytes);
  }

 private:
  static constexpr int64_t kSharedCopyBytes = 512 << 10;

  void copy(std::byte* to, const std::byte* from, int64_t bytes) const {
    if (bytes == 0) return;
    const bool overlaps = std::less()(to, from + bytes) && std::less()(from, to + bytes);
    const auto pool = bytes >= kSharedCopyBytes && !overlaps ? pool_.lock() : nullptr;
    if (!pool) return static_cast<void>(std::memmove(to, from, bytes));
    const int64_t piece = round_up(ceil_div(bytes, pool->threads()), 64 << 10);
    pool->run(ceil_div(bytes, piece), [&](int64_t task, int) {
      std::memcpy(to + task * piece, from + task * piece, std::min(piece, bytes - task * piece));
    });
  }

  std::weak_ptr<ThreadPool> pool_;
  Tally tally_;
  int64_t counted_;
};

class CpuBackend final : public Backend {
 public:
  CpuBackend(const Setting& setting, Search search, const CpuOptions& options)
      : setting_(setting),
        pool_(std::make_shared<ThreadPool>(setting.threads, options.openmp_parallel)),
        memory_limit_(options.memory_limit) {
    if (search) tuner_ = std::make_unique<Tuner>(std::move(search), setting, pool_);
    target_.has_kernel = has_kernel;
    target_.takes_narrow_inputs = [this](const KernelStep& step) { return takes_narrow_inputs(step, setting_); };
    target_.takes_epilogue = [this](const KernelStep& step) { return takes_epilogue(step, setting_); };
    target_.replaceable_input = replaceable_input;
    target_.packed_form = [this](const KernelStep& step) {
      const std::optional<PackedForm> form = packed_form(step, setting_);
      return form && tuner_ ? packed_form(step, tuner_->for_packing(step)) : form;
    };
    target_.threads = setting.threads;
    target_.cache_bytes = core_cache_bytes();
  }

  std::string name() const override { return "cpu"; }
  const Target& target() const override { return target_; }
  std::shared_ptr<Buffer> allocate(int64_t bytes) override {
    if (memory_limit_ && bytes > memory_limit_ - *bytes_in_use_) {
      fail<MemoryError>("cannot allocate ", bytes, " bytes: ", bytes_in_use_->load(), " are in use, and the limit is ",
                        memory_limit_);
    }
    return std::make_shared<CpuBuffer>(bytes, pool_, bytes_in_use_);
  }
  std::unique_ptr<Executable> prepare(const Plan& plan) override {
    return make_executable(plan, setting_, pool_, memory_, tuner_.get());
  }

 private:
  Setting setting_;
  std::shared_ptr<ThreadPool> pool_;
  std::unique_ptr<Tuner> tuner_;
  int64_t memory_limit_;
  Tally bytes_in_use_ = std::make_shared<std::atomic<int64_t>>(0);
  // For the jobs' workspace and scratch.
  std::shared_ptr<SharedMemory> memory_ =
      std::make_shared<SharedMemory>([this](int64_t bytes) { return allocate(bytes); });
  Target target_;
};

int checked_threads(int threads) {
  if (threads < 0 || threads > kMaxThreads) fail("threads must be from 1 to ", kMaxThreads, ", not ", threads);
  return threads ? threads : default_thread_count();
}

}  // namespace

std::shared_ptr<Backend> make_tuned_backend(const CpuOptions& options, Search search) {
  if (options.memory_limit < 0) fail("memory_limit is a number of bytes, not ", options.memory_limit);
  const Setting setting{kernels_named(options.isa.empty() ? default_isa() : options.isa),
                        checked_threads(options.threads), options.fast_math, std::make_shared<OffsetTables>()};
  return std::make_shared<CpuBackend>(setting, std::move(search), options);
}

}  // namespace cpu

std::shared_ptr<Backend> make_cpu_backend(const CpuOptions& options) { return cpu::make_tuned_backend(options, {}); }

double measure_fma_peak(int threads) {
  const cpu::Kernels& kernels = cpu::kernels_named(default_isa());
  ThreadPool pool(cpu::checked_threads(threads));
  double best = 0;
  for (int attempt = 0; attempt < 10; ++attempt) {
    std::vector<double> operations(pool.threads());
    const auto start = std::chrono::steady_clock::now();
    pool.run(pool.threads(), [&](int64_t task, int) { operations[task] = kernels.spin_fma(10'000'000); });
    const std::chrono::duration<double, std::nano> elapsed = std::chrono::steady_clock::now() - start;
    best = std::max(best, operations[0] * pool.threads() / elapsed.count());
  }
  return best;
}

}  // namespace gradloom

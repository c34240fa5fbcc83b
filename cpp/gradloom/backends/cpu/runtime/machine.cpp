#include "gradloom/backends/cpu/runtime/machine.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "gradloom/backends/cpu/cpu.h"
#include "gradloom/core/errors.h"
#include "gradloom/core/shape.h"

namespace gradloom {
namespace cpu {

#define DECLARE_KERNELS(isa)     \
  namespace isa {                \
  extern const Kernels kKernels; \
  }
DECLARE_KERNELS(avx512)
DECLARE_KERNELS(avx2)
DECLARE_KERNELS(neon)
DECLARE_KERNELS(baseline)
DECLARE_KERNELS(wide)
#undef DECLARE_KERNELS

namespace {

std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> usable;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl")) {
    usable.push_back(&avx512::kKernels);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) usable.push_back(&avx2::kKernels);
#endif
#if defined(__aarch64__)
  usable.push_back(&neon::kKernels);
#else
  usable.push_back(&baseline::kKernels);
#endif
#ifdef GRADLOOM_WIDE_VECTORS
  usable.push_back(&wide::kKernels);
#endif
  return usable;
}

// Version 2 keeps both numbers in one file, and version 1 in two.
int64_t quota_in(const std::string& folder) {
  int64_t quota = 0, period = 0;
  if (!(std::ifstream(folder + "/cpu.max") >> quota >> period)) {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? ceil_div(quota, period) : 0;
}

}  // namespace

const Kernels& kernels_named(const std::string& isa) {
  std::string known;
  for (const Kernels* kernels : usable_kernels()) {
    if (isa == kernels->name) return *kernels;
    known += text(known.empty() ? "" : ", ", kernels->name);
  }
  fail("the instruction set '", isa, "' (see GRADLOOM_ISA) is not one that this machine has: ", known);
}

const Kernels& narrower(const Kernels& kernels) {
  return kernels.name == std::string("avx512") ? kernels_named("avx2") : kernels;
}

int64_t core_cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const int64_t bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
#else
  constexpr int64_t bytes = 0;
#endif
  return std::clamp<int64_t>(bytes, 512 << 10, 1 << 20);
}

int cgroup_cpu_limit(const std::string& membership, const std::string& root) {
  int64_t limit = 0;
  std::istringstream lines(membership);
  for (std::string id, controllers, path;
       std::getline(lines, id, ':') && std::getline(lines, controllers, ':') && std::getline(lines, path);) {
    if (!controllers.empty() && text(',', controllers, ',').find(",cpu,") == std::string::npos) continue;
    // A parent's quota binds too, and inside a container only the root of the path exists.
    for (;; path.erase(path.rfind('/'))) {
      const int64_t quota = quota_in(text(root, '/', controllers, path));
      if (quota > 0 && (limit == 0 || quota < limit)) limit = quota;
      if (path.find('/') == std::string::npos) break;
    }
  }
  return static_cast<int>(std::min<int64_t>(limit, kMaxThreads));
}

}  // namespace cpu

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const cpu::Kernels* kernels : cpu::usable_kernels()) names.emplace_back(kernels->name);
  return names;
}

std::string default_isa() {
  const char* forced = std::getenv("GRADLOOM_ISA");
  return forced && *forced ? cpu::kernels_named(forced).name : available_isas().front();
}

int default_thread_count() {
  int cores = static_cast<int>(std::thread::hardware_concurrency());
#ifdef __linux__
  if (cpu_set_t allowed; sched_getaffinity(0, sizeof allowed, &allowed) == 0) cores = CPU_COUNT(&allowed);
  const int limit = cpu::cgroup_cpu_limit(text(std::ifstream("/proc/self/cgroup").rdbuf()), "/sys/fs/cgroup");
  if (limit > 0) cores = std::min(cores, limit);
#endif
  return std::clamp(cores, 1, kMaxThreads);
}

}  // namespace gradloom

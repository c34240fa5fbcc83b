#include "gradloom/backends/cpu/runtime/machine.h"

#include <sched.h>
#include <unistd.h>
#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "gradloom/backends/cpu/cpu.h"
#include "gradloom/core/errors.h"
#include "gradloom/core/shape.h"

namespace gradloom {
namespace cpu {

#define DECLARE_KERNELS(isa)                       \
  namespace isa {                                  \
  extern const Kernels kKernels;                   \
  extern const QuantizedKernels kQuantizedKernels; \
  }
DECLARE_KERNELS(avx512_vnni)
DECLARE_KERNELS(avx512)
DECLARE_KERNELS(avx2_vnni)
DECLARE_KERNELS(avx2)
DECLARE_KERNELS(neon_sdot)
DECLARE_KERNELS(neon)
DECLARE_KERNELS(baseline)
DECLARE_KERNELS(wide)
#undef DECLARE_KERNELS

namespace {

#if defined(__aarch64__)
bool has_sdot() {
#if defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return true;  // As on every Arm Mac.
#endif
}
#endif

// The best comes first. A set with integer dot products shares its float kernels with the one that lacks them.
std::vector<Kernels> list_usable_kernels() {
  std::vector<Kernels> usable;
  const auto add = [&](const char* name, const Kernels& kernels, const QuantizedKernels& quantized) {
    usable.emplace_back(kernels).name = name;
    usable.back().quantized = &quantized;
  };
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512vnni")) add("avx512_vnni", avx512::kKernels, avx512_vnni::kQuantizedKernels);
    add("avx512", avx512::kKernels, avx512::kQuantizedKernels);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    constexpr unsigned kAvxVnniBit = 1 << 4;
    if (unsigned a, b, c, d; __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & kAvxVnniBit)
      add("avx2_vnni", avx2::kKernels, avx2_vnni::kQuantizedKernels);
    add("avx2", avx2::kKernels, avx2::kQuantizedKernels);
  }
#endif
#if defined(__aarch64__)
  if (has_sdot()) add("neon_sdot", neon::kKernels, neon_sdot::kQuantizedKernels);
  add("neon", neon::kKernels, neon::kQuantizedKernels);
#else
  add("baseline", baseline::kKernels, baseline::kQuantizedKernels);
#endif
#ifdef GRADLOOM_WIDE_VECTORS
  add("wide", wide::kKernels, *usable.back().quantized);
#endif
  return usable;
}

// Never freed, as other threads may still run when statics are.
const std::vector<Kernels>& usable_kernels() {
  static const auto& usable = *new std::vector(list_usable_kernels());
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
  for (const Kernels& kernels : usable_kernels()) {
    if (isa == kernels.name) return kernels;
    known += text(known.empty() ? "" : ", ", kernels.name);
  }
  fail("the instruction set '", isa, "' (see GRADLOOM_ISA) is not one that this machine has: ", known);
}

const Kernels& narrower(const Kernels& kernels) {
  return std::string_view(kernels.name).starts_with("avx512") ? kernels_named("avx2") : kernels;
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
  for (const cpu::Kernels& kernels : cpu::usable_kernels()) names.emplace_back(kernels.name);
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

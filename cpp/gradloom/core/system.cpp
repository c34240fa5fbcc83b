#include "gradloom/core/system.h"

#if defined(_WIN32)
#define WIN32_LEAN_AND_MEAN
#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <malloc.h>
#include <windows.h>
#elif defined(__EMSCRIPTEN__)
#include <emscripten/heap.h>
#else
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>
#endif
#if defined(__linux__)
#include <malloc.h>
#include <sched.h>
#include <sys/auxv.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif
#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <algorithm>
#include <atomic>
#include <bit>
#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <random>
#include <thread>
#include <vector>

#include "gradloom/core/errors.h"

namespace gradloom::os {
namespace fs = std::filesystem;
namespace {

// A stream that fails need not set errno.
std::error_code c_error() { return {errno ? errno : EIO, std::generic_category()}; }

[[noreturn]] void cannot(const char* verb, const fs::path& path, std::error_code error = c_error()) {
  throw fs::filesystem_error(text("cannot ", verb, " the file"), path, error);
}

// Version 2 keeps both numbers in one file, and version 1 in two.
int64_t quota_in(const std::string& folder) {
  int64_t quota = 0, period = 0;
  if (!(std::ifstream(folder + "/cpu.max") >> quota >> period)) {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? (quota - 1) / period + 1 : 0;
}

// Each system defines these two, and the functions of the header that follow them.
std::shared_ptr<const std::byte> map_bytes(const fs::path& path, size_t bytes);
void rename_durably(const fs::path& from, const fs::path& to);

}  // namespace

#if defined(_WIN32)

namespace {

std::error_code windows_error() { return {static_cast<int>(GetLastError()), std::system_category()}; }

using Handle = std::unique_ptr<void, decltype(&CloseHandle)>;

Handle open_file(const fs::path& path, DWORD access) {
  const HANDLE file =
      CreateFileW(path.c_str(), access, FILE_SHARE_READ | FILE_SHARE_DELETE, nullptr, OPEN_EXISTING, 0, nullptr);
  if (file == INVALID_HANDLE_VALUE) cannot("open", path, windows_error());
  return {file, CloseHandle};
}

std::shared_ptr<const std::byte> map_bytes(const fs::path& path, size_t bytes) {
  const Handle file = open_file(path, GENERIC_READ);
  const Handle mapping(CreateFileMappingW(file.get(), nullptr, PAGE_READONLY, 0, 0, nullptr), CloseHandle);
  const void* view = mapping ? MapViewOfFile(mapping.get(), FILE_MAP_READ, 0, 0, bytes) : nullptr;
  if (!view) cannot("map", path, windows_error());
  return {static_cast<const std::byte*>(view), UnmapViewOfFile};
}

void rename_durably(const fs::path& from, const fs::path& to) {
  if (!FlushFileBuffers(open_file(from, GENERIC_WRITE).get()) ||
      !MoveFileExW(from.c_str(), to.c_str(), MOVEFILE_REPLACE_EXISTING | MOVEFILE_WRITE_THROUGH))
    cannot("replace", to, windows_error());
}

}  // namespace

int64_t memory_capacity() {
  MEMORYSTATUSEX status{.dwLength = sizeof status};
  return GlobalMemoryStatusEx(&status) ? static_cast<int64_t>(status.ullTotalPhys) : INT64_MAX;
}

void* reserve_pages(int64_t bytes) { return VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE); }

void release_pages(void* block, int64_t) { VirtualFree(block, 0, MEM_RELEASE); }

bool discard_pages(void* start, int64_t bytes) { return VirtualAlloc(start, bytes, MEM_RESET, PAGE_READWRITE); }

int fork_count() { return 0; }

#elif defined(__EMSCRIPTEN__)

namespace {

std::shared_ptr<const std::byte> map_bytes(const fs::path& path, size_t bytes) {
  const std::shared_ptr<std::byte> data(static_cast<std::byte*>(allocate_aligned(bytes, 64)), free_aligned);
  if (!data) cannot("read", path, std::make_error_code(std::errc::not_enough_memory));
  if (!std::ifstream(path, std::ios::binary).read(reinterpret_cast<char*>(data.get()), bytes)) cannot("read", path);
  return data;
}

void rename_durably(const fs::path& from, const fs::path& to) { fs::rename(from, to); }

}  // namespace

int64_t memory_capacity() { return emscripten_get_heap_max(); }

void* reserve_pages(int64_t bytes) { return bytes > PTRDIFF_MAX ? nullptr : std::calloc(bytes, 1); }

void release_pages(void* block, int64_t) { std::free(block); }

bool discard_pages(void*, int64_t) { return false; }

int fork_count() { return 0; }

#else

namespace {

struct Descriptor {
  const int number;
  explicit Descriptor(const fs::path& path) : number(open(path.c_str(), O_RDONLY | O_CLOEXEC)) {}
  Descriptor(const Descriptor&) = delete;
  ~Descriptor() {
    if (number >= 0) close(number);
  }

  bool sync() const {
#if defined(__APPLE__)
    if (fcntl(number, F_FULLFSYNC) == 0) return true;  // There, fsync stops at the drive's cache.
#endif
    return fsync(number) == 0;
  }
};

std::shared_ptr<const std::byte> map_bytes(const fs::path& path, size_t bytes) {
  const Descriptor file(path);
  if (file.number < 0) cannot("open", path);
  void* const view = mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE, file.number, 0);
  if (view == MAP_FAILED) cannot("map", path);
  return {static_cast<const std::byte*>(view), [view, bytes](const std::byte*) { munmap(view, bytes); }};
}

void rename_durably(const fs::path& from, const fs::path& to) {
  if (const Descriptor file(from); file.number < 0 || !file.sync()) cannot("write", to);
  fs::rename(from, to);
  Descriptor(to.parent_path()).sync();  // Not every file system can.
}

}  // namespace

int64_t memory_capacity() {
  int64_t capacity = static_cast<int64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  for (const char* path : {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (int64_t limit = 0; std::ifstream(path) >> limit && limit > 0) capacity = std::min(capacity, limit);
  }
  return capacity;
}

void* reserve_pages(int64_t bytes) {
  void* const block = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return block == MAP_FAILED ? nullptr : block;
}

void release_pages(void* block, int64_t bytes) { munmap(block, bytes); }

bool discard_pages(void* start, int64_t bytes) {
#if defined(__linux__)
  return madvise(start, bytes, MADV_DONTNEED) == 0;
#else
  return madvise(start, bytes, MADV_FREE) == 0;
#endif
}

int fork_count() {
  static std::atomic<int> forks = 0;
  static const int registered [[maybe_unused]] = pthread_atfork(nullptr, nullptr, [] { ++forks; });
  return forks;
}

#endif

void* allocate_aligned(size_t bytes, size_t alignment) {
  if (bytes > SIZE_MAX - alignment) return nullptr;
  const size_t whole = (std::max<size_t>(bytes, 1) + alignment - 1) / alignment * alignment;
#if defined(_WIN32)
  return _aligned_malloc(whole, alignment);
#else
  return std::aligned_alloc(alignment, whole);
#endif
}

void free_aligned(void* block) {
#if defined(_WIN32)
  _aligned_free(block);
#else
  std::free(block);
#endif
}

void prefer_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] int64_t bytes, [[maybe_unused]] bool huge) {
#if defined(__linux__)
  madvise(start, bytes, huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
}

MappedFile map_file(const fs::path& path) {
  const fs::file_status status = fs::status(path);
  if (!fs::is_regular_file(status)) {
    const std::errc cause = !fs::exists(status)        ? std::errc::no_such_file_or_directory
                            : fs::is_directory(status) ? std::errc::is_a_directory
                                                       : std::errc::not_supported;
    cannot("open", path, std::make_error_code(cause));
  }
  const uintmax_t bytes = fs::file_size(path);
  if (bytes > PTRDIFF_MAX) cannot("map", path, std::make_error_code(std::errc::file_too_large));
  return {bytes ? map_bytes(path, bytes) : nullptr, static_cast<int64_t>(bytes)};
}

void replace_file(const fs::path& path, const std::function<void(std::ostream&)>& write) {
  const auto write_to = [&](const fs::path& place) {
    errno = 0;
    std::ofstream stream(place, std::ios::binary);
    if (stream) write(stream);
    stream.close();
    if (!stream) cannot("write", path);
  };
  const fs::file_status old = fs::status(path);
  if (fs::exists(old) && !fs::is_regular_file(old)) return write_to(path);  // A pipe or a device must stay one.
  const fs::path target = fs::weakly_canonical(fs::absolute(path));         // And a link must stay a link.
  const fs::path draft = target.parent_path() / text(".gradloom-", std::random_device()(), ".partial");
  try {
    write_to(draft);
    if (std::error_code unsupported; fs::exists(old)) fs::permissions(draft, old.permissions(), unsupported);
    rename_durably(draft, target);
  } catch (...) {
    std::error_code ignored;
    fs::remove(draft, ignored);
    throw;
  }
}

void trim_heap() {
#if defined(__GLIBC__)
  malloc_trim(0);
#endif
}

int usable_cores() {
  int64_t cores = std::thread::hardware_concurrency();
#if defined(__linux__)
  if (cpu_set_t allowed; sched_getaffinity(0, sizeof allowed, &allowed) == 0) cores = CPU_COUNT(&allowed);
  const int64_t limit = cgroup_cpu_limit(text(std::ifstream("/proc/self/cgroup").rdbuf()), "/sys/fs/cgroup");
  if (limit > 0) cores = std::min(cores, limit);
#elif defined(_WIN32)
  if (DWORD_PTR allowed, all; GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all) && allowed != all && allowed)
    cores = std::popcount(allowed);
#elif defined(__EMSCRIPTEN__)
  cores = 1;
#endif
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

int64_t cgroup_cpu_limit(const std::string& membership, const std::string& root) {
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
  return limit;
}

int current_core() {
#if defined(__linux__)
  return sched_getcpu();
#else
  return -1;
#endif
}

void leave_core([[maybe_unused]] int core, [[maybe_unused]] int threads) {
#if defined(__linux__)
  cpu_set_t allowed;
  if (core < 0 || sched_getaffinity(0, sizeof allowed, &allowed) != 0 || CPU_COUNT(&allowed) < threads) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0) sched_setaffinity(0, sizeof allowed, &allowed);
#endif
}

int64_t cache_bytes([[maybe_unused]] int level) {
#if defined(_WIN32)
  DWORD length = 0;
  GetLogicalProcessorInformation(nullptr, &length);
  std::vector<SYSTEM_LOGICAL_PROCESSOR_INFORMATION> parts(length / sizeof(SYSTEM_LOGICAL_PROCESSOR_INFORMATION));
  if (!GetLogicalProcessorInformation(parts.data(), &length)) return 0;
  for (const auto& part : parts) {
    if (part.Relationship == RelationCache && part.Cache.Level == level && part.Cache.Type != CacheInstruction)
      return part.Cache.Size;
  }
  return 0;
#elif defined(__APPLE__)
  int64_t bytes = 0;
  size_t length = sizeof bytes;
  const char* const names[] = {"hw.l1dcachesize", "hw.l2cachesize", "hw.l3cachesize"};
  return sysctlbyname(names[level - 1], &bytes, &length, nullptr, 0) == 0 ? bytes : 0;
#elif defined(_SC_LEVEL2_CACHE_SIZE)
  const int names[] = {_SC_LEVEL1_DCACHE_SIZE, _SC_LEVEL2_CACHE_SIZE, _SC_LEVEL3_CACHE_SIZE};
  return std::max<int64_t>(sysconf(names[level - 1]), 0);
#else
  return 0;
#endif
}

CpuFeatures cpu_features() {
  CpuFeatures has;
#if defined(__x86_64__)
  constexpr unsigned kAvxVnniBit = 1 << 4;
  unsigned a, b, c, d;
  has.avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  has.avx2_vnni = has.avx2 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & kAvxVnniBit;
  has.avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
               __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  has.avx512_vnni = has.avx512 && __builtin_cpu_supports("avx512vnni");
  // Intel's cores have these instructions too, but multiply float32 faster.
  has.avx512_bf16 = has.avx512_vnni && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
  has.halves_avx512 = has.avx512 && __builtin_cpu_is("amdfam19h");
#elif defined(__aarch64__) && defined(__linux__)
  has.neon_sdot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__aarch64__) && defined(__APPLE__)
  has.neon_sdot = true;
#endif
  return has;
}

}  // namespace gradloom::os

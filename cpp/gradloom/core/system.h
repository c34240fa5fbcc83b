// All that gradloom asks of the operating system: Linux, macOS, Windows or Emscripten.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <iosfwd>
#include <memory>
#include <string>

namespace gradloom::os {

// The machine's memory, or the container's limit if that is less.
int64_t memory_capacity();
// Null if there is no room. `alignment` is a power of two.
void* allocate_aligned(size_t bytes, size_t alignment);
void free_aligned(void* block);
// Returns the heap's free pages to the system, where the allocator would keep them.
void trim_heap();

// Zero-filled memory that costs nothing until it is touched, where the system can do that. Null if there is no room.
void* reserve_pages(int64_t bytes);
void release_pages(void* block, int64_t bytes);
// Gives up the content of reserved pages, and the memory behind them. False if the system cannot.
bool discard_pages(void* start, int64_t bytes);
void prefer_huge_pages(void* start, int64_t bytes, bool huge);

// A whole file, read-only and aligned to at least 64 bytes. `data` keeps it alive, and is null for an empty file.
struct MappedFile {
  std::shared_ptr<const std::byte> data;
  int64_t bytes = 0;
};
// Emscripten reads the file instead. Throws std::filesystem::filesystem_error, also for anything but a regular file.
MappedFile map_file(const std::filesystem::path& path);
// After an exception or a power cut, `path` has its old content or all that `write` wrote. Windows refuses to replace a
// file that is mapped. Throws std::filesystem::filesystem_error.
void replace_file(const std::filesystem::path& path, const std::function<void(std::ostream&)>& write);

// The cores that the affinity mask and the container's quota leave to this process; at least 1.
int usable_cores();
// The CPUs that the tightest cgroup quota allows, rounded up; 0 without a quota. `membership` is the text of
// /proc/self/cgroup, and `root` the folder where the cgroups are mounted.
int64_t cgroup_cpu_limit(const std::string& membership, const std::string& root);
// The calling thread's core, or -1 if the system does not tell.
int current_core();
// Moves the calling thread off `core`, if there is a core for each of `threads`, and leaves it free to go anywhere.
void leave_core(int core, int threads);
// One data cache of level 1, 2 or 3, or 0 if the system does not tell.
int64_t cache_bytes(int level);

// What both the processor and the system support.
struct CpuFeatures {
  bool avx2 = false, avx2_vnni = false, avx512 = false, avx512_vnni = false, avx512_bf16 = false, neon_sdot = false;
  bool halves_avx512 = false;  // Each of its instructions runs as two of half the width.
};
CpuFeatures cpu_features();

// The forks that lie between the first call and this process.
int fork_count();

}  // namespace gradloom::os

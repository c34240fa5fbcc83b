#include "gradloom/core/host_buffer.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <fstream>

#include "gradloom/core/errors.h"
#include "gradloom/core/shape.h"

namespace gradloom {
namespace {

constexpr int64_t kAlignment = 64;
constexpr int64_t kHugePage = 2 << 20;
// From here up, memory is mapped: it costs nothing until touched, and returns to the system when freed.
constexpr int64_t kMappedBytes = 128 << 10;
constexpr int64_t kHeadroom = 16 << 20;

[[noreturn]] void out_of_memory(int64_t bytes) { fail<MemoryError>("cannot allocate ", bytes, " bytes of memory"); }

// The machine's memory, or the container's limit if that is less.
int64_t host_capacity() {
  int64_t capacity = static_cast<int64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  for (const char* path : {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (int64_t limit = 0; std::ifstream(path) >> limit && limit > 0) capacity = std::min(capacity, limit);
  }
  return capacity;
}

}  // namespace

void check_host_can_hold(int64_t bytes) {
  // The kernel would grant more than there is, and kill the process when it is touched.
  static const int64_t capacity = host_capacity();
  if (bytes > capacity) fail<MemoryError>("cannot allocate ", bytes, " bytes: this machine has ", capacity);
}

void check_headroom() {
  // A thread's first exception allocates the runtime's record of them, and a failure to do so aborts.
  [[maybe_unused]] const volatile int in_flight = std::uncaught_exceptions();
  void* block = mmap(nullptr, kHeadroom, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (block == MAP_FAILED)
    fail<MemoryError>("cannot build more tensors: under ", kHeadroom, " bytes of memory are left");
  munmap(block, kHeadroom);
}

HostBuffer::HostBuffer(int64_t bytes) : bytes_(bytes) {
  check_host_can_hold(bytes);
  if (bytes < kMappedBytes) {
    data_ = static_cast<std::byte*>(std::aligned_alloc(kAlignment, round_up(bytes + 1, kAlignment)));
    if (!data_) out_of_memory(bytes);
    owner_.reset(data_, [](void* block) { std::free(block); });
    std::memset(data_, 0, bytes);
    return;
  }
  const int64_t alignment = bytes >= kHugePage ? kHugePage : kAlignment, mapped = bytes + alignment;
  void* block = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (block == MAP_FAILED) out_of_memory(bytes);
  owner_.reset(block, [mapped](void* start) { munmap(start, mapped); });
  is_mapped_ = true;
  data_ = reinterpret_cast<std::byte*>(round_up(reinterpret_cast<intptr_t>(block), alignment));
#ifdef MADV_HUGEPAGE
  madvise(data_, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

HostBuffer::HostBuffer(std::byte* data, int64_t bytes, std::shared_ptr<void> owner)
    : data_(data), bytes_(bytes), owner_(std::move(owner)) {}

void HostBuffer::write(int64_t offset, const void* source, int64_t bytes) {
  if (bytes) std::memmove(data_ + offset, source, bytes);
}

void HostBuffer::read(int64_t offset, void* destination, int64_t bytes) const {
  if (bytes) std::memcpy(destination, data_ + offset, bytes);
}

bool HostBuffer::discard() { return is_mapped_ && madvise(data_, bytes_, MADV_DONTNEED) == 0; }

void HostBuffer::prefer_small_pages() {
#ifdef MADV_NOHUGEPAGE
  if (is_mapped_) madvise(data_, bytes_, MADV_NOHUGEPAGE);
#endif
}

void HostBuffer::clear() {
  if (bytes_) std::memset(data_, 0, bytes_);
}

}  // namespace gradloom

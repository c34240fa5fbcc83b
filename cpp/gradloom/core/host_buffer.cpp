#include "gradloom/core/host_buffer.h"

#include <cstring>
#include <exception>

#include "gradloom/core/errors.h"
#include "gradloom/core/shape.h"
#include "gradloom/core/system.h"

namespace gradloom {
namespace {

constexpr int64_t kAlignment = 64;
constexpr int64_t kHugePage = 2 << 20;
// From here up, memory is mapped: it costs nothing until touched, and returns to the system when freed.
constexpr int64_t kMappedBytes = 128 << 10;
constexpr int64_t kHeadroom = 16 << 20;

[[noreturn]] void out_of_memory(int64_t bytes) { fail<MemoryError>("cannot allocate ", bytes, " bytes of memory"); }

}  // namespace

void check_host_can_hold(int64_t bytes) {
  // The kernel would grant more than there is, and kill the process when it is touched.
  static const int64_t capacity = os::memory_capacity();
  if (bytes > capacity) fail<MemoryError>("cannot allocate ", bytes, " bytes: this machine has ", capacity);
}

void check_headroom() {
  // A thread's first exception allocates the runtime's record of them, and a failure to do so aborts.
  [[maybe_unused]] const volatile int in_flight = std::uncaught_exceptions();
  void* block = os::reserve_pages(kHeadroom);
  if (!block) fail<MemoryError>("cannot build more tensors: under ", kHeadroom, " bytes of memory are left");
  os::release_pages(block, kHeadroom);
}

HostBuffer::HostBuffer(int64_t bytes) : bytes_(bytes) {
  check_host_can_hold(bytes);
  if (bytes < kMappedBytes) {
    data_ = static_cast<std::byte*>(os::allocate_aligned(bytes + 1, kAlignment));
    if (!data_) out_of_memory(bytes);
    owner_.reset(data_, os::free_aligned);
    std::memset(data_, 0, bytes);
    return;
  }
  const int64_t alignment = bytes >= kHugePage ? kHugePage : kAlignment, mapped = bytes + alignment;
  void* block = os::reserve_pages(mapped);
  if (!block) out_of_memory(bytes);
  owner_.reset(block, [mapped](void* start) { os::release_pages(start, mapped); });
  is_mapped_ = true;
  data_ = reinterpret_cast<std::byte*>(round_up(reinterpret_cast<uintptr_t>(block), alignment));
  os::prefer_huge_pages(data_, bytes / kHugePage * kHugePage, true);
}

HostBuffer::HostBuffer(std::byte* data, int64_t bytes, std::shared_ptr<void> owner)
    : data_(data), bytes_(bytes), owner_(std::move(owner)) {}

void HostBuffer::write(int64_t offset, const void* source, int64_t bytes) {
  if (bytes) std::memmove(data_ + offset, source, bytes);
}

void HostBuffer::read(int64_t offset, void* destination, int64_t bytes) const {
  if (bytes) std::memcpy(destination, data_ + offset, bytes);
}

bool HostBuffer::discard() { return is_mapped_ && os::discard_pages(data_, bytes_); }

void HostBuffer::prefer_small_pages() {
  if (is_mapped_) os::prefer_huge_pages(data_, bytes_, false);
}

void HostBuffer::clear() {
  if (bytes_) std::memset(data_, 0, bytes_);
}

}  // namespace gradloom

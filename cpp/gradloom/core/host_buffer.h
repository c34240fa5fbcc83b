// Buffers in the host's memory.
#pragma once

#include "gradloom/core/backend.h"

namespace gradloom {

class HostBuffer : public Buffer {
 public:
  // Zero-filled. Throws MemoryError.
  explicit HostBuffer(int64_t bytes);
  // Borrows memory that `owner` keeps alive.
  HostBuffer(std::byte* data, int64_t bytes, std::shared_ptr<void> owner);

  std::byte* data() const override { return data_; }
  void write(int64_t offset, const void* source, int64_t bytes) override;
  void read(int64_t offset, void* destination, int64_t bytes) const override;
  void clear() override;
  bool discard() override;
  // For memory of which scattered parts are written, as each would cost a whole huge page.
  void prefer_small_pages();

 private:
  std::byte* data_ = nullptr;
  int64_t bytes_;
  std::shared_ptr<void> owner_;
  bool is_mapped_ = false;
};

// Throws MemoryError if the machine cannot hold `bytes` at all.
void check_host_can_hold(int64_t bytes);
// Throws MemoryError if the process is close to its limit on memory. A program that stops there can still unwind, and
// one that goes on to the last byte may be aborted by whichever library asks for it.
void check_headroom();

}  // namespace gradloom

#include "gradloom/core/shared_memory.h"

namespace gradloom {

SharedMemory::Claim::Claim(std::shared_ptr<SharedMemory> memory, int64_t bytes)
    : memory_(std::move(memory)), bytes_(bytes) {
  const std::lock_guard held(memory_->mutex_);
  memory_->claims_.insert(bytes);
}

SharedMemory::Claim::~Claim() {
  std::shared_ptr<Buffer> unwanted;
  const std::lock_guard held(memory_->mutex_);
  memory_->claims_.erase(memory_->claims_.find(bytes_));
  if (memory_->claims_.empty() || *memory_->claims_.rbegin() < memory_->bytes_) unwanted.swap(memory_->buffer_);
}

std::shared_ptr<Buffer> SharedMemory::Claim::buffer() const {
  std::unique_lock held(memory_->mutex_);
  if (memory_->buffer_ && memory_->bytes_ >= bytes_) return memory_->buffer_;
  std::shared_ptr<Buffer> buffer = std::move(memory_->buffer_);
  held.unlock();
  buffer.reset();
  buffer = memory_->allocate_(bytes_);
  held.lock();
  memory_->bytes_ = bytes_;
  return memory_->buffer_ = std::move(buffer);
}

}  // namespace gradloom

#include "gradloom/backends/cpu/working_memory.h"

namespace gradloom::cpu {

WorkingMemory::Claim::Claim(std::shared_ptr<WorkingMemory> memory, int64_t bytes)
    : memory_(std::move(memory)), bytes_(bytes) {
  const std::lock_guard held(memory_->mutex_);
  if (!memory_->buffer_ || bytes > *memory_->claims_.rbegin()) {
    const int64_t largest = memory_->claims_.empty() ? 0 : *memory_->claims_.rbegin();
    memory_->buffer_ = std::make_shared<HostBuffer>(std::max(bytes, largest));
  }
  memory_->claims_.insert(bytes);
}

WorkingMemory::Claim::~Claim() {
  const std::lock_guard held(memory_->mutex_);
  memory_->claims_.erase(memory_->claims_.find(bytes_));
  if (memory_->claims_.empty() || *memory_->claims_.rbegin() < bytes_) memory_->buffer_.reset();
}

std::shared_ptr<HostBuffer> WorkingMemory::Claim::buffer() const {
  const std::lock_guard held(memory_->mutex_);
  if (!memory_->buffer_) memory_->buffer_ = std::make_shared<HostBuffer>(*memory_->claims_.rbegin());
  return memory_->buffer_;
}

}  // namespace gradloom::cpu

#include "gradloom/core/memos.h"

#include "gradloom/core/tensor.h"

namespace gradloom {

void Memos::keep(const Tensor& tensor, Tensor value) {
  constexpr int64_t kBookkeepingBytes = 1024;
  const int64_t bytes = byte_size(value.dtype(), value.count()) + kBookkeepingBytes;
  while (!kept_.empty() && bytes_ + bytes > kMostBytes) forget_oldest();
  kept_.emplace_back(tensor.weak(), bytes);
  bytes_ += bytes;
  tensor.node()->memo = std::move(value);
}

void Memos::clear() {
  while (!kept_.empty()) forget_oldest();
}

void Memos::forget_oldest() {
  const auto node = kept_.front().first.lock();
  bytes_ -= kept_.front().second;
  kept_.pop_front();
  if (node) node->memo = {};
}

}  // namespace gradloom

// Values that were computed to be read. They stay with their nodes, so that reading the next link of a long chain does
// not compute the chain again.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>

namespace gradloom {

class Tensor;
struct Node;

// Used under the context's lock.
class Memos {
 public:
  // Past this, the oldest are forgotten.
  static constexpr int64_t kMostBytes = 64 << 20;

  // `value` is a constant. The caller watches the storage of each leaf that it came from.
  void keep(const Tensor& tensor, Tensor value);
  void clear();

 private:
  void forget_oldest();

  std::deque<std::pair<std::weak_ptr<Node>, int64_t>> kept_;
  int64_t bytes_ = 0;
};

}  // namespace gradloom

// Memory that a context's graphs use only while they run. Runs take turns, so one block serves them all, and one graph
// finds it in cache after another.
#pragma once

#include <functional>
#include <mutex>
#include <set>

#include "gradloom/core/backend.h"

namespace gradloom {

class SharedMemory {
 public:
  using Allocate = std::function<std::shared_ptr<Buffer>(int64_t bytes)>;

  explicit SharedMemory(Allocate allocate) : allocate_(std::move(allocate)) {}

  // The block is as large as the largest claim that has been used and still lasts.
  class Claim {
   public:
    Claim(std::shared_ptr<SharedMemory> memory, int64_t bytes);
    Claim(const Claim&) = delete;
    ~Claim();

    // Call this under the context's lock, and hold the result for one run: another claim may move the block.
    std::shared_ptr<Buffer> buffer() const;

   private:
    std::shared_ptr<SharedMemory> memory_;
    int64_t bytes_;
  };

 private:
  Allocate allocate_;
  // A graph may be dropped while another runs. Never held while memory is taken or freed, which may need the GIL.
  std::mutex mutex_;
  std::multiset<int64_t> claims_;
  std::shared_ptr<Buffer> buffer_;
  int64_t bytes_ = 0;
};

}  // namespace gradloom

// The memory that jobs use only while they run. A context runs one graph at a time, so its graphs share it, and one
// finds it in cache after another.
#pragma once

#include <mutex>
#include <set>

#include "gradloom/core/host_buffer.h"

namespace gradloom::cpu {

class WorkingMemory {
 public:
  // While it lasts, the memory has at least `bytes`. Throws MemoryError.
  class Claim {
   public:
    Claim(std::shared_ptr<WorkingMemory> memory, int64_t bytes);
    Claim(const Claim&) = delete;
    ~Claim();

    // Hold this for the length of a run.
    std::shared_ptr<HostBuffer> buffer() const;

   private:
    std::shared_ptr<WorkingMemory> memory_;
    int64_t bytes_;
  };

 private:
  std::mutex mutex_;  // A graph may be dropped while another runs.
  std::multiset<int64_t> claims_;
  std::shared_ptr<HostBuffer> buffer_;  // Null, or as large as the largest claim.
};

}  // namespace gradloom::cpu

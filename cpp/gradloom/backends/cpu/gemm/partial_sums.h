// A product whose K is sharded: the first shard writes the output, and each other one a copy that is then added to it.
#pragma once

#include "gradloom/backends/cpu/runtime/job.h"

namespace gradloom::cpu {

class PartialSums {
 public:
  PartialSums(int64_t size, int64_t shards, const Setting& setting)
      : add_(find_named(setting.kernels.float_maps, "add")),
        size_(size),
        shards_(shards),
        tasks_(task_count(setting, kCyclesPerSum * static_cast<double>(size * shards))) {}

  int64_t bytes() const { return byte_size(DType::Float32, (shards_ - 1) * size_); }

  float* of_shard(const Frame& frame, std::byte* copies, int64_t shard) const {
    return shard == 0 ? frame.operand(2) : reinterpret_cast<float*>(copies) + (shard - 1) * size_;
  }

  void add_up(const Frame& frame, std::byte* copies) const {
    if (shards_ == 1) return;
    frame.for_each_range(size_, tasks_, [&](int64_t first, int64_t end, std::byte*) {
      const MapValue total{frame.operand(2) + first, -1};
      for (int64_t shard = 1; shard < shards_; ++shard)
        add_(frame.operand(2) + first, total, {of_shard(frame, copies, shard) + first, -1}, total, end - first);
    });
  }

 private:
  static constexpr double kCyclesPerSum = 0.3;

  MapFunction add_;
  int64_t size_, shards_, tasks_;
};

}  // namespace gradloom::cpu

// What setup steps have computed, such as packed weights, kept once for all the graphs of a context.
#pragma once

#include <array>
#include <map>

#include "gradloom/core/backend.h"

namespace gradloom {

// 128 bits that stand for a sequence of numbers.
struct Fingerprint {
  std::array<uint64_t, 2> words{};

  void add(uint64_t number);
  void add(const Fingerprint& other);
  auto operator<=>(const Fingerprint&) const = default;
};

struct SetupResult {
  std::shared_ptr<Buffer> block;  // Results that were wanted together share one.
  int64_t offset = 0;
  uint64_t stamp = 0;  // Stands for the versions of the leaves that it was computed from; 0 before it is.
};

// Used under the context's lock. A result lasts while a graph holds it.
class SetupCache {
 public:
  // The result under `key`, which says which leaves it comes from and how. A new one has no block yet.
  std::shared_ptr<SetupResult> result_for(const Fingerprint& key);
  // A stamp for memory that others may write, which is never the same twice.
  uint64_t fresh_stamp() { return ++stamps_; }

 private:
  std::map<Fingerprint, std::weak_ptr<SetupResult>> results_;
  size_t prune_at_ = 0;
  uint64_t stamps_ = uint64_t{1} << 63;
};

}  // namespace gradloom

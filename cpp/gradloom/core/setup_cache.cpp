#include "gradloom/core/setup_cache.h"

#include "gradloom/core/random.h"

namespace gradloom {

void Fingerprint::add(uint64_t number) {
  words[0] = mix64(words[0] + mix64(number + 1));
  words[1] = mix64((words[1] + 0x9e3779b97f4a7c15u) ^ number);
}

void Fingerprint::add(const Fingerprint& other) {
  for (uint64_t word : other.words) add(word);
}

std::shared_ptr<SetupResult> SetupCache::result_for(const Fingerprint& key) {
  if (results_.size() >= prune_at_) {
    std::erase_if(results_, [](const auto& entry) { return entry.second.expired(); });
    prune_at_ = 2 * results_.size() + 64;
  }
  std::weak_ptr<SetupResult>& entry = results_[key];
  std::shared_ptr<SetupResult> result = entry.lock();
  if (!result) entry = result = std::make_shared<SetupResult>();
  return result;
}

}  // namespace gradloom

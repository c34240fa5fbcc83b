// A context: one backend, the memory taken from it, the named tensors and the random state.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

#include "gradloom/core/memos.h"
#include "gradloom/core/setup_cache.h"
#include "gradloom/core/shared_memory.h"

namespace gradloom {

class Context;
class Storage;
class Tensor;
struct Node;
using ContextPtr = std::shared_ptr<Context>;

// Something that holds backend memory, and gives it up when the context or the tensor that it serves is gone.
class Resource {
 public:
  virtual void release() = 0;

 protected:
  ~Resource() = default;
};

class Context : public std::enable_shared_from_this<Context> {
 public:
  static ContextPtr create(std::shared_ptr<Backend> backend, uint64_t seed = 0);
  ~Context();

  // Throws once the context is closed.
  Backend& backend() const;
  void check_open() const;
  bool closed() const { return closed_; }
  // Frees the memory of every tensor and graph. Using one afterwards throws.
  void close();
  // Held while memory is read, written or computed on, so any thread may call in.
  [[nodiscard]] std::unique_lock<std::recursive_mutex> lock() const;

  // These three serve all the context's graphs, under its lock.
  const std::shared_ptr<SharedMemory>& arena() const { return arena_; }
  SetupCache& setup_cache() { return setup_cache_; }
  Memos& memos() { return memos_; }

  // int64 [seed, runs that drew random numbers]. Every graph with a random op reads it and advances it.
  Tensor random_state();
  // A fresh key for an initializer.
  uint64_t next_initializer_key();
  // 0, 1, ... for the random tensors in the order in which they are built.
  int64_t next_random_stream() { return random_streams_++; }

  // The live tensor last given this name; undefined if there is none.
  Tensor find(const std::string& name) const;
  void remember(const std::string& name, const std::shared_ptr<Node>& node);
  void forget_if_dropped(const std::string& name);

  void track(const std::shared_ptr<Resource>& resource);
  void untrack(Resource* resource);

 private:
  Context(std::shared_ptr<Backend> backend, uint64_t seed);

  std::shared_ptr<Backend> backend_;
  uint64_t seed_;
  std::atomic<uint64_t> initializers_ = 0;
  std::atomic<int64_t> random_streams_ = 0;
  std::atomic<bool> closed_ = false;
  mutable std::recursive_mutex memory_mutex_;
  // Apart from the memory lock, and never held across a call out, so dropping a tensor does not wait for a run.
  mutable std::mutex registry_mutex_;
  std::unordered_map<std::string, std::weak_ptr<Node>> names_;
  std::unordered_map<Resource*, std::weak_ptr<Resource>> resources_;
  std::shared_ptr<Storage> random_state_;
  std::shared_ptr<SharedMemory> arena_;
  SetupCache setup_cache_;
  Memos memos_;
};

}  // namespace gradloom

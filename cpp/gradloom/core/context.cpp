#include "gradloom/core/context.h"

#include "gradloom/core/callback_scope.h"
#include "gradloom/core/errors.h"
#include "gradloom/core/leaves.h"
#include "gradloom/core/random.h"

namespace gradloom {

Context::Context(std::shared_ptr<Backend> backend, uint64_t seed)
    : backend_(std::move(backend)),
      seed_(seed),
      arena_(std::make_shared<SharedMemory>([this](int64_t bytes) { return backend_->allocate(bytes); })) {}

Context::~Context() { random_state_.reset(); }

ContextPtr Context::create(std::shared_ptr<Backend> backend, uint64_t seed) {
  if (!backend) fail("a context needs a backend");
  ContextPtr context(new Context(std::move(backend), seed));
  context->random_state_ = Storage::create(*context, DType::Int64, {2});
  const uint64_t state[] = {seed, 0};
  context->random_state_->write(state);
  return context;
}

void Context::check_open() const {
  if (closed_) fail("the context is closed: its tensors and graphs can no longer be used");
}

Backend& Context::backend() const {
  check_open();
  return *backend_;
}

std::unique_lock<std::recursive_mutex> Context::lock() const {
  CallbackScope::check_outside(this);
  std::unique_lock held(memory_mutex_);
  check_open();
  return held;
}

void Context::close() {
  CallbackScope::check_outside(this);
  const std::lock_guard held(memory_mutex_);
  if (closed_.exchange(true)) return;
  memos_.clear();
  std::vector<std::shared_ptr<Resource>> alive;
  {
    const std::lock_guard registry(registry_mutex_);
    for (const auto& entry : resources_) alive.push_back(entry.second.lock());
  }
  for (const auto& resource : alive) {
    if (resource) resource->release();
  }
  backend_.reset();
}

Tensor Context::random_state() { return leaf_over(shared_from_this(), kState, random_state_); }

uint64_t Context::next_initializer_key() { return random_key(seed_, initializers_++, ~uint64_t{0}); }

Tensor Context::find(const std::string& name) const {
  const std::lock_guard held(registry_mutex_);
  const auto found = names_.find(name);
  return found == names_.end() ? Tensor() : Tensor(found->second.lock());
}

void Context::remember(const std::string& name, const std::shared_ptr<Node>& node) {
  const std::lock_guard held(registry_mutex_);
  names_[name] = node;
}

void Context::forget_if_dropped(const std::string& name) {
  const std::lock_guard held(registry_mutex_);
  if (const auto found = names_.find(name); found != names_.end() && found->second.expired()) names_.erase(found);
}

void Context::track(const std::shared_ptr<Resource>& resource) {
  const std::lock_guard held(registry_mutex_);
  resources_[resource.get()] = resource;
}

void Context::untrack(Resource* resource) {
  const std::lock_guard held(registry_mutex_);
  resources_.erase(resource);
}

}  // namespace gradloom

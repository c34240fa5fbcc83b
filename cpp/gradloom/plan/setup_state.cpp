#include "gradloom/plan/setup_state.h"

#include <algorithm>
#include <bit>

#include "gradloom/core/random.h"

namespace gradloom {
namespace {

// Describes how a step computes its results, down to the leaves, and nothing that is particular to one plan.
class Recipe : public Fingerprint {
 public:
  Recipe(const Step& step, const std::vector<Fingerprint>& of_buffers) : of_buffers_(of_buffers) {
    add(step.index());
    if (const auto* map = step.as<MapStep>()) add_map(*map);
    if (const auto* pack = step.as<PackStep>()) {
      add_op(pack->product.op);
      add_operands({pack->weights()});
      add_list(pack->form.format);
      add(pack->form.bytes);
    }
    if (const auto* kernel = step.as<KernelStep>()) {
      add_op(kernel->op);
      add_operands(kernel->inputs);
      add_operands(kernel->outputs);
      add_list(kernel->attrs.bits());
      if (kernel->epilogue) add_map(*kernel->epilogue);
    }
  }

 private:
  void add_op(const OpDef* op) { add(reinterpret_cast<uintptr_t>(op)); }

  void add_scalar(Scalar scalar) {
    add(scalar.integer);
    add(std::bit_cast<uint64_t>(scalar.real));
  }

  template <class List>
  void add_list(const List& numbers) {
    add(numbers.size());
    for (auto number : numbers) add(number);
  }

  void add_operands(const std::vector<Operand>& operands) {
    add(operands.size());
    for (const auto& [buffer, dtype, layout, batch_axis] : operands) {
      add(of_buffers_[buffer]);
      add(static_cast<uint64_t>(dtype));
      add_list(layout.shape);
      add_list(layout.strides);
      add(layout.offset);
    }
  }

  void add_map(const MapStep& map) {
    add_operands(map.inputs);
    add_operands(map.outputs);
    for (const auto& [kind, dtype, args, op, constant] : map.code) {
      add(static_cast<uint64_t>(kind));
      add(static_cast<uint64_t>(dtype));
      add_list(args);
      add_op(op);
      add_scalar(constant);
    }
    for (const Result& result : map.results) {
      add(result.value);
      add_op(result.combine);
    }
  }

  const std::vector<Fingerprint>& of_buffers_;
};

std::vector<Fingerprint> fingerprints_of_buffers(const Plan& plan) {
  std::vector<Fingerprint> of_buffers(plan.buffers.size());
  for (size_t buffer = 0; buffer < of_buffers.size(); ++buffer) {
    if (const Tensor& leaf = plan.buffers[buffer].leaf) of_buffers[buffer].add(leaf.node()->id);
  }
  for (const Step& step : plan.setup) {
    Fingerprint recipe = Recipe(step, of_buffers);
    for (int buffer : step.writes()) {
      recipe.add(plan.buffers[buffer].bytes);
      of_buffers[buffer].add(recipe);
    }
  }
  return of_buffers;
}

}  // namespace

SetupState::SetupState(Plan& plan, Context& context, bool is_frozen)
    : plan_(plan), cache_(context.setup_cache()), is_frozen_(is_frozen) {
  if (plan.setup.empty()) return;
  stamps_.resize(plan.buffers.size());
  is_wanted_.resize(plan.buffers.size());
  stale_steps_.reserve(plan.setup.size());
  for (const Step& step : plan.setup) {
    for (int buffer : reads_and_writes_.emplace_back(step.reads(), step.writes()).first) {
      if (plan.buffers[buffer].leaf && !is_wanted_[buffer])
        leaves_.emplace_back(buffer, &plan.buffers[buffer].leaf.storage());
      is_wanted_[buffer] = true;
    }
  }
  stamp_buffers();
  std::vector<Fingerprint> keys = fingerprints_of_buffers(plan);
  int64_t missing_bytes = 0;
  for (int buffer = 0; buffer < std::ssize(plan.buffers); ++buffer) {
    if (plan.buffers[buffer].place != Place::Persistent) continue;
    if (is_frozen) keys[buffer].add(stamps_[buffer]);
    const auto& result = results_.emplace_back(buffer, cache_.result_for(keys[buffer])).second;
    if (!result->block)
      result->offset = std::exchange(missing_bytes, missing_bytes + padded_size(plan.buffers[buffer]));
  }
  const auto block = missing_bytes > 0 ? context.backend().allocate(missing_bytes) : nullptr;
  for (const auto& [buffer, result] : results_) {
    if (!result->block) result->block = block;
    plan.addresses[buffer] = result->block->data() + result->offset;
  }
}

void SetupState::stamp_buffers() {
  std::ranges::fill(stamps_, 0);
  for (const auto& [buffer, storage] : leaves_)
    stamps_[buffer] = storage->is_shared() ? cache_.fresh_stamp() : storage->version();
  for (const auto& [reads, writes] : reads_and_writes_) {
    uint64_t stamp = 1;
    for (int buffer : reads) stamp = mix64(stamp + mix64(stamps_[buffer] + 1));
    for (int buffer : writes) stamps_[buffer] = mix64(stamps_[buffer] + stamp) | 1;
  }
}

void SetupState::refresh(Executable& executable) {
  if (results_.empty() || (is_frozen_ && refreshed_versions_)) return;
  uint64_t versions = 0;
  bool is_shared = false;
  for (const auto& [buffer, storage] : leaves_) {
    versions += storage->version();
    is_shared |= storage->is_shared();
  }
  if (versions == refreshed_versions_ && !is_shared) return;

  stamp_buffers();
  is_wanted_.assign(is_wanted_.size(), false);
  for (const auto& [buffer, result] : results_) {
    // It counts as never computed until the steps have finished.
    if (result->stamp != stamps_[buffer]) result->stamp = 0;
    is_wanted_[buffer] = result->stamp == 0;
  }
  stale_steps_.clear();
  for (int step = static_cast<int>(plan_.setup.size()) - 1; step >= 0; --step) {
    const auto& [reads, writes] = reads_and_writes_[step];
    if (std::ranges::none_of(writes, [&](int buffer) { return is_wanted_[buffer]; })) continue;
    stale_steps_.push_back(step);
    for (int buffer : reads) {
      if (plan_.buffers[buffer].place == Place::Arena) is_wanted_[buffer] = true;
    }
  }
  std::ranges::reverse(stale_steps_);
  if (!stale_steps_.empty()) executable.run_setup(stale_steps_);
  for (const auto& [buffer, result] : results_) result->stamp = stamps_[buffer];
  refreshed_versions_ = versions;
}

}  // namespace gradloom

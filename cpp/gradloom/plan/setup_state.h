// Ties a plan's persistent buffers to the context's SetupCache, and finds the setup steps that have to run again.
#pragma once

#include "gradloom/plan/plan.h"

namespace gradloom {

// Used under the context's lock. It must not outlive the plan.
class SetupState {
 public:
  // Finds or allocates the persistent buffers, and enters their addresses in the plan. A frozen graph's are those for
  // the leaves' present versions, and are never computed again.
  SetupState(Plan& plan, Context& context, bool is_frozen);

  // Runs the steps behind the persistent buffers whose leaves have changed.
  void refresh(Executable& executable);

 private:
  void stamp_buffers();

  const Plan& plan_;
  SetupCache& cache_;
  bool is_frozen_;
  std::vector<std::pair<int, Storage*>> leaves_;
  std::vector<std::pair<int, std::shared_ptr<SetupResult>>> results_;
  std::vector<std::pair<Indices, Indices>> reads_and_writes_;
  std::optional<uint64_t> refreshed_versions_;  // The sum of the leaves' versions.
  // For refresh(), which allocates nothing.
  std::vector<uint64_t> stamps_;
  std::vector<bool> is_wanted_;
  std::vector<int> stale_steps_;
};

}  // namespace gradloom

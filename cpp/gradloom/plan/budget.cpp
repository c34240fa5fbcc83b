#include "gradloom/plan/budget.h"

#include <cmath>

#include "gradloom/passes/passes.h"
#include "gradloom/passes/recomputation.h"

namespace gradloom {

namespace {

// Regions are kept whole while the recomputation adds at most this share to a run's time.
constexpr double kMostExtraTimeInRegions = 0.25;

// All the buffers of a region are alive at once. As regions of their own, its steps can move apart, and still work on
// the same slices and so give the same bits.
void split_regions(Schedule& schedule) {
  for (BufferInfo& buffer : schedule.buffers) {
    if (buffer.place == Place::Slice) buffer.place = Place::Arena;
  }
  for (Step& step : std::exchange(schedule.steps, {})) {
    auto* region = step.as<Region>();
    if (!region) {
      schedule.steps.push_back(std::move(step));
      continue;
    }
    for (Step& inner : std::exchange(region->steps, {}))
      schedule.steps.emplace_back(*region).as<Region>()->steps.push_back(std::move(inner));
  }
}

// The first stage that fits. If there is none, it lowers `least` to the smallest budget that has one.
std::optional<Plan> first_fit(Schedule schedule, int64_t budget, double most_extra_time, int64_t& least) {
  release_early(schedule);
  Recomputation search(std::move(schedule));
  const auto planned = [&](int stage, int64_t most_bytes) {
    Plan plan{search.schedule_at(stage, most_bytes)};
    verify(plan, "recompute");
    plan_memory(plan, 0, Placement::Tight);
    least = std::min(least, std::max(plan.arena_bytes, most_bytes));
    return plan;
  };
  std::vector<int64_t> peaks;
  do {
    peaks.push_back(search.peak_bytes());
    if (peaks.back() > budget) continue;
    Plan plan = planned(search.stage(), peaks.back());
    if (plan.arena_bytes > budget) continue;
    // What the budget has to spare saves some recomputation, unless the gaps in the arena grow with it.
    Plan quicker = planned(search.stage(), peaks.back() + std::min(budget - plan.arena_bytes, peaks[0]));
    return std::move(quicker.arena_bytes <= budget ? quicker : plan);
  } while (search.advance() && search.extra_time() <= most_extra_time);
  for (int stage = static_cast<int>(peaks.size()) - 1; stage >= 0 && peaks[stage] < least; --stage) {
    if (peaks[stage] > budget) planned(stage, peaks[stage]);
  }
  return std::nullopt;
}

}  // namespace

Plan plan_within(Schedule schedule, int64_t budget, int64_t known_bytes) {
  int64_t least = known_bytes;
  if (std::ranges::any_of(schedule.steps, [](const Step& step) { return step.as<Region>() != nullptr; })) {
    if (auto plan = first_fit(schedule, budget, kMostExtraTimeInRegions, least)) return std::move(*plan);
    split_regions(schedule);
  }
  if (auto plan = first_fit(std::move(schedule), budget, INFINITY, least)) return std::move(*plan);
  fail<BudgetError>("memory_budget: this graph needs at least ", least, " bytes, and was given ", budget);
}

}  // namespace gradloom

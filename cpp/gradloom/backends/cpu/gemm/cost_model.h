// What the files that choose a config share. Their times are rough models, in cycles. Blocking and sharding set the
// order of a product's sums, so a change to any constant can change the last bits of results. Each `pick` is a decision
// that the tuner may overrule.
#pragma once

#include "gradloom/backends/cpu/gemm/config.h"
#include "gradloom/backends/cpu/runtime/machine.h"

namespace gradloom::cpu {

// With so few rows, packing b takes about as long as using it.
constexpr int64_t kFewRows = 64;

// The most of b that is packed whole for one run. With more, tasks pack their own blocks.
inline int64_t most_shared_floats() { return shared_cache_bytes() * 3 / 10 / sizeof(float); }

inline double real(int64_t count) { return static_cast<double>(count); }

// The size of the blocks when `total` is cut evenly into multiples of `unit` of about `limit` at most.
inline int64_t even_block(int64_t total, int64_t limit, int64_t unit) {
  total = std::max<int64_t>(total, 1);
  return round_up(ceil_div(total, ceil_div(total, std::max(limit, unit))), unit);
}

// For the tuner, from one task in all to many for each thread.
inline int64_t pick_tasks(const Setting& setting, int64_t modelled) {
  const int64_t each = setting.threads;
  if (each == 1) return modelled;
  return setting.choice.pick("tasks", modelled, {1, each / 2, each, 2 * each, 4 * each, 8 * each, 16 * each});
}

inline int64_t pick_shards(const Setting& setting, std::string_view name, int64_t modelled, int64_t most) {
  if (setting.threads == 1) return modelled;
  Ints options;
  for (int64_t shards = 1; shards <= most; shards *= 2) options.push_back(shards);
  if (setting.threads <= most) options.push_back(setting.threads);
  return setting.choice.pick(name, modelled, options);
}

}  // namespace gradloom::cpu

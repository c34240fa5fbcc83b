// The decisions that the tuner may take from the cost models.
#pragma once

#include <algorithm>
#include <cmath>
#include <map>

#include "gradloom/core/shape.h"

namespace gradloom::cpu {

// A decision and its values: the one in force, and then the others, the nearest first.
using Knob = std::pair<std::string, Ints>;

struct Choice {
  using Values = std::map<std::string, int64_t, std::less<>>;

  // Each of `options` must give right results, whatever else is picked. Values come from files, so no other is taken.
  int64_t pick(std::string_view name, int64_t modelled, const Ints& options) const {
    const auto found = values.find(name);
    const int64_t value =
        found != values.end() && std::ranges::count(options, found->second) ? found->second : modelled;
    if (offered) offer(name, value, options);
    return value;
  }

  Values values{};
  std::vector<Knob>* offered = nullptr;  // If set, gathers the knobs that are asked for.

 private:
  void offer(std::string_view name, int64_t value, Ints options) const {
    std::ranges::stable_sort(options, {},
                             [&](int64_t other) { return std::abs(std::log((other + 0.5) / (value + 0.5))); });
    Ints& listed = offered->emplace_back(name, Ints{value}).second;
    for (int64_t option : options) {
      if (!std::ranges::count(listed, option)) listed.push_back(option);
    }
  }
};

}  // namespace gradloom::cpu

// How the buffers of a run can be computed a second time.
#pragma once

#include "gradloom/passes/steps.h"

namespace gradloom {

// Steps that write buffers again, with the values that the run first gave them. They write no leaf.
struct Recipe {
  Steps steps;
  int origin = 0;    // The position in the run of the last step that it repeats.
  int rank = 0;      // Above that of the recipes for its inputs.
  int deadline = 0;  // The position of the first step that overwrites a leaf which it reads.
  double cost = 0;
};

// The time of a step that is not a region, as the bytes that a map would move in that time.
double cost_of(const Step& step, const Schedule& schedule);

// For each buffer, the ways to make it again: none, or one that repeats its writers and maybe a second, which
// derives it from their other outputs.
std::vector<std::vector<Recipe>> recipes_of(const Schedule& schedule);

}  // namespace gradloom

// What the machine offers: instruction sets, cores and cache.
#pragma once

#include <string>

#include "gradloom/backends/cpu/isa/kernels.h"

namespace gradloom::cpu {

// Throws if this machine cannot run that instruction set.
const Kernels& kernels_named(const std::string& isa);
// Kernels with half the width, which waste less on a matrix of few columns; or the same ones.
const Kernels& narrower(const Kernels& kernels);
// The level-2 cache of one core.
int64_t core_cache_bytes();
// The CPUs that the tightest cgroup quota allows, rounded up; 0 without a quota. `membership` is the text of
// /proc/self/cgroup, and `root` the folder where the cgroups are mounted.
int cgroup_cpu_limit(const std::string& membership, const std::string& root);

}  // namespace gradloom::cpu
